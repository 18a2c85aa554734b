"""An elastic program that runs until it is told to stop, and a test's view of its worlds."""

import json
import os
import signal
from typing import NamedTuple

# The state names the first rank 0, which a newcomer can only learn from a survivor.
_PROGRAM = """
import json, alcoll
{before}
place = f"{{os.uname().nodename}}:{{alcoll.local_rank()}}"
state = alcoll.elastic.State(origin=os.getpid(), step=0)

@alcoll.elastic.run
def train(state):
    members = alcoll.allgather_object([place, os.getpid()])
    if alcoll.rank() == 0:
        post("world", json.dumps(members))
    while not alcoll.allreduce(int(os.path.exists("stop")), "max"):
        {each_step}
        state.step += 1
        state.commit()
        time.sleep(0.02)

train(state)
print(f"{{alcoll.rank()}}/{{alcoll.size()}} from {{state.origin}}")
"""


def program(jobs, before="", each_step=""):
    return jobs.python(_PROGRAM.format(before=before, each_step=each_step), packages=True)


class Member(NamedTuple):
    # Its host and slot, as node1:0.
    place: str
    pid: int

    def kill(self, signum=signal.SIGKILL):
        os.kill(self.pid, signum)


class Training:
    def __init__(self, jobs, command, env=None):
        self.jobs = jobs
        self.log = jobs.folder / "log"
        with self.log.open("w") as log:
            env = {"OPENBLAS_NUM_THREADS": "1", **(env or {})}
            self.launcher = jobs.popen(command, env, stderr=log, text=True)

    def until(self, condition):
        try:
            self.jobs.until(lambda: self.launcher.poll() is not None or condition())
        finally:
            assert condition(), self.log.read_text()

    def world(self, size, without=()):
        """Waits for a world of that size, with none of those members."""
        file, members = self.jobs.folder / "world", []

        def has_started():
            if len(members) != size or set(members) & set(without):
                found = json.loads(file.read_text()) if file.exists() else []
                members[:] = [Member(*member) for member in found]
            return len(members) == size and not set(members) & set(without)

        self.until(has_started)
        return members

    def said(self):
        lines = self.log.read_text().splitlines()
        return [it.removeprefix("alcoll run: ") for it in lines if it.startswith("alcoll run: ")]

    def hear(self, text):
        self.until(lambda: text in self.log.read_text())

    def status(self):
        return self.jobs.finish(self.launcher).returncode

    def stop(self, size, origin):
        """Checks that `size` ranks end well, all with the state of the member `origin`."""
        self.jobs.post("stop")
        result = self.jobs.finish(self.launcher)
        assert result.returncode == 0, self.log.read_text()
        expected = [f"{rank}/{size} from {origin.pid}" for rank in range(size)]
        assert sorted(result.stdout.splitlines()) == expected


def holdings(pid):
    """A process's descriptors, threads, and KiB of private memory."""
    with open(f"/proc/{pid}/status") as file:
        status = dict(line.split(":", 1) for line in file)
    descriptors = len(os.listdir(f"/proc/{pid}/fd"))
    return descriptors, int(status["Threads"]), int(status["RssAnon"].split()[0])
