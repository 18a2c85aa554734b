"""How the task gets to local ranks, and their outcomes back.

Both are files with no name, so nothing is left of them when a process is killed. A rank sends the
descriptor of its file over a socket that all ranks share, which keeps them in order of arrival.
"""

import fcntl
import os
import pickle
import socket
import tempfile
from typing import IO

from alcoll._spawn.outcome import Outcome


def new_file() -> IO[bytes]:
    # Pythons that were built for an old glibc lack it.
    if hasattr(os, "memfd_create"):
        return open(_above_standard_streams(os.memfd_create("alcoll-spawn")), "w+b")
    with tempfile.TemporaryFile() as file:
        return open(_above_standard_streams(os.dup(file.fileno())), "w+b")


def new_sockets() -> tuple[socket.socket, socket.socket]:
    """The caller's end, which does not block, and the ranks'."""
    pair = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    ours, theirs = (socket.socket(fileno=_above_standard_streams(end.detach())) for end in pair)
    ours.setblocking(False)
    # Whatever the program has made the default timeout.
    theirs.setblocking(True)
    return ours, theirs


def _above_standard_streams(descriptor: int) -> int:
    """In a process that has closed stdin, a new file is 0, which a child does not get to keep."""
    try:
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        os.close(descriptor)


def send(end: socket.socket, outcome: Outcome) -> None:
    with new_file() as file:
        pickle.dump(outcome, file)
        file.seek(0)
        socket.send_fds(end, [b"."], [file.fileno()])


def receive(end: socket.socket) -> list[Outcome]:
    """Those that have come."""
    outcomes: list[Outcome] = []
    while True:
        try:
            _, descriptors, _, _ = socket.recv_fds(end, 1, 1)
        except BlockingIOError:
            return outcomes
        if not descriptors:
            raise OSError("no descriptor is free for a rank's result. Raise the limit (ulimit -n).")
        with open(descriptors[0], "rb") as file:
            outcomes.append(pickle.load(file))
