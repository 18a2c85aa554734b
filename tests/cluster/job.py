"""Runs a function of a test on ranks that are spread over made-up hosts, as `faults.job` does."""

import sys
import time

from cluster.spread import by_hand, network_for, under_mpiexec
from faults.job import Job
from harness.installed import need_plugins
from harness.toolchains import need

LIMIT = 60

_TORCHRUN = {
    "torchrun": ["--master-addr=node0"],
    "torchrun-c10d": ["--rdzv-backend=c10d", "--rdzv-endpoint=node0", "--rdzv-id=test"],
}


class SpreadJob(Job):
    def __init__(self, cluster, layout, main, env):
        settings = {"ALCOLL_LOG": "info", "OPENBLAS_NUM_THREADS": "1"}
        # The hosts share a home, and so a secret.
        settings["HOME"] = str(cluster.jobs.folder)
        super().__init__(cluster.jobs, len(layout), main, settings | env, wrapper=())
        for name in ("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            del self.env[name]
        self.hosts = cluster.network.hosts
        self.layout = layout

    def launch(self, command, env):
        with self.log(len(self.processes)).open("w") as log:
            self.processes.append(self.jobs.popen(command, self.env | env, stdout=log, stderr=log))
        return self.processes[-1]

    def start(self, rank, variables=by_hand, **env):
        host = self.hosts[int(self.layout[rank])]
        return self.launch([*host.enter, *self.command], variables(self.layout, rank) | env)

    def posted(self, *names):
        """What the ranks post under these names, which must come before any process fails."""
        files = [self.jobs.folder / name for name in names]
        deadline = time.monotonic() + LIMIT
        while not all(file.exists() for file in files):
            if any(process.poll() for process in self.processes) or time.monotonic() > deadline:
                logs = [self.log(index).read_text() for index in range(len(self.processes))]
                raise AssertionError(f"not all of {names} were posted\n{''.join(logs)}")
            time.sleep(0.005)
        return [file.read_text() for file in files]

    def finish(self, statuses=None, timeout=LIMIT):
        return super().finish(statuses, timeout)


class Cluster:
    """The first job's layout decides how many hosts there are."""

    def __init__(self, jobs):
        self.jobs = jobs
        self.network = None

    def job(self, layout, main, env=None):
        """A job whose ranks have yet to be started."""
        self.network = self.network or network_for(layout)
        job = SpreadJob(self, layout, main, env or {})
        # Not every launcher sets RANK, and to set it would be to pose as another launcher.
        names = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "RANK")
        rank = f"next(filter(None, map(os.environ.get, {names})))"
        job.script.write_text(job.script.read_text().replace('os.environ["RANK"]', rank))
        return job

    def start(self, launcher, layout, main, env=None):
        """`launcher` is an MPI, a key of `_TORCHRUN`, or a function like `by_hand`."""
        job = self.job(layout, main, env)
        if callable(launcher):
            for rank in range(len(layout)):
                job.start(rank, launcher)
        elif launcher in _TORCHRUN:
            for index, host in enumerate(job.hosts):
                job.launch([*host.enter, *_torchrun(launcher, layout, index), job.script], {})
        else:
            need(launcher)
            need_plugins("mpi-openmpi" if launcher == "openmpi" else "mpi-mpich")
            env = self.jobs.env | job.env
            job.launch(*under_mpiexec(self.network, launcher, layout, job.command, env))
        return job

    def run(self, launcher, layout, main, env=None, statuses=None):
        """All that the job printed."""
        return "".join(self.start(launcher, layout, main, env).finish(statuses))

    def close(self):
        if self.network:
            self.network.close()
        self.network = None


def _torchrun(launcher, layout, index):
    return [
        *(sys.executable, "-m", "torch.distributed.run", *_TORCHRUN[launcher]),
        f"--nnodes={len(set(layout))}",
        f"--node-rank={index}",
        f"--nproc-per-node={layout.count(str(index))}",
    ]
