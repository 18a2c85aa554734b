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
from alcoll._c10d import operators, plans, unraised
from alcoll._c10d.messages import Messages
from alcoll._c10d.opaque import is_ours, opaque
from alcoll._c10d.shortcuts import SHORTCUTS
from alcoll._c10d.tensors import copy_out
from alcoll._c10d.waiters import Waiter
from alcoll._c10d.work import DONE, FOREVER, Batch, Work, finish_all, pinned
from alcoll._native import Communicator, Groups, epoch

# These may lose a Work that only C++ holds, and may not say that a call is to block.
_IS_OLD = torch.__version__ < "2.10"

_may_be_graph_input = getattr(
    torch._C._distributed_c10d, "_allow_inflight_collective_as_graph_input", lambda: True
)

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
OPTIONS = {
    planner.__name__: getattr(torch._C._distributed_c10d, f"{options}Options")
    for planner, options, _ in _COLLECTIVES
}


class State:
    """What a group's ProcessGroup and Backend have in common."""

    def __init__(self, comm: Communicator, timeout: float) -> None:
        self.comm, self.timeout, self.epoch = comm, timeout, epoch()
        self.waiter, self.messages = Waiter(), Messages(comm)
        # The calls so far, which torch calls the sequence number.
        self.count = 0
        # Whether a work has given the program an error that ends the group.
        self.has_failed = False
        # The works since coalescing started.
        self.batch: list[Work] | None = None
        # A barrier stands for waiting for these, whose results have yet to be copied out.
        self._copying: weakref.WeakSet[Work] = weakref.WeakSet()

    def run(self, planner: Callable[..., plans.Plan], arguments: tuple[Any, ...]) -> Any:
        try:
            if unraised.lost:
                raise unraised.take()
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
        work = self.note(Work(call(async_op=True), outputs, copies, self.waiter), planner.__name__)
        work.limit, work.earlier = limit if limit > 0 else None, earlier
        if copies:
            self._copying.add(work)
        if may_be_lost:
            pinned.add(work)
        return work

    def note(self, work: Work, kind: str) -> Work:
        work.origin = kind, self.count, self
        if self.batch is not None:
            self.batch.append(work)
        if _may_be_graph_input():
            work.register()
        return work


def _dist_caller() -> FrameType | None:
    """The function of torch.distributed that gets the work. None if C++ might."""
    frame: FrameType | None = sys._getframe(1)
    while frame and is_ours(frame):
        frame = frame.f_back
    return frame if frame and frame.f_globals is vars(dist.distributed_c10d) else None


class Calls:
    """The collectives are added below."""

    _state: State
    # Whether calls must take the way through the dispatcher. None once they have come that way.
    _is_observed: Callable[[], object] | None = None

    def _dispatches(self, arguments: Any) -> bool:
        is_observed = self._is_observed
        return is_observed is not None and bool(
            is_observed() or operators.needs_dispatch(arguments)
        )

    def _message(self, name: str, tensors: list[Tensor], *numbers: int) -> Any:
        if self._dispatches(tensors):
            return operators.call(self, name, (tensors, *numbers))
        if unraised.lost:
            raise unraised.take()
        state, (*peers, tag) = self._state, numbers
        state.count += 1
        if name == "send":
            work = state.messages.send(tensors, peers[0], tag)
        else:
            work = state.messages.recv(tensors, peers[0] if peers else None, tag, state.timeout)
        return operators.made.note(state.note(work, name))

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Any:
        return self._message("send", tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Any:
        return self._message("recv", tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Any:
        return self._message("recv_anysource", tensors, tag)

    recvAnysource = recv_anysource

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        # A Backend is given options.
        timeout = getattr(timeout, "timeout", timeout)
        seconds = -1 if timeout is None else timeout.total_seconds()
        state = self._state
        seconds = state.timeout if seconds < 0 else seconds
        if self._dispatches(()):
            opts = OPTIONS["barrier"]()
            opts.timeout = timedelta(seconds=min(seconds, FOREVER))
            operators.call(self, "monitored_barrier", [wait_all_ranks], opts)
        else:
            state.messages.monitored_barrier(seconds, wait_all_ranks)

    def start_coalescing(self, device: object = None) -> None:
        self._state.batch = []

    def end_coalescing(self, device: object = None) -> Work:
        works, self._state.batch = self._state.batch or [], None
        return Work(Batch(works), [t for work in works for t in work._outputs], (), None)

    _start_coalescing, _end_coalescing = start_coalescing, end_coalescing

    def set_timeout(self, timeout: timedelta) -> None:
        Groups.set_timeout(self._state.comm, timeout.total_seconds())
        self._state.timeout = timeout.total_seconds()

    _set_default_timeout = set_timeout

    # As on gloo, there is nothing to enable.
    def _enable_collectives_timing(self) -> None: ...

    def abort(self) -> None:
        Groups.abort(self._state.comm)
        self.shutdown()

    def shutdown(self) -> None:
        self._state.comm.close()

    def getBackendName(self) -> str:
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        return self._state.count

    # Ranks count from 0, so there is nothing to agree on.
    def _set_sequence_number_for_group(self) -> None: ...


def _method(name: str, planner: Callable[..., plans.Plan], options: Any) -> Callable[..., Any]:
    count = planner.__code__.co_argcount - 2
    takes_lists = not planner.__name__.endswith("single")
    shortcut = None if _IS_OLD else SHORTCUTS.get(planner.__name__)
    no_timeout, plain_name = options().timeout, planner.__name__

    # Not named `name`, or pybind11 would take the way through C++ for a call of the base class.
    def method(self: Calls, *arguments: Any, **keywords: Any) -> Any:
        state, is_observed = self._state, self._is_observed
        if shortcut and len(arguments) == count + 1 and not keywords and not unraised.lost:
            opts = arguments[-1]
            is_plain = type(opts) is options and opts.timeout == no_timeout
            if is_plain and not (is_observed and is_observed()):
                is_async = opts.asyncOp
                if made := shortcut(state.comm, *arguments, is_async):
                    state.count += 1
                    if not is_async:
                        return DONE
                    work = state.note(Work(*made, (), state.waiter), plain_name)
                    return work if is_observed else operators.made.note(work)
        given = arguments
        if len(given) == count and keywords.keys() <= {"opts"}:
            given += (keywords.get("opts") or options(),)
        elif keywords:
            given = ()
        is_plain = len(given) == count + 1 and hasattr(given[-1], "timeout")
        if is_plain and not (takes_lists and any(isinstance(x, Tensor) for x in given)):
            if self._dispatches(given):
                return operators.call(self, plain_name, given[:-1], given[-1])
            state.count += 1
            return operators.made.note(state.run(planner, given))
        # torch's shorthands, such as a tensor for a list, come back here in the plain form.
        return getattr(super(Calls, self), name)(*arguments, **keywords)

    return method


for _planner, _, _aliases in _COLLECTIVES:
    for _name in (_planner.__name__, *_aliases):
        setattr(Calls, _name, _method(_name, _planner, OPTIONS[_planner.__name__]))
opaque(Calls)
