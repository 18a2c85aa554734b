"""Learns the status of `sys.exit`, which Python keeps from exit handlers.

A rank that is failing must not wait for others there, nor in the `MPI_Finalize` of mpi4py.
"""

import functools
import sys
from typing import Any

# For the extension's exit handler. It stays 0 if the program has ended in another way.
status = 0


class _StatusRecorder:
    """Is attached to a SystemExit, which ends the program if it outlives the last frame."""

    def __init__(self, code: object) -> None:
        self._status = code & 0xFF if isinstance(code, int) else int(code is not None)

    def __del__(self) -> None:
        global status
        # In another thread, the frames of `threading` are still there.
        if sys._getframe().f_back is None:
            status = self._status


def is_failing() -> bool:
    """For exit handlers."""
    return bool(status) or hasattr(sys, "last_value")


def watch() -> None:
    """Comes at import, since `sys.exit(main())` looks the function up before it calls `main`."""
    original = sys.exit

    @functools.wraps(original)
    def exit(code: Any = None, /) -> Any:
        try:
            original(code)
        except SystemExit as error:
            vars(error)["_alcoll"] = _StatusRecorder(error.code)
            raise

    sys.exit = exit
