"""Starts many small jobs from one process, which imports a framework once for all their ranks."""

import os
import pickle
import secrets
import signal
import socket
import sys
import tempfile
import time
import traceback

from launch.steps import post, wait_for

import alcoll.elastic

DEAD = "dead"


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def meet(name):
    """Before a kill outside `run`: a regroup would fail a call that another rank is still in."""
    rank, size = alcoll.rank(), alcoll.size()
    post(f"{name}.{rank}")
    wait_for(*(f"{name}.{each}" for each in range(size)))


def job(size, main, *arguments, backend="shm", seconds=120):
    """Gives what `main(rank, *arguments)` returns on each rank, or DEAD for one that was killed."""
    with socket.socket() as reserved, tempfile.TemporaryDirectory(dir=".") as folder:
        reserved.bind(("127.0.0.1", 0))
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        env = {
            "WORLD_SIZE": str(size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(reserved.getsockname()[1]),
            "ALCOLL_BACKEND": backend,
            "ALCOLL_SECRET": secrets.token_hex(16),
        }
        sys.stdout.flush()
        pids = []
        for rank in range(size):
            pids.append(os.fork())
            if not pids[-1]:
                os.environ.update(env, RANK=str(rank))
                _be_rank(folder, rank, main, arguments)
        statuses = _reap(pids, seconds)
        case = f"{main.__name__}{arguments} on {backend}"
        assert set(statuses) <= {0, -signal.SIGKILL}, f"{case} has ended with {statuses}"
        return [DEAD if status else _load(folder, rank) for rank, status in enumerate(statuses)]


def _be_rank(folder, rank, main, arguments):
    status = 1
    try:
        os.chdir(folder)
        result = main(rank, *arguments)
        with open(f"result{rank}", "wb") as file:
            pickle.dump(result, file)
        alcoll.shutdown()
        status = 0
    except BaseException:
        print(f"on the first world's rank {rank}:\n{traceback.format_exc()}", file=sys.stderr)
    finally:
        sys.stdout.flush()
        os._exit(status)


def _load(folder, rank):
    with open(f"{folder}/result{rank}", "rb") as file:
        return pickle.load(file)


def _reap(pids, seconds):
    statuses, deadline = dict.fromkeys(pids), time.monotonic() + seconds
    while None in statuses.values() and 1 not in statuses.values() and time.monotonic() < deadline:
        time.sleep(0.002)
        for pid in [pid for pid, status in statuses.items() if status is None]:
            ended, status = os.waitpid(pid, os.WNOHANG)
            statuses[pid] = os.waitstatus_to_exitcode(status) if ended else None
    for pid in [pid for pid, status in statuses.items() if status is None]:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    return list(statuses.values())


def survivors(results):
    return [result for result in results if not (isinstance(result, str) and result == DEAD)]


def agreed(results, lost):
    """The one result of all ranks but those, which must have been killed."""
    dead = [rank for rank, each in enumerate(results) if not survivors([each])]
    assert dead == sorted(lost), f"ranks {dead} were killed, not {lost}"
    first, *others = survivors(results)
    assert all(other == first for other in others), results
    return first
