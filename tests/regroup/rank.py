"""What the ranks of these tests share."""

import glob
import os

import numpy as np
from faults.rank import kill, raises

import alcoll

# Too many bytes to travel with a call's signature.
LARGE = 300_000


def lose(rank, victims):
    """Kills the victims once all ranks have started, and has the others fail in a call."""
    alcoll.barrier()
    if rank in victims:
        kill()
    with raises(alcoll.PeerError):
        alcoll.allreduce(np.ones(LARGE, np.float32))


def check_members(first, members):
    """Checks that the world is those of the first ranks, in that order, and that it works."""
    assert (alcoll.rank(), alcoll.size()) == (members.index(first), len(members))
    assert alcoll.allgather_object(first) == members
    total = alcoll.allreduce(np.full(LARGE, first, np.float32))
    assert (total == sum(members)).all()


def usage():
    """Descriptors, threads and mappings of shared memory."""
    with open("/proc/self/maps") as maps:
        segments = maps.read().count("memfd:alcoll")
    return len(os.listdir("/proc/self/fd")), len(glob.glob("/proc/self/task/*")), segments


def thread_names():
    names = []
    for path in glob.glob("/proc/self/task/*/comm"):
        with open(path) as file:
            names.append(file.read().strip())
    return names
