"""Starts ranks by hand, so that no launcher ends the survivors of a fault.

A rank runs a function of the test, and fails the test by failing an assertion.
"""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
from faults.script import script
from launch.processes import PATIENCE

KILLED = -signal.SIGKILL


def slow(*values):
    """Parameters that `make quick` leaves out."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


class Starter:
    def __init__(self, jobs, backend="shm"):
        self.jobs = jobs
        self.backend = backend

    def job(self, size, main, env=None, wrapper=()):
        """A job whose ranks have yet to be started."""
        if self.backend != "tcp":
            return Job(self.jobs, size, main, env or {}, wrapper)
        settings = {"ALCOLL_BACKEND": "tcp", "ALCOLL_SECRET": self.jobs.env["TEST_MARK"]}
        job = Job(self.jobs, size, main, settings | (env or {}), wrapper)
        # Rank 0 can then listen at the port that is kept for the job.
        self.jobs.sockets[-1].setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return job

    def start(self, size, main, env=None, wrapper=()):
        job = self.job(size, main, env, wrapper)
        for rank in range(size):
            job.start(rank)
        return job

    def run(self, size, main, env=None, wrapper=(), statuses=None, timeout=PATIENCE):
        return self.start(size, main, env, wrapper).finish(statuses, timeout)


class Job:
    def __init__(self, jobs, size, main, env, wrapper):
        port = jobs.port()
        self.jobs = jobs
        self.script = jobs.folder / f"job{port}.py"
        self.script.write_text(script(main))
        self.command = [*wrapper, sys.executable, self.script]
        paths = [str(Path(__file__).parents[1]), jobs.env.get("PYTHONPATH")]
        self.env = {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "OMP_NUM_THREADS": "1",
            "WORLD_SIZE": str(size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            **env,
        }
        self.processes = []

    def start(self, rank, **env):
        # Not a pipe: the children of a killed rank would hold it open.
        with self.log(len(self.processes)).open("w") as log:
            env = self.env | {"RANK": str(rank)} | env
            self.processes.append(self.jobs.popen(self.command, env, stdout=log, stderr=log))
        return self.processes[-1]

    def log(self, index):
        return self.script.with_suffix(f".{index}.log")

    def finish(self, statuses=None, timeout=PATIENCE):
        """Gives each process's output. Those that `statuses` leaves out must exit with 0."""
        expected = [(statuses or {}).get(index, 0) for index in range(len(self.processes))]
        deadline = time.monotonic() + timeout
        while True:
            found = [process.poll() for process in self.processes]
            wrong = any(got not in (None, want) for got, want in zip(found, expected, strict=True))
            if wrong or None not in found or time.monotonic() > deadline:
                break
            time.sleep(0.005)
        outputs = [self.log(index).read_text() for index in range(len(found))]
        if found != expected:
            for process in self.processes:
                process.kill()
                process.wait()
            logs = "".join(f"\n--- process {index}\n{text}" for index, text in enumerate(outputs))
            raise AssertionError(f"exit statuses are {found}, not {expected}{logs}")
        return outputs
