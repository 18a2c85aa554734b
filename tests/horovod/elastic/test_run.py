"""`hvd.elastic.run` and the states that need no framework, in forked jobs."""

import itertools
import sys

import numpy as np
import pytest
from elastic.forks import agreed, die, job, meet, survivors
from faults.rank import raises

import alcoll
from alcoll import _native
from horovod.common import basics, elastic
from horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt


def start(**values):
    basics.init()
    meet("started")
    return elastic.ObjectState(alcoll.broadcast_object, basics.rank, **values)


def logging_state(log):
    class Own(elastic.State):
        def save(self):
            self.saved = self.value

        def restore(self):
            log.append("restore")
            self.value = self.saved

        def sync(self):
            log.append("sync")
            self.value = self._bcast_object(self.value)

        def reset(self):
            log.append("reset")

    basics.init()
    state = Own(alcoll.broadcast_object, basics.rank)
    state.value = 10 * basics.rank()
    state.register_reset_callbacks([lambda: log.append(f"{basics.size()} ranks")])
    meet("started")
    return state


def test_a_state_of_the_programs_own_gets_horovods_calls_in_their_order(ranks):
    def rank_main(rank, event):
        log = []
        state = logging_state(log)

        @elastic.run
        def train(state, increment, *, last):
            log.append(state.value)
            if len(log) > 2:
                return last
            state.value += increment
            state.commit()
            state.value += increment + rank
            alcoll.barrier()
            meet("committed")
            if event == "kill":
                rank or die()
            elif event == "error on all ranks" or (event == "error on one" and rank == 1):
                raise HorovodInternalError("again")
            elif event in ("added", "removed"):
                rank == 2 and state.on_hosts_updated(1, 2 if event == "added" else 1)
                state.check_host_updates()
            elif event == "interrupt":
                raise HostsUpdatedInterrupt(False)
            state.commit()

        assert train(state, 1, last="result") == "result"
        return log[2:-1], log[-1] - rank * (event == "removed")

    def main(_):
        restored = ["restore", "reset", "3 ranks", "sync"]
        assert agreed(job(3, rank_main, "kill"), [0]) == (
            ["restore", "reset", "2 ranks", "sync"],
            1,
        )
        for event in ("error on all ranks", "error on one"):
            assert agreed(job(3, rank_main, event), []) == (restored, 1)
        for event in ("added", "interrupt"):
            assert agreed(job(3, rank_main, event), []) == (restored[1:], 2)
        assert agreed(job(3, rank_main, "removed"), []) == (restored[1:-1], 2)

    ranks.run(1, main, timeout=120)


@pytest.mark.parametrize(("victim", "stride"), [(0, 9), (0, 1), (2, 1)])
def test_a_kill_at_every_line(ranks, victim, stride):
    def trace(line):
        lines = itertools.count()

        def on_line(_frame, event, _):
            if event == "line" and next(lines) == line:
                die()
            return on_line

        files = ("common/elastic.py", "_commits.py", "_run.py", "_backup.py")
        sys.settrace(
            lambda frame, *_: on_line if frame.f_code.co_filename.endswith(files) else None
        )

    def rank_main(rank, line):
        state = start(history=[], total=np.zeros(1), origin=rank)
        returned = 0

        @elastic.run
        def train(state):
            nonlocal returned
            assert len(state.history) == state.total[0] >= returned
            for step in range(len(state.history), 3):
                state.history.append(step)
                state.total += alcoll.allreduce(np.ones(1), "avg")
                state.commit()
                returned = step + 1

        rank == victim and trace(line)
        train(state)
        sys.settrace(None)
        return state.history, state.total.tolist(), state.origin

    def main(_):
        for line in itertools.count(0, stride):
            results = job(3, rank_main, line)
            has_died = len(survivors(results)) == 2
            history, total, origin = agreed(results, [victim] * has_died)
            assert (history, total) == ([0, 1, 2], [3]) and origin in (0, victim == 0)
            if not has_died:
                break
        assert line > 200 and origin == 0

    ranks.run(1, main, timeout=280)


def test_errors_that_no_regroup_cures_come_out(ranks):
    def rank_main(rank):
        state, calls = start(step=0), []

        @elastic.run
        def train(state, action):
            calls.append(action)
            action()

        def differ():
            state.commit() if rank else state.check_host_updates()

        def fail():
            raise HorovodInternalError("always")

        with raises(HorovodInternalError, "check_host_updates"):
            train(state, differ)
        with raises(ZeroDivisionError, "division"):
            train(state, lambda: 1 / 0)
        assert len(calls) == 2 and _native.epoch() == 0
        try:
            train(state, lambda: (alcoll.barrier(), fail()))
        except (HorovodInternalError, alcoll.PeerError) as error:
            assert "gave up" in error.__notes__[0]
        with raises(TypeError, "not a dict"):
            train({}, fail)
        return calls.count(differ), _native.epoch() > 10

    def main(_):
        assert agreed(job(2, rank_main), []) == (1, True)

    ranks.run(1, main, timeout=120)


def test_a_loss_is_the_cause_of_the_error(ranks):
    def rank_main(rank):
        state = start()
        rank or die()
        try:
            state.commit()
        except HorovodInternalError as error:
            return type(error.__cause__).__name__

    def main(_):
        assert agreed(job(2, rank_main), [0]) == "PeerError"

    ranks.run(1, main)


def test_what_an_object_state_keeps(ranks):
    def rank_main(rank):
        items = [rank]
        state = start(items=items, function=lambda: rank, epoch=0)
        state._bcast_object = lambda x: __import__("cloudpickle").loads(
            alcoll.broadcast_object(__import__("cloudpickle").dumps(x))
        )
        state.epoch, state.other = 5 + rank, rank
        state.sync()
        assert (state.items, state.function(), state.epoch, state.other) == ([0], 0, 5, rank)
        state.items.append(1)
        state.epoch, state.function, state.other = 6, None, None
        state.restore()
        assert (state.items, state.function(), state.epoch, state.other) == ([0], 0, 5, None)
        assert state.items is items
        state.items, state.function = [lambda: 3], 4
        state.commit()
        state.items = state.function = None
        state.restore()
        return state.items[0](), state.function

    def main(_):
        assert agreed(job(2, rank_main), []) == (3, 4)

    ranks.run(1, main)


def test_one_process_with_no_launcher(jobs):
    program = """
from horovod.common import basics, elastic
state = elastic.ObjectState(lambda x: x, basics.rank, step=0)
tries = []

@elastic.run
def train(state):
    for state.step in range(state.step, 30):
        state.commit()
        if state.step not in tries:
            tries.append(state.step)
            state.step = -1
            raise elastic.HorovodInternalError()

try:
    train(state)
except ValueError:
    basics.init()
    train(state)
    print(tries == list(range(30)))
"""
    result = jobs.finish(jobs.popen([sys.executable, "-c", program], text=True))
    assert result.stdout == "True\n", result.stderr
