"""Another user of oneCCL in a rank. It calls the C API, as torch does, and sets no variable."""

import ctypes
import functools
import os
from pathlib import Path

import numpy as np
from launch.steps import post, wait_for

_INT32, _SUM = 2, 0


class _UniqueId(ctypes.Structure):
    _fields_ = [("data", ctypes.c_uint8 * 4096)]


@functools.cache
def library():
    """Loads it, as `import torch` does."""
    ctypes.CDLL("libccl.so.1")
    return ctypes.CDLL("libccl.so.2")


def _call(name, *arguments):
    status = getattr(library(), name)(*arguments)
    assert status == 0, f"{name} gave {status}"


class Communicator:
    """Of all ranks. `name` is new to the job."""

    def __init__(self, name, rank, size):
        self.rank, self.size, self.handle = rank, size, ctypes.c_void_p()
        if rank == 0:
            _call("onecclGetUniqueId", ctypes.byref(own := _UniqueId()))
            post(name, bytes(own).hex())
        wait_for(name)
        unique = _UniqueId.from_buffer_copy(bytes.fromhex(Path(name).read_text()))
        _call("onecclCommInitRank", ctypes.byref(self.handle), ctypes.c_size_t(size), unique, rank)

    def check(self):
        pattern = np.arange(1 << 16, dtype=np.int32)
        own, total = pattern + self.rank, np.empty_like(pattern)
        memory = (ctypes.c_void_p(values.ctypes.data) for values in (own, total))
        _call(
            "onecclAllReduce", *memory, ctypes.c_size_t(own.size), _INT32, _SUM, self.handle, None
        )
        assert np.array_equal(total, self.size * pattern + sum(range(self.size))), total

    def destroy(self):
        _call("onecclCommDestroy", self.handle)


def variable(name):
    """As oneCCL sees it: `os.environ` does not show what native code has set."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return os.fsdecode(value) if (value := getenv(os.fsencode(name))) else None
