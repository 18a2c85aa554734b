"""Runs commands as a user does, in a scratch folder, and checks that they leave no process."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import pytest

import alcoll

ROOT = Path(__file__).resolve().parents[2]


class Shell:
    root = ROOT

    def __init__(self, folder):
        self.folder = folder
        kept = ("PATH", "HOME", "LD_LIBRARY_PATH", "PYTHONPATH")
        self.env = {name: os.environ[name] for name in kept if name in os.environ}
        self.env["TEST_MARK"] = uuid.uuid4().hex

    def start(self, *command, **env):
        return subprocess.Popen(
            [str(word) for word in command],
            cwd=self.folder,
            env=self.env | env,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def finish(self, process):
        try:
            out, err = process.communicate(timeout=240)
        finally:
            process.kill()
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def run(self, *command, **env):
        return self.finish(self.start(*command, **env))

    def alcoll(self, *arguments):
        return self.run(sys.executable, "-m", "alcoll", *arguments)

    def bare(self, ranks, *arguments):
        """Runs a command where alcoll is the only package."""
        site = self.folder / "site"
        site.mkdir(exist_ok=True)
        if not (site / "alcoll").exists():
            (site / "alcoll").symlink_to(Path(alcoll.__file__).parent)
        command = [sys.executable, "-S", "-m", "alcoll"]
        return self.run(*command, "run", "-n", ranks, *command, *arguments, PYTHONPATH=str(site))

    def sabotaged(self, code, *arguments):
        """Runs a command on two ranks, after `code` on rank 1. Each prints its exit status."""
        script = [
            "import sys, alcoll, alcoll._cli",
            "if alcoll.rank() == 1:",
            textwrap.indent(textwrap.dedent(code), "    "),
            "print('status', alcoll._cli.main(sys.argv[1:]), file=sys.stderr)",
        ]
        return self.alcoll("run", "-n", 2, sys.executable, "-c", "\n".join(script), *arguments)

    def mpiexec(self, name):
        path = ROOT / ".envs" / name / "bin/mpiexec"
        if not path.exists():
            (pytest.fail if "CI" in os.environ else pytest.skip)(f"{name} is not in .envs")
        return path

    def alive(self):
        mark = f"TEST_MARK={self.env['TEST_MARK']}".encode()
        pids = []
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if mark in (path / "environ").read_bytes():
                    pids.append(int(path.name))
        return pids


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    deadline = time.monotonic() + 5
    while (left := shell.alive()) and time.monotonic() < deadline:
        time.sleep(0.05)
    for pid in left:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    assert not left, "processes were left behind"
