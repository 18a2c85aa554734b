"""One rank of one contender. Between turns it sleeps on the driver's socket, using no CPU.

Requests and replies are lines of JSON. A request is the name of a `Worker` method and its
arguments. The end of the stream ends the rank.
"""

import ctypes
import json
import os
import re
import runpy
import signal
import socket
import statistics
import sys
import time
from pathlib import Path
from typing import Any

# An MPI's own environment has neither torch nor the timing loop, so it borrows the driver's.
sys.path += json.loads(os.environ["BENCHMARK_PATH"])

import bare
import libraries
import resnet

from alcoll._cli.timing import Data, Loop
from alcoll._cli.workload import ITEM, Allocator, Workload, allocator

_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK")
_SECCOMP = Path(__file__).resolve().parents[1] / "tests/harness/seccomp.py"

_PAGE = 4096


def _alike(allocate: Allocator) -> Allocator:
    """Starts every tensor at one place in its page.

    Where malloc puts an output 16 bytes further into its page than the input, the copies of libc
    and of the kernel take five times as long on AMD CPUs. That luck should not decide a comparison.
    """

    def place(count: int) -> tuple[Any, memoryview]:
        tensor, memory = allocate(count + _PAGE // ITEM)
        # Where a large allocation starts by itself.
        offset = 16 if hasattr(tensor, "ctypes") else 64
        skip = (offset - ctypes.addressof(ctypes.c_char.from_buffer(memory))) % _PAGE
        return tensor[skip // ITEM :][:count], memory[skip:][: count * ITEM]

    return place


class _Fresh:
    """For an allreduce that leaves a new array in `out[0]`, where the last one lives until then."""

    calls_per_reset: int | None = None

    def __init__(self, in_place: Workload) -> None:
        self._in_place, self.x = in_place, in_place.x
        self.out: Any = [None]

    def reset(self) -> None:
        self._in_place.reset()

    def correct(self) -> bool:
        self.x[:] = self.out[0]
        return self._in_place.correct()


class Worker:
    def __init__(self, kind: str, store: str) -> None:
        self._gloo = kind == "gloo"
        if kind == "alcoll":
            self._library = libraries.join_alcoll()
        elif kind == "bare":
            self._library = bare.join(store)
        else:
            self._library = libraries.join_gloo(store) if self._gloo else libraries.join_mpi()
        self._loops: dict[tuple[Any, ...], Loop] = {}

    def describe(self) -> tuple[str, int, list[str]]:
        """The version, the number of ranks, and the files that MPICH leaves if it is killed."""
        with open("/proc/self/maps") as maps:
            files = re.findall(r"/dev/shm/mpich_\w+$", maps.read(), re.MULTILINE)
        return self._library.version, self._library.size, files

    def verify(self, *task: Any) -> bool:
        return self._loop(*task).verify()

    def time(self, calls: int, *task: Any) -> float:
        return self._loop(*task).time(calls)

    def forget(self) -> None:
        self._loops.clear()

    def overlap(self, nbytes: int) -> tuple[float, bool, bool]:
        """The blocking time; whether a sleep of twice that was enough; whether the sum is right."""
        import alcoll

        data = Workload("allreduce", nbytes, alcoll.rank(), alcoll.size(), allocator("numpy"))
        loop = Loop("alcoll.allreduce_(x)", self._library.names, data, alcoll.barrier)
        seconds = alcoll.allreduce(statistics.median(loop.time(1) for _ in range(3)), op="max")
        data.reset()
        alcoll.barrier()
        handle = alcoll.allreduce_(data.x, async_op=True)
        time.sleep(2 * seconds)
        done = handle.done()
        handle.wait()
        return seconds, done, data.correct()

    def _loop(self, *task: Any) -> Loop:
        if task not in self._loops:
            self._loops[task] = self._prepare(*task)
        return self._loops[task]

    def _prepare(self, nbytes: int, collective: str, tensors: str, variant: str) -> Loop:
        library = self._library
        rank, size = library.rank, library.size
        allocate = _alike(allocator("torch" if self._gloo else tensors))
        data: Data
        if variant == "fused":
            data, variant = resnet.Gradients(rank, size, allocate), ""
        elif collective == "fresh":
            data = _Fresh(Workload("allreduce", nbytes, rank, size, allocate))
        else:
            # gloo has no other form of reduce.
            in_place = self._gloo and collective == "reduce"
            data = Workload(collective, nbytes, rank, size, allocate, in_place=in_place)
        names = {**library.names, "left": (rank - 1) % size, "right": (rank + 1) % size}
        if self._gloo:
            names["x_parts"] = None if rank else list(data.x.chunk(size))
            names["out_parts"] = None if rank else list(data.out.chunk(size))
        return library.loop(library.statement(collective, variant), names, data, library.barrier)


def serve(worker: Worker, address: str, patience: int) -> None:
    with socket.socket(socket.AF_UNIX) as channel:
        channel.connect(address)
        signal.alarm(0)
        for line in channel.makefile("rb"):
            signal.alarm(patience)
            method, *arguments = json.loads(line)
            reply = getattr(worker, method)(*arguments)
            signal.alarm(0)
            channel.sendall(json.dumps(reply).encode() + b"\n")


def main(kind: str, address: str, cpus: list[int], patience: int) -> None:
    # The alarm ends a rank that is stuck in a call after its driver was killed.
    signal.alarm(patience)
    if cpus:
        rank = next(int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ)
        os.sched_setaffinity(0, [cpus[rank]])
    if "BENCHMARK_DENIED" in os.environ:
        runpy.run_path(str(_SECCOMP))["deny_direct_reads"]()
    worker = Worker(kind, f"{address}.store")
    try:
        serve(worker, address, patience)
    finally:
        # A driver that is killed between two ranks' requests leaves one in a call, for which this
        # one would wait in MPI_Finalize. Its death makes the launcher end both.
        signal.alarm(2)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
