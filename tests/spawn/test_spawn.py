"""What `alcoll.spawn` returns and raises, with this process as its caller."""

import concurrent.futures
import contextlib
import dataclasses
import errno
import importlib
import io
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest

import alcoll


@pytest.fixture(autouse=True)
def caller(jobs, monkeypatch):
    """Marks the ranks, so that `jobs` finds any that are left."""
    monkeypatch.setenv("TEST_MARK", jobs.env["TEST_MARK"])
    monkeypatch.chdir(jobs.folder)
    before = len(os.listdir("/proc/self/fd"))
    yield
    assert len(os.listdir("/proc/self/fd")) <= before


def failure(kind, act, n=2):
    """The last rank does `act`, while the others wait for it in a collective."""

    def main():
        alcoll.barrier()
        return act() if alcoll.rank() == n - 1 else alcoll.barrier()

    with pytest.raises(kind) as caught:
        alcoll.spawn(main, n)
    assert type(caught.value) is kind
    return "".join(traceback.format_exception(caught.value)), caught.value


def test_results_come_in_rank_order():
    offset = 100

    def main(scale):
        total = alcoll.allreduce(alcoll.rank())
        # The last rank ends first.
        time.sleep(0.1 * (2 - alcoll.rank()))
        return offset + scale * alcoll.rank(), total

    assert alcoll.spawn(main, 3, args=(10,)) == [(100, 3), (110, 3), (120, 3)]
    assert alcoll.spawn(alcoll.size, 1) == [1]


def test_large_arguments_and_results():
    data = os.urandom(1 << 20) * 24
    results = alcoll.spawn(lambda data: data[alcoll.rank() :], 2, [data])
    assert [result == data[rank:] for rank, result in enumerate(results)] == [True, True]


def test_threads_run_jobs_at_once_with_secrets_of_their_own(monkeypatch):
    def main(mine, other):
        Path(mine).touch()
        while not os.path.exists(other):
            time.sleep(0.005)
        secret = os.environ["ALCOLL_SECRET"]
        for command in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                assert secret.encode() not in command.read_bytes()
        return alcoll.allgather_object(mine), secret

    monkeypatch.setenv("ALCOLL_SECRET", "the caller's")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        a, b = pool.map(lambda names: alcoll.spawn(main, 2, names), [("a", "b"), ("b", "a")])
    assert a[0] == a[1] and b[0] == b[1]
    assert (a[0][0], b[0][0]) == (["a", "a"], ["b", "b"])
    assert len({a[0][1], b[0][1], os.environ["ALCOLL_SECRET"]}) == 3


def test_ranks_have_the_callers_path_folder_and_arguments(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/only_here.py").write_text(
        "import os, sys\nARGV = sys.argv\ndef main(): return os.getcwd(), ARGV"
    )
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.setattr(sys, "argv", ["train.py", "--epochs", "3"])
    main = importlib.import_module("only_here").main
    assert alcoll.spawn(main, 1) == [(str(tmp_path), sys.argv)]

    (tmp_path / "lib/only_here.py").unlink()
    with pytest.raises(alcoll.Error, match=r"rank 0 cannot load fn.*'only_here'"):
        alcoll.spawn(main, 1)


def test_a_class_that_comes_back_is_left_as_it_was():
    @dataclasses.dataclass
    class Point:
        x: int

        def double(self):
            return Point(2 * self.x)

    method = Point.double
    assert alcoll.spawn(Point(2).double, 1) == [Point(4)]
    assert Point.double is method


def test_output_goes_to_the_callers_streams():
    def main():
        # Several reads long, so that some end within a character.
        print("€" * 100_000)
        os.write(2, b"not text: \xff\n")

    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        alcoll.spawn(main, 2)
    assert out.getvalue().splitlines() == ["€" * 100_000] * 2
    assert err.getvalue().splitlines().count("not text: \ufffd") == 2


def test_the_cause_is_raised_even_if_it_comes_after_the_peers_errors():
    class Diverged(ArithmeticError):
        def __init__(self, step, loss):
            super().__init__(f"loss {loss} at step {step}")
            self.step = step

    def act():
        try:
            raise Diverged(7, "nan")
        finally:
            alcoll.shutdown()
            time.sleep(0.5)

    text, error = failure(Diverged, act, 3)
    assert (str(error), error.step) == ("loss nan at step 7", 7)
    assert "on rank 2" in text and 'raise Diverged(7, "nan")' in text
    assert "rank 0 raised PeerError" in text


