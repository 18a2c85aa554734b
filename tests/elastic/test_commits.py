"""Ranks are lost at every point of a run. The others go on from one commit, and the right one."""

import gc
import itertools
import os
import random
import signal
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
from elastic.forks import agreed, die, job, meet, survivors
from faults.rank import raises
from launch.steps import post, wait_for

import alcoll
from alcoll import _native

STEPS = 2


def note(name, value):
    with open(name, "a") as file:
        file.write(f"{value}\n")


def noted(name):
    return [int(line) for line in Path(name).read_text().split()] if os.path.exists(name) else []


def counting(rank, steps, before=lambda: None):
    """A step has no collective, so that only the commit ties the ranks together."""
    state = alcoll.elastic.State(step=0, origin=rank, history=[])

    @alcoll.elastic.run
    def train(state):
        # Whoever has noted a commit did so before it died, and so before this world began.
        returned = max(noted("returned"), default=0)
        alcoll.barrier()
        assert returned <= state.step, f"commit {returned} is lost"
        assert state.history == list(range(state.step))
        assert len(set(alcoll.allgather_object((state.step, state.origin)))) == 1
        # A commit counts only if all its ranks had come to it.
        assert state.step == 0 or len(noted(f"reached{state.step}.{state.world}")) == state.size
        while state.step < steps:
            state.history.append(state.step)
            state.step += 1
            state.world, state.size = _native.epoch(), alcoll.size()
            note(f"reached{state.step}.{state.world}", rank)
            state.commit()
            note("returned", state.step)
        return state.history, state.origin

    alcoll.init()
    meet("started")
    before()
    return train(state)


def at_line(number, action, files=("_commits.py", "_run.py")):
    """Calls `action` before that line of those that this process runs in these files."""
    lines = itertools.count()

    def on_line(frame, event, _):
        if event == "line" and next(lines) == number:
            action()
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.endswith(files) else None)


@pytest.mark.parametrize(
    ("backend", "victim", "stride"), [("shm", 0, 7), ("shm", 0, 1), ("shm", 2, 1), ("tcp", 0, 1)]
)
def test_a_kill_at_every_line(ranks, backend, victim, stride):
    def rank_main(rank, line):
        return counting(rank, STEPS, lambda: rank == victim and at_line(line, die))

    def main(rank):
        for line in itertools.count(0, stride):
            results = job(3, rank_main, line, backend=backend)
            has_died = len(survivors(results)) == 2
            history, origin = agreed(results, [victim] * has_died)
            assert history == list(range(STEPS)) and origin in (0, victim == 0)
            if not has_died:
                break
        assert line > 100 and origin == 0

    ranks.run(1, main, timeout=280)


def after_call(number, action):
    """Calls `action` when that one of the protocol's collectives has ended here."""
    calls = itertools.count()

    def wrap(call):
        def wrapper(*arguments):
            result = call(*arguments)
            if next(calls) == number:
                action()
            return result

        return wrapper

    for name in ("allgather", "allreduce", "barrier", "broadcast_object"):
        setattr(_native, name, wrap(getattr(_native, name)))


def fail():
    raise alcoll.PeerError("the lost rank's part has reached only the others")


def test_a_loss_between_two_runs_leaves_all_ranks_in_the_same_one(ranks):
    """Rank 0 dies after a collective that ends on rank 1, and not on rank 2."""

    def rank_main(rank, call):
        state = alcoll.elastic.State(phases=[])
        state.register_reset_callbacks([alcoll.barrier])

        @alcoll.elastic.run
        def train(state, phase):
            assert set(alcoll.allgather_object(phase)) == {phase}
            if phase not in state.phases:
                state.phases.append(phase)
                state.commit()
            return phase

        alcoll.init()
        meet("started")
        after_call(call, [die, lambda: None, fail][rank])
        return [train(state, phase) for phase in "ab"], state.phases

    def main(rank):
        for call in itertools.count():
            results = job(3, rank_main, call)
            has_died = len(survivors(results)) == 2
            assert agreed(results, [0] * has_died) == (["a", "b"], ["a", "b"])
            if not has_died:
                break
        assert call > 10

    ranks.run(1, main, timeout=120)


@pytest.mark.parametrize("failing", [(1, 2), (1,), (2,)], ids=str)
def test_a_collective_that_ends_on_only_some_ranks(ranks, failing):
    """Rank 0 gets past it and dies, if need be after its commit has returned."""

    def rank_main(rank, call):
        def die_at_the_next_call():
            for name in ("allgather", "allreduce", "barrier", "broadcast_object"):
                setattr(_native, name, lambda *_: die())
            alcoll.barrier = alcoll.shutdown = die
            post("doomed")

        def fail_later():
            wait_for("doomed")
            fail()

        if rank == 0 or rank in failing:
            after_call(call, fail_later if rank else die_at_the_next_call)
        return counting(rank, STEPS)

    def main(rank):
        # Those of the sync, the commits and the end.
        for call in range(4 + 2 * STEPS + 2):
            history, origin = agreed(job(3, rank_main, call), [0])
            assert history == list(range(STEPS))
            assert origin == 0 or call < 3, "rank 0's state had reached a survivor"

    ranks.run(1, main, timeout=120)


