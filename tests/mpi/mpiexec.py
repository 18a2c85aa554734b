"""A fixture that runs a script under a real MPI's launcher, with that MPI's mpi4py."""

import os
import subprocess
import textwrap
from pathlib import Path

import pytest
from harness.toolchains import ENVS, MPIS, need

import alcoll

LIMIT = 60

every_mpi = pytest.mark.parametrize("mpi", MPIS)
both_families = pytest.mark.parametrize("mpi", ["openmpi", "mpich"])

_PRELUDE = Path(__file__).with_name("rank.py").read_text()

_HYDRA = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
_OPTIONS = {"openmpi": ["--oversubscribe", "--bind-to", "none"], "mpich": _HYDRA, "impi": _HYDRA}

# Shared memory and loopback only, for all libraries at once, since some tests mix them.
_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "UCX_TLS": "self,sm",
    "I_MPI_FABRICS": "shm",
    "I_MPI_PIN": "off",
}


class Mpiexec:
    def __init__(self, jobs):
        self._jobs = jobs
        self.folder = jobs.folder
        # Only alcoll is borrowed from this environment, whose other packages might bring an MPI.
        (self.folder / "path").mkdir()
        (self.folder / "path/alcoll").symlink_to(Path(alcoll.__file__).parent)

    def run(self, mpi, code, size=2, *, python=None, launcher=None, **env):
        """Runs a job to its end. `python` names another MPI's environment for the ranks, and
        `launcher` is a command to use in place of mpiexec."""
        need(mpi, python or mpi)
        script = f"{_PRELUDE}\n{textwrap.dedent(code)}\npost(f'finished{{os.getpid()}}')\n"
        (self.folder / "script.py").write_text(script)
        if launcher is None:
            launcher = [ENVS / mpi / "bin/mpiexec", *_OPTIONS[mpi], "-n", str(size)]
        defaults = {
            "PATH": f"{ENVS / mpi / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.folder),
            # Open MPI leaves these files when a job aborts.
            "OMPI_MCA_btl_sm_backing_directory": str(self.folder),
            "PYTHONPATH": str(self.folder / "path"),
            "OPENBLAS_NUM_THREADS": "1",
            "ALCOLL_BACKEND": "mpi",
        }
        command = [*launcher, ENVS / (python or mpi) / "bin/python", "script.py"]
        process = self._jobs.popen(
            command, _SETTINGS | defaults | env, stderr=subprocess.STDOUT, errors="replace"
        )
        result = self._jobs.finish(process, timeout=LIMIT)
        self._jobs.until(lambda: not self._jobs.alive())
        return result

    def check(self, mpi, code, size=2, **options):
        """Demands that every rank reaches the script's end and exits cleanly. Gives the output."""
        result = self.run(mpi, code, size, **options)
        assert result.returncode == 0, result.stdout
        assert len(list(self.folder.glob("finished*"))) == size, result.stdout
        assert "Traceback" not in result.stdout, result.stdout
        return result.stdout


@pytest.fixture
def mpiexec(jobs):
    yield Mpiexec(jobs)
    for litter in jobs.folder.glob("litter*"):
        for file in litter.read_text().splitlines():
            Path(file).unlink(missing_ok=True)
