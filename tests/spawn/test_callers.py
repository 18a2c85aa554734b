"""`alcoll.spawn` from the programs that call it, and what is left when those are ended."""

import os
import signal
import sys
import textwrap
import time

import pytest
from harness.toolchains import ENVS, need

SCRIPT = """
import dataclasses, sys, alcoll
assert not {"cloudpickle", "subprocess", "ray"} & set(sys.modules)
print("once")
@dataclasses.dataclass
class Point:
    x: int
print(alcoll.spawn(lambda: (alcoll.allgather_object(Point(alcoll.rank())), __debug__), 2)[1])
"""


def output(jobs, *command, **options):
    result = jobs.finish(jobs.popen(command, text=True, **options), timeout=60)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_script_needs_no_guard(jobs):
    (jobs.folder / "train.py").write_text(SCRIPT)
    expected = "once\n([Point(x=0), Point(x=1)], True)\n"
    assert output(jobs, sys.executable, "train.py") == expected


def test_python_c_with_flags_and_no_stdin(jobs):
    expected = "once\n([Point(x=0), Point(x=1)], False)\n"
    assert output(jobs, "sh", "-c", '"$@" <&-', "sh", sys.executable, "-Oc", SCRIPT) == expected


def test_a_traceback_shows_the_text_of_a_cell(jobs):
    code = """
        import alcoll, linecache
        cell = "def main():\\n    return {}['absent']\\n"
        # As IPython does.
        linecache.cache["In[1]"] = (len(cell), None, cell.splitlines(True), "In[1]")
        exec(compile(cell, "In[1]", "exec"))
        try:
            alcoll.spawn(main, 1)
        except KeyError as error:
            print(error.__cause__)
    """
    assert "return {}['absent']" in output(jobs, sys.executable, "-c", textwrap.dedent(code))


def test_a_module_that_spawns_at_import_is_refused(jobs):
    # Should the refusal break, the third generation is the last.
    (jobs.folder / "eager.py").write_text(
        "import os, alcoll\ndef main(): pass\nos.environ['DEPTH'] += '.'\n"
        "if len(os.environ['DEPTH']) < 3: alcoll.spawn(main, 1)"
    )
    result = jobs.finish(jobs.popen([sys.executable, "-c", "import eager"], {"DEPTH": ""}))
    assert result.returncode == 1
    assert b"starts a job when it is imported" in result.stderr


@pytest.mark.parametrize("launcher", ["alcoll", pytest.param("mpich", marks=pytest.mark.slow)])
def test_from_a_rank_of_another_job(jobs, launcher):
    code = """
        import alcoll
        mine = alcoll.rank() + 1
        inner = alcoll.spawn(lambda: alcoll.allreduce(mine), 3)
        assert alcoll.allgather_object(inner) == [[3] * 3, [6] * 3]
    """
    if launcher == "alcoll":
        # It sets such a list itself on a larger machine.
        cpu = min(os.sched_getaffinity(0))
        words, env = [*jobs.alcoll, "run"], {"ALCOLL_PROGRESS_CPU": f"{cpu},{cpu}"}
    else:
        need(launcher)
        words, env = [ENVS / launcher / "bin/mpiexec"], {"ALCOLL_BACKEND": "mpi"}
    output(jobs, *words, "-n", "2", sys.executable, "-c", textwrap.dedent(code), env=env)


def start_waiting(jobs, on_interrupt):
    """A caller whose two ranks each have a child in a session of its own, and never end."""
    code = f"""
        import alcoll, os, subprocess, time
        def main():
            subprocess.Popen(["sleep", "1000"], start_new_session=True)
            try:
                open(f"ready{{alcoll.rank()}}", "w")
                time.sleep(1000)
            except KeyboardInterrupt:
                open(f"saved{{alcoll.rank()}}", "w")
                {on_interrupt}
        try:
            alcoll.spawn(main, 2)
        except KeyboardInterrupt:
            open("interrupted", "w")
            time.sleep(1000)
    """
    caller = jobs.popen([sys.executable, "-c", textwrap.dedent(code)])
    for rank in range(2):
        jobs.posted(f"ready{rank}")
    return caller


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_ctrl_c_reaches_the_ranks_and_waits_for_them(jobs, send):
    caller = start_waiting(jobs, "raise")
    send(caller.pid, signal.SIGINT)
    jobs.posted("interrupted")
    assert jobs.alive() == [caller.pid]
    assert len(list(jobs.folder.glob("saved*"))) == 2
    caller.kill()
    caller.wait()


def test_a_caller_that_is_slow_to_see_ctrl_c_does_not_repeat_it(jobs):
    caller = start_waiting(jobs, "time.sleep(1); open(f'finished{alcoll.rank()}', 'w')")
    caller.send_signal(signal.SIGSTOP)
    os.killpg(caller.pid, signal.SIGINT)
    jobs.posted("saved0")
    # Past the time in which the launcher takes two for one.
    time.sleep(0.2)
    caller.send_signal(signal.SIGCONT)
    jobs.posted("interrupted")
    assert len(list(jobs.folder.glob("finished*"))) == 2
    caller.kill()
    caller.wait()


def test_a_second_ctrl_c_kills_them(jobs):
    caller = start_waiting(jobs, "time.sleep(1000)")
    caller.send_signal(signal.SIGINT)
    jobs.posted("saved0")
    assert not (jobs.folder / "interrupted").exists()
    caller.send_signal(signal.SIGINT)
    jobs.posted("interrupted")
    assert jobs.alive() == [caller.pid]
    caller.kill()
    caller.wait()


def test_nothing_outlives_a_caller_that_is_killed(jobs):
    caller = start_waiting(jobs, "raise")
    assert len(jobs.alive()) == 7
    caller.kill()
    jobs.until(lambda: not jobs.alive())
