"""Kills ranks of an elastic job across hosts, and checks its result: `python -m soak.elastic`."""

import argparse
import collections
import contextlib
import json
import os
import queue
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from harness.namespaces import SSH_DOUBLE, Network
from harness.pidfds import pidfd_open, pidfd_send_signal

RANK = str(Path(__file__).with_name("elastic_rank.py"))
PATIENCE = 60
# A rank's share of links depends on its place, and its heap on the moment.
SLACK = {"descriptors": 8, "threads": 1, "mappings": 20, "KiB": 2048}
# The kills for which one rank is spared, so that it shows any growth and holds the state.
TERM = 250


class Job:
    def __init__(self, command, env):
        self.launcher = subprocess.Popen(
            command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        self.lines, self.said = queue.SimpleQueue(), collections.deque(maxlen=60)
        threading.Thread(target=self._read, daemon=True).start()
        # By process id: a handle that cannot come to mean another process, and the host.
        self.alive = {}
        self.worlds = collections.defaultdict(dict)
        self.usage = collections.defaultdict(list)
        self.results, self.surprises = [], []

    def _read(self):
        for line in self.launcher.stdout:
            self.lines.put(line)
        self.lines.put(None)

    def listen(self, seconds):
        """Takes in one line. False at the end of the output."""
        line = self.lines.get(timeout=seconds)
        if line is None:
            return False
        self.said.append(line)
        if "{" not in line:
            is_expected = "killed by SIGKILL" in line or "replace" in line
            self.surprises += [] if is_expected else [line]
            return True
        event = json.loads(line[line.index("{") :])
        if event["event"] == "born":
            self.alive[event["pid"]] = pidfd_open(event["pid"]), event["host"]
        elif event["event"] == "synced":
            self.worlds[event["epoch"]][event["pid"]] = event["size"]
            self.usage[event["pid"]].append(event["usage"])
        else:
            self.results.append((event["step"], event["weights"]))
        return True

    def wait(self, seconds):
        deadline = time.monotonic() + seconds
        with contextlib.suppress(queue.Empty):
            while self.listen(max(deadline - time.monotonic(), 0)):
                pass

    def world(self, least):
        """Waits until so many ranks or more train, and gives them."""
        while True:
            members = self.worlds[max(self.worlds, default=0)]
            is_whole = len(members) in members.values() and members.keys() <= self.alive.keys()
            if is_whole and len(members) >= least:
                return list(members)
            if not self.listen(PATIENCE):
                raise ChildProcessError("the job has ended")

    def kill(self, pid):
        handle, _ = self.alive.pop(pid)
        pidfd_send_signal(handle, signal.SIGKILL)
        os.close(handle)


def strike(job, spared, chance):
    """Kills a rank, a newcomer or all of a host, and then maybe more during the regroup."""
    kills = 0
    while others := [pid for pid in job.alive if pid != spared]:
        first = chance.choice(others)
        victims = [pid for pid in others if job.alive[pid][1] == job.alive[first][1]]
        for pid in victims if chance.random() < 0.1 else [first]:
            job.kill(pid)
            kills += 1
        if chance.random() < 0.6:
            break
        job.wait(chance.uniform(0, 0.2))
    return kills


def growth(history):
    """How far the later half of a rank's worlds is above the earlier one."""
    early, late = history[: len(history) // 2], history[len(history) // 2 :]
    return {key: max(it[key] for it in late) - max(it[key] for it in early) for key in SLACK}


def soak(job, size, kills, chance, ending):
    done, veterans = 0, []
    while done < kills:
        if done >= TERM * len(veterans):
            veterans.append(max(job.world(size), key=list(job.alive).index))
        job.world(chance.choice([size, size, size - 2]))
        job.wait(chance.uniform(0, 0.1))
        done += strike(job, veterans[-1], chance)
    job.world(size)
    ending.touch()
    while job.listen(PATIENCE):
        pass

    problems = [f"the job printed {line!r}" for line in job.surprises[:20]]
    if job.launcher.wait() or len(job.results) != size or len(set(job.results)) != 1:
        return [*problems, f"status {job.launcher.returncode}, with results {job.results}"]
    steps, weights = job.results[0]
    alone = subprocess.check_output([sys.executable, RANK, str(steps)], text=True)
    if json.loads(alone.splitlines()[-1])["weights"] != weights:
        problems.append("the weights are not those of one process")
    print(f"{done} kills, {max(job.worlds)} regroups, {steps} steps")
    for history in [job.usage[pid] for pid in veterans if len(job.usage[pid]) >= 10]:
        grown = growth(history)
        print(f"a rank of {len(history)} worlds ends with {history[-1]}, and grew by {grown}")
        problems += [f"{key} grew by {grown[key]}" for key in SLACK if grown[key] > SLACK[key]]
    return problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--hosts", type=int, default=3, help="made-up ones, with two ranks each")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ |= {"OMP_NUM_THREADS": "1", "ALCOLL_SSH": str(SSH_DOUBLE / "ssh")}
    # Closing the network ends whatever runs on it.
    with Network(options.hosts) as network, tempfile.TemporaryDirectory() as folder:
        hosts = ",".join(f"{host.name}:2" for host in network.hosts)
        run = ["run", "--launcher=ssh", "-H", hosts, "--min-ranks=1", "--max-restarts=1000000"]
        ending, started = Path(folder) / "end", time.monotonic()
        command = [sys.executable, "-m", "alcoll", *run, sys.executable, RANK, ending]
        job = Job([*network.hosts[0].enter, *command], os.environ)
        try:
            chance = random.Random(options.seed)
            problems = soak(job, 2 * options.hosts, options.kills, chance, ending)
        except (queue.Empty, ChildProcessError) as error:
            problems = [str(error) or "the job hangs", f"its last lines:\n{''.join(job.said)}"]
    job.launcher.wait(PATIENCE)
    print(f"{time.monotonic() - started:.0f} s; problems:", *problems or ["none"], sep="\n  ")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
