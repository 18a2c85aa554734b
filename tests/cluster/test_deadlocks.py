"""Deadlocks are named across hosts, whatever lies between them."""

import pytest
from cluster.spread import by_hand
from faults.deadlocks import HUGE, deadlocks
from faults.rank import check_world

import alcoll

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("launcher", [by_hand, "openmpi", "mpich"], ids=["tcp", "openmpi", "mpich"])
def test_between_hosts_and_on_one(cluster, launcher):
    def main(rank):
        world = alcoll.world()
        # Two of these span the hosts, and two are in one host's shared memory alone.
        across, within = world.split(rank % 2), world.split(rank // 2)
        first, second = world.dup(), world.dup()
        with deadlocks("ranks 0-3 wait", "ranks 0-2: allreduce(", "rank 3:    allreduce("):
            (second if rank == 3 else first).allreduce(bytearray(1 << 20))
        with deadlocks("rank 0: send(", "rank 1: recv(", "rank 2: barrier(", "rank 3: barrier("):
            if rank == 0:
                within.send(bytes(HUGE), 1)
            elif rank == 1:
                across.recv(bytearray(1), 1)
            else:
                (across if rank == 2 else within).barrier()
        check_world()

    cluster.run(launcher, "0011", main)
