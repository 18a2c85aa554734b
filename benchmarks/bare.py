"""The contender in bare.c, whose loop over the calls is in C too. This runs in the ranks."""

import ctypes
import functools
import mmap
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from libraries import Library

from alcoll._cli.timing import Loop

# In the order of the C file's.
ROUTES = ("cached", "streamed", "direct")

# For a sender, a receiver and the number of ranks: which share of x goes to which of out.
MOVES: dict[str, Callable[[int, int, int], tuple[int, int] | None]] = {
    "broadcast": lambda sender, receiver, _: (0, 0) if sender == 0 != receiver else None,
    "allgather": lambda sender, receiver, _: (0, sender),
    "gather": lambda sender, receiver, _: (0, sender) if receiver == 0 else None,
    "scatter": lambda sender, receiver, _: (receiver, 0) if sender == 0 else None,
    "alltoall": lambda sender, receiver, _: (receiver, sender),
    "sendrecv": lambda sender, receiver, size: (0, 0) if receiver == (sender + 1) % size else None,
}


class _Move(ctypes.Structure):
    _fields_ = (
        ("x", ctypes.c_void_p),
        ("out", ctypes.c_void_p),
        ("count", ctypes.c_size_t),
        ("sources", ctypes.POINTER(ctypes.c_int64)),
        ("targets", ctypes.POINTER(ctypes.c_int64)),
        ("route", ctypes.c_int),
    )


def join(store: str) -> Library:
    """Compiles for this CPU, and maps a file that rank 0 holds."""
    import alcoll

    rank, size = alcoll.rank(), alcoll.size()
    built, source = f"{store}.{rank}.so", Path(__file__).with_suffix(".c")
    flags = ["-O3", "-march=native", "-fno-builtin", "-shared", "-fPIC"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", built], check=True)
    code = ctypes.CDLL(built)
    code.bare_bytes.restype = ctypes.c_size_t
    code.bare_allreduce.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t
    code.bare_allreduce.restype = code.bare_barriers.restype = None
    code.bare_barriers.argtypes = (ctypes.c_size_t,)
    code.bare_move.argtypes = ctypes.POINTER(_Move), ctypes.c_size_t

    own = os.memfd_create("bare")
    os.ftruncate(own, code.bare_bytes(size))
    with open(alcoll.broadcast_object(f"/proc/{os.getpid()}/fd/{own}"), "r+b") as file:
        memory = ctypes.c_char.from_buffer(mmap.mmap(file.fileno(), 0))
    code.bare_join(ctypes.byref(memory), rank, size)
    names = {"code": code, "memory": memory, "size": size}
    return Library("bare.c", "{},{}".format, names, code.bare_barrier, rank, size, _Loop)


def _call(code: Any, collective: str, route: str, size: int, data: Any) -> Callable[[int], Any]:
    """It makes that many calls, and gives something true if they fail."""
    x, out = data.x, data.out
    if collective == "barrier":
        return functools.partial(code.bare_barriers)
    if collective == "allreduce":
        return functools.partial(code.bare_allreduce, x.ctypes.data, x.size)
    count = x.size // size if collective == "alltoall" else min(x.size, out.size)
    pairs = [MOVES[collective](*divmod(pair, size), size) for pair in range(size * size)]
    table = ctypes.c_int64 * len(pairs)
    offsets = [table(*(pair[end] * count if pair else -1 for pair in pairs)) for end in (0, 1)]
    move = _Move(x.ctypes.data, out.ctypes.data, count, *offsets, ROUTES.index(route))
    return functools.partial(code.bare_move, move)


class _Loop(Loop):
    def __init__(self, statement: str, names: Any, data: Any, barrier: Any) -> None:
        super().__init__("pass", names, data, barrier)
        collective, route = statement.split(",")
        self._call = _call(names["code"], collective, route, names["size"], data)

    def _repeat(self, calls: int) -> float:
        started = time.perf_counter()
        if self._call(calls):
            raise PermissionError("this system denies reading another process's memory")
        return time.perf_counter() - started
