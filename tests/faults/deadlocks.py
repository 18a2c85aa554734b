"""Programs whose ranks are blocked on each other, and programs that only look like that.

Each runs as a job of its own, so that many can wait side by side.
"""

import _thread
import contextlib
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from faults.rank import check_world, raises

import alcoll

# Longer than a deadlock takes to be named.
LATE = 7
# More than a rank buffers of messages that it has not asked for.
HUGE = 65 << 20


def finish_all(jobs, timeout=40):
    failures = []
    for name, job in jobs.items():
        try:
            outputs = job.finish(timeout=timeout)
            # A thread's exception leaves the status at 0.
            assert not any("Traceback" in output for output in outputs), outputs
        except AssertionError as failure:
            failures.append(f"{name}: {failure}")
    assert not failures, "\n".join(failures)


@contextlib.contextmanager
def deadlocks(*fragments):
    started = time.monotonic()
    with raises(alcoll.DeadlockError, "deadlock: ", *fragments):
        yield
    assert time.monotonic() - started < 10


def in_opposite_orders(rank, other):
    for comm in [alcoll.world(), other][:: -1 if rank else 1]:
        comm.barrier()


# Deadlocks


def opposite_orders(rank):
    first, second = alcoll.world().dup(), alcoll.world().dup()
    lines = [
        "deadlock: ranks 0-2 wait for each other\n",
        '  ranks 0, 2: allreduce(uint8[8], op=sum), call 1 of communicator "world/dup1", '
        "waits for rank 1\n",
        '  rank 1:     allreduce(uint8[8], op=sum), call 1 of communicator "world/dup2", '
        "waits for ranks 0, 2\n",
        "Every rank must make its blocking calls in the same order",
    ]
    with deadlocks("".join(lines), "No data was changed."):
        (second if rank == 1 else first).allreduce(bytearray(8))
    # A rank may learn only in its next call that the communicator of its peers has failed.
    for comm in (first, second):
        earlier = "failed earlier: " * ((comm is second) == (rank == 1))
        with raises(alcoll.CollectiveTimeout, f"{earlier}deadlock"):
            comm.barrier()
    check_world()
    alcoll.shutdown()
    alcoll.init()
    check_world()


def recv_against_recv(rank):
    # Neither a message that was received nor one with another tag is the awaited one.
    for tag in (0, 1):
        alcoll.send(bytearray(4), 1 - rank, tag=tag)
    alcoll.recv(bytearray(4), 1 - rank)
    with deadlocks("rank 0: recv(uint8[4], src=1", "rank 1: recv(uint8[4], src=0", "sendrecv"):
        alcoll.recv(bytearray(4), 1 - rank)


def a_recv_from_itself(rank):
    with deadlocks("rank 0 waits for itself"):
        alcoll.recv(bytearray(4), 0)


def a_cycle_of_pairs(rank):
    pairs = [alcoll.world().split(None if rank == out else 0) for out in range(3)]
    with deadlocks("ranks 0-2 wait", *[f"waits for rank {other}" for other in range(3)]):
        pairs[(rank + 1) % 3].barrier()


def a_large_send_against_a_barrier(rank):
    alcoll.barrier()
    with deadlocks(f"rank 0: send(uint8[{HUGE}], dst=1", "rank 1: barrier()", "64 MiB"):
        alcoll.barrier() if rank else alcoll.send(bytes(HUGE), 1)


def many_sends_against_a_barrier(rank):
    alcoll.barrier()
    with deadlocks("rank 0: send(", "rank 1: barrier()"):
        for _ in range(100):
            alcoll.barrier() if rank else alcoll.send(bytes(1 << 20), 1)


def recv_against_a_collective(rank):
    alcoll.barrier()
    with deadlocks("ranks 0, 2: allgather_object()", "recv(uint8[1], src=2"):
        alcoll.recv(bytearray(1), 2) if rank == 1 else alcoll.allgather_object(rank)


