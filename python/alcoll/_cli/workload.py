"""The float32 tensors of one timed collective, and the result that it must give."""

import array
import ctypes
import math
from collections.abc import Callable, Iterable
from typing import Any

from alcoll._cli import tiling

ITEM = 4

# A prime, so that a chunk that lands at the wrong offset shows.
_PERIOD = 251
# Inputs are small whole multiples of this, so sums are exact in any order and have room to grow.
_UNIT = 2.0**-100
_DOUBLINGS = 200

_SHARE_IN = ("allgather", "gather")
_SHARE_OUT = ("scatter", "reduce_scatter")
_DIVIDED = (*_SHARE_IN, *_SHARE_OUT, "alltoall")

# Makes a tensor of so many elements, and gives its bytes too.
Allocator = Callable[[int], tuple[Any, memoryview]]


def allocator(kind: str) -> Allocator:
    """Ordinary memory of "numpy", "torch" or "buffer". Raises ImportError if that is missing."""
    if kind == "numpy":
        import numpy

        def allocate(count: int) -> tuple[Any, memoryview]:
            tensor = numpy.empty(count, numpy.float32)
            return tensor, tensor.data.cast("B")

    elif kind == "torch":
        import torch

        def allocate(count: int) -> tuple[Any, memoryview]:
            tensor = torch.empty(count, dtype=torch.float32)
            memory = (ctypes.c_char * (count * ITEM)).from_address(tensor.data_ptr())
            return tensor, memoryview(memory).cast("B")

    else:

        def allocate(count: int) -> tuple[Any, memoryview]:
            tensor = array.array("f", [0]) * count
            return tensor, memoryview(tensor).cast("B")

    return allocate


def element_count(collective: str, nbytes: int, size: int) -> int:
    """The elements in the whole array: rounded down to equal shares, but at least one each."""
    if collective == "barrier":
        return 0
    shares = size if collective in _DIVIDED else 1
    return max(nbytes // ITEM // shares, 1) * shares


def bus_factor(collective: str, size: int) -> float:
    """Bus bandwidth over algorithm bandwidth, as nccl-tests defines it."""
    if collective == "allreduce":
        return 2 * (size - 1) / size
    return (size - 1) / size if collective in _DIVIDED else 1.0


class Workload:
    """One rank's `x` and `out`. The root is rank 0, and sendrecv sends to the next rank."""

    def __init__(
        self,
        collective: str,
        nbytes: int,
        rank: int,
        size: int,
        allocate: Allocator,
        *,
        in_place: bool = False,
    ) -> None:
        self._collective, self._rank, self._size = collective, rank, size
        self._count = count = max(element_count(collective, nbytes, size), 1)
        self._in_place = in_place or collective in ("allreduce", "broadcast")
        self._input = _pattern([rank])
        self.x, self._x = allocate(count // size if collective in _SHARE_IN else count)
        if self._in_place:
            self.out, self._out = self.x, self._x
        else:
            self.out, self._out = allocate(count // size if collective in _SHARE_OUT else count)
        grows = self._in_place and collective != "broadcast" and size > 1
        # How many calls may follow a reset before a sum in place could overflow.
        self.calls_per_reset = int(_DOUBLINGS / math.log2(size)) if grows else None

    def reset(self) -> None:
        """Restore the input and wipe the result."""
        tiling.fill(self._x, self._input)
        if not self._in_place:
            tiling.fill(self._out, b"\0")

    def correct(self) -> bool:
        """Whether `out` holds the result of one call after a reset."""
        parts = self._expected()
        length = len(self._out) // max(len(parts), 1)
        return all(
            tiling.first_difference(self._out[at * length : (at + 1) * length], part) is None
            for at, part in enumerate(parts)
        )

    def _expected(self) -> list[bytes]:
        """The patterns of the result's equal parts."""
        ranks = range(self._size)
        share = self._rank * (self._count // self._size)
        match self._collective:
            case "reduce" | "gather" if self._rank != 0:
                return []
            case "allreduce" | "reduce":
                return [_pattern(ranks)]
            case "broadcast":
                return [_pattern([0])]
            case "allgather" | "gather":
                return [_pattern([rank]) for rank in ranks]
            case "scatter":
                return [_pattern([0], share)]
            case "reduce_scatter":
                return [_pattern(ranks, share)]
            case "alltoall":
                return [_pattern([rank], share) for rank in ranks]
            case "sendrecv":
                return [_pattern([(self._rank - 1) % self._size])]
            case _:
                return []


def _pattern(ranks: Iterable[int], start: int = 0) -> bytes:
    """One period of the sum of these ranks' inputs, from element `start` on."""
    shifts = [start + 37 * rank for rank in ranks]
    sums = (sum((at + shift) % _PERIOD + 1 for shift in shifts) for at in range(_PERIOD))
    return array.array("f", (total * _UNIT for total in sums)).tobytes()
