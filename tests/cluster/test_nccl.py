"""NCCL across hosts with neither MPI nor oneCCL, on the CUDA double.

The double's ranks meet in the machine's memory. All that alcoll tells them crosses the link.
"""

import contextlib
import time

import numpy as np
import pytest
from cluster.rank import check_place, check_splits, fork_a_child, together
from cluster.spread import as_srun, by_hand
from device.rig import check_sum, holds, lose_with_call_queued, ones, started, stream_of
from doubles.cuda import array, build, control
from faults.job import KILLED
from faults.rank import loses, raises
from harness.checks import same
from harness.marks import needs

import alcoll

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def on_the_double(jobs):
    jobs.env |= build.environment()


@pytest.mark.parametrize(
    ("launcher", "layout"),
    [
        pytest.param("torchrun-c10d", "001", marks=needs("torch")),
        (by_hand, "0101"),
        (as_srun, "011"),
    ],
)
def test_calls_splits_and_a_second_start(cluster, launcher, layout):
    def main(rank):
        alcoll.init()
        check_place(layout, rank)
        # Hosts have the same devices, which must not be taken for one that ranks share.
        device, size = alcoll.local_rank(), alcoll.size()
        control.set_device(device)
        check_sum(alcoll.world(), device)
        assert control.nccl_calls("ncclAllReduce") == 1
        rows = np.repeat(np.arange(size, dtype=np.int32), np.arange(size) + 1)
        ours = array.asarray(rows[rows == rank], device=device)
        same(alcoll.allgather(ours).get(), rows, "uneven rows")
        x = array.asarray(np.full(3, rank, np.int32), device=device)
        alcoll.sendrecv(x, (rank + 1) % size, x, (rank - 1) % size)
        holds(x, (rank - 1) % size, "a ring of messages")
        check_splits(layout, lambda part: check_sum(part, device))
        alcoll.shutdown()
        alcoll.init()
        check_sum(alcoll.world(), device)

    # To reach torchrun's store, ranks would import a torch that cannot run on the double.
    cluster.run(launcher, layout, main, {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})


def test_a_mismatch_is_shown_on_all_hosts_and_changes_nothing(cluster):
    def main(rank):
        comm, x = started(rank), ones(rank, 6 if rank == 2 else 5)
        with raises(alcoll.MismatchError, "rank 2:", "float32[6]", "float32[5]"):
            comm.allreduce_(x)
        holds(x, 1, "the tensor")
        check_sum(comm, rank)

    cluster.run(by_hand, "001", main)


def test_a_killed_rank_whose_child_lives_on_holds_the_streams_until_a_shutdown(cluster):
    def main(rank):
        comm, x = started(rank), ones(rank)
        if rank == 1:
            fork_a_child()
        lose_with_call_queued(comm, x, 1)
        with loses(1):
            comm.barrier()
        together("raised", [0, 2])
        if rank == 0:
            # The other host is in its shutdown by now.
            time.sleep(0.3)
            assert not stream_of(x).is_idle(), "the stream has gone on without the result"
        alcoll.shutdown()
        stream_of(x).synchronize()

    cluster.run(by_hand, "001", main, statuses={1: KILLED})


def test_a_timeout_names_the_late_rank(cluster):
    def main(rank):
        comm, x = started(rank), ones(rank)
        if rank != 2:
            alcoll.init(timeout=1)
            with raises(alcoll.CollectiveTimeout, "rank 2"):
                comm.allreduce_(x)
            holds(x, 1, "the tensor")
        together("over", range(3))

    cluster.run(by_hand, "001", main)


@pytest.mark.parametrize("launcher", [by_hand, "openmpi"])
def test_a_new_start_recovers_from_a_stuck_device(cluster, launcher):
    def main(rank):
        comm, x = started(rank), ones(rank)
        alcoll.init(timeout=1)
        with stream_of(x).held() if rank == 2 else contextlib.nullcontext():
            comm.allreduce_(x)
            with raises(alcoll.Error):
                comm.allreduce_(x, async_op=True).wait(60)
            together("raised", range(3))
        alcoll.shutdown()
        stream_of(x).synchronize()
        alcoll.init(timeout=60)
        check_sum(alcoll.world(), rank)

    cluster.run(launcher, "001", main)
