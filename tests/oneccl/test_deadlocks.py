"""Deadlocks are named beside oneCCL, and nothing else is."""

import pytest
from faults import deadlocks

pytestmark = [pytest.mark.slow, pytest.mark.shm_only]


def test_deadlocks_are_named_and_nothing_else_is(ranks):
    cases = {
        deadlocks.recv_against_recv: 2,
        deadlocks.a_split_against_a_dup: 2,
        deadlocks.a_large_send_against_a_barrier: 2,
        deadlocks.a_call_in_flight: 2,
    }
    deadlocks.finish_all({main.__name__: ranks.start(size, main) for main, size in cases.items()})
