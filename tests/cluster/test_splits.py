"""A dup or split that fails on one rank reaches all others at once, and the job can then exit."""

import contextlib
import os
import signal

import pytest
from cluster.rank import together
from cluster.spread import by_hand
from faults.rank import blocked, entering, mark, raises, since, spare_descriptors
from harness.installed import need_plugins
from launch.steps import post, wait_for

import alcoll

pytestmark = pytest.mark.slow

LIBRARIES = ["openmpi", "mpich", "oneccl"]


def run(cluster, launcher, main):
    if launcher in ("tcp", "oneccl"):
        need_plugins(*{launcher} - {"tcp"})
        cluster.run(by_hand, "0011", main, {"ALCOLL_BACKEND": launcher})
    else:
        cluster.run(launcher, "0011", main)


@contextlib.contextmanager
def hears(*cause):
    with raises(alcoll.PeerError, *cause):
        yield
    assert since("fault") < 1


def make(call):
    """A rank whose part was over before the fault hears of it in its next call."""
    world = alcoll.world()
    (world.dup() if call == "dup" else world.split(0, -world.rank())).barrier()


@pytest.mark.parametrize("launcher", [*LIBRARIES, "tcp"])
@pytest.mark.parametrize(("victim", "call"), [(0, "dup"), (3, "split")])
def test_ctrl_c_while_a_peer_is_late(cluster, launcher, victim, call):
    def main(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        alcoll.barrier()
        if rank == victim:
            with raises(KeyboardInterrupt):
                entering(rank)
                make(call)
            post("interrupted")
        else:
            if rank == 1:
                # The victim's part of the call is on its way by now.
                pid = blocked(victim)
                os.kill(pid, signal.SIGINT)
                mark("fault")
                wait_for("interrupted")
            with hears(f"rank {victim} was interrupted"):
                make(call)
        together("over", range(4))

    run(cluster, launcher, main)


# A communicator on tcp needs none.
@pytest.mark.parametrize("launcher", LIBRARIES)
@pytest.mark.parametrize(("victim", "call"), [(2, "dup"), (1, "split")])
def test_lack_of_descriptors(cluster, launcher, victim, call):
    def main(rank):
        # Libraries connect at first use, and some end the process if they cannot.
        alcoll.alltoall(bytes(4))
        make(call)
        if rank == victim:
            mark("fault")
            with raises(alcoll.BackendError, "open files"), spare_descriptors(0):
                make(call)
        else:
            with hears(f"rank {victim} ", "failed", "open files"):
                make(call)
        together("over", range(4))

    run(cluster, launcher, main)
