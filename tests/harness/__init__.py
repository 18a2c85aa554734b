"""Runs test functions on real ranks, and says what their calls should give."""

from harness.cases import (
    ALGORITHMS,
    COLLECTIVES,
    EXCHANGES,
    MODES,
    MOVEMENTS,
    REDUCTIONS,
    ROOTED,
    Case,
    invoke,
)
from harness.checks import equal, raises, same
from harness.data import DTYPES, OPS, sample
from harness.marks import GROUPS, SIZES, Framework, needs, on_ranks, with_pool

__all__ = [
    "ALGORITHMS",
    "COLLECTIVES",
    "DTYPES",
    "EXCHANGES",
    "GROUPS",
    "MODES",
    "MOVEMENTS",
    "OPS",
    "REDUCTIONS",
    "ROOTED",
    "SIZES",
    "Case",
    "Framework",
    "equal",
    "invoke",
    "needs",
    "on_ranks",
    "raises",
    "same",
    "sample",
    "with_pool",
]
