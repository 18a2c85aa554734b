"""The library suits the launcher, or the job fails clearly. It never runs as worlds of one."""

import re
import sys
from pathlib import Path

import pytest
from harness.toolchains import ENVS, need
from mpi.mpiexec import every_mpi

pytestmark = pytest.mark.slow

PLUGINS = {"openmpi": "mpi-openmpi", "mpich": "mpi-mpich", "impi": "mpi-mpich"}

PAIR = """
    import alcoll
    assert (alcoll.rank(), alcoll.size(), alcoll.allreduce(rank + 1)) == (rank, 2, 3)
"""


def picked(output):
    """Each rank's plugin, and the environment that its library is from."""
    found = re.findall(r'plugin (mpi-\w+) runs on \["(.*?)"', output)
    return [(plugin, Path(file).resolve().relative_to(ENVS).parts[0]) for plugin, file in found]


@pytest.mark.parametrize(
    ("mpi", "python"), [("openmpi", "mpich"), ("mpich", "impi"), ("impi", "openmpi")]
)
def test_the_launchers_library_comes_before_the_environments(mpiexec, mpi, python):
    output = mpiexec.check(mpi, PAIR, python=python, ALCOLL_LOG="info")
    assert picked(output) == [(PLUGINS[mpi], mpi)] * 2, output


def test_mpi_home_comes_before_the_launchers_library(mpiexec):
    need("mpich")
    output = mpiexec.check("impi", PAIR, ALCOLL_LOG="info", ALCOLL_MPI_HOME=str(ENVS / "mpich"))
    assert picked(output) == [("mpi-mpich", "mpich")] * 2, output


@pytest.mark.parametrize(("mpi", "home"), [("openmpi", "mpich"), ("mpich", "openmpi")])
def test_mpi_home_of_the_other_family_is_passed_over(mpiexec, mpi, home):
    need(home)
    output = mpiexec.check(mpi, PAIR, ALCOLL_LOG="info", ALCOLL_MPI_HOME=str(ENVS / home))
    assert picked(output) == [(PLUGINS[mpi], mpi)] * 2, output


def renamed(mpi, prefix, name):
    """A copy of a real library, in which neither the file's name nor the soname is the usual."""
    need(mpi)
    lib, soname = ENVS / mpi / "lib", "libmpi.so.40" if mpi == "openmpi" else "libmpi.so.12"
    (prefix / "lib").mkdir(parents=True, exist_ok=True)
    # What it finds beside itself.
    for entry in [*lib.glob(mpi), *lib.glob("libopen-pal*")]:
        (prefix / "lib" / entry.name).symlink_to(entry)
    usual = f"\0{soname}\0".encode()
    data = (lib / soname).read_bytes()
    assert usual in data
    (prefix / "lib" / name).write_bytes(data.replace(usual, usual.replace(b"mpi", b"xyz")))
    return prefix / "lib" / name


@pytest.mark.parametrize(
    ("mpi", "name", "other", "decoy", "variable"),
    [
        ("mpich", "libmpi_gnu_123.so.12", "openmpi", "libmpi.so.12", "ALCOLL_MPI_HOME"),
        ("openmpi", "libmpi_ibm.so.3", "mpich", "libmpi.so.40", "ALCOLL_MPI_HOME"),
        # With no launcher, as srun has no library beside it.
        ("mpich", "libmpi_gnu_91.so.12", None, None, "CRAY_MPICH_DIR"),
    ],
)
def test_a_file_is_known_by_its_symbols(mpiexec, tmp_path, mpi, name, other, decoy, variable):
    library = renamed(mpi, tmp_path / "site", name)
    (library.parent / "libmpi.so.1").write_text("INPUT(libmpi.so.12)")
    env = {"ALCOLL_LOG": "info", variable: str(tmp_path / "site")}
    if other:
        renamed(other, tmp_path / "site", decoy)
        output = mpiexec.check(mpi, PAIR, **env)
    else:
        output = mpiexec.check(mpi, "import alcoll; alcoll.barrier()", 1, launcher=[], **env)
    assert f'plugin {PLUGINS[mpi]} runs on ["{library}"]' in output


