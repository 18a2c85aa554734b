"""oneCCL can give up nothing and notices little. Faults must still be alcoll's errors."""

import os
import signal
import threading

import numpy as np
import pytest
from faults.job import KILLED
from faults.rank import entering, gone, kill, loses, mark, raises, read, since, until
from harness.installed import need_plugins
from harness.toolchains import on_sycl
from launch.steps import post, state, wait_for
from oneccl.rank import LARGE, check_oneccl, in_a_transfer, sum_for_ever, tensor, values_of

import alcoll

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]


@pytest.fixture(params=["host", "usm"])
def memory(request):
    if request.param == "host":
        return {}
    need_plugins("sycl")
    return {"MEMORY": "usm"} | on_sycl()


def freeze_in_a_transfer(name):
    def freeze():
        post(name, os.getpid())
        os.kill(os.getpid(), signal.SIGSTOP)

    in_a_transfer(freeze)


def frozen(name):
    pid = int(read(name))
    until(lambda: state(pid) == "T")
    return pid


def start_afresh(name):
    post(f"{name}-over{alcoll.rank()}")
    wait_for(f"{name}-over0", f"{name}-over1")
    alcoll.shutdown()
    alcoll.init(timeout=30)
    check_oneccl()


def test_mismatch_timeout_and_ctrl_c_and_a_new_start_after_each(ranks, memory):
    def main(rank):
        check_oneccl()
        x = tensor(np.ones(5 + rank, np.float32))
        with raises(alcoll.MismatchError, "float32[5]", "float32[6]"):
            alcoll.allreduce_(x)
        assert (values_of(x) == 1).all()
        check_oneccl()

        if rank == 0:
            alcoll.init(timeout=0.3)
            with raises(alcoll.CollectiveTimeout, "rank 1"):
                alcoll.allreduce(x)
            post("late")
        wait_for("late")
        start_afresh("absent")

        if rank == 0:
            alcoll.init(timeout=1)
            with raises(alcoll.CollectiveTimeout):
                sum_for_ever(alcoll)
            os.kill(frozen("slow"), signal.SIGCONT)
        else:
            freeze_in_a_transfer("slow")
            with raises(alcoll.Error, "rank 0"):
                sum_for_ever(alcoll)
        start_afresh("slow")

        def interrupt():
            frozen("stuck")
            mark("fault")
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        if rank == 0:
            threading.Thread(target=interrupt).start()
            with raises(KeyboardInterrupt):
                sum_for_ever(alcoll)
            assert since("fault") < 1
            os.kill(frozen("stuck"), signal.SIGCONT)
        else:
            freeze_in_a_transfer("stuck")
            with loses(0, "interrupted", event=None):
                sum_for_ever(alcoll)
        start_afresh("stuck")

    ranks.run(2, main, memory, timeout=60)


def test_a_rank_is_killed_between_calls_and_the_others_go_on(ranks, memory):
    def main(rank):
        check_oneccl()
        pair = alcoll.world().split(0 if rank else None)
        post(f"split{rank}")
        if rank == 0:
            wait_for("split1", "split2")
            kill()
        with loses(0, "died"):
            sum_for_ever(alcoll)
        check_oneccl(pair)
        check_oneccl(pair.dup())

    ranks.run(3, main, memory, statuses={0: KILLED}, timeout=60)


def test_a_rank_is_killed_in_a_transfer_and_the_others_hear_if_oneccl_has_stopped(ranks, memory):
    def main(rank):
        check_oneccl()
        pair = alcoll.world().split(0 if rank else None)
        if rank == 0:
            in_a_transfer(kill)
        with loses(0, "died"):
            sum_for_ever(alcoll)
        peer, sent = 1 - pair.rank(), np.arange(1 << 16)
        assert np.array_equal(pair.sendrecv(sent, peer, np.empty_like(sent), peer), sent)
        # Whether oneCCL's worker has seen the error depends on what it had under way.
        try:
            check_oneccl(pair)
        except (alcoll.BackendError, alcoll.PeerError) as error:
            assert "cannot start again in this process" in str(error), error

    ranks.run(3, main, memory, statuses={0: KILLED}, timeout=60)


def test_a_rank_is_killed_before_its_message_is_whole(ranks, memory):
    def main(rank):
        x = tensor(np.ones(4 * LARGE, np.float32))
        sender = alcoll.broadcast_object(os.getpid())

        def watch():
            until(lambda: x[0] and not x[-1])
            kill(sender)

        if rank == 1 and isinstance(x, np.ndarray):
            threading.Thread(target=watch).start()
        elif rank == 1:
            in_a_transfer(lambda: kill(sender))
        with loses(0, "died"):
            while True:
                if rank == 1 and isinstance(x, np.ndarray):
                    x[0] = x[-1] = 0
                alcoll.recv(x, 0) if rank else alcoll.send(x, 1)

    ranks.run(2, main, memory, statuses={0: KILLED}, timeout=60)


