"""Work that a rank leaves behind is finished, or else the job does not end with status 0."""

import atexit
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from faults.job import slow
from faults.rank import (
    blocked,
    check_world,
    entering,
    gone,
    kill,
    loses,
    mark,
    raises,
    since,
    stop,
    until,
)
from harness.toolchains import ROOT
from launch.steps import post, wait_for
from oneccl.rank import written

import alcoll

pytestmark = pytest.mark.timeout(60)

# More than a ring holds, and more than a rank takes in unasked.
LARGE, HUGE = 16 << 20, 80 << 20


@pytest.mark.parametrize("fate", ["dropped", "kept", "held by a thread", "polled", "shut down"])
def test_a_failure_that_nobody_waited_for_fails_the_process(ranks, fate):
    def main(rank):
        if rank == 0:
            handle = sys.kept = alcoll.allreduce(bytearray(1), async_op=True)
            while fate == "polled" and not handle.done():
                pass
            if fate == "held by a thread":
                sleep = lambda kept: time.sleep(60)  # noqa: E731
                threading.Thread(target=sleep, args=[handle], daemon=True).start()
            if fate != "kept":
                del handle, sys.kept
        else:
            with raises(alcoll.MismatchError):
                alcoll.allreduce(bytearray(2), async_op=True).wait()
        for _ in range(3):
            check_world()
        if fate == "shut down":
            alcoll.shutdown()

    unseen, waited = ranks.run(2, main, statuses={0: 1})
    assert (unseen.count("ranks disagree"), unseen.count("status 1"), waited) == (1, 1, "")


def test_the_programs_own_failing_status_stands(ranks):
    def main(rank):
        alcoll.allreduce(bytearray(1 + rank), async_op=True)
        check_world()
        sys.exit(7 * rank)

    ranks.run(2, main, statuses={0: 1, 1: 7})


@pytest.mark.parametrize("knows", [False, True])
def test_a_lost_peer_that_the_program_has_handled_is_no_lost_work(ranks, knows):
    def main(rank):
        alcoll.barrier()
        if rank == 1:
            wait_for("made")
            entering(1)
            kill()
        alcoll.allreduce(1, async_op=True)
        post("made")
        gone(1)
        if knows:
            with raises(alcoll.PeerError):
                alcoll.barrier()

    ranks.run(2, main, statuses={0: int(not knows), 1: -9})


@pytest.mark.parametrize("call", ["send", *slow("broadcast_", "shutdown")])
def test_a_late_peer_still_gets_what_it_is_owed(ranks, call):
    def main(rank):
        x = np.full(LARGE, 7 * rank, np.uint8)
        alcoll.barrier()
        if rank == 1:
            if call == "broadcast_":
                alcoll.broadcast_(x, 1, async_op=True)
            else:
                alcoll.send(x, 0, async_op=True)
            with raises(SystemExit):
                sys.exit(2)
            mark("exit")
            if call == "shutdown":
                alcoll.shutdown()
            raise SystemExit(0)
        wait_for("exit")
        time.sleep(1.5)
        alcoll.broadcast_(x, 1) if call == "broadcast_" else alcoll.recv(x, 1)
        assert (x == 7).all()

    assert ranks.run(2, main) == ["", ""]


def test_a_rank_that_waits_at_exit_holds_up_no_other_communicator(ranks):
    def main(rank):
        other = alcoll.world().dup()
        if rank == 1:
            alcoll.allreduce(2, async_op=True)
            return
        with loses(1, event=None):
            other.barrier()
        assert alcoll.allreduce(1) == 3

    assert ranks.run(2, main) == ["", ""]


@pytest.mark.parametrize(
    ("ending", "status"), [("listens", 0), ("raises", 1), ("exits", 3), ("times out", 1)]
)
def test_other_work_that_stands_still_at_exit_is_given_up(ranks, ending, status):
    def main(rank):
        alcoll.barrier()
        if rank == 1:
            entering(1)
            sys.listener = alcoll.recv(bytearray(1), 0, async_op=True)
            if ending != "listens":
                alcoll.send(bytearray(LARGE), 0, async_op=True)
            mark("exit")
            if ending == "times out":
                alcoll.init(timeout=1.5)
            assert ending != "raises"
            sys.exit(3 if ending == "exits" else 0)
        gone(1)
        assert 1 <= since("exit") < 5
        with loses(1, event=None) if ending != "times out" else raises(alcoll.CollectiveTimeout):
            alcoll.barrier()

    output = ranks.run(2, main, statuses={1: status})[1]
    assert ("never waited for a call of send" in output) == (ending != "listens"), output


