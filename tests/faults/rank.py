"""What ranks use to cause faults and to check what comes of them."""

import contextlib
import glob
import os
import re
import resource
import signal
import threading
import time
import types

from launch.steps import post, state, wait_for

import alcoll


def until(condition):
    deadline = time.monotonic() + 15
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def read(name):
    wait_for(name)
    with open(name) as file:
        return file.read()


def mark(event):
    """Records when something happens. The monotonic clock is the same in all processes."""
    post(event, time.monotonic())


def since(event):
    return time.monotonic() - float(read(event))


def entering(name):
    """Says that this thread's next sleep is inside a call."""
    post(f"entering-{name}", threading.get_native_id())


def blocked(name):
    """Waits until the thread that was `entering(name)` sleeps, and gives its id."""
    thread = int(read(f"entering-{name}"))
    until(lambda: state(thread) == "S")
    return thread


def joined(name):
    """Like `blocked`, for a rank at start-up: it also has the job's shared memory, or on tcp has
    got as far as it can towards rank 0."""
    pid = blocked(name)
    if os.environ.get("ALCOLL_BACKEND") == "tcp":
        # Each step of the handshake ends in a sleep.
        naps = _naps(pid)
        until(lambda: _naps(pid) > naps + 100)
    else:
        until(lambda: "memfd:alcoll" in read(f"/proc/{pid}/maps"))
    return blocked(name)


def _naps(pid):
    return int(re.search(r"^voluntary_ctxt_switches:(.*)", read(f"/proc/{pid}/status"), re.M)[1])


def gone(name):
    """Waits until the process that was `entering(name)` has ended."""
    pid = read(f"entering-{name}")
    # Its main thread is a zombie first. Its files and locks go with the last thread.
    until(lambda: state(pid) in "ZX" and len(glob.glob(f"/proc/{pid}/task/*")) <= 1)


def kill(pid=None):
    mark("fault")
    os.kill(pid or os.getpid(), signal.SIGKILL)


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    until(lambda: state(pid) == "T")


@contextlib.contextmanager
def raises(kind, *fragments):
    caught = types.SimpleNamespace()
    try:
        yield caught
    except kind as error:
        caught.message = str(error)
        assert all(fragment in caught.message for fragment in fragments), fragments
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


@contextlib.contextmanager
def loses(culprit, *fragments, event="fault"):
    """Expects a `PeerError` whose first line names only `culprit`, within 1 s of `event`."""
    with raises(alcoll.PeerError, *fragments) as caught:
        yield
    if event:
        delay = since(event)
        assert delay < 1, f"it took {delay:.2f} s"
    named = re.findall(r"\branks? (\d+(?:(?:-|, )\d+)*)", caught.message.splitlines()[0])
    assert set(named) == {str(culprit)}, caught.message


@contextlib.contextmanager
def spare_descriptors(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, limits[1]))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.dup(0))
    for _ in range(count):
        os.close(taken.pop())
    try:
        yield
    finally:
        for descriptor in taken:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def side_by_side(function, items):
    """Runs `function` on each item in a thread of its own, and raises the first failure."""
    failures = []

    def run(item):
        try:
            function(item)
        except BaseException as failure:
            failure.add_note(f"in the thread for {item!r}")
            failures.append(failure)

    threads = [threading.Thread(target=run, args=[item], daemon=True) for item in items]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]


def check_world():
    """Checks that all ranks can work together."""
    size = alcoll.size()
    assert alcoll.allreduce(alcoll.rank() + 1) == size * (size + 1) // 2
