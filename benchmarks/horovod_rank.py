"""One rank of compare_horovod.py, on whatever `import horovod` gives. It must run on Python 3.9.

Between turns it sleeps on the driver's socket. Requests and replies are lines of JSON.
"""

from __future__ import annotations

import json
import os
import random
import re
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import horovod.torch as hvd

# A call to time, and whether its result is right.
Prepared = tuple[Callable[[], object], bool]


def _is_average(result: torch.Tensor) -> bool:
    return bool(torch.allclose(result, torch.tensor((hvd.size() - 1) / 2)))


def allreduce(nbytes: int, in_place: bool = False) -> Prepared:
    x = torch.full([max(nbytes // 4, 1)], float(hvd.rank()))
    reduce = hvd.allreduce_ if in_place else hvd.allreduce
    # Horovod caches its negotiation only for a call with a name.
    name = f"x {nbytes} {in_place}"
    return lambda: reduce(x, name=name), _is_average(reduce(x, name=name))


def named(count: int, is_shuffled: bool) -> Prepared:
    pairs = [(f"y{number}", torch.full([256], float(hvd.rank()))) for number in range(count)]
    if is_shuffled:
        random.Random(hvd.rank()).shuffle(pairs)

    def call() -> list[torch.Tensor]:
        handles = [hvd.allreduce_async(x, name=name) for name, x in pairs]
        return [hvd.synchronize(handle) for handle in handles]

    return call, all(map(_is_average, call()))


def step(width: int, layers: int, is_distributed: bool) -> Prepared:
    torch.manual_seed(hvd.rank())
    x = torch.randn(8, width)
    pairs = [(torch.nn.Linear(width, width), torch.nn.ReLU()) for _ in range(layers)]
    model = torch.nn.Sequential(*(module for pair in pairs for module in pair))
    hvd.broadcast_parameters(model.state_dict(), 0)
    optimizer: Any = torch.optim.SGD(model.parameters(), lr=0.1)
    if is_distributed:
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

    def call() -> None:
        optimizer.zero_grad()
        (model(x) - 1).square().mean().backward()
        optimizer.step()

    call()
    weights = hvd.allgather(pairs[-1][0].weight.detach()[None], name="weights")
    return call, bool((weights == weights[0]).all()) == is_distributed


_CASES: dict[str, Callable[..., Prepared]] = {f.__name__: f for f in (allreduce, named, step)}


class Rank:
    def describe(self) -> tuple[str, int, list[str]]:
        """The version, the number of ranks, and the files that MPICH leaves if it is killed."""
        with open("/proc/self/maps") as maps:
            files = re.findall(r"/dev/shm/mpich_\w+$", maps.read(), re.MULTILINE)
        return f"torch {torch.__version__}", hvd.size(), files

    def pid(self) -> int:
        return os.getpid()

    def prepare(self, case: str, *arguments: Any) -> bool:
        self._call, is_right = _CASES[case](*arguments)
        return is_right

    def time(self, calls: int) -> float:
        hvd.barrier()
        started = time.perf_counter()
        for _ in range(calls):
            self._call()
        return (time.perf_counter() - started) / calls


def main(address: str, patience: int) -> None:
    # The alarm ends a rank that is stuck in a call after its driver was killed.
    signal.alarm(patience)
    hvd.init()
    rank = Rank()
    with socket.socket(socket.AF_UNIX) as channel:
        channel.connect(address)
        signal.alarm(0)
        for line in channel.makefile("rb"):
            signal.alarm(patience)
            method, *arguments = json.loads(line)
            reply = getattr(rank, method)(*arguments)
            signal.alarm(0)
            channel.sendall(json.dumps(reply).encode() + b"\n")
    signal.alarm(5)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
