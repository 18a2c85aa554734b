"""Seeded inputs. Any rank can make any other's, and so work out a result without alcoll."""

import math
import os
import zlib

import ml_dtypes
import numpy as np

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", np.dtype(ml_dtypes.bfloat16).name, "float32", "float64"]
COMPLEXES = ["complex64", "complex128"]

OPS = {
    "bool": ["sum", "max", "bor", "prod", "min", "band", "bxor"],
    **{name: ["sum", "avg", "min", "max", "prod", "band", "bor", "bxor"] for name in INTEGERS},
    **{name: ["sum", "avg", "min", "max", "prod"] for name in FLOATS},
    **{name: ["sum", "avg", "prod"] for name in COMPLEXES},
}
DTYPES = list(OPS)

# A prime, so that data that is misplaced by any number of whole chunks still shows.
PERIOD = 32749

_tables = {}


def _period(dtype, exact):
    random = np.random.default_rng(0)
    if dtype.name == "bool":
        return random.random(PERIOD) < 0.5
    if dtype.name not in FLOATS + COMPLEXES:
        return np.frombuffer(random.bytes(PERIOD * dtype.itemsize), dtype)
    shape = (2, PERIOD)
    real, imaginary = (
        random.choice([-3, -2, -1, 1, 2, 3], shape) if exact else random.normal(size=shape)
    )
    return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def shared_sample(dtype, shape, *seed, exact=False):
    """Like `sample`, but a read-only view that costs nothing to make."""
    key = (np.dtype(dtype), exact)
    count = math.prod(shape)
    if key not in _tables:
        _tables[key] = _period(*key)
    if len(_tables[key]) < PERIOD + count:
        _tables[key] = np.tile(_tables[key][:PERIOD], 2 + 3 * count // (2 * PERIOD))
        _tables[key].flags.writeable = False
    start = zlib.crc32(repr(seed).encode()) % PERIOD
    return _tables[key][start : start + count].reshape(shape)


def sample(dtype, shape, *seed, exact=False):
    """Random values: any bits for integers, and floats whose sums round.

    With `exact`, floats are small integers, so that no order of reduction rounds.
    """
    return shared_sample(dtype, shape, *seed, exact=exact).copy()


def past_inline(size):
    """Byte counts, none or one, that are just too large to travel with the signatures of so many
    ranks. Smaller reductions never reach the backend's own code."""
    limits = {"mpi": 3968, "tcp": 64 << 10, "auto": 64 << 10}
    limit = limits.get(os.environ.get("ALCOLL_BACKEND"))
    return [limit // max(size - 1, 1) + 17] if limit else []
