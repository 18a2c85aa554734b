"""The program of a rank that `spawn` has started."""

import faulthandler
import mmap
import os
import pickle
import socket
import sys
import threading

import cloudpickle

from alcoll._spawn import channel, task
from alcoll._spawn.outcome import Blame, Outcome

# For the exit handlers of a rank that has failed. A thread that never ends would hold up the job.
_EXIT_SECONDS = 5


def main(task_descriptor: str, socket_descriptor: str) -> int:
    faulthandler.enable()
    rank = int(os.environ["RANK"])
    caller = socket.socket(fileno=int(socket_descriptor))
    caller.set_inheritable(False)
    # Ranks share the file's offset, but not a map's.
    with open(int(task_descriptor), "rb") as file:
        packed = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    sys.argv = pickle.load(packed)
    outcome = task.run(rank, packed, cloudpickle.Pickler, leaves=False)
    channel.send(caller, outcome)
    return exit_status(outcome)


def exit_status(outcome: Outcome) -> int:
    if outcome.blame == Blame.NONE:
        return 0
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [1])
    timer.daemon = True
    timer.start()
    return 1