def test_ctrl_c_in_the_wait_at_exit_fails_the_process(ranks):
    def main(rank):
        alcoll.barrier()
        if rank == 1:
            sys.kept = alcoll.send(bytearray(LARGE), 0, async_op=True)
            # It runs just before alcoll's handler.
            return atexit.register(entering, 1)
        pid = blocked(1)
        time.sleep(0.3)
        os.kill(pid, signal.SIGINT)
        gone(1)
        with raises(alcoll.PeerError):
            alcoll.recv(bytearray(LARGE), 1)

    assert "KeyboardInterrupt" in ranks.run(2, main, statuses={1: 1})[1]


@pytest.mark.parametrize(("why", "status"), [("a wait has timed out", 0), ("an exception", 1)])
def test_a_shutdown_does_not_wait_when_the_program_has_given_up(ranks, why, status):
    def main(rank):
        alcoll.barrier()
        if rank == 0:
            return wait_for("left")
        handle = alcoll.allreduce(1, async_op=True)
        try:
            assert why != "an exception"
            with raises(alcoll.CollectiveTimeout):
                handle.wait(0)
        finally:
            alcoll.shutdown()
            post("left")

    ranks.run(2, main, statuses={1: status})


@pytest.mark.parametrize("how", ["exit", "close", "taken in"])
def test_a_message_that_nobody_receives_fails_the_receiver(ranks, how):
    def main(rank):
        comm = alcoll.world().dup()
        if rank == 1:
            comm.send(np.ones(3, np.int16), 0, tag=5)
            comm.send(b"a", 0)
        elif how == "taken in":
            comm.recv(bytearray(1), 1)
        alcoll.barrier()
        if how == "close":
            comm.close()
        sys.kept = comm

    receiver, sender = ranks.run(2, main, statuses={0: 1})
    assert (receiver.count("left without receiving a message from rank 1"), sender) == (1, "")
    assert how != "taken in" or "tag 5: send(int16[3])" in receiver


@pytest.mark.slow
def test_ranks_that_leave_huge_messages_for_each_other_do_not_hang(ranks):
    def main(rank):
        alcoll.barrier()
        alcoll.send(bytearray(HUGE), 1 - rank, async_op=True)

    job = ranks.start(2, main)
    assert 1 in [process.wait(30) for process in job.processes]
    assert "without receiving" in job.log(0).read_text() + job.log(1).read_text()


def test_ctrl_c_says_whether_data_may_have_changed(ranks):
    def main(rank):
        for name in ("allreduce_", "allreduce"):
            with alcoll.world().dup() as comm:
                if rank == 1:
                    os.kill(blocked(name), signal.SIGINT)
                    wait_for(f"{name}-over")
                    continue
                notes = None
                try:
                    entering(name)
                    getattr(comm, name)(bytearray(4))
                except KeyboardInterrupt as error:
                    notes = "".join(getattr(error, "__notes__", []))
                assert ("may have been changed" in notes) == (name == "allreduce_"), notes
                post(f"{name}-over")

    ranks.run(2, main)


def test_an_error_says_whether_data_was_changed(ranks):
    def main(rank):
        x = np.ones(LARGE, np.float32)
        absent, midway = alcoll.world().dup(), alcoll.world().dup()
        if rank == 1:
            absent.close()
            # Its first step is posted as it is stopped, so the peer gets past the comparison.
            entering(1)
            midway.allreduce_(x)
        with raises(alcoll.PeerError, "No data was changed."):
            absent.allreduce_(x)
        assert (x == 1).all()
        pid = blocked(1)
        stop(pid)
        handle = midway.allreduce_(x, async_op=True)
        # On tcp nothing is folded until the peer has sent its part.
        until(lambda: (x[: 1 << 20] != 1).any() or written() > 1 << 20)
        kill(pid)
        with raises(alcoll.PeerError, "Data may have been changed in part"):
            handle.wait()

    ranks.run(2, main, statuses={1: -9})


def test_the_manuals_loop_keeps_its_last_good_checkpoint(ranks):
    def main(rank):
        weights = np.ones(4)

        def train_one_epoch():
            if weights[0] == 4 and rank == 1:
                kill()
            # What a call that fails midway may leave behind.
            good, weights[:] = weights.copy(), np.nan
            weights[:] = alcoll.allreduce(good)

        names = {"os": os, "alcoll": alcoll, "epochs": 5, "train_one_epoch": train_one_epoch}
        with raises(alcoll.PeerError):
            exec(example, names | {"save": weights.tofile})
        assert (np.fromfile("checkpoint") == 4).all() and np.isnan(np.fromfile("suspect-0")).all()

    section = (ROOT / "docs/errors.md").read_text().partition("## After a failure")[2]
    example = section.partition("```python")[2].partition("```")[0]
    ranks.run(2, main, statuses={1: -9})