def test_an_oserror_keeps_its_fields():
    class Missing(FileNotFoundError):
        def __init__(self, path):
            super().__init__(errno.ENOENT, "no shard", path)

    def act():
        raise Missing("data/3")

    _, error = failure(Missing, act, 1)
    assert (error.errno, error.filename) == (errno.ENOENT, "data/3")


def test_invalid_arguments_are_the_cause_of_a_mismatch():
    def act():
        try:
            alcoll.allreduce(1, op="none")
        finally:
            time.sleep(0.3)

    assert "rank 0 raised MismatchError" in failure(ValueError, act)[0]


def test_a_rank_that_returns_early_is_named_by_its_peer():
    assert "rank 1" in str(failure(alcoll.PeerError, lambda: None)[1])


def test_a_failure_ends_ranks_and_threads_that_would_go_on():
    def main():
        if alcoll.rank() == 0:
            time.sleep(1000)
        threading.Thread(target=time.sleep, args=(1000,)).start()
        raise KeyError("label")

    with pytest.raises(KeyError, match="label"):
        alcoll.spawn(main, 2)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("sys.exit(3)", "rank 1 called sys.exit(3) instead of returning"),
        ("sys.exit()", "rank 1 called sys.exit() instead of returning"),
        ("os._exit(4)", "rank 1 died before it returned: exit status 4"),
        ("ctypes.string_at(8)", "rank 1 died before it returned: killed by SIGSEGV"),
        ("os.kill(os.getpid(), 9)", "rank 1 died before it returned: killed by SIGKILL"),
        ("os.kill(os.getppid(), 9); time.sleep(1000)", "the supervisor got SIGKILL"),
        ("raise ValueError('bad', threading.Lock())", "rank 1 raised ValueError: ('bad'"),
    ],
)
@pytest.mark.orphans
def test_other_ends_are_named(code, words, jobs):
    imports = "import ctypes, os, resource, sys, threading, time\n"
    imports += "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    assert words in str(failure(alcoll.Error, lambda: exec(imports + code, {}))[1])
    if "supervisor" in words:
        # With it gone, nobody waits for the ranks that the kernel kills.
        jobs.until(lambda: not jobs.alive())


def test_a_rank_that_gives_no_result_is_named():
    def after_returning():
        importlib.import_module("atexit").register(os._exit, 5)

    class Unloadable:
        def __reduce__(self):
            return int, ("nonsense",)

    for act, words in [
        (threading.Lock, "rank 0 returned a result that cannot be pickled: TypeError"),
        (Unloadable, "the result of rank 0 cannot be unpickled here: ValueError"),
        (lambda: os._exit(0), "rank 0 exited with status 0 before it returned"),
        (after_returning, "rank 0 returned, but then failed: exit status 5"),
    ]:
        assert words in str(failure(alcoll.Error, act, 1)[1])


def test_a_forked_child_does_not_speak_for_its_rank():
    def main():
        if (child := os.fork()) == 0:
            sys.exit(3)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert alcoll.spawn(main, 1) == [3]


def test_a_job_within_a_job_may_fail():
    def outer():
        try:
            alcoll.spawn(lambda: 1 / 0, 1)
        except ZeroDivisionError:
            return "went on"

    assert alcoll.spawn(outer, 1) == ["went on"]


def test_an_exception_in_the_caller_ends_the_job():
    def give_up(*_):
        raise TimeoutError

    def main(caller):
        os.kill(caller, signal.SIGUSR1)
        time.sleep(1000)

    previous = signal.signal(signal.SIGUSR1, give_up)
    try:
        with pytest.raises(TimeoutError):
            alcoll.spawn(main, 1, (os.getpid(),))
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ((print, 0), ValueError, "from 1 to 1024, not 0"),
        ((print, 1025), ValueError, "from 1 to 1024, not 1025"),
        ((print, 2.0), TypeError, "must be an int, not float"),
        ((None, 2), TypeError, "fn must be callable"),
        ((print, 2, "text"), TypeError, r"args=\(x,\)"),
        ((print, 2, [threading.Lock()]), TypeError, "cannot be pickled.*lock"),
    ],
)
def test_bad_arguments(arguments, kind, words):
    with pytest.raises(kind, match=words):
        alcoll.spawn(*arguments)
