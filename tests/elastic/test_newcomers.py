"""Ranks join and retire under `alcoll run`."""

import ast
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from elastic.forks import die
from elastic.hazards import await_size, once
from faults.rank import raises
from faults.script import script
from harness import needs
from launch.steps import post

import alcoll
from alcoll import _native

# A launcher warns of the orphans of any job on the host.
pytestmark = pytest.mark.orphans


def launch(jobs, main, *options, timeout=60, status=0):
    (jobs.folder / "job.py").write_text(script(main))
    env = {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "OMP_NUM_THREADS": "1",
        "TF_CPP_MIN_LOG_LEVEL": "3",
    }
    command = [*jobs.alcoll, "run", *map(str, options), sys.executable, "job.py"]
    result = jobs.finish(jobs.popen(command, env, text=True), timeout=timeout)
    assert result.returncode == status, result.stderr
    return result


def results(jobs):
    return [ast.literal_eval(path.read_text()) for path in sorted(jobs.folder.glob("result?"))]


def test_below_min_ranks_the_others_wait_for_a_newcomer(jobs):
    def main(_):
        is_new = _native.is_newcomer()
        sampler = alcoll.elastic.Sampler(range(40), batch_size=2)
        state = alcoll.elastic.State(seen=np.full(40, 99 * is_new), sampler=sampler, sizes=[])
        state.register_reset_callbacks([lambda: post(f"called{os.getpid()}", alcoll.size())])

        @alcoll.elastic.run
        def train(state):
            for batch in sampler:
                state.sizes.append(alcoll.size())
                state.seen += alcoll.allreduce(np.bincount(batch, minlength=40))
                state.later = len(state.sizes)
                if alcoll.rank() == 0 and state.later in (2, 4) and once(str(state.later)):
                    die()
                state.commit()

        train(state)
        assert Path(f"called{os.getpid()}").read_text() == "3"
        post(f"result{alcoll.rank()}", (state.seen.tolist(), state.sizes, state.later, is_new))

    launch(jobs, main, "-n", 3, "--min-ranks", 3, "--max-restarts", 2)
    assert results(jobs) == [([1] * 40, [3] * 7, 7, is_new) for is_new in (False, True, True)]


def test_a_newcomer_does_not_join_a_later_run_with_the_arguments_of_the_first(jobs):
    def main(_):
        state = alcoll.elastic.State()

        @alcoll.elastic.run
        def train(state, phase):
            assert set(alcoll.allgather_object(phase)) == {phase}
            if phase == 2 and alcoll.rank() == 1 and once("kill"):
                die()
            while phase == 2 and _native.epoch() < 2:
                state.commit()

        for phase in (1, 2):
            train(state, phase)
        post("result0", alcoll.size())

    result = launch(jobs, main, "-n", 2, "--min-ranks", 1, "--max-restarts", 1)
    assert "the job is in call 2" in result.stderr and results(jobs) == [1]


def test_a_newcomer_never_gives_the_state(jobs):
    def main(_):
        is_new = _native.is_newcomer()
        state = alcoll.elastic.State(step=0)

        def survivor(*arguments):
            """The last rank that has the state dies as it sends that."""
            if alcoll.size() > 1:
                die()
            return send(*arguments)

        send = _native.broadcast_object

        @alcoll.elastic.run
        def train(state):
            assert not is_new
            _native.broadcast_object = survivor
            alcoll.rank() and die()
            await_size(state, 3)

        with raises(alcoll.Error, "all ranks that had the training state were lost"):
            train(state)
        post("result0", is_new)
        sys.exit(3)

    launch(jobs, main, "-n", 2, "--min-ranks", 1, "--max-restarts", 1, status=3)
    assert results(jobs) == [True]


def test_ranks_retire_and_join_at_a_commit(jobs):
    def main(_):
        state = alcoll.elastic.State(step=0, total=0)
        sizes = [3, 1, 2]

        @alcoll.elastic.run
        def train(state):
            while state.step < len(sizes):
                if alcoll.rank() == 0:
                    post("hosts", f"localhost:{sizes[state.step]}\n")
                state.total += alcoll.size() * (alcoll.size() == sizes[state.step])
                state.step += alcoll.size() == sizes[state.step]
                # The way out must not be taken for an error.
                try:
                    state.commit()
                except Exception:
                    os._exit(7)
                time.sleep(0.01)

        try:
            train(state)
        except SystemExit as end:
            post(f"retired{os.getpid()}", (end.code, state.step))
            raise
        post(f"result{alcoll.rank()}", state.total)

    (jobs.folder / "hosts").write_text("localhost:3\n")
    result = launch(jobs, main, "--discover", "cat hosts")
    assert results(jobs) == [6, 6] and "lost" not in result.stderr, result.stderr
    assert [path.read_text() for path in jobs.folder.glob("retired*")] == ["(0, 1)"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "framework",
    [
        pytest.param("torch", marks=needs("torch")),
        pytest.param("tensorflow", marks=needs("tensorflow", "keras")),
        pytest.param("jax", marks=needs("jax")),
    ],
)
def test_training_that_loses_and_regains_ranks_ends_as_one_process_does(jobs, framework):
    def main(rank):
        import importlib

        weights = importlib.import_module(f"elastic.{framework}_cases").with_churn(rank)
        post(f"result{alcoll.rank()}", weights)

    def alone(_):
        import importlib

        post("expected", importlib.import_module(f"elastic.{framework}_cases").one_process())

    launch(jobs, alone, "-n", 1, timeout=100)
    launch(jobs, main, "-n", 3, "--min-ranks", 1, "--max-restarts", 9, timeout=280)
    first, *others = results(jobs)
    assert others == [first] * 2 and list(jobs.folder.glob("killed*"))
    expected = ast.literal_eval((jobs.folder / "expected").read_text())
    np.testing.assert_allclose(first, expected, atol=1e-5)


@pytest.mark.slow
@needs("torch", "sklearn")
@pytest.mark.parametrize("example", ["elastic_torch", "elastic_ddp"])
def test_the_example(jobs, example):
    def main(rank):
        import runpy

        commit = alcoll.elastic.State.commit

        def hazardous(state):
            if (rank, state.sampler.epoch) == (0, 2):
                die()
            while state.sampler.epoch == 4 and alcoll.size() < 3:
                commit(state)
                time.sleep(0.01)
            commit(state)

        alcoll.elastic.State.commit = hazardous
        runpy.run_path(path, run_name="__main__")

    path = str(Path(__file__).parents[2] / f"examples/{example}.py")
    result = launch(jobs, main, "-n", 3, "--min-ranks", 2, "--max-restarts", 1, timeout=280)
    lines = result.stdout.splitlines()
    # No step of epoch 2 had been committed.
    assert lines[:2] == ["3 ranks start in epoch 0", "2 ranks start in epoch 1"], lines
    assert lines[2].startswith("3 ranks start") and float(lines[3].split()[1]) > 0.93, lines
