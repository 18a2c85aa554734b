"""Runs one random job. Ranks are forks of this process, which has NumPy but not alcoll, and no
launcher ends the survivors of a fault."""

import ctypes
import faulthandler
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from soak.rank import Rank


@dataclass
class Record:
    """All that is known of a job that has ended."""

    statuses: dict[int, int] = field(default_factory=dict)
    events: list[dict] = field(default_factory=list)
    outputs: dict[int, str] = field(default_factory=dict)
    hung: list[int] = field(default_factory=list)
    orphans: bool = False
    litter: list[str] = field(default_factory=list)


def _move(program, rank, hosts):
    """Enters the network of the host that the seed chooses, and gives the rank's variables."""
    layout = random.Random(program.seed).choices(hosts, k=program.size)
    with open(f"/proc/{layout[rank].pid}/ns/net") as network:
        assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
    return {
        "ALCOLL_BACKEND": "tcp",
        "ALCOLL_SECRET": f"the secret of job {program.seed}",
        "MASTER_ADDR": layout[0].address,
        "MASTER_PORT": "29500",
        "LOCAL_RANK": str(layout[:rank].count(layout[rank])),
        "LOCAL_WORLD_SIZE": str(layout.count(layout[rank])),
    }


def _become(program, rank, folder, gate, hosts):
    """Ends as any script does, through Python's exit handlers."""
    os.setpgid(0, 0)
    os.chdir(folder / "work")
    output = os.open(folder / f"{rank}.out", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.register(signal.SIGUSR1)
    # On one host the address only names the job.
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": f"{os.getppid()}", "TMPDIR": os.getcwd()}
    job |= _move(program, rank, hosts) if hosts else {}
    os.environ.update(job, RANK=str(rank), WORLD_SIZE=str(program.size))
    player = Rank(program, rank, os.open(folder / "events", os.O_WRONLY | os.O_APPEND))
    # All start together, once the last has imported alcoll and closed its end.
    os.dup2(output, gate[1])
    os.read(gate[0], 1)
    player.run()
    sys.exit()


def _events(folder):
    return [json.loads(line) for line in (folder / "events").read_text().split("\n")[:-1]]


def _supervise(pids, folder, patience, record):
    """Waits for the ranks, and lets those that have stopped go on in their time."""
    deadline, stopped, stops = time.monotonic() + patience, {}, []
    while (running := pids.keys() - record.statuses.keys()) and time.monotonic() < deadline:
        for rank in running:
            pid, status = os.waitpid(pids[rank], os.WNOHANG | os.WUNTRACED)
            if pid and os.WIFSTOPPED(status):
                armed = [e for e in _events(folder) if e["rank"] == rank and e["event"] == "armed"]
                now = time.monotonic()
                due = [e for e in armed if e["kind"] in ("stop", "freeze") and e["due"] <= now]
                stopped[rank] = last = max(due, key=lambda event: event["due"]) | {"at": now}
                stops.append(last | {"event": "stopped"})
            elif pid:
                record.statuses[rank] = os.waitstatus_to_exitcode(status)
                stopped.pop(rank, None)
        for rank, stop in list(stopped.items()):
            is_over = stop["kind"] == "stop" and time.monotonic() > stop["at"] + stop["lasts"]
            if is_over or len(stopped) + len(record.statuses) == len(pids):
                os.kill(pids[rank], signal.SIGCONT)
                del stopped[rank]
        time.sleep(0.005)
    record.hung = sorted(running)
    record.events = sorted(_events(folder) + stops, key=lambda event: event["at"])


def _end(pids, record):
    """Each rank leads a process group, which holds whatever it has left running."""
    unfinished = [pids[rank] for rank in pids.keys() - record.statuses.keys()]
    for pid in unfinished:
        os.kill(pid, signal.SIGUSR1)
    time.sleep(0.2 * bool(unfinished))
    for pid in unfinished:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    for pid in pids.values():
        try:
            os.killpg(pid, signal.SIGKILL)
            record.orphans = True
        except ProcessLookupError:
            pass


def run(program, patience, hosts=()):
    """A rank that still runs after `patience` seconds has hung."""
    assert "alcoll" not in sys.modules
    folder = Path(tempfile.mkdtemp(prefix="alcoll-soak-"))
    (folder / "work").mkdir()
    (folder / "events").touch()
    record, pids, gate = Record(), {}, os.pipe()
    shared = set(Path("/dev/shm").glob("*alcoll*"))
    sys.stdout.flush()
    for rank in range(program.size):
        pids[rank] = os.fork() or _become(program, rank, folder, gate, hosts)
    try:
        for end in gate:
            os.close(end)
        _supervise(pids, folder, patience, record)
    finally:
        _end(pids, record)
        record.outputs = {int(path.stem): path.read_text() for path in folder.glob("*.out")}
        new = {*(folder / "work").iterdir(), *Path("/dev/shm").glob("*alcoll*")} - shared
        record.litter = sorted(map(str, new))
        shutil.rmtree(folder)
    return record
