"""Ranks of a program for Horovod join and retire under a launcher."""

import os
import random
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from elastic.forks import die
from elastic.hazards import await_size, once
from faults.rank import raises
from harness import needs
from launch.steps import post

import alcoll
from alcoll import _native
from horovod.common import basics, elastic
from horovod.common.exceptions import HostsUpdatedInterrupt

# A launcher warns of the orphans of any job on the host.
pytestmark = pytest.mark.orphans


def start(**values):
    basics.init()
    return elastic.ObjectState(alcoll.broadcast_object, basics.rank, **values)


def test_a_newcomer_enters_a_loop_of_calls_and_has_the_state_in_its_callbacks(launch):
    def main(_):
        state, seen = start(epoch=0, sizes=[], resets=0), []

        def on_reset():
            seen.append(alcoll.allgather_object(state.epoch))
            state.resets += 1 + basics.rank()

        @elastic.run
        def train(state, text):
            if state.epoch == 2 and basics.rank() == 0 and once("kill"):
                die()
            state.sizes.append(alcoll.allreduce(1))
            state.epoch += 1

        state.register_reset_callbacks([on_reset])
        while state.epoch < 5:
            train(state, "the same each time")
        post(f"result{basics.rank()}", (state.sizes, seen, state.resets))

    assert launch(main, "-n", 3, "--max-restarts", 1) == [([3] * 5, [[2, 2, 2]], 1)] * 3


def test_a_newcomer_does_not_enter_a_call_with_other_arguments(launch):
    def main(_):
        state = start()

        @elastic.run
        def train(state, phase):
            assert set(alcoll.allgather_object(phase)) == {phase}
            if phase == 2 and basics.rank() == 1 and once("kill"):
                die()
            while phase == 2 and _native.epoch() < 2:
                state.commit()

        train(state, 1), train(state, 2)
        post("result0", basics.size())

    assert launch(main, "-n", 2, "--min-ranks", 1, "--max-restarts", 1) == [1]
    assert "the job is in call 2 of a function under hvd.elastic.run" in launch.output


def test_a_newcomer_never_gives_the_state(launch):
    def main(_):
        state = start(step=0)
        is_new = _native.is_newcomer()

        @elastic.run
        def train(state):
            assert not is_new
            state.sync = lambda: basics.size() > 1 and die()
            basics.rank() and die()
            await_size(state, 3)

        with raises(alcoll.Error, "all ranks that had the training state were lost"):
            train(state)
        post("result0", is_new)
        sys.exit(3)

    assert launch(main, "-n", 2, "--min-ranks", 1, "--max-restarts", 1, status=3) == [True]


def test_training_that_is_killed_at_random_moments_does_each_step_once(jobs, launch):
    def main(_):
        state = start(step=0, total=np.zeros(1))

        def kill():
            """Two of the first ranks are spared, so that the state cannot be lost."""
            nonlocal is_dying
            if any(once(f"killed{number}") for number in range(60)):
                die()
            is_dying = False

        def is_over():
            return int(basics.size() == 4 and os.path.exists("killed59") and not is_dying)

        def on_reset():
            assert len(set(alcoll.allgather_object(state.step))) == 1

        @elastic.run
        def train(state):
            while not alcoll.allreduce(is_over(), "min"):
                state.total += alcoll.allreduce(np.full(1, state.step + 0.0), "avg")
                state.step += 1
                state.check_host_updates() if state.step % 3 else state.commit()

        if is_dying := _native.is_newcomer() or basics.rank() < 2:
            timer = threading.Timer(0.3 * random.random() + 0.5 * (not _native.is_newcomer()), kill)
            timer.daemon = True
            timer.start()
        state.register_reset_callbacks([on_reset])
        train(state)
        post(f"result{basics.rank()}", (state.step, float(state.total[0])))

    [(steps, total), *others] = launch(main, "-n", 4, "--min-ranks", 1, "--max-restarts", 60)
    assert others == [(steps, total)] * 3 and total == sum(range(steps)) > 0


@pytest.mark.parametrize("launcher", ["alcoll run", "horovodrun"])
def test_a_check_lets_ranks_retire_and_join_with_no_step_done_again(jobs, launch, launcher):
    def main(_):
        state, sizes = start(phase=0, steps=0, skips=[]), [3, 1, 2]
        steps = 0

        @elastic.run
        def train(state):
            nonlocal steps
            steps = steps or state.steps
            while state.phase < len(sizes):
                if basics.rank() == 0:
                    post("hosts", f"localhost:{sizes[state.phase]}\n")
                state.phase += basics.size() == sizes[state.phase]
                state.steps, steps = state.steps + 1, steps + 1
                assert state.steps == steps
                try:
                    state.check_host_updates()
                except HostsUpdatedInterrupt as interrupt:
                    state.skips.append(interrupt.skip_sync)
                    raise
                time.sleep(0.01)

        try:
            train(state)
        except SystemExit as end:
            post(f"retired{os.getpid()}", end.code)
            raise
        post(f"result{basics.rank()}", (state.skips[0], state.skips[-1]))

    (jobs.folder / "hosts").write_text("localhost:3\n")
    discover = jobs.folder / "discover.sh"
    discover.write_text("#!/bin/sh\ncat hosts\n")
    discover.chmod(0o755)
    if launcher == "horovodrun":
        options = ["-np", 3, "--min-np", 1, "--host-discovery-script", "./discover.sh"]
        results = launch(main, *options, launcher=[Path(sys.executable).with_name(launcher)])
    else:
        results = launch(main, "--discover", "./discover.sh")
    assert results == [(True, False)] * 2 and "lost" not in launch.output
    assert [path.read_text() for path in jobs.folder.glob("retired*")] == ["0"] * 2


@pytest.mark.slow
@needs("torch")
def test_training_that_loses_a_slot_with_a_call_in_flight(jobs, launch):
    def main(_):
        import torch_jobs

        torch_jobs.retiring()

    (jobs.folder / "hosts").write_text("localhost:2\n")
    assert launch(main, "--discover", "cat hosts") == [1] and "Error" not in launch.output
    endings = sorted(path.read_text() for path in jobs.folder.glob("ended*"))
    assert endings == ["None", "SystemExit(0)"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "case"),
    [
        pytest.param("torch_jobs", "with_batches", marks=needs("torch")),
        pytest.param("torch_jobs", "with_a_sampler", marks=needs("torch")),
        pytest.param("tensorflow_jobs", "with_a_tape", marks=needs("tensorflow", "keras")),
        pytest.param("tensorflow_jobs", "with_fit", marks=needs("tensorflow", "keras")),
        pytest.param("tensorflow_jobs", "with_a_session", marks=needs("tensorflow", "keras")),
    ],
)
def test_training_that_loses_and_regains_ranks(jobs, launch, module, case):
    def main(_):
        import importlib

        result = getattr(importlib.import_module(module), case)()
        post(f"result{basics.rank()}", result)

    first, *others = launch(main, "-n", 3, "--min-ranks", 1, "--max-restarts", 9)
    assert others == [first] * 2 and len(list(jobs.folder.glob("killed*"))) >= 2