def a_cycle_beside_others(rank):
    """Rank 2 waits behind it on another communicator, rank 3 computes, and rank 4 has left."""
    other = alcoll.world().dup()
    if rank < 3:
        with deadlocks("ranks 0-2 wait", "rank 2: recv(uint8[2], src=0"):
            other.recv(bytearray(2), 0) if rank == 2 else alcoll.recv(bytearray(1), 1 - rank)
    elif rank == 3:
        time.sleep(LATE)
        with deadlocks("ranks 0-2 wait"):
            alcoll.recv(bytearray(1), 0)


def waits_on_handles(rank):
    comms = [alcoll.world().dup(), alcoll.world().dup()]
    handles = [comms[rank].allreduce(1.0, async_op=True) for _ in range(3)]
    with deadlocks('call 1 of communicator "world/dup1"', 'call 1 of communicator "world/dup2"'):
        handles[-1].wait()


def a_split_against_a_dup(rank):
    other = alcoll.world().dup()
    with deadlocks("rank 0: split(", "rank 1: dup()"):
        other.dup() if rank else alcoll.world().split(0)


def the_wait_at_exit(rank):
    """Rank 0 has left the world by the time it is blocked."""
    other = alcoll.world().dup()
    if rank == 0:
        handle = other.barrier(async_op=True)
        alcoll.shutdown()
        with deadlocks("rank 0: barrier()"):
            handle.wait()
    else:
        with deadlocks("rank 0: barrier()", "rank 1: recv("):
            other.recv(bytearray(1), 0)