@pytest.mark.parametrize(("backend", "rounds"), [("shm", 4), ("shm", 100), ("tcp", 100)])
def test_kills_that_follow_each_other(ranks, backend, rounds):
    """Most fall into the recovery from an earlier one."""

    def rank_main(rank, seed):
        chance = random.Random(seed)
        lines = dict(zip(chance.sample(range(6), 4), chance.sample(range(300), 4), strict=True))
        return counting(rank, 8, lambda: rank in lines and at_line(lines[rank], die))

    def main(rank):
        for seed in range(rounds):
            first, second = survivors(job(6, rank_main, seed, backend=backend))
            assert first == second and first[0] == list(range(8))

    ranks.run(1, main, timeout=280)


def test_ctrl_c_at_any_line_of_a_commit_leaves_a_whole_copy(ranks):
    def main(rank):
        import numpy as np

        def interrupt():
            raise KeyboardInterrupt

        state = alcoll.elastic.State(a=np.zeros(2), b=np.zeros(2), step=0)
        outcomes = set()
        for line in itertools.count():
            before = state.step
            state.a += 1
            state.b += 1
            state.step += 1
            at_line(line, interrupt, ("_commits.py", "_snapshot.py", "_nodes.py"))
            try:
                state.commit()
                break
            except KeyboardInterrupt:
                state.restore()
            finally:
                sys.settrace(None)
            assert {*state.a, *state.b} == {state.step}, (line, vars(state))
            outcomes.add(state.step - before)
        assert outcomes == {0, 1}

    ranks.run(1, main)


def test_what_passes_through_and_what_does_not(ranks):
    def own_error(rank):
        @alcoll.elastic.run
        def train(state):
            alcoll.barrier()
            if rank == 1:
                try:
                    fail()
                except alcoll.PeerError as error:
                    raise RuntimeError(f"my own, after {type(error).__name__}: {error}") from None
            return alcoll.allreduce(1)

        if rank != 1:
            return train(alcoll.elastic.State())
        with raises(RuntimeError, "my own"):
            train(alcoll.elastic.State())

    def mismatch(rank):
        with raises(alcoll.MismatchError, "commit", "the end of the function"):
            alcoll.elastic.run(lambda state: rank and state.commit())(alcoll.elastic.State())
        return _native.epoch()

    def deadlock(rank):
        with raises(alcoll.DeadlockError):
            alcoll.elastic.run(lambda _: alcoll.recv(bytearray(1), 1 - rank))(
                alcoll.elastic.State()
            )
        meet("named")
        return _native.epoch()

    def interrupted(rank):
        @alcoll.elastic.run
        def train(state):
            if rank == 0:
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            while rank and not os.path.exists("interrupted"):
                time.sleep(0.005)
            state.commit()
            return alcoll.size()

        if rank:
            return train(alcoll.elastic.State())
        with raises(KeyboardInterrupt):
            train(alcoll.elastic.State())
        note("interrupted", 1)

    def frozen(rank):
        @alcoll.elastic.run
        def train(state):
            if rank == 2:
                note("frozen", os.getpid())
                os.kill(os.getpid(), signal.SIGSTOP)
            state.commit()
            return alcoll.size()

        alcoll.init()
        alcoll.init(timeout=2)
        if rank == 2:
            with raises(alcoll.RegroupError):
                train(alcoll.elastic.State())
            return None
        size = train(alcoll.elastic.State())
        os.kill(noted("frozen")[0], signal.SIGCONT) if rank == 0 else None
        return size

    def old_communicator(rank):
        old = alcoll.world().dup()

        @alcoll.elastic.run
        def train(state):
            state.commit()
            rank == 2 and die()
            old.barrier()

        with raises(alcoll.PeerError) as caught:
            train(alcoll.elastic.State())
        return "before a regroup" in caught.message

    def main(rank):
        assert job(3, own_error) == [2, None, 2]
        assert job(2, mismatch) == [0, 0]
        assert job(2, deadlock) == [0, 0]
        assert job(3, interrupted) == [None, 2, 2]
        assert job(3, frozen) == [2, 2, None]
        assert agreed(job(3, old_communicator), [2])

    ranks.run(1, main, timeout=120)


def test_a_new_world_is_announced_and_the_old_one_freed(ranks):
    def rank_main(rank):
        state, sizes, held = alcoll.elastic.State(step=0), [], []
        state.register_reset_callbacks([lambda: sizes.append((state.step, alcoll.size()))])
        gc.disable()

        @alcoll.elastic.run
        def train(state):
            assert not any(each() for each in held), "an earlier call's variables are alive"
            comm = alcoll.world().dup()
            held.append(weakref.ref(comm))
            while state.step < 4:
                state.step += 1
                rank == state.step and die()
                try:
                    comm.barrier()
                except alcoll.PeerError as error:
                    # As frameworks do, this makes a cycle of the frame and the error.
                    kept = error
                    raise kept from None
                state.commit()

        train(state)
        return sizes

    def main(rank):
        assert agreed(job(4, rank_main), [1, 2, 3]) == [(0, 3), (1, 2), (2, 1)]

    ranks.run(1, main)
