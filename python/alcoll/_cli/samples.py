"""The inputs of `alcoll check` and their reductions, worked out in plain Python.

A tensor repeats a short pattern. Its values make every reduction exact in any order, so results
can be compared byte for byte.
"""

import functools
import math
import operator
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from alcoll._cli.dlpack import BFLOAT, BOOL, COMPLEX, FLOAT, INT, UINT

# A prime, so that a chunk that lands at the wrong offset shows.
_PERIOD = 31

_ARITHMETIC = ("sum", "avg", "prod")
_ORDER = ("min", "max")
_BITWISE = ("band", "bor", "bxor")
_FLOAT_FORMATS = {2: "e", 4: "f", 8: "d"}

_FOLDS: dict[str, Callable[[list[Any]], Any]] = {
    "sum": sum,
    "prod": math.prod,
    "min": min,
    "max": max,
    "band": functools.partial(functools.reduce, operator.and_),
    "bor": functools.partial(functools.reduce, operator.or_),
    "bxor": functools.partial(functools.reduce, operator.xor),
}


@dataclass(frozen=True)
class Dtype:
    name: str
    code: int
    itemsize: int
    ops: tuple[str, ...]

    def encode(self, value: Any) -> bytes:
        """Integers wrap, and floats round to nearest."""
        if self.code == BOOL:
            return bytes([bool(value)])
        if self.code == FLOAT:
            return struct.pack(_FLOAT_FORMATS[self.itemsize], value)
        if self.code == COMPLEX:
            return struct.pack(2 * _FLOAT_FORMATS[self.itemsize // 2], value.real, value.imag)
        if self.code == BFLOAT:
            (bits,) = struct.unpack("I", struct.pack("f", value))
            value = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return int(value % 256**self.itemsize).to_bytes(self.itemsize, sys.byteorder)


FLOAT32 = Dtype("float32", FLOAT, 4, _ARITHMETIC + _ORDER)

DTYPES = (
    Dtype("bool", BOOL, 1, ("sum", "prod", *_ORDER, *_BITWISE)),
    *(
        Dtype(f"{name}{8 * itemsize}", code, itemsize, _ARITHMETIC + _ORDER + _BITWISE)
        for name, code in (("int", INT), ("uint", UINT))
        for itemsize in (1, 2, 4, 8)
    ),
    Dtype("float16", FLOAT, 2, _ARITHMETIC + _ORDER),
    Dtype("bfloat16", BFLOAT, 2, _ARITHMETIC + _ORDER),
    FLOAT32,
    Dtype("float64", FLOAT, 8, _ARITHMETIC + _ORDER),
    Dtype("complex64", COMPLEX, 8, _ARITHMETIC),
    Dtype("complex128", COMPLEX, 16, _ARITHMETIC),
)


@functools.cache
def given(dtype: Dtype, op: str | None, rank: int, size: int) -> bytes:
    """One period of a rank's input to `op`, or to a call that only moves data."""
    return b"".join(dtype.encode(_value(dtype, op, rank, size, at)) for at in range(_PERIOD))


@functools.cache
def reduced(dtype: Dtype, op: str, size: int) -> bytes:
    """One period of the reduction."""
    columns = ([_value(dtype, op, rank, size, at) for rank in range(size)] for at in range(_PERIOD))
    return b"".join(dtype.encode(_FOLDS.get(op, _mean)(column)) for column in columns)


def _mean(values: list[Any]) -> Any:
    total = sum(values)
    if not isinstance(total, int):
        return total / len(values)
    return abs(total) // len(values) * (-1 if total < 0 else 1)


def _value(dtype: Dtype, op: str | None, rank: int, size: int, at: int) -> Any:
    noise = _noise(rank, at)
    # Over many ranks these ops would overflow or saturate, so only two ranks affect an element.
    if (rank - 2 * at) % size >= 2:
        if op in ("prod", "band") or (dtype.code == BOOL and op == "min"):
            return -1 if op == "band" else 1
        if op == "bor" or (dtype.code == BOOL and op in ("sum", "max")):
            return 0
    if dtype.code == BOOL:
        return noise & 1
    if dtype.code in (INT, UINT):
        span = 256**dtype.itemsize
        return noise % span - (span // 2 if dtype.code == INT else 0)
    if op == "prod":
        # No part of a product is zero, whose sign would depend on the order.
        real, imaginary = noise % 7 + 2, 1
    elif op == "avg":
        # Pairs of ranks deviate in opposite ways, so that the mean is a whole number.
        deviation = _noise(rank // 2, at) % 9 * (-1) ** rank if rank ^ 1 < size else 0
        real, imaginary = at - 9 + deviation, at - deviation
    else:
        real, imaginary = noise % 61 - 30, noise % 59 - 29
    return complex(real, imaginary) if dtype.code == COMPLEX else float(real)


def _noise(rank: int, at: int) -> int:
    """64 scrambled bits."""
    return pow(1 + rank * _PERIOD + at, 67, (1 << 64) - 59)
