"""Objects as named calls. They go through cloudpickle, which also takes functions."""

import array
import itertools
import pickle
from typing import Any

import cloudpickle

from alcoll._uneven import Spec
from alcoll.horovod._job import Member
from alcoll.horovod._requests import NumPy, Request


class _Buffers(NumPy):
    def describe(self, x: Any) -> Spec:
        return Spec("bytes", (len(x),), "cpu")


def _gather(member: Member, data: bytes, name: str | None, note: str) -> list[memoryview]:
    lengths = array.array("q", [len(data)])
    request = Request("allgather", [lengths, data], _Buffers(), name or None, note=note)
    results: list[Any] = member.negotiator.call(request)
    spans = itertools.pairwise(itertools.accumulate(results[0], initial=0))
    return [memoryview(results[1])[start:end] for start, end in spans]


def broadcast(member: Member, obj: Any, root: int, name: str | None) -> Any:
    """`root` is a rank of the process set. It is the only one with rows, so one call will do."""
    is_root = member.comm.rank() == root
    data = cloudpickle.dumps(obj) if is_root else b""
    parts = _gather(member, data, name, f"for broadcast_object from rank {member.ranks[root]}")
    return obj if is_root else pickle.loads(parts[root])


def allgather(member: Member, obj: Any, name: str | None) -> list[Any]:
    parts = _gather(member, cloudpickle.dumps(obj), name, "for allgather_object")
    return [pickle.loads(part) for part in parts]
