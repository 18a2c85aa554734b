"""What the conformance and fault suites do not show of backend tcp."""

import os
import resource
import signal
import socket
import time

import numpy as np
import pytest
from cluster.rank import LARGE, check_calls, together
from cluster.spread import by_hand
from faults.conftest import ranks  # noqa: F401
from faults.rank import entering, gone, loses, mark, raises, read, since, spare_descriptors, stop
from harness.checks import same
from launch.steps import idle, post, wait_for

import alcoll

pytestmark = pytest.mark.slow

on_one_host = pytest.mark.parametrize("ranks", ["tcp"], indirect=True)


def sockets():
    links = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
    return sum(os.path.exists(link) and "socket:" in os.readlink(link) for link in links)


@on_one_host
def test_many_ranks_use_trees_and_butterflies(ranks):  # noqa: F811
    def main(rank):
        size = alcoll.size()
        check_calls(alcoll.world(), [5, 3001, 300_007])
        # Several windows on each lane, in three dtypes. The mean's sum fits none of them.
        kinds = {np.float16: 60_000, np.int8: 100, np.float32: 3e38}
        group = [np.full(900_001, most, dtype) for dtype, most in kinds.items()]
        for mean, each in zip(alcoll.allreduce(group, op="avg"), group, strict=True):
            same(mean, each, f"the mean of {each.dtype}")
        rows = [np.arange(40_003).astype(dtype) % 7 for dtype in (np.int16, np.float64)]
        for part, each in zip(alcoll.reduce_scatter(rows), rows, strict=True):
            same(part, np.array_split(each * size, size)[rank], f"a part of {each.dtype}")
        parts = alcoll.allgather([np.full(rank * 1000, rank), np.full(9000, rank, np.int8)])
        same(parts[0], np.repeat(range(size), range(0, size * 1000, 1000)), "uneven rows")
        same(parts[1], np.repeat(range(size), 9000).astype(np.int8), "even rows")

    ranks.run(11, main, timeout=120)


@on_one_host
def test_links_are_made_on_demand_and_once_for_each_pair(ranks):  # noqa: F811
    def main(rank):
        before = sockets()
        x = bytearray(100_000)
        for call in (alcoll.allreduce, alcoll.broadcast, alcoll.allgather):
            call(x)
        # Two listeners, one of them twice, and the 16 neighbours. Rank 10 away is not one.
        assert sockets() - before <= 3 + 16 + 2
        together("counted", range(20))
        if rank == 9:
            entering(9)
        alcoll.sendrecv(x, (rank + 10) % 20, bytearray(100_000), (rank + 10) % 20)
        alcoll.alltoall(bytes(2_000_000))
        together("linked", range(20))
        time.sleep(0.2)
        assert sockets() - before == 3 + 19
        together("over", range(20))
        # Rank 9 has sent nothing but data here, and must say goodbye all the same.
        if rank == 0:
            gone(9)
            with raises(alcoll.PeerError, "rank 9 left"):
                alcoll.recv(bytearray(1), 9)

    ranks.run(20, main, timeout=120)


@on_one_host
def test_a_link_is_made_to_a_busy_rank_and_waits_for_a_descriptor(ranks):  # noqa: F811
    def main(rank):
        alcoll.allreduce(b"x")
        other = alcoll.world().dup()
        if rank == 0:
            with raises(alcoll.BackendError, "open files", "ulimit -n"), spare_descriptors(0):
                other.send(b"x", 9)
            time.sleep(0.2)
            alcoll.send(b"y", 9)
            post("sent")
        wait_for("sent")
        if rank == 9:
            assert alcoll.recv(bytearray(1), 0) == b"y"
        together("over", range(18))

    ranks.run(18, main, timeout=120)


@pytest.mark.parametrize("layout", ["01", "0012"])
def test_extra_memory_is_bounded(cluster, layout):
    def main(rank):
        size = alcoll.size()
        x, out = np.ones(60 << 20, np.float16), np.ones(60 << 20, np.float16)
        alcoll.barrier()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # With the check off, nothing else keeps the others from running ahead of this rank.
        late = alcoll.recv(bytearray(1), 1, async_op=True) if rank == 0 else None
        for call in (
            lambda: alcoll.broadcast_(x, size - 1),
            lambda: alcoll.reduce(x, 0, out=out if rank == 0 else None),
            lambda: alcoll.alltoall(x, out=out),
            lambda: alcoll.allreduce_(x, op="avg"),
        ):
            time.sleep(0.2 * (rank == 0))
            call()
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 64 << 10
        assert (x == 1).all()
        if rank < 2:
            late.wait() if rank == 0 else alcoll.send(b"x", 0)

    cluster.run(by_hand, layout, main, {"ALCOLL_CHECK": "off"})


