"""A rank or a link fails. Without MPI, no launcher ends the survivors, and they must notice."""

import os
import signal
import subprocess
import time
import traceback

import numpy as np
import pytest
from cluster.rank import LARGE, fork_a_child, together
from cluster.spread import by_hand
from faults.job import KILLED
from faults.rank import blocked, entering, kill, loses, mark, raises, since
from harness.installed import need_plugins
from harness.toolchains import MPIS
from launch.steps import idle, post, state, wait_for

import alcoll

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mpi", MPIS)
def test_a_rank_killed_on_the_other_host_ends_an_mpi_job(cluster, mpi):
    def main(rank):
        x = np.ones(LARGE, np.float32)
        alcoll.allreduce(x)
        if rank == 3:
            wait_for("entering-0", "entering-1", "entering-2")
            kill()
        entering(rank)
        alcoll.allreduce(x)
        post("returned")

    job = cluster.start(mpi, "0011", main)
    fault, *survivors = job.posted("fault", "entering-0", "entering-1", "entering-2")
    cluster.jobs.until(lambda: all(state(pid) in "XZ" for pid in survivors))
    try:
        assert job.processes[0].wait(5 if mpi == "openmpi" else 20) != 0
    except subprocess.TimeoutExpired:
        # Open MPI 5's launcher can outlive all its ranks here, as it does with plain mpi4py.
        assert mpi == "openmpi", job.log(0).read_text()
        cluster.close()
    cluster.jobs.until(lambda: not cluster.jobs.alive())
    assert time.monotonic() - float(fault) < 20
    assert not os.path.exists("returned")


@pytest.mark.parametrize("victim", [0, 3], ids=["the listener", "no leader"])
@pytest.mark.parametrize("backend", ["tcp", "oneccl"])
def test_without_mpi_every_survivor_names_a_killed_rank(cluster, victim, backend):
    def main(rank):
        survivors = set(range(4)) - {victim}
        x = np.ones(LARGE, np.float32)
        alcoll.allreduce(x)
        if rank == victim:
            fork_a_child()
            wait_for(*(f"entering-{other}" for other in survivors))
            kill()
        with loses(victim):
            entering(rank)
            alcoll.allreduce(x)
        together("raised", survivors)

    if backend == "oneccl":
        need_plugins("oneccl")
    cluster.run(by_hand, "0011", main, {"ALCOLL_BACKEND": backend}, statuses={victim: KILLED})


@pytest.mark.parametrize("launcher", ["openmpi", by_hand])
def test_a_cut_link_ends_in_a_timeout(cluster, launcher):
    def main(rank):
        x = np.ones(LARGE, np.float32)
        alcoll.allreduce(x)
        alcoll.init(timeout=2)
        post(f"running{rank}")
        try:
            while True:
                assert (alcoll.allreduce(x) == 4).all()
        except Exception:
            # Output cannot cross the link any more.
            post(f"outcome{rank}", traceback.format_exc())
        idle()

    job = cluster.start(launcher, "0011", main)
    job.posted(*(f"running{rank}" for rank in range(4)))
    cluster.network.cut(job.hosts[1])
    began = time.monotonic()
    for outcome in job.posted(*(f"outcome{rank}" for rank in range(4))):
        assert "alcoll.CollectiveTimeout: " in outcome
    assert time.monotonic() - began < 15


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_under_mpi_a_cut_link_is_named_within_ten_seconds(cluster, mpi):
    def main(rank):
        x = np.ones(LARGE, np.float32)
        alcoll.allreduce(x)
        post(f"running{rank}")
        wait_for("cut")
        with raises(alcoll.PeerError, "is cut off", f"192.0.2.{1 if rank == 2 else 2}"):
            alcoll.allreduce(x)
        post(f"outcome{rank}", since("cut"))
        idle()

    job = cluster.start(mpi, "001", main)
    job.posted(*(f"running{rank}" for rank in range(3)))
    time.sleep(0.5)
    cluster.network.cut(job.hosts[1])
    mark("cut")
    assert all(float(it) < 10 for it in job.posted(*(f"outcome{rank}" for rank in range(3))))


def test_without_mpi_a_timeout_names_the_late_rank(cluster):
    def main(rank):
        alcoll.barrier()
        if rank != 3:
            alcoll.init(timeout=1)
            with raises(alcoll.CollectiveTimeout, "for rank 3 in barrier"):
                alcoll.barrier()
        together("over", range(4))

    cluster.run(by_hand, "0101", main)


def test_without_mpi_ctrl_c_ends_a_call_and_the_other_host_hears(cluster):
    def main(rank):
        alcoll.barrier()
        if rank == 0:
            os.kill(blocked(1), signal.SIGINT)
            wait_for("ended")
            with loses(1, event=None):
                alcoll.barrier()
                alcoll.barrier()
        else:
            entering(rank)
            alcoll.barrier()

    job = cluster.start(by_hand, "01", main)
    job.processes[1].wait(60)
    post("ended")
    assert "KeyboardInterrupt" in job.finish({1: -signal.SIGINT})[1]
