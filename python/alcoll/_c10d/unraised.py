"""Errors that the backend took from a call on the program's behalf, and that nobody asked for.

A handle reports the error of a call that was never waited for. But the backend itself waits, to
copy results out or to tell that a call has ended, and must then report in the handle's place.
"""

import atexit
import os
import sys
import weakref
from collections.abc import Callable

from alcoll import _regroup
from alcoll._native import MismatchError, fail_at_exit

# The mismatches of dropped works. The next call raises them.
lost: list[Exception] = []
# Their other errors. Those end a group, whose later calls raise them anyway.
_fatal: list[tuple[Exception, Callable[[], bool]]] = []
_held: "weakref.WeakSet[UnraisedError]" = weakref.WeakSet()


class UnraisedError:
    """Lives as long as its work. `is_known` tells if another call has raised the group's end."""

    def __init__(self, error: Exception, is_known: Callable[[], bool]) -> None:
        # The traceback would keep the work alive.
        self.error: Exception | None = error.with_traceback(None)
        self._is_known = is_known
        _held.add(self)

    def give_up(self) -> None:
        error, self.error = self.error, None
        if isinstance(error, MismatchError):
            lost.append(error)
        elif error is not None:
            _fatal.append((error, self._is_known))

    __del__ = give_up


def take() -> Exception:
    error = lost.pop(0)
    error.add_note("This is the error of an earlier call, whose Work was dropped with no wait().")
    return error


@atexit.register
def _fail_the_process() -> None:
    for held in list(_held):
        held.give_up()
    errors = lost + [error for error, is_known in _fatal if not is_known()]
    for error in errors:
        print(f"alcoll: a call that was never waited for failed: {error}", file=sys.stderr)
    if errors:
        fail_at_exit()


def _forget() -> None:
    for errors in (lost, _fatal, _held):
        errors.clear()


os.register_at_fork(after_in_child=_forget)
# A program that regroups knows that its groups have ended.
_regroup.after_each(_fatal.clear)
