"""Named calls when ranks die, leave, are interrupted or stop, and when alcoll checks nothing."""

import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from faults.job import KILLED
from faults.rank import kill, raises
from launch.steps import post, wait_for

import alcoll


def negotiator(**options):
    from alcoll.horovod import _job
    from alcoll.horovod.common import basics

    basics.init(**options)
    return _job.member(0).negotiator


def ones(name):
    from alcoll.horovod._requests import NUMPY, Request

    return Request("allreduce", [np.ones(1)], NUMPY, name, op="sum")


def test_a_lost_rank_fails_every_pending_call(ranks):
    def main(rank):
        names = negotiator()
        requests = [ones(f"{rank} {index}") for index in range(3)]
        for request in requests:
            names.submit(request)
        if rank == 2:
            time.sleep(0.1)
            kill()
        for request in requests:
            with raises(alcoll.PeerError, "rank 2"):
                names.wait(request)
        with raises(alcoll.PeerError):
            names.call(ones(None))
        alcoll.regroup()
        assert negotiator().call(ones(None))[0] == 2

    ranks.run(3, main, statuses={2: KILLED})


def test_a_call_that_nobody_waits_for_is_made_before_the_exit(ranks):
    def main(rank):
        names = negotiator()
        if rank == 0:
            names.submit(ones("last"))
        else:
            time.sleep(0.3)
            assert names.call(ones("last"))[0] == 2

    ranks.run(2, main)


def test_a_failing_rank_does_not_wait_for_its_calls(ranks):
    def main(rank):
        names = negotiator()
        if rank == 0:
            names.submit(ones("never"))
            time.sleep(0.1)
            sys.exit(3)
        with raises(alcoll.PeerError):
            alcoll.barrier()

    ranks.run(2, main, statuses={0: 3})


def test_ctrl_c_while_the_names_differ(ranks):
    def main(rank):
        names = negotiator()
        if rank == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with raises(alcoll.Error if rank else KeyboardInterrupt):
            names.call(ones(f"of {rank}"))

    ranks.run(2, main)


def test_a_call_from_a_signal_handler_or_a_forked_child_raises(ranks):
    def main(rank):
        names = negotiator()

        def handler(*_):
            with raises(alcoll.Error, "signal handler"):
                names.call(ones("handler"))
            if (child := os.fork()) == 0:
                with raises(alcoll.Error):
                    negotiator().call(ones("child"))
                os._exit(7)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
            post("handled")

        if rank == 0:
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.5)
        else:
            wait_for("handled")
        assert names.call(ones("main"))[0] == 2

    ranks.run(2, main)


def test_names_that_never_come_time_out(ranks):
    def main(rank):
        names = negotiator()
        threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
        with raises(alcoll.CollectiveTimeout, "'of 0'", "'of 1'"):
            names.call(ones(f"of {rank}"))

    outputs = ranks.run(2, main, {"ALCOLL_TIMEOUT": "3", "ALCOLL_WARN_AFTER": "1"})
    assert outputs[0].count("warning: ranks wait for calls that others have not made") == 1


def test_a_deadlock_with_another_communicator_is_named(ranks):
    def main(rank):
        names = negotiator()
        with raises(alcoll.DeadlockError, "'loss'", "barrier"):
            if rank:
                alcoll.barrier()
            else:
                # The thread makes the call, and this one only waits for it.
                names.submit(request := ones("loss"))
                time.sleep(0.1)
                names.wait(request)

    ranks.run(2, main)


@pytest.mark.shm_only("it sets its own backend")
def test_without_alcolls_check_every_call_is_negotiated(ranks):
    def main(rank):
        from alcoll.horovod import _job
        from alcoll.horovod._requests import NUMPY

        names, requests = negotiator(), [ones("a"), ones("b")]
        requests[1].tensors[0] *= 10
        for request in requests[:: 1 if rank else -1]:
            names.submit(request)
            time.sleep(0.05)
        assert [names.wait(request)[0] for request in requests] == [2, 20]
        with raises(alcoll.BackendError, "ALCOLL_CHECK"):
            _job.join(NUMPY)

    ranks.backend = "tcp"
    ranks.run(2, main, {"ALCOLL_CHECK": "off"})
