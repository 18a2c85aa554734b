"""`HOROVOD_*` variables, and the timeline."""

import json
import os
import sys

import pytest

from alcoll.horovod import _environment

PRELUDE = "import alcoll, os, sys, time\nfrom horovod.common import basics as hvd\n"


@pytest.fixture
def applied(monkeypatch):
    """The ALCOLL_* variables that come of these, without the prefixes."""
    environ = {}
    monkeypatch.setattr(os, "environ", environ)
    monkeypatch.setattr(_environment, "_applied", {})

    def apply(**variables):
        environ.update({f"HOROVOD_{name}": value for name, value in variables.items()})
        _environment.apply()
        return {name[7:]: value for name, value in environ.items() if name.startswith("ALCOLL_")}

    return apply


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"TIMELINE": "/t.json"}, {"TRACE": "/t.json"}),
        ({"TIMELINE": "DYNAMIC"}, {}),
        ({"LOG_LEVEL": "trace", "GLOO_IFACE": "ib0"}, {"LOG": "debug", "INTERFACE": "ib0"}),
        ({"STALL_SHUTDOWN_TIME_SECONDS": "0"}, {"TIMEOUT": "inf"}),
        ({"STALL_CHECK_DISABLE": "0", "STALL_CHECK_TIME_SECONDS": " 9"}, {"WARN_AFTER": "9.0"}),
        (
            {"STALL_CHECK_DISABLE": "1", "STALL_SHUTDOWN_TIME_SECONDS": "5"},
            {"TIMEOUT": "inf", "WARN_AFTER": "inf"},
        ),
        ({"GLOO_TIMEOUT_SECONDS": "1"}, {"LINK_TIMEOUT": "3"}),
        ({"CONTROLLER": "gloo", "CPU_OPERATIONS": "CCL", "WITH_PYTORCH": "1", "AUTOTUNE": "1"}, {}),
    ],
)
def test_translations(applied, variables, expected):
    assert applied(**variables) == expected


def test_alcolls_own_variables_win_but_not_those_of_an_earlier_init(applied):
    assert applied(LOG_LEVEL="info") == {"LOG": "info"}
    assert applied(LOG_LEVEL="error") == {"LOG": "error"}
    os.environ["ALCOLL_LOG"] = "debug"
    assert applied(LOG_LEVEL="info") == {"LOG": "debug"}


@pytest.mark.parametrize("name", ["CONTROLLER", "CPU_OPERATIONS", "STALL_CHECK_TIME_SECONDS"])
def test_a_bad_value_is_refused_by_name(applied, name):
    with pytest.raises(ValueError, match=f"HOROVOD_{name} is 'nccl'"):
        applied(**{name: "nccl"})


GLOO = {"HOROVOD_RANK": "0", "HOROVOD_GLOO_RENDEZVOUS_ADDR": "127.0.0.1"}


@pytest.mark.parametrize(
    ("launcher", "env"),
    [
        ([], GLOO | {"HOROVOD_SIZE": "2"}),
        ([], GLOO | {"HOROVOD_SIZE": "1", "HOROVOD_ELASTIC": "1"}),
        ([], {"HOROVOD_RANK": "0", "HOROVOD_SIZE": "2"}),
        ([sys.executable, "-m", "alcoll", "run", "-n", "1"], GLOO | {"HOROVOD_SIZE": "2"}),
    ],
)
def test_a_worker_of_another_launcher_is_no_job_of_one(jobs, launcher, env):
    command = [*launcher, sys.executable, "-c", PRELUDE + "hvd.init()"]
    result = jobs.finish(jobs.popen(command, env, text=True))
    assert result.returncode == 1
    assert f"HOROVOD_SIZE={env['HOROVOD_SIZE']}" in result.stderr and "WORLD_SIZE" in result.stderr


def test_a_stall_is_reported_and_then_ends_the_job(horovodrun):
    program = PRELUDE + (
        "hvd.init()\n"
        "if hvd.rank() == 0:\n"
        "    try: alcoll.barrier()\n"
        "    finally: open('over', 'w')\n"
        "while not os.path.exists('over'): time.sleep(0.02)"
    )
    times = ["--stall-check-warning-time-seconds", 1, "--stall-check-shutdown-time-seconds", 3]
    result = horovodrun("-np", 2, *times, sys.executable, "-c", program)
    assert "warning: rank 0 waited 1 s for rank 1" in result.stderr
    assert "CollectiveTimeout: rank 0 waited 3 s" in result.stderr and result.returncode == 1


def calls(path, size):
    """The ranks that have a call of so many bytes, once for each."""
    events = json.loads(path.read_text())["traceEvents"]
    return sorted(it["pid"] for it in events if it["args"].get("bytes") == size)


def test_a_timeline_has_all_ranks(horovodrun, jobs):
    program = PRELUDE + "hvd.init(); alcoll.broadcast(bytearray(77))"
    horovodrun("-np", 2, "--timeline-filename", "t.json", sys.executable, "-c", program)
    assert calls(jobs.folder / "t.json", 77) == [0, 1]


DYNAMIC = """
import array, pytest
def call(size): alcoll.allreduce(array.array("b", bytes(size)))
with pytest.raises(ValueError, match="not been initialized"):
    hvd.start_timeline("early.json")
hvd.init()
call(71)
hvd.start_timeline("a.json", mark_cycles=True)
call(72)
hvd.start_timeline("a.json")
alcoll.regroup()
call(73)
hvd.stop_timeline()
if hvd.rank() == 0:
    os.rename("a.json", "complete.json")
call(74)
hvd.stop_timeline()
hvd.start_timeline("b.json")
call(75)
hvd.shutdown()
del os.environ["HOROVOD_TIMELINE"]
hvd.init()
call(76)
with pytest.raises(ValueError, match="HOROVOD_TIMELINE=DYNAMIC"):
    hvd.start_timeline("c.json")
"""


def test_a_timeline_is_started_and_stopped_at_run_time(horovodrun, jobs):
    (jobs.folder / "b.json").write_text("an older file")
    options = ["-np", 2, "--timeline-filename", "DYNAMIC"]
    result = horovodrun(*options, sys.executable, "-c", PRELUDE + DYNAMIC)
    assert result.returncode == 0, result.stderr
    assert {path.name for path in jobs.folder.iterdir()} == {"complete.json", "b.json"}
    for name, sizes in (("complete.json", (72, 73)), ("b.json", (75,))):
        found = {size: calls(jobs.folder / name, size) for size in range(71, 77)}
        assert found == {size: [0] * (size in sizes) for size in found}
