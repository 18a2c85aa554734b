"""The caller's side of `spawn`. `alcoll run` places, supervises and ends the ranks."""

import os
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle

from alcoll._native import MAX_LOCAL_RANKS
from alcoll._spawn import channel, task
from alcoll._spawn.job import Job, environment, python
from alcoll._spawn.outcome import results


def run(fn: Callable[..., Any], n: int, args: Sequence[Any]) -> list[Any]:
    size = task.check_size(n, MAX_LOCAL_RANKS)
    ours, theirs = channel.new_sockets()
    with ours, theirs, channel.new_file() as file:
        pickle.dump(sys.argv, file)
        definitions = task.pack(fn, args, file, cloudpickle.Pickler)
        file.flush()
        descriptors = file.fileno(), theirs.fileno()
        rank = python("alcoll._spawn.rank", *descriptors)
        launcher = python("alcoll._spawn.launcher", os.getpid(), size, *rank)
        job = Job(launcher, environment(), ours, channel.receive, descriptors)
        job.finish()
    return results(job.all_outcomes(size), definitions)
