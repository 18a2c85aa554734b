"""Ranks that disagree on a collective. NCCL would complete many of these, with wrong values."""

import itertools

import numpy as np
import pytest
from device.rig import ROUTES, check_sum, ones, started, stream_of, unproxied
from doubles.cuda import control
from harness.cases import Case
from harness.checks import equal, raises, same
from harness.marks import on_ranks

import alcoll

pytestmark = pytest.mark.slow

USUAL = Case("allreduce_", shape=(4, 2))
DIFFERENCES = [
    (USUAL, USUAL.but(dtype="int32"), "int32[4, 2]"),
    (USUAL, USUAL.but(shape=(2, 4)), "float32[2, 4]"),
    (USUAL, USUAL.but(shape=(300_000, 2)), "float32[300000, 2]"),
    (USUAL, USUAL.but(shape=(0, 2)), "float32[0, 2]"),
    (USUAL, USUAL.but(op="max"), "op=max"),
    (USUAL, USUAL.but(algorithm="ring"), "algorithm=ring"),
    (USUAL, USUAL.but(algorithm="rank_order"), "algorithm=rank_order"),
    (USUAL, USUAL.but(name="reduce_scatter"), "reduce_scatter("),
    (USUAL, USUAL.but(name="allgather"), "allgather("),
    (USUAL.but(name="broadcast"), USUAL.but(name="broadcast", root=1), "root=1"),
]


@on_ranks(2, 3, backends=ROUTES)
def test_a_mismatch_raises_at_the_call_and_changes_nothing(proxy):
    world, wrap = unproxied(proxy)
    with world.dup() as comm:
        # The first round has the communicator's first device call.
        for is_async, (usual, odd, text) in itertools.product([False, True, False], DIFFERENCES):
            case = odd if comm.rank() == 1 else usual
            x, launches = wrap(case.input(comm)), control.nccl_launches()
            with raises(alcoll.MismatchError, f"{odd}, {is_async=}", "rank 1:", text):
                case.start(comm, x) if is_async else case.call(comm, x)
            same(x.get(), case.original(comm.rank()), f"{odd}: the input")
            equal(control.nccl_launches(), launches, f"{odd}: launches")
            if is_async:
                check_sum(comm, x.device)


@on_ranks(2, backends=ROUTES)
def test_so_does_a_peer_that_is_refused_or_on_the_host(proxy):
    comm, _ = unproxied(proxy)
    x = ones(proxy.producer.device)
    for text, odd in [("mean", {"x": x, "op": "mean"}), ("cuda", {"x": np.ones(5, np.float32)})]:
        with raises((ValueError, alcoll.MismatchError), text, text):
            comm.allreduce(**odd if comm.rank() else {"x": x})
        stream_of(x).synchronize()
        check_sum(comm, x.device)


def test_an_uncaught_mismatch_fails_every_rank(ranks):
    def main(rank):
        started(rank).allreduce_(ones(rank, 5 + rank))

    for output in ranks.run(2, main, statuses={0: 1, 1: 1}):
        assert "float32[5]" in output and "float32[6]" in output
