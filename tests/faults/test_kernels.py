"""Calls inside a framework's graph, which run with no GIL and behind Python's back."""

import atexit
import multiprocessing
import os
import sys
import threading
import time

import pytest
from faults.kernel import traced
from faults.rank import blocked, check_world, entering, raises
from launch.steps import post, state, wait_for

import alcoll
import alcoll._native as native

pytestmark = pytest.mark.timeout(120)


def test_an_exchange_of_an_empty_nesting(ranks):
    def main(rank):
        if rank == 0:
            assert (error := traced("allgather", "[]")()) is None, error
        else:
            assert alcoll.allgather([]) == []
        check_world()

    ranks.run(2, main)


def test_forked_workers_run_kernels_only_in_a_job_of_their_own(ranks):
    def main(_):
        def work(rank):
            assert "forked" in barrier()
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            alcoll.init()
            assert (error := barrier()) is None, error
            check_world()

        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        barrier = traced("barrier")
        context = multiprocessing.get_context("fork")
        workers = [context.Process(target=work, args=[rank]) for rank in range(2)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        assert [worker.exitcode for worker in workers] == [0, 0]
        assert barrier() is None

    ranks.run(1, main)


def test_shutdown_ends_a_blocked_kernel(ranks):
    def main(rank):
        barrier, errors = traced("barrier"), []
        if rank == 1:
            return wait_for("ended")
        thread = threading.Thread(target=lambda: (entering(0), errors.append(barrier())))
        thread.start()
        blocked(0)
        alcoll.shutdown()
        thread.join()
        assert "shutdown" in errors[0], errors
        post("ended")

    ranks.run(2, main)


def test_an_interrupted_wait_for_a_graph_pairs_no_wrong_calls(ranks):
    def main(rank):
        def interrupted():
            raise KeyboardInterrupt

        pending = traced("barrier")
        check_world()
        if rank == 0:
            native.before_eager(interrupted)
            with raises(KeyboardInterrupt):
                alcoll.barrier()
            # It came first in the program, so it must not meet the peer's second call.
            assert "interrupted" in (pending() or "")
            os._exit(0)
        assert (pending() or "").startswith("alcoll.PeerError")
        with raises(alcoll.PeerError):
            alcoll.barrier()

    ranks.run(2, main)


@pytest.mark.shm_only("only shm shows a rank that has left and still runs")
def test_a_rank_whose_kernel_lost_a_peer_outlives_it(ranks):
    def main(rank):
        def dawdle():
            wait_for("raised")
            time.sleep(0.3)  # far longer than the peer needs to exit
            with open("raised") as file:
                post("peer", state(file.read()))

        barrier = traced("barrier")
        assert barrier() is None
        if rank == 0:
            # alcoll's handler, and then the rest of a slow exit.
            atexit._run_exitfuncs()
            dawdle()
            sys.exit()
        assert barrier().startswith("alcoll.PeerError")
        post("raised", os.getpid())

    ranks.run(2, main)
    assert ranks.jobs.posted("peer") not in "ZX"


def test_a_forked_child_cannot_abort_its_parents_group(ranks):
    def main(_):
        world = alcoll.world()
        if os.fork() == 0:
            native.Groups.abort(world)
            os._exit(0)
        assert os.wait()[1] == 0
        check_world()
        check_world()

    ranks.run(2, main)