@pytest.mark.parametrize("victim", [0, 1], ids=["that_serves_the_store", "another"])
def test_a_rank_is_killed_while_oneccl_starts(ranks, victim):
    def main(rank):
        def watch():
            # oneCCL loads libfabric's providers once all ranks have met.
            until(lambda: "libtcp-fi" in read("/proc/self/maps"))
            kill()

        if rank == victim:
            threading.Thread(target=watch).start()
        with loses(victim):
            while True:
                alcoll.barrier()
        raise SystemExit(7)

    ranks.run(2, main, statuses={victim: KILLED, 1 - victim: 7})


def test_a_communicator_is_closed_after_the_rank_that_made_it_has_left(ranks):
    def main(rank):
        comms = [alcoll.world().dup() for _ in range(2)]
        entering(rank)
        if rank == 1:
            gone(0)
            threads = len(os.listdir("/proc/self/task"))
            for comm in comms:
                comm.close()
            # Each had a thread for its store.
            until(lambda: len(os.listdir("/proc/self/task")) <= threads - len(comms))

    assert ranks.run(2, main) == ["", ""]


def test_a_short_send_to_a_dead_rank_fails(ranks):
    def main(rank):
        alcoll.barrier()
        entering(rank)
        if rank == 0:
            wait_for("entering-1")
            kill()
        gone(0)
        with loses(0, "died"):
            alcoll.send(b"short", 0)

    ranks.run(2, main, statuses={0: KILLED})


def test_many_unreceived_messages_hold_up_no_collective(ranks):
    def main(rank):
        comm = alcoll.world().dup()
        if rank == 0:
            for number in range(100):
                comm.send(np.full(500, number), 1)
            post("sent")
        wait_for("sent")
        check_oneccl()
        for number in range(100 * rank):
            assert (comm.recv(np.empty(500, int), 0) == number).all()

    ranks.run(2, main)


def test_a_send_that_has_ended_needs_no_more_of_its_sender(ranks):
    def main(rank):
        for count in (500, 4097, 1 << 16, LARGE + 1):
            x = np.arange(count)
            if rank == 0:
                alcoll.send(x, 1)
            else:
                assert np.array_equal(alcoll.recv(np.empty_like(x), 0), x)
                post(f"arrived{count}")
            wait_for(f"arrived{count}")

    ranks.run(2, main)


def test_a_message_that_nobody_receives_fails_the_receiver(ranks):
    def main(rank):
        alcoll.barrier()
        if rank == 1:
            alcoll.send(np.ones(3, np.int16), 0, tag=5)
        alcoll.barrier()

    receiver, _ = ranks.run(2, main, statuses={0: 1})
    assert "without receiving a message from rank 1 with tag 5: send(int16[3])" in receiver


def test_unreceived_messages_stay_within_the_budget(ranks):
    def main(rank):
        alcoll.init(timeout=3)
        x, sent = np.ones(32 << 10, np.uint8), 0
        with raises(alcoll.Error):
            while rank == 0 and sent < 100 << 20:
                alcoll.send(x, 1)
                sent += x.nbytes
            alcoll.barrier()
        assert rank or 63 << 20 <= sent <= 66 << 20, sent
        raise SystemExit(7)

    ranks.run(2, main, statuses={0: 7, 1: 7})


def test_signals_do_not_disturb_the_making_of_communicators(ranks):
    def main(rank):
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
        for _ in range(20):
            comm = alcoll.world().dup()
            assert comm.allreduce(np.ones(1 << 15, int))[-1] == 2
            comm.close()
        signal.setitimer(signal.ITIMER_REAL, 0)

    ranks.run(2, main, timeout=60)


def test_a_rank_is_killed_in_a_dup_and_a_later_one_ends_soon(ranks):
    def main(rank):
        pair = alcoll.world().split(0 if rank else None)
        post(f"split{rank}")
        if rank == 0:
            wait_for("split1", "split2")
            threading.Timer(0.31, kill).start()
        with raises(alcoll.Error):
            while True:
                alcoll.world().dup().close()
        # It depends on the moment whether oneCCL is left waiting, or has stopped.
        try:
            check_oneccl(pair.dup())
        except (alcoll.BackendError, alcoll.PeerError) as error:
            assert "Restart the job" in str(error), error

    ranks.run(3, main, statuses={0: KILLED}, timeout=60)
