"""Assertions whose messages name the case, since one test loops over many."""

import contextlib

import numpy as np


def _bits(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def same(actual, expected, case):
    """The same types, nesting, dtypes, shapes and bits."""
    assert type(actual) is type(expected), f"{case}: got {type(actual)}, not {type(expected)}"
    if isinstance(expected, dict):
        equal(list(actual), list(expected), f"{case}: keys")
        for key in expected:
            same(actual[key], expected[key], f"{case}[{key!r}]")
    elif isinstance(expected, list | tuple):
        equal(len(actual), len(expected), f"{case}: length")
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            same(*pair, f"{case}[{index}]")
    elif isinstance(expected, np.ndarray | np.generic):
        equal((actual.dtype, actual.shape), (expected.dtype, expected.shape), case)
        if expected.nbytes and (differs := _bits(actual) != _bits(expected)).any():
            wrong = np.unique(np.flatnonzero(differs) // expected.itemsize)
            raise AssertionError(
                f"{case}: {len(wrong)} of {expected.size} elements differ, from {wrong[0]} to "
                f"{wrong[-1]}: got {actual.flat[wrong[0]]!r}, not {expected.flat[wrong[0]]!r}"
            )
    else:
        equal(actual, expected, case)


def equal(actual, expected, case):
    assert actual == expected, f"{case}: got {actual!r:.300}, not {expected!r:.300}"


@contextlib.contextmanager
def raises(kind, case, *fragments):
    """The block must raise `kind`, with all the fragments in its message."""
    try:
        yield
    except kind as error:
        # Messages pad their columns.
        message = " ".join(str(error).split())
        for fragment in fragments:
            assert fragment in message, f"{case}: no {fragment!r} in: {error}"
    except Exception as error:
        raise AssertionError(f"{case}: raised {error!r}, not {kind}") from error
    else:
        raise AssertionError(f"{case}: did not raise {kind}")
