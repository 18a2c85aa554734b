"""One script runs unchanged under every launcher."""

import importlib.util
import json
import os
import sys
from pathlib import Path

import pytest
from launch.processes import unavailable

pytestmark = pytest.mark.timeout(90)

ENVS = Path(__file__).parents[2] / ".envs"

SCRIPT = """
import array, json, os
import alcoll

x = array.array("i", [alcoll.rank() + 1]) * 100_000
place = [alcoll.rank(), alcoll.size(), alcoll.local_size()]
# With more ranks than cores, Open MPI numbers a host's ranks in another order.
assert alcoll.local_rank() == int(os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK", alcoll.rank()))
with open(f"result{os.getpid()}", "w") as file:
    json.dump([*place, *set(alcoll.allreduce(x))], file)
"""

TRAIN = [sys.executable, "train.py"]

# Open MPI refuses root and more ranks than cores, and Hydra would use the host's own address.
MPI_SETTINGS = {
    "openmpi": {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    },
    "mpich": {"HYDRA_IFACE": "lo"},
    "impi": {"I_MPI_HYDRA_IFACE": "lo"},
}


def check(jobs, size, *processes):
    (jobs.folder / "train.py").write_text(SCRIPT)
    for process in [jobs.popen(command, env) for command, env in processes]:
        result = jobs.finish(process, timeout=60)
        assert result.returncode == 0, result.stderr.decode()
    results = sorted(json.loads(path.read_text()) for path in jobs.folder.glob("result*"))
    assert results == [[rank, size, size, size * (size + 1) // 2] for rank in range(size)]
    jobs.until(lambda: not jobs.alive())


def test_plain_python(jobs):
    check(jobs, 1, (TRAIN, {}))


def test_alcoll_run(jobs):
    check(jobs, 3, (jobs.command(3, TRAIN), {}))


def test_by_hand(jobs):
    job = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(jobs.port())}
    check(jobs, 3, *((TRAIN, job | {"RANK": str(rank)}) for rank in range(3)))


@pytest.mark.slow
def test_torchrun(jobs):
    if not importlib.util.find_spec("torch"):
        unavailable("torch is not installed")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    check(jobs, 3, ([*torchrun, *loopback, "train.py"], {}))


@pytest.mark.parametrize("mpi", MPI_SETTINGS)
def test_mpiexec(jobs, mpi):
    mpiexec = ENVS / mpi / "bin" / "mpiexec"
    if not mpiexec.exists():
        unavailable(f"{mpi} is not installed in .envs/{mpi}")
    env = MPI_SETTINGS[mpi] | {
        "PATH": f"{mpiexec.parent}:{os.environ['PATH']}",
        "HOME": str(jobs.folder),
    }
    check(jobs, 3, ([mpiexec, "-n", "3", *TRAIN], env))


def test_simulated_srun(jobs):
    step = {
        "SLURM_JOB_ID": str(jobs.port()),
        "SLURM_STEP_ID": "0",
        "SLURM_NTASKS": "3",
        "SLURM_STEP_NUM_TASKS": "3",
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_STEP_TASKS_PER_NODE": "3",
        "SLURM_NODEID": "0",
    }
    tasks = [step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "012"]
    check(jobs, 3, *((TRAIN, task) for task in tasks))


def test_simulated_batch_script_without_srun(jobs):
    batch = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "3", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    check(jobs, 1, (TRAIN, batch))
