"""Denies system calls to this process, as a container's seccomp profile does."""

import ctypes
import errno
import os
import platform
import struct

# The numbers of the system calls seccomp, process_vm_readv and sched_getaffinity.
SYSCALLS = {"x86_64": (317, 310, 204), "aarch64": (277, 270, 123)}

PR_SET_NO_NEW_PRIVS = 38
SET_MODE_FILTER = 1
ALL_THREADS = 1
LOAD_WORD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
FAIL_WITH, ALLOW = 0x0005_0000, 0x7FFF_0000


class Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def call(function, *arguments):
    """The error number of a libc call, or 0."""
    function = getattr(ctypes.CDLL(None, use_errno=True), function)
    return ctypes.get_errno() if function(*map(ctypes.c_long, arguments)) == -1 else 0


def deny(number):
    """There is no way back, so call it only in ranks that no other test shares."""
    seccomp, *_ = SYSCALLS[platform.machine()]
    steps = [
        (LOAD_WORD, 0, 0, 0),
        (JUMP_IF_EQUAL, 0, 1, number),
        (RETURN, 0, 0, FAIL_WITH | errno.EPERM),
        (RETURN, 0, 0, ALLOW),
    ]
    program = Program(len(steps), b"".join(struct.pack("HBBI", *step) for step in steps))
    error = call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or call(
        "syscall", seccomp, SET_MODE_FILTER, ALL_THREADS, ctypes.addressof(program)
    )
    if error:
        raise OSError(error, f"cannot install a seccomp filter: {os.strerror(error)}")
    error = call("syscall", number, os.getpid(), 0, 0, 0, 0, 0)
    assert error == errno.EPERM, f"the filter lets system call {number} through, with errno {error}"


def deny_direct_reads():
    deny(SYSCALLS[platform.machine()][1])


def hide_the_cores():
    """`shm` then takes each rank to have a core, and runs what it would on a large machine."""
    deny(SYSCALLS[platform.machine()][2])