def segments():
    """How many segments with data this host's one link has sent."""
    counts = []
    for name in os.listdir("/proc/self/fd"):
        if os.path.exists(path := f"/proc/self/fd/{name}") and "socket:" in os.readlink(path):
            with socket.socket(fileno=os.dup(int(name))) as found:
                if found.family != socket.AF_UNIX:
                    info = found.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 160)
                    counts.append(int.from_bytes(info[156:160], "little"))
    return max(counts)


@pytest.mark.parametrize("launcher", [by_hand, "openmpi"])
def test_a_small_call_is_one_segment_each_way(cluster, launcher):
    def main(rank):
        x = np.ones(128, np.float32)
        for name in [
            "allreduce",
            "broadcast",
            "reduce",
            "reduce_scatter",
            "allgather",
            "gather",
            "alltoall",
        ]:
            alcoll.barrier()
            before = segments()
            for _ in range(100):
                getattr(alcoll, name)(x)
            assert 50 <= segments() - before <= 110, name

    cluster.run(launcher, "01", main)


@pytest.mark.parametrize("state", ["idle", "sending", "full"])
def test_a_cut_link_is_named_within_ten_seconds(cluster, state):
    """Keepalive sees only the first. In the last, rank 1 has long stopped reading."""

    def main(rank):
        x = np.ones(8 * LARGE, np.float32)
        alcoll.barrier()
        if state == "full" and rank == 1:
            entering(1)
        elif state == "full":
            time.sleep(0.5)
            stop(int(read("entering-1")))
        post(f"running{rank}")
        with raises(alcoll.PeerError, f"rank {1 - rank} is cut off", f"192.0.2.{2 - rank}"):
            while state != "idle":
                alcoll.allreduce_(x, op="max")
            alcoll.recv(x, 1 - rank)
        post(f"outcome{rank}", since("cut"))
        idle()

    job = cluster.start(by_hand, "01", main)
    job.posted("running0", "running1")
    time.sleep(4 if state == "full" else 0.3)
    mark("cut")
    cluster.network.cut(job.hosts[1])
    outcomes = job.posted(*["outcome0", "outcome1"][: 1 if state == "full" else 2])
    assert all(5 < float(seconds) < 10 for seconds in outcomes)


def test_a_rank_that_is_stopped_is_not_taken_for_lost(cluster):
    """Nothing of it runs, and the data that is sent to it is stuck for three times the limit."""

    def main(rank):
        x = np.ones(8 * LARGE, np.float32)
        alcoll.barrier()
        if rank == 1:
            entering(1)
            alcoll.allreduce_(x)
        else:
            time.sleep(0.5)
            stop(pid := int(read("entering-1")))
            handle = alcoll.allreduce_(x, async_op=True)
            time.sleep(10)
            assert not handle.done()
            os.kill(pid, signal.SIGCONT)
            handle.wait()
        assert (x == 2).all()

    cluster.run(by_hand, "01", main, {"ALCOLL_LINK_TIMEOUT": "3"})


def test_ranks_on_other_hosts_hear_of_a_host_that_is_cut_off(cluster):
    def main(rank):
        alcoll.barrier()
        post(f"running{rank}")
        wait_for("cut")
        if rank < 3:
            with loses(3, "cut off", event=None):
                alcoll.allreduce(np.ones(LARGE, np.float32))
            post(f"outcome{rank}")
        idle()

    job = cluster.start(by_hand, "0012", main, {"ALCOLL_LINK_TIMEOUT": "3"})
    job.posted(*(f"running{rank}" for rank in range(4)))
    cluster.network.cut(job.hosts[2])
    mark("cut")
    job.posted(*(f"outcome{rank}" for rank in range(3)))
    assert since("cut") < 7


def test_on_one_host_alcoll_run_makes_the_secret(jobs):
    rank = jobs.python("import alcoll; assert alcoll.allreduce(1) == 2", packages=True)
    env = {"ALCOLL_BACKEND": "tcp", "HOME": "/no/such/home"}
    result = jobs.finish(jobs.popen(jobs.command(2, rank), env, text=True))
    assert result.returncode == 0, result.stderr