@every_mpi
def test_a_loaded_library_is_known_by_its_symbols(mpiexec, tmp_path, mpi):
    library = renamed(mpi, tmp_path / "site", "libvendor.so.7")
    code = f"""
    import ctypes
    ctypes.CDLL({str(library)!r})
    {PAIR}
    assert not mapped(r"/libmpi\\.so")
    """
    output = mpiexec.check(mpi, code, ALCOLL_LOG="info")
    assert output.count(f'plugin {PLUGINS[mpi]} runs on ["{library}"]') == 2, output


def test_a_loaded_library_of_an_unknown_abi_is_refused(mpiexec, tmp_path):
    need("mpich")
    # As MPICH 4's draft of the standard ABI, which lacks this call.
    data = (ENVS / "mpich/lib/libmpi_abi.so.1").read_bytes()
    (tmp_path / "libdraft.so").write_bytes(data.replace(b"MPI_Abi_get_v", b"MPI_Abi_got_v"))
    (tmp_path / "mpich").symlink_to(ENVS / "mpich/lib/mpich")
    code = f"""
        import ctypes, os, alcoll
        ctypes.CDLL({str(tmp_path / "libdraft.so")!r}, os.RTLD_LAZY)
        with raises(alcoll.BackendError, "libdraft", "(MPICH Version: ", "no plugin"):
            alcoll.allreduce(1)
    """
    mpiexec.check("mpich", code, 1, launcher=[])


@pytest.mark.parametrize(
    ("mpi", "python"), [("openmpi", "mpich"), ("mpich", "openmpi"), ("openmpi", "impi")]
)
def test_mpi4py_of_the_other_family_is_refused(mpiexec, mpi, python):
    code = """
        import mpi4py
        mpi4py.rc.initialize = False  # or the library might abort before alcoll has a say
        from mpi4py import MPI
        import alcoll
        with raises(alcoll.BackendError, "the launcher belongs to", "libmpi", "mpiexec"):
            alcoll.allreduce(1)
    """
    mpiexec.check(mpi, code, python=python)


def test_an_mpi4py_that_came_up_alone_is_refused(mpiexec):
    code = """
        from mpi4py import MPI
        import alcoll
        assert MPI.COMM_WORLD.size == 1
        with raises(alcoll.BackendError, "the launcher belongs to"):
            alcoll.allreduce(1)
    """
    mpiexec.check("mpich", code, python="openmpi")


def test_a_library_that_sees_another_world_than_the_launcher_is_refused(mpiexec):
    code = """
        import alcoll
        with raises(alcoll.BackendError, "rank 0 of 2", "rank 0 of 1"):
            alcoll.allreduce(1)
    """
    # What srun sets when it is given no --mpi option that the library understands.
    step = {"JOB_ID": 7, "STEP_ID": 0, "NTASKS": 2, "STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 1}
    step |= {"STEP_TASKS_PER_NODE": 2, "NODEID": 0, "PROCID": 0, "LOCALID": 0}
    env = {f"SLURM_{name}": str(value) for name, value in step.items()}
    mpiexec.check("mpich", code, 1, launcher=[], **env)


def test_alcoll_run_cannot_start_backend_mpi(mpiexec):
    code = """
        import alcoll
        with raises(alcoll.BackendError, "alcoll run", "mpiexec"):
            alcoll.allreduce(1)
    """
    mpiexec.check("mpich", code, launcher=[sys.executable, "-m", "alcoll", "run", "-n", "2"])


@every_mpi
@pytest.mark.parametrize("first", ["alcoll", "mpi4py.MPI"])
def test_plain_python_is_a_world_of_one(mpiexec, mpi, first):
    code = f"""
        import {first}, alcoll
        # Twice, since MPI_Init may set variables that look like a launcher's.
        for _ in range(2):
            alcoll.init()
            assert (alcoll.rank(), alcoll.size(), alcoll.allreduce(5)) == (0, 1, 5)
            alcoll.shutdown()
    """
    output = mpiexec.check(mpi, code, 1, launcher=[], ALCOLL_LOG="info")
    assert picked(output) == [(PLUGINS[mpi], mpi)], output
