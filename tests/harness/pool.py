"""Ranks that outlive a test, so that start-up and imports are paid for once."""

import contextlib
import inspect
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

from harness import litter
from harness.backends import BACKENDS

# Below pytest's own limit, so that a hang is reported with the ranks' stacks.
TIMEOUT = 200
# How long the other ranks get to report once one has failed. They are usually waiting for it.
GRACE = 1


class RankFailure(AssertionError):
    """A rank raised, died or did not answer."""


def environment():
    """This process's, less what would make a rank behave differently from one run to the next."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("ALCOLL_")}
    path = [str(Path(__file__).parents[1]), *filter(None, [env.get("PYTHONPATH")])]
    return env | {
        "PYTHONPATH": os.pathsep.join(path),
        "PYTHONOPTIMIZE": "",
        "ALCOLL_LOG": "info",
        # Frees ranks that are stuck in a call after pytest itself was killed.
        "ALCOLL_TIMEOUT": str(TIMEOUT + 20),
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "JAX_PLATFORMS": "cpu",
        "TF_CPP_MIN_LOG_LEVEL": "2",
    }


def _birth(pid):
    """When a process started, or None if it is gone. Some Pythons and sandboxes have no pidfds."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[19]
    except (FileNotFoundError, ProcessLookupError):
        return None


class Pool:
    """One job. After any failure it is closed, since its ranks may be out of step."""

    def __init__(self, backend, size):
        self.size = size
        self.links = []
        # A process id can come to mean another process, which would have started later.
        self.births = []
        self.pids, self.litter = [], set()
        self.launcher = None
        # Nameless, so that nothing is left even if pytest is killed.
        self.log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self.shown = 0
        self.closed = False
        with self._closing_on_failure(), tempfile.TemporaryDirectory() as folder:
            self._start(backend, f"{folder}/socket")

    def _start(self, name, address):
        backend = BACKENDS[name]
        rank = [sys.executable, "-m", "harness.rank", name, address]
        with socket.socket(socket.AF_UNIX) as door:
            door.bind(address)
            door.listen(self.size)
            self.launcher = subprocess.Popen(
                [*backend.launcher(self.size), *rank],
                env=environment() | backend.setup() | backend.env,
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                start_new_session=True,
            )
            deadline = time.monotonic() + TIMEOUT
            while len(self.links) < self.size:
                if wait([door], 0.1):
                    self.links.append(Connection(door.accept()[0].detach()))
                    self.pids.append(self.links[-1].recv())
                    self.births.append(_birth(self.pids[-1]))
                elif self.launcher.poll() is not None or time.monotonic() > deadline:
                    self._fail(f"only {len(self.links)} of {self.size} ranks started")
        ranks = self._collect(TIMEOUT)
        self.litter = litter.shared_files(self.pids)
        self.links = [self.links[ranks.index(rank)] for rank in range(self.size)]
        if not self.has_logged(backend.logs):
            self._fail(f"start-up did not log {backend.logs!r}")

    def run(self, function, *arguments, timeout=TIMEOUT, **keywords):
        """Each rank's result of a module-level `function(world, *arguments, **keywords)`."""
        __tracebackhide__ = True
        source = inspect.getfile(inspect.unwrap(function))
        self.shown = len(self._output())
        with self._closing_on_failure():
            for link in self.links:
                link.send((source, function.__name__, arguments, keywords))
            return self._collect(timeout)

    def has_logged(self, text, timeout=10):
        """The launcher passes output on in its own time, hence the wait."""
        deadline = time.monotonic() + timeout
        while text not in self._output():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    def _output(self):
        # The launcher shares the file's position.
        log = self.log.fileno()
        return os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace")

    def _collect(self, timeout):
        __tracebackhide__ = True
        deadline = time.monotonic() + timeout
        pending = {link: rank for rank, link in enumerate(self.links)}
        results, failures = [None] * self.size, {}
        while pending and (ready := wait(list(pending), max(0, deadline - time.monotonic()))):
            for link in ready:
                rank = pending.pop(link)
                try:
                    results[rank], failure = link.recv()
                except (EOFError, ConnectionError):
                    failure = "died"
                if failure:
                    failures.setdefault(failure, []).append(rank)
                    deadline = min(deadline, time.monotonic() + GRACE)
        if pending and not failures:
            self._signal(signal.SIGUSR1)
            time.sleep(GRACE)
        if pending:
            failures["did not answer in time"] = list(pending.values())
        if failures:
            self._fail("\n".join(f"ranks {sorted(who)}: {text}" for text, who in failures.items()))
        return results

    def _fail(self, text):
        __tracebackhide__ = True
        output = self._output()[self.shown :]
        raise RankFailure(f"{text}\nThe ranks' output:\n{output}" if output else text)

    def _signal(self, number):
        for pid, birth in zip(self.pids, self.births, strict=False):
            if birth and _birth(pid) == birth:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    @contextlib.contextmanager
    def _closing_on_failure(self):
        try:
            yield
        except BaseException:
            self._signal(signal.SIGKILL)
            self._end()
            raise

    def close(self):
        """Lets the ranks exit, which they must do cleanly after all that tests did to them."""
        if self.closed:
            return
        self.shown = len(self._output())
        with self._closing_on_failure():
            for link in self.links:
                link.close()
            if status := self.launcher.wait(TIMEOUT):
                self._fail(f"the job ended with status {status}")
        self._end()

    def _end(self):
        self.closed = True
        if self.launcher:
            self.launcher.terminate()
            try:
                self.launcher.wait(10)
            except subprocess.TimeoutExpired:
                self.launcher.kill()
                self.launcher.wait()
        for link in self.links:
            link.close()
        self.log.close()
        litter.remove(self.litter)


class Pools:
    """One pool for each backend and size, started on first use and replaced after a failure."""

    def __init__(self):
        self.pools = {}

    def get(self, *key):
        if key not in self.pools or self.pools[key].closed:
            self.pools[key] = Pool(*key)
        return self.pools[key]

    def close(self):
        with contextlib.ExitStack() as stack:
            for pool in self.pools.values():
                stack.callback(pool.close)
