"""Views of every layout, inside memory that shows a stray write."""

import numpy as np

from harness.checks import same

GUARD = 0xA5
MARGIN = 128


def _array(memory, dtype, shape, skew=0):
    return np.ndarray(shape, dtype, memory, MARGIN + skew)


def _padded(memory, dtype, shape):
    return _array(memory, dtype, (*shape[:-1], shape[-1] + 1))[..., 1:]


def _record_field(memory, dtype, shape):
    return _array(memory, [("pad", "u1"), ("value", dtype)], shape)["value"]


LAYOUTS = {
    "contiguous": _array,
    "unaligned": lambda m, d, s: _array(m, d, s, skew=1),
    "transposed": lambda m, d, s: _array(m, d, s[::-1]).T,
    "last axis first": lambda m, d, s: np.moveaxis(_array(m, d, (s[-1], *s[:-1])), 0, -1),
    "every other row": lambda m, d, s: _array(m, d, (2 * s[0], *s[1:]))[::2],
    "every other element": lambda m, d, s: _array(m, d, (*s, 2))[..., 1],
    "rows reversed": lambda m, d, s: _array(m, d, s)[::-1],
    "all reversed": lambda m, d, s: np.flip(_array(m, d, s)),
    "padded rows": _padded,
    "record field": _record_field,
}


class Guarded:
    """`view` holds a copy of `values` in the named layout."""

    def __init__(self, layout, values):
        self.layout = layout
        self.memory = np.full(2 * (values.nbytes + MARGIN) + 1, GUARD, np.uint8)
        self.view = LAYOUTS[layout](self.memory, values.dtype, values.shape)
        self.view[...] = values

    def check_guard(self, case):
        untouched = Guarded(self.layout, self.view).memory
        same(self.memory, untouched, f"{case}: memory round the {self.layout} view")
