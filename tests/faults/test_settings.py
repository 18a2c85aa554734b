"""The variables that a rank reads: bad values, and what `ALCOLL_LOG` prints."""

import os

import pytest
from faults.rank import check_world, raises
from harness.installed import Copy
from launch.steps import post, wait_for

import alcoll

pytestmark = pytest.mark.timeout(60)

BAD_VALUES = {
    "ALCOLL_BACKEND": ["gloo", "shm,mpi"],
    "ALCOLL_TIMEOUT": ["0", "-1", "nan", "10s", "-inf"],
    "ALCOLL_LOG": ["loud", "3"],
    "ALCOLL_TRACE": ["no/such/folder/trace.json", "."],
    "ALCOLL_PROGRESS_CPU": ["first", "-1", "0,", "0-1", "99999"],
    "RANK": ["2", "-1", "one"],
    "WORLD_SIZE": ["0", "2.0"],
    "LOCAL_WORLD_SIZE": ["3"],
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_is_named_and_can_be_corrected(ranks, name):
    def main(rank):
        kind = ValueError if name.startswith("ALCOLL_") else alcoll.BackendError
        good = dict(os.environ)
        for value in BAD_VALUES[name]:
            os.environ[name] = value
            with raises(kind, name, value):
                alcoll.barrier()
        os.environ.clear()
        os.environ.update(good)
        check_world()

    ranks.run(2, main)


@pytest.mark.parametrize("backend", ["nccl", "oneccl"])
def test_a_backend_that_is_not_there_is_not_replaced_by_another(tmp_path, backend):
    job = Copy(tmp_path).python("-c", "import alcoll; alcoll.barrier()", ALCOLL_BACKEND=backend)
    assert f"BackendError: alcoll was built without the {backend} plugin" in job.stderr


def test_values_may_be_empty_or_in_any_case(ranks):
    def main(rank):
        check_world()

    empty = dict.fromkeys(["ALCOLL_TRACE", "ALCOLL_PROGRESS_CPU"], "")
    env = {"ALCOLL_BACKEND": "SHM", "ALCOLL_TIMEOUT": "Inf", "ALCOLL_LOG": "Warn", **empty}
    assert ranks.run(2, main, env) == ["", ""]


@pytest.mark.parametrize("missing", ["RANK", "WORLD_SIZE"])
def test_half_a_launchers_variables_never_give_a_world_of_one(ranks, missing):
    def main(rank):
        del os.environ[missing]
        with raises(alcoll.BackendError, f"{missing} is not"):
            alcoll.size()

    ranks.run(2, main)


def test_an_unknown_launcher_never_gives_a_world_of_one(ranks):
    def main(rank):
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        for ask in (alcoll.rank, alcoll.size, alcoll.barrier):
            with raises(alcoll.BackendError, "HOROVOD_SIZE=2", "one of several", "WORLD_SIZE"):
                ask()

    ranks.run(1, main, {"HOROVOD_RANK": "0", "HOROVOD_SIZE": "2"})


@pytest.mark.shm_only("on tcp rank 0 admits the others: see tests/cluster")
def test_two_processes_with_one_rank_both_fail(ranks):
    def main(rank):
        with raises(alcoll.Error, "two processes claim to be rank 1", "own RANK"):
            alcoll.init()

    job = ranks.job(3, main)
    job.start(1)
    job.start(1)
    job.finish()


@pytest.mark.shm_only("on tcp rank 0 admits the others: see tests/cluster")
def test_ranks_that_disagree_on_the_size_fail_at_once(ranks):
    def main(rank):
        post(f"up{rank}")
        wait_for("up0", "up1")
        with raises(alcoll.Error, "WORLD_SIZE", "but an earlier one expects"):
            alcoll.init()

    job = ranks.job(2, main)
    job.start(0)
    job.start(1, WORLD_SIZE="3")
    job.finish()


@pytest.mark.parametrize("level", [None, "error", "warn", "info", "debug"])
def test_log_levels(ranks, level):
    def main(rank):
        alcoll.allreduce(bytearray(7))
        alcoll.barrier()

    for rank, output in enumerate(ranks.run(2, main, {"ALCOLL_LOG": level} if level else {})):
        lines = output.splitlines()
        assert all(line.startswith("alcoll: ") for line in lines)
        assert bool(lines) == (level in ("info", "debug"))
        assert (f"rank {rank} of 2 uses backend {ranks.backend}" in output) == bool(lines)
        started = [line for line in lines if f"rank {rank} starts" in line]
        if level == "debug":
            assert len(started) == 2
            assert "allreduce(uint8[7]" in started[0] and "barrier" in started[1]
        else:
            assert not started


def test_logging_to_a_broken_pipe_fails_no_call(ranks):
    def main(rank):
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 2)
        check_world()

    ranks.run(2, main, {"ALCOLL_LOG": "debug"})
