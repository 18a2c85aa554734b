"""Training in exact arithmetic. Each step depends on the last, so a lost or repeated one shows."""

import glob
import hashlib
import json
import os
import sys

import numpy as np

import alcoll

PRIME = 1_000_003
# Enough bytes to go through the hosts' leaders.
WEIGHTS = 10_000


def report(event, **values):
    print(json.dumps({"event": event, "pid": os.getpid(), **values}), flush=True)


def usage():
    with open("/proc/self/statm") as file:
        pages = [int(word) for word in file.read().split()]
    with open("/proc/self/maps") as file:
        mappings = len(file.readlines())
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(glob.glob("/proc/self/task/*")),
        "mappings": mappings,
        # Shared pages come and go with the world.
        "KiB": (pages[1] - pages[2]) * 4,
    }


@alcoll.elastic.run
def train(state, is_over):
    report("synced", epoch=alcoll._native.epoch(), size=alcoll.size(), usage=usage())
    while True:
        for batch in state.sampler:
            gradient = np.zeros(WEIGHTS, np.int64)
            for sample in batch:
                gradient += (state.weights * (sample + 2) + sample) % PRIME
            gradient, stops = alcoll.allreduce((gradient, int(is_over(state.step))))
            if stops:
                return
            state.weights[:] = (state.weights + gradient) % PRIME
            state.step += 1
            state.commit()
        state.sampler.set_epoch(state.sampler.epoch + 1)


def main(ending):
    """`ending` is a number of steps, or a file that will appear."""
    report("born", host=os.uname().nodename)
    sampler = alcoll.elastic.Sampler(range(101), global_batch_size=12)
    state = alcoll.elastic.State(weights=np.arange(WEIGHTS), sampler=sampler, step=0)
    train(state, lambda step: step == int(ending) if ending.isdigit() else os.path.exists(ending))
    report("done", step=state.step, weights=hashlib.sha256(state.weights).hexdigest())


if __name__ == "__main__":
    main(sys.argv[1])
