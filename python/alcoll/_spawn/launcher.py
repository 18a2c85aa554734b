"""The process that `spawn` starts. It is `alcoll run`, but dies with its caller."""

import ctypes
import os
import signal
import sys

from alcoll import _native

_PR_SET_PDEATHSIG = 1


def main(caller: str, size: str, *command: str) -> int:
    # Its supervisor then kills the ranks. The signal follows the caller's thread, which waits.
    if ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)) != 0:
        print("alcoll.spawn: warning: ranks will outlive a caller that is killed", file=sys.stderr)
    if os.getppid() != int(caller):
        return 1
    try:
        return _native.run_job(int(size), list(command))
    except (OSError, ValueError) as error:
        print(f"alcoll run: {error}", file=sys.stderr)
        return 1
