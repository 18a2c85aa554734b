"""`ALCOLL_TRACE`: one valid timeline with all ranks, however the job ends."""

import json
import os
import signal
import time

import pytest
from faults.job import KILLED
from faults.rank import check_world, kill, loses, raises, read
from launch.steps import post, wait_for

import alcoll

pytestmark = pytest.mark.timeout(60)

TRACE = {"ALCOLL_TRACE": "trace.json"}


def timeline():
    """Each rank's calls, by the time that they started."""
    events = json.loads(read("trace.json"))["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    assert all(name == f"rank {rank}" for rank, name in names.items())
    spans = sorted((event for event in events if event["ph"] == "X"), key=lambda span: span["ts"])
    return {rank: [span for span in spans if span["pid"] == rank] for rank in names}


def names(spans):
    return [span["name"] for span in spans]


def test_every_call_of_every_rank_is_there_once(ranks):
    def main(rank):
        # Enough calls for ranks to write to the file several times, and at the same time.
        for _ in range(1000):
            alcoll.allreduce(bytearray(7))
        alcoll.broadcast(bytearray(9), async_op=True).wait()
        alcoll.shutdown()
        alcoll.barrier()

    ranks.run(3, main, TRACE)
    spans = timeline()
    assert sorted(spans) == [0, 1, 2]
    for calls in spans.values():
        assert names(calls) == ["allreduce"] * 1000 + ["broadcast", "barrier"]
        assert calls[0]["args"]["bytes"] == 7
        assert "uint8[7]" in calls[0]["args"]["call"]


def test_calls_in_flight_together_get_rows_of_their_own(ranks):
    def main(rank):
        comms = [alcoll.world().dup() for _ in range(3)]
        if rank == 1:
            wait_for("submitted")
        handles = [comm.barrier(async_op=True) for comm in comms]
        if rank == 0:
            with raises(alcoll.CollectiveTimeout):
                handles[-1].wait(0.01)
            post("submitted")
        for handle in handles:
            handle.wait()

    ranks.run(2, main, TRACE)
    barriers = [span for span in timeline()[0] if span["name"] == "barrier"]
    assert len({span["tid"] for span in barriers}) == 3


def test_it_is_valid_and_shows_the_error_after_a_rank_is_killed(ranks):
    def main(rank):
        alcoll.barrier()
        if rank == 1:
            time.sleep(1.05)  # the file is written each second
        alcoll.broadcast(1.0)
        if rank == 1:
            kill()
        with loses(1):
            alcoll.allreduce(1.0)
        post(f"seen{rank}")
        wait_for("seen0", "seen2")
        # The error alone has to get the file written.
        os.kill(os.getpid(), signal.SIGKILL)

    ranks.run(3, main, TRACE, statuses=dict.fromkeys(range(3), KILLED))
    spans = timeline()
    assert names(spans[1]) == ["barrier", "broadcast"]
    for rank in (0, 2):
        assert names(spans[rank]) == ["barrier", "broadcast", "allreduce"]
        assert "rank 1 died" in spans[rank][-1]["args"]["error"]


def test_a_new_job_replaces_the_file(ranks):
    def main(rank):
        check_world()

    post("trace.json", "not a trace\n" * 1000)
    for size in (3, 2):
        ranks.run(size, main, TRACE)
        found = {rank: names(spans) for rank, spans in timeline().items()}
        assert found == {rank: ["allreduce"] for rank in range(size)}


def test_a_full_disk_ends_the_trace_and_not_the_job(ranks):
    def main(rank):
        for _ in range(1000):
            check_world()

    for output in ranks.run(2, main, {"ALCOLL_TRACE": "/dev/full"}):
        assert output.count("stops tracing") == 1
