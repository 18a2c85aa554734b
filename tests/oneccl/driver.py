"""Drives the oneCCL plugin in a rank, through its ABI and with no other part of alcoll."""

import ctypes
import functools
import os
import time
from pathlib import Path

import numpy as np
from harness import abi
from launch.steps import post, wait_for

HOST = abi.Stream(None, -1)


@functools.cache
def plugin():
    settings = {
        "CCL_ATL_TRANSPORT": "ofi",
        "CCL_PROCESS_LAUNCHER": "none",
        "CCL_LOCAL_RANK": os.environ["RANK"],
        "CCL_LOCAL_SIZE": os.environ["WORLD_SIZE"],
        "CCL_YIELD": "sched_yield",
        "CCL_LOG_LEVEL": "error",
        "CCL_KVS_IFACE": "lo",
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": "lo",
        "FI_TCP_MAX_SAVED": "1000000",
        "FI_TCP_STAGING_SBUF_SIZE": "0",
    }
    os.environ.update(settings | dict(os.environ))
    return abi.load(os.environ["PLUGIN"])


def settle(poll):
    """Polls until the status is no longer pending, and demands success."""
    deadline = time.monotonic() + 15
    while (status := poll()) == abi.PENDING:
        assert time.monotonic() < deadline, "timed out"
        os.sched_yield()
    assert status == abi.OK, plugin().outcome(status)


class Request:
    def __init__(self, handle, memory):
        self.handle, self.memory = ctypes.c_void_p(handle), memory
        self.status = abi.PENDING

    def test(self):
        if self.status == abi.PENDING:
            self.status = plugin().test(self.handle)
        return self.status


def wait(*requests):
    settle(lambda: max(request.test() for request in requests))


def _address(values):
    return None if values is None else values.ctypes.data


class VendorComm:
    """Starts to join. `members` are ranks of the job, and `name` is new to it."""

    def __init__(self, name, members, like=HOST):
        self.rank, self.size = list(members).index(int(os.environ["RANK"])), len(members)
        self.like = like
        if self.rank == 0:
            post(name, bytes(plugin().give("comm_token")).hex())
        wait_for(name)
        token = abi.Token.from_buffer_copy(bytes.fromhex(Path(name).read_text()))
        self.handle = plugin().give("comm_join", like, token, abi.Ranks(self.rank, self.size))

    def ready(self):
        settle(lambda: plugin().comm_state(self.handle))
        return self

    def begin(self, kind, source, target, peer=0, op="sum"):
        counted = target if source is None or kind == abi.REDUCE_SCATTER else source
        numbers = counted.size, kind, peer, abi.TYPES.index(counted.dtype.name), abi.OPS.index(op)
        operation = abi.Operation(self.handle, HOST, _address(source), _address(target), *numbers)
        return Request(plugin().give("comm_begin", operation), (source, target))

    def pass_message(self, kind, values, peer):
        """On the stream that it was joined with. The plugin stages host memory."""
        memory = [_address(values)] * 2
        numbers = values.size, kind, peer, abi.TYPES.index(values.dtype.name), 0
        operation = abi.Operation(self.handle, self.like, *memory, *numbers)
        plugin().call("comm_launch", operation, 1)
        self.ready()

    def exchange(self, sent, received):
        lists = (
            abi.array(abi.Segment, [(_address(part),) * 2 + (part.nbytes,) for part in parts])
            for parts in (sent, received)
        )
        return Request(plugin().give("comm_exchange", self.handle, *lists), (sent, received))

    def check(self):
        """Demands that all members can work together."""
        total = np.full(5, self.rank + 1)
        wait(self.begin(abi.ALLREDUCE, total, total))
        assert (total == self.size * (self.size + 1) // 2).all(), total
        return self

    def free(self, abort=False):
        plugin().call("comm_free", self.handle, abort)
