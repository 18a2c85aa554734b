"""Process descriptors. conda-forge's Python is built for kernels without them, and has none."""

import ctypes
import os

# The same on x86-64 and aarch64.
_SEND_SIGNAL, _OPEN = 424, 434
_libc = ctypes.CDLL(None, use_errno=True)


def _call(*arguments: int) -> int:
    if (result := _libc.syscall(*map(ctypes.c_long, arguments))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def pidfd_open(pid: int) -> int:
    return _call(_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _call(_SEND_SIGNAL, pidfd, number, 0, 0)
