"""The process that `spawn` starts. It is `alcoll run`, but dies with its caller."""

import ctypes
import os
import signal
import sys

from alcoll import _native

_PR_SET_PDEATHSIG = 1


def tie_to(caller: int) -> bool:
    """Has this process killed when its parent is. False if that has happened already."""
    # Its supervisor then kills the ranks. The signal follows the caller's thread, which waits.
    if ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)) != 0:
        print("alcoll.spawn: warning: ranks will outlive a caller that is killed", file=sys.stderr)
    return os.getppid() == caller


def main(caller: str, size: str, *command: str) -> int:
    if not tie_to(int(caller)):
        return 1
    try:
        return _native.run_job(int(size), list(command))
    except (OSError, ValueError) as error:
        print(f"alcoll run: {error}", file=sys.stderr)
        return 1
