"""What ranks check wherever they are. The sums here are exact in any order."""

import os
import socket
from pathlib import Path

import numpy as np
from harness.checks import equal, same
from launch.steps import idle, post, wait_for

import alcoll

# Several pieces of any pipeline, and a multiple of no power of two.
LARGE = 1_500_007


def check_place(layout, rank):
    equal(socket.gethostname(), f"node{layout[rank]}", "host")
    equal((alcoll.rank(), alcoll.size()), (rank, len(layout)), "rank and size")
    local = layout[:rank].count(layout[rank]), layout.count(layout[rank])
    equal((alcoll.local_rank(), alcoll.local_size()), local, "local rank and size")


def values(rank, count):
    return ((np.arange(count, dtype=np.int32) + 17 * rank) % 1009).astype(np.float32)


def check_calls(comm, counts=(5, 70_001)):
    """The calls that go through leaders, from every root, and one that does not."""
    rank, size = comm.rank(), comm.size()
    for count in counts:
        inputs = [values(each, count) for each in range(size)]
        x, total = inputs[rank], sum(inputs)
        same(comm.allreduce(x), total, f"allreduce of {count}")
        for root in range(size):
            case = f"{count} with root {root}"
            same(comm.reduce(x, root), total if rank == root else None, f"reduce of {case}")
            same(comm.broadcast(x, root), inputs[root], f"broadcast of {case}")
        uneven = [each[: count - index] for index, each in enumerate(inputs)]
        same(comm.allgather(uneven[rank]), np.concatenate(uneven), f"allgather of {count}")
        part = np.array_split(total, size)[rank]
        same(comm.reduce_scatter(x), part, f"reduce_scatter of {count}")


def splits(layout):
    """For each way to split, the colour of each rank."""
    return {
        "within a host": [int(host) for host in layout],
        "one rank a host": [layout[:rank].count(host) for rank, host in enumerate(layout)],
        "across hosts": [int(rank == 0) for rank in range(len(layout))],
    }


def check_splits(layout, check=check_calls):
    """Each part has its ranks in reverse, so its leaders are not the world's."""
    rank = alcoll.rank()
    for case, colours in splits(layout).items():
        members = [each for each, colour in enumerate(colours) if colour == colours[rank]][::-1]
        with alcoll.world().split(colours[rank], key=-rank) as part:
            equal((part.rank(), part.size()), (members.index(rank), len(members)), case)
            check(part)


def link_bytes():
    """What this host has sent and received."""
    counters = Path("/proc/self/net/dev").read_text().split("eth0:")[1].split()
    return np.array([int(counters[8]), int(counters[0])])


def check_traffic():
    """On two hosts an allreduce must cross the link once each way, and need not twice."""
    x = np.ones(LARGE, np.float32)
    alcoll.allreduce(x)
    alcoll.barrier()
    before = link_bytes()
    alcoll.barrier()
    alcoll.allreduce(x)
    alcoll.barrier()
    tensors = (link_bytes() - before) / x.nbytes
    assert all(tensors >= 1) and all(tensors < 1.1), f"{tensors} tensors crossed the link"


def together(event, ranks):
    """Waits for these ranks to get here too, so that none sees a survivor leave."""
    post(f"{event}{alcoll.rank()}")
    wait_for(*(f"{event}{rank}" for rank in ranks))


def fork_a_child():
    """The child has copies of this rank's sockets, and stays until the hosts go."""
    if os.fork() == 0:
        idle()


def listening():
    """The addresses and ports at which anything on this host listens."""
    found = []
    for family, table in [(socket.AF_INET, "tcp"), (socket.AF_INET6, "tcp6")]:
        for row in Path("/proc/self/net", table).read_text().splitlines()[1:]:
            _, local, _, state, *_ = row.split()
            words, port = local.split(":")
            packed = np.frombuffer(bytes.fromhex(words), ">u4").astype("=u4").tobytes()
            if state == "0A":
                found.append((socket.inet_ntop(family, packed), int(port, 16)))
    return found