def two_blocked_threads(rank):
    """The main thread only joins them."""
    comms = [alcoll.world().dup() for _ in range(4)]
    raised = []

    def call(comm):
        with deadlocks(*[f'"world/dup{number}"' for number in (1, 2, 3, 4)]):
            comm.barrier()
        raised.append(comm)

    threads = [threading.Thread(target=call, args=[comm]) for comm in comms[rank::2]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(raised) == 2


def beside_threads_that_only_serve(rank):
    other = alcoll.world().dup()
    pool, queue = ThreadPoolExecutor(), multiprocessing.Queue()
    pool.submit(int).result()
    queue.put(None)
    assert threading.active_count() == 3
    with deadlocks():
        in_opposite_orders(rank, other)


def once_a_thread_has_ended(rank):
    other = alcoll.world().dup()
    threading.Timer(3, int).start()
    with deadlocks():
        in_opposite_orders(rank, other)


def without_comparisons(rank):
    os.environ["ALCOLL_CHECK"] = "off"
    other = alcoll.world().dup()
    with deadlocks("rank 0: allreduce(", "rank 1: barrier("):
        other.barrier() if rank else alcoll.allreduce(bytearray(1 << 20))


def before_and_after_a_regroup(rank):
    for _ in range(2):
        other = alcoll.world().dup()
        with deadlocks():
            in_opposite_orders(rank, other)
        assert alcoll.regroup().lost == []
    check_world()


DEADLOCKS = {
    opposite_orders: 3,
    recv_against_recv: 2,
    a_recv_from_itself: 1,
    a_cycle_of_pairs: 3,
    a_large_send_against_a_barrier: 2,
    many_sends_against_a_barrier: 2,
    recv_against_a_collective: 3,
    a_cycle_beside_others: 5,
    waits_on_handles: 2,
    a_split_against_a_dup: 2,
    the_wait_at_exit: 2,
    two_blocked_threads: 2,
    beside_threads_that_only_serve: 2,
    once_a_thread_has_ended: 2,
    without_comparisons: 2,
    before_and_after_a_regroup: 2,
}


# No deadlocks


def a_chain_behind_a_late_rank(rank):
    other = alcoll.world().dup()
    if rank == 0:
        time.sleep(LATE)
    elif rank < 3:
        other.recv(bytearray(1), rank - 1)
    if rank < 2:
        other.send(bytes(1), rank + 1)
    alcoll.barrier()


def a_call_in_flight(rank):
    other = alcoll.world().dup()
    if rank == 0:
        handle = other.barrier(async_op=True)
        time.sleep(LATE)
        alcoll.barrier()
        handle.wait()
    else:
        alcoll.barrier()
        other.barrier()


def a_wait_with_a_timeout(rank):
    other = alcoll.world().dup()
    if rank == 0:
        handle = other.barrier(async_op=True)
        with raises(alcoll.CollectiveTimeout, "The call goes on"):
            handle.wait(LATE)
        alcoll.barrier()
        handle.wait()
    else:
        alcoll.barrier()
        other.barrier()


def helped_by(rank, start):
    """Rank 0 has `start` arrange for its barrier on the world."""
    other = alcoll.world().dup()
    start() if rank == 0 else alcoll.barrier()
    other.barrier()


def a_timer_makes_the_call(rank):
    helped_by(rank, threading.Timer(LATE, alcoll.barrier).start)


def late_barrier():
    time.sleep(LATE)
    alcoll.barrier()


def a_bare_thread_makes_the_call(rank):
    helped_by(rank, lambda: _thread.start_new_thread(late_barrier, ()))


def a_pool_makes_the_call(rank):
    helped_by(rank, lambda: ThreadPoolExecutor().submit(late_barrier))


def an_alarm_makes_the_call(rank):
    signal.signal(signal.SIGALRM, lambda *_: alcoll.barrier())
    helped_by(rank, lambda: signal.alarm(LATE))


def a_join_with_a_timeout(rank):
    other = alcoll.world().dup()
    if rank == 0:
        thread = threading.Thread(target=other.barrier)
        thread.start()
        thread.join(LATE)
        alcoll.barrier()
    else:
        alcoll.barrier()
        other.barrier()


def a_blocked_thread_will_go_on(rank):
    """Its message comes from a third rank, which is late."""
    other = alcoll.world().split(None if rank == 2 else 0)

    def relay():
        alcoll.recv(bytearray(1), 2)
        alcoll.send(bytes(1), 1)

    if rank == 0:
        threading.Thread(target=relay).start()
    elif rank == 1:
        alcoll.recv(bytearray(1), 0)
    else:
        time.sleep(LATE)
        return alcoll.send(bytes(1), 0)
    other.barrier()


def a_stopped_rank_with_an_old_report(rank):
    """Rank 0 is stopped in its wait, and has a signal pending that will end it."""
    other, pids = alcoll.world().dup(), alcoll.allgather_object(os.getpid())
    if rank == 0:
        signal.signal(signal.SIGUSR1, signal.default_int_handler)
        handle = alcoll.recv(bytearray(1), 1, async_op=True)
        with raises(KeyboardInterrupt):
            handle.wait()
        other.send(bytes(1), 1)
        handle.wait()
    elif rank == 1:
        other.recv(bytearray(1), 0)
        alcoll.send(bytes(1), 0)
    else:
        time.sleep(3)
        os.kill(pids[0], signal.SIGSTOP)
        time.sleep(LATE - 3)
        os.kill(pids[0], signal.SIGUSR1)
        os.kill(pids[0], signal.SIGCONT)


def a_large_send_to_a_rank_that_will_receive(rank):
    alcoll.barrier()
    if rank == 0:
        alcoll.send(bytes(HUGE), 1)
    elif rank == 1:
        alcoll.recv(bytearray(1), 2)
        alcoll.recv(bytearray(HUGE), 0)
    else:
        time.sleep(LATE)
        alcoll.send(bytes(1), 1)


NO_DEADLOCKS = {
    a_chain_behind_a_late_rank: 4,
    a_call_in_flight: 2,
    a_wait_with_a_timeout: 2,
    a_timer_makes_the_call: 2,
    a_bare_thread_makes_the_call: 2,
    a_pool_makes_the_call: 2,
    an_alarm_makes_the_call: 2,
    a_join_with_a_timeout: 2,
    a_blocked_thread_will_go_on: 3,
    a_stopped_rank_with_an_old_report: 3,
    a_large_send_to_a_rank_that_will_receive: 3,
}
