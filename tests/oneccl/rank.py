"""What ranks use to see what oneCCL does, on either kind of memory."""

import contextlib
import fcntl
import functools
import os
import socket
import struct
import termios
import threading

import numpy as np
from faults.rank import until

import alcoll

LARGE = 4 << 20
# Of tcpi_bytes_acked and tcpi_bytes_received, in the kernel's struct tcp_info.
_ACKED_AT, _RECEIVED_AT = 120, 128


@functools.cache
def _producer():
    from harness.usm import Producer

    return Producer(in_order=True)


def tensor(values):
    """The values in the memory that the test's variable MEMORY names."""
    return _producer().wrap(values) if os.environ.get("MEMORY") == "usm" else values


def values_of(x):
    return x if isinstance(x, np.ndarray) else _producer().unwrap(x)


def _tcp_sockets():
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name))) as found:
                    if found.proto == socket.IPPROTO_TCP:
                        yield found


def addresses():
    """This process's ends of all its TCP sockets, bound or not."""
    return {found.getsockname()[:2] for found in _tcp_sockets()}


def _count(found, at):
    return struct.unpack_from("Q", found.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256), at)[
        0
    ]


def received():
    """The bytes that have come through this process's TCP connections."""
    return sum(_count(found, _RECEIVED_AT) for found in _tcp_sockets())


def written():
    """The bytes that this process has handed to its TCP connections."""

    def of(found):
        while True:
            acked = _count(found, _ACKED_AT)
            [queued] = struct.unpack("i", fcntl.ioctl(found, termios.TIOCOUTQ, bytes(4)))
            if acked == _count(found, _ACKED_AT):
                return acked + queued

    is_listening = socket.SOL_SOCKET, socket.SO_ACCEPTCONN
    return sum(of(found) for found in _tcp_sockets() if not found.getsockopt(*is_listening))


def in_a_transfer(action):
    """Acts once a part of a large call's data has come."""
    enough = received() + (1 << 20)

    def watch():
        until(lambda: received() > enough)
        action()

    threading.Thread(target=watch).start()


def sum_for_ever(comm):
    x = tensor(np.ones(LARGE, np.float32))
    while True:
        comm.allreduce(x)


def check_oneccl(comm=None):
    """Demands a right sum, whose data came through oneCCL's connections."""
    comm = comm or alcoll.world()
    pattern, size = np.arange(1 << 16, dtype=np.int32), comm.size()
    # A connection that is closed meanwhile takes its count with it, so there are several tries.
    for _ in range(3):
        before = received()
        total = values_of(comm.allreduce(tensor(pattern + comm.rank())))
        assert np.array_equal(total, size * pattern + size * (size - 1) // 2), total
        if not comm.allreduce(received() - before < pattern.nbytes // 4, op="max"):
            return
    raise AssertionError("the data did not go through oneCCL")
