"""A fixture that starts jobs and checks that they leave no process behind."""

import contextlib
import functools
import inspect
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import pytest
from harness import litter
from launch import steps

PATIENCE = 20

PRELUDE = f"""\
{inspect.getsource(steps)}
import signal, subprocess, sys
rank = int(os.environ["RANK"])
def ready():
    post(f"ready{{rank}}", os.getpid())
"""


def unavailable(reason):
    """Skips a test that this machine cannot run. CI must be able to run it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@functools.cache
def two_cpus():
    """Two CPUs, in the order in which they are dealt to ranks."""
    command = [*Jobs.alcoll, "run", "-n", "2", "--inference", "--dry-run", "--json", "true"]
    ranks = json.loads(subprocess.check_output(command, env={}, timeout=PATIENCE))["ranks"]
    cpus = [rank["cpus"][0] for rank in ranks]
    if cpus[0] == cpus[1]:
        unavailable("two CPUs are needed")
    return cpus


class Jobs:
    """Starts launchers in a scratch folder. A variable marks every process that comes of them."""

    alcoll = (sys.executable, "-m", "alcoll")
    state = staticmethod(steps.state)

    def __init__(self, folder):
        self.folder = folder
        self.env = {"PATH": os.environ["PATH"], "TEST_MARK": uuid.uuid4().hex}
        for name in ("PYTHONPATH", "LD_LIBRARY_PATH"):
            if name in os.environ:
                self.env[name] = os.environ[name]
        self.launchers = []
        self.sockets = []

    def port(self):
        """A port that no other job on this host has until the test ends."""
        self.sockets.append(socket.socket())
        self.sockets[-1].bind(("127.0.0.1", 0))
        return self.sockets[-1].getsockname()[1]

    def python(self, code, packages=False):
        """The command for a Python rank. It starts faster if it needs no installed packages."""
        flags = [] if packages else ["-S"]
        return [sys.executable, *flags, "-c", PRELUDE + textwrap.dedent(code)]

    def command(self, size, rank):
        """The launcher's command line. `rank` is Python code or a command."""
        rank = self.python(rank) if isinstance(rank, str) else rank
        return [*self.alcoll, "run", "-n", str(size), *rank]

    def popen(self, command, env=None, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        options = {**streams, "stderr": subprocess.PIPE, "start_new_session": True, **options}
        env = self.env | (env or {})
        self.launchers.append(subprocess.Popen(command, cwd=self.folder, env=env, **options))
        return self.launchers[-1]

    def start(self, size, rank, **options):
        return self.popen(self.command(size, rank), **options)

    def finish(self, launcher, input=None, timeout=PATIENCE):
        out, err = launcher.communicate(input, timeout)
        return subprocess.CompletedProcess(launcher.args, launcher.returncode, out, err)

    def run(self, size, rank, **options):
        return self.finish(self.start(size, rank, **options))

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, "timed out"
            time.sleep(0.005)

    def post(self, name):
        (self.folder / name).touch()

    def posted(self, name):
        """Waits for a rank to post `name`, and returns its text."""
        self.until((self.folder / name).exists)
        return (self.folder / name).read_text()

    def ready(self, size):
        """Waits for all ranks to call `ready`, and returns their process ids."""
        return [int(self.posted(f"ready{rank}")) for rank in range(size)]

    def alive(self):
        mark = f"TEST_MARK={self.env['TEST_MARK']}".encode()
        pids = []
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if mark in (path / "environ").read_bytes():
                    pids.append(int(path.name))
        return pids

    def command_lines(self):
        """Those of all the test's processes, as any user can read them."""
        lines = b""
        for pid in self.alive():
            with contextlib.suppress(OSError):
                lines += Path(f"/proc/{pid}/cmdline").read_bytes()
        return lines


@pytest.fixture
def jobs(tmp_path):
    jobs = Jobs(tmp_path)
    yield jobs
    left = jobs.alive()
    litter.remove(litter.shared_files(left))
    for pid in left:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    for launcher in jobs.launchers:
        with launcher:
            launcher.kill()
    for reserved in jobs.sockets:
        reserved.close()
    assert not left, "processes were left behind"
