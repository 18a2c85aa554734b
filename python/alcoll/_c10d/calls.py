"""One group's calls, under the names that torch's ProcessGroup and Backend share."""

import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from _alcoll_torch import NAME
from alcoll._c10d import plans
from alcoll._c10d.lanes import Lane
from alcoll._c10d.messages import Messages
from alcoll._c10d.shortcuts import SHORTCUTS
from alcoll._c10d.tensors import copy_out
from alcoll._c10d.work import DONE, Batch, Work, finish_all, pinned
from alcoll._native import Communicator, Groups

# These may lose a Work that only C++ holds, and may not say that a call is to block.
_IS_OLD = torch.__version__ < "2.10"

# Each plan with its options, and the older names of the method.
_COLLECTIVES: list[tuple[Callable[..., plans.Plan], str, list[str]]] = [
    (plans.allreduce, "Allreduce", ["allreduce_sparse"]),
    (plans.allreduce_coalesced, "AllreduceCoalesced", []),
    (plans.reduce, "Reduce", []),
    (plans.broadcast, "Broadcast", []),
    (plans.barrier, "Barrier", []),
    (plans.allgather, "Allgather", []),
    (plans.allgather_coalesced, "Allgather", []),
    (plans.all_gather_single, "Allgather", ["_allgather_base"]),
    (plans.all_gather_single_coalesced, "Allgather", ["allgather_into_tensor_coalesced"]),
    (plans.gather, "Gather", []),
    (plans.gather_single, "Gather", ["gather_into_tensor"]),
    (plans.scatter, "Scatter", []),
    (plans.reduce_scatter, "ReduceScatter", []),
    (plans.reduce_scatter_single, "ReduceScatter", ["_reduce_scatter_base"]),
    (plans.reduce_scatter_single_coalesced, "ReduceScatter", ["reduce_scatter_tensor_coalesced"]),
    (plans.alltoall, "AllToAll", []),
    (plans.all_to_all_single, "AllToAll", ["alltoall_base"]),
]


class State:
    """What a group's ProcessGroup and Backend have in common."""

    def __init__(self, comm: Communicator, timeout: float) -> None:
        self.comm, self.timeout = comm, timeout
        self.lane, self.messages = Lane(), Messages(comm)
        # The works since coalescing started.
        self.batch: list[Work] | None = None
        # A barrier stands for waiting for these, whose results have yet to be copied out.
        self._copying: weakref.WeakSet[Work] = weakref.WeakSet()

    def run(self, planner: Callable[..., plans.Plan], arguments: tuple[Any, ...]) -> Any:
        try:
            call, outputs, copies = planner(self.comm, *arguments)
        except Exception as error:
            reason = f"{planner.__name__} rejected its arguments: {error}"
            Groups.reject(self.comm, reason)
            raise
        opts = arguments[-1]
        is_async, limit = getattr(opts, "asyncOp", True), opts.timeout.total_seconds()
        may_be_lost = False
        if _IS_OLD:
            caller = _dist_caller()
            may_be_lost = caller is None
            is_async = is_async and (caller is None or caller.f_locals.get("async_op", True))
        earlier = [*self._copying] if planner is plans.barrier and self._copying else ()
        if not is_async and limit <= 0:
            call(async_op=False)
            if earlier:
                finish_all(earlier)
            if copies:
                copy_out(copies)
            return DONE
        if may_be_lost and planner.__name__.endswith("coalesced") and len(outputs) > 1:
            # C++ waits once for each output that is used, so nothing tells when to let go.
            call(async_op=False)
            copy_out(copies)
            future: Any = torch.futures.Future()
            future.set_result(outputs)
            return torch._C._distributed_c10d._create_work_from_future(future)
        work = self.note(Work(call(async_op=True), outputs, copies, self.lane))
        work.limit, work.earlier = limit if limit > 0 else None, earlier
        if copies:
            self._copying.add(work)
        if may_be_lost:
            pinned.add(work)
        return work

    def note(self, work: Work) -> Work:
        if self.batch is not None:
            self.batch.append(work)
        return work


def _dist_caller() -> FrameType | None:
    """The function of torch.distributed that gets the work. None if C++ might."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame if frame and frame.f_globals is vars(dist.distributed_c10d) else None


class Calls:
    """The collectives are added below."""

    _state: State

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        return self._state.note(self._state.messages.send(tensors, dstRank, tag))

    def recv(self, tensors: list[Tensor], srcRank: int | None, tag: int) -> Work:
        state = self._state
        return state.note(state.messages.recv(tensors, srcRank, tag, state.timeout))

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    recvAnysource = recv_anysource

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        # A Backend is given options.
        timeout = getattr(timeout, "timeout", timeout)
        seconds = -1 if timeout is None else timeout.total_seconds()
        state = self._state
        state.messages.monitored_barrier(state.timeout if seconds < 0 else seconds, wait_all_ranks)

    def start_coalescing(self, device: object = None) -> None:
        self._state.batch = []

    def end_coalescing(self, device: object = None) -> Work:
        works, self._state.batch = self._state.batch or [], None
        return Work(Batch(works), [t for work in works for t in work._outputs], (), None)

    _start_coalescing, _end_coalescing = start_coalescing, end_coalescing

    def set_timeout(self, timeout: timedelta) -> None:
        Groups.set_timeout(self._state.comm, timeout.total_seconds())
        self._state.timeout = timeout.total_seconds()

    def abort(self) -> None:
        Groups.abort(self._state.comm)
        self.shutdown()

    def shutdown(self) -> None:
        self._state.comm.close()

    def getBackendName(self) -> str:
        return NAME


def _method(name: str, planner: Callable[..., plans.Plan], options: Any) -> Callable[..., Any]:
    count = planner.__code__.co_argcount - 2
    takes_lists = not planner.__name__.endswith("single")
    shortcut = None if _IS_OLD else SHORTCUTS.get(planner.__name__)
    no_timeout = options().timeout

    # Not named `name`, or pybind11 would take the way through C++ for a call of the base class.
    def method(self: Calls, *arguments: Any, **keywords: Any) -> Any:
        if shortcut and len(arguments) == count + 1 and not keywords:
            opts, state = arguments[-1], self._state
            if type(opts) is options and opts.timeout == no_timeout:
                is_async = opts.asyncOp
                if made := shortcut(state.comm, *arguments, is_async):
                    return state.note(Work(*made, (), state.lane)) if is_async else DONE
        given = arguments
        if len(given) == count and keywords.keys() <= {"opts"}:
            given += (keywords.get("opts") or options(),)
        elif keywords:
            given = ()
        is_plain = len(given) == count + 1 and hasattr(given[-1], "timeout")
        if is_plain and not (takes_lists and any(isinstance(x, Tensor) for x in given)):
            return self._state.run(planner, given)
        # torch's shorthands, such as a tensor for a list, come back here in the plain form.
        return getattr(super(Calls, self), name)(*arguments, **keywords)

    return method


for _planner, _options, _aliases in _COLLECTIVES:
    for _name in (_planner.__name__, *_aliases):
        _class = getattr(torch._C._distributed_c10d, f"{_options}Options")
        setattr(Calls, _name, _method(_name, _planner, _class))
