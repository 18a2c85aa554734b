"""torch's `Work` for a call in flight."""

import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from alcoll._c10d.opaque import is_ours, opaque
from alcoll._c10d.tensors import Copies, copy_out
from alcoll._c10d.unraised import UnraisedError
from alcoll._c10d.waiters import TICK, Waiter
from alcoll._native import CollectiveTimeout, MismatchError, epoch


class Pending(Protocol):
    def done(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> Any: ...


# Older versions of torch let the Python side of a Work be collected while C++ still has to wait
# for it. Such ones are kept here until it has.
pinned: set["Work"] = set()
# Seconds that C++ can still add to its clock.
FOREVER = 1e9
# Where torch's name for a kind of call is not its method's.
_OP_TYPES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
    "gather_single": "gather",
    "recv_anysource": "recvanysource",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
}
# Far more than a thread takes to queue a copy behind a receive that is launched.
_LAUNCH_SECONDS = 0.5


@opaque
class Work(dist.Work):
    """`handle` is None for a call that has ended. `copies` bring its results to `outputs`."""

    # Most works keep these values, and setting them would add to every call.
    _future: Any = None
    # The future that starts `_future`, until one thread takes it.
    _triggers: list[Any] | None = None
    # On a device: the end of the copies, for the other streams that wait.
    _copied: Any = None
    # The call's error, once it is known.
    _failure: UnraisedError | None = None
    _is_heard = _is_registered = False
    # The name of the method that made it, the call's number, and the group's state.
    origin: tuple[str, int, Any] = ("unknown", 0, None)
    # What `wait` does with no timeout of its own.
    limit: float | None = None
    source: int | None = None
    # For a barrier, the calls that end with it.
    earlier: Sequence["Work"] = ()

    def __init__(
        self,
        handle: Pending | None,
        outputs: Sequence[Tensor],
        copies: Copies,
        waiter: Waiter | None,
    ) -> None:
        super().__init__()
        self._handle, self._outputs, self._copies, self._waiter = handle, outputs, copies, waiter
        if not copies:
            return
        self._lock = threading.Lock()
        if self._device() is None:
            # A program may drop the work, and never wait.
            self._watch()
        elif waiter is not None and outputs[0].is_cuda:
            # Or it may synchronize the device in place of a wait.
            is_capturing = torch.cuda.is_current_stream_capturing()
            with torch.cuda.stream(None if is_capturing else self._side_stream()):
                self._finish(None)

    def copy_unasked(self, waiter: Waiter) -> None:
        """Queues the copies of a receive on CUDA, for a program that synchronizes and never waits.

        A stream can wait for the receive only once that is launched, which may take a message
        that this thread has yet to send. So another thread waits for it.
        """
        if torch.cuda.is_current_stream_capturing():
            return
        self._waiter, queued = waiter, threading.Event()
        stream = self._side_stream()

        def attempt() -> bool:
            with torch.cuda.stream(stream):
                self._finish_quietly(None)
            return True

        is_behind_another = waiter.is_busy()
        waiter.add(attempt, queued.set)
        queued.wait(0 if is_behind_another else _LAUNCH_SECONDS)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if pinned:
            pinned.discard(self)
        seconds = timeout.total_seconds() if timeout else 0
        try:
            self._finish(seconds if seconds > 0 else self.limit)
        except Exception as error:
            if self._handle is None or self._handle.done():
                self._hear(error)
            raise
        if self._is_registered:
            self._unregister()
        if self._triggers:
            self._fire()
        if self._future is not None and not self._future.done():
            # Another thread is about to complete it.
            self._future.wait()
        return True

    def _get_op_type(self) -> int:
        name = _OP_TYPES.get(self.origin[0], self.origin[0]).upper()
        types: Any = vars(torch._C._distributed_c10d)["OpType"]
        return int(getattr(types, name, types.UNKNOWN))

    def _get_sequence_number(self) -> int:
        return self.origin[1]

    @property
    def timeout(self) -> timedelta:
        state = self.origin[2]
        return timedelta(seconds=min(self.limit or (state.timeout if state else 0), FOREVER))

    def get_future_result(self) -> Any:
        def judge(_: object) -> int:
            error, results = self.exception(), torch._C._distributed_c10d.WorkResult
            kind = "TIMEOUT" if isinstance(error, CollectiveTimeout) else "COMM_ERROR"
            return int(getattr(results, "SUCCESS" if error is None else kind))

        return self.get_future().then(judge)

    def register(self) -> None:
        """Lets a compiled graph's `wait_tensor` wait for this call."""
        self._is_registered = True
        for output in self._outputs:
            torch._C._distributed_c10d._register_work(output, self)

    def _unregister(self) -> None:
        self._is_registered = False
        for output in self._outputs:
            torch.ops._c10d_functional.wait_tensor(output)

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        # Only Python asks this of a pinned work, so C++ has no use for it.
        pinned.discard(self)
        return self._has_ended() and (self._copied is None or self._copied.query())

    def _has_ended(self) -> bool:
        if self._handle is not None and not self._handle.done():
            return False
        self._finish_quietly(None)
        return True

    def _finish_quietly(self, seconds: float | None) -> None:
        """For a wait that is not the program's. An error is raised again to whoever asks."""
        try:
            self._finish(seconds)
        except Exception as error:
            # With a limit, this may be only a timeout. Without, the call has ended.
            if seconds is None and self._failure is None and not self._is_heard:
                self._failure = UnraisedError(error, self._group_has_raised())
                # Another thread may have asked meanwhile.
                if self._is_heard:
                    self._hear()

    def _group_has_raised(self) -> Callable[[], bool]:
        """A test that does not keep this work alive. Any later call on a failed group raises."""
        state = self.origin[2]
        # Calls up to now may have come before the failure.
        count = state.count if state else 0
        return lambda: (
            state is not None
            and (state.has_failed or state.count > count or state.epoch != epoch())
        )

    def _hear(self, error: Exception | None = None) -> None:
        self._is_heard = True
        if error is not None and not isinstance(error, MismatchError) and self.origin[2]:
            self.origin[2].has_failed = True
        if self._failure is not None:
            self._failure.error = None

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if self._handle is None or self._handle.done():
                self._finish(None)
        except Exception as error:
            self._hear(error)
            return error
        return None

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self._outputs)

    def _value(self) -> list[Tensor]:
        self._finish(None)
        return list(self._outputs)

    def source_rank(self) -> int:
        self.wait()
        source = getattr(self._handle, "source", self.source)
        if source is None:
            raise RuntimeError("only the work of a receive has a source rank")
        return int(source)

    _source_rank = source_rank

    def get_future(self) -> Any:
        pinned.discard(self)
        if self._future is not None:
            return self._future
        # An error is the future's now.
        self._hear()
        if (device := self._device()) is not None:
            self._future = self._device_future(device)
            return self._future
        # A communication hook's callbacks may make calls of their own, as PowerSGD's do. Their
        # order is the same on all ranks only if they run at once. DDP itself asks from C++.
        if torch._C._current_graph_task_id() != -1:
            if _is_asked_by_python():
                while not self._attempt():
                    pass
            elif self._outputs and self._outputs[0].dtype is torch.float16:
                # DDP's built-in float16 hook needs a list of tensors that C++ can read. Only this
                # makes such a future, and it waits for the value.
                self._future = torch._C.fork(self.result)
                return self._future
        trigger: Any = torch.futures.Future()
        # Only an exception in a callback makes a future fail for C++ too.
        self._future = trigger.then(lambda _: self._value())
        self._triggers = [trigger]
        if self._has_ended():
            self._fire()
        else:
            self._watch()
        return self._future

    def _device(self) -> torch.device | None:
        return self._outputs[0].device if self._outputs and not self._outputs[0].is_cpu else None

    def _finish(self, seconds: float | None) -> None:
        if self._handle is not None:
            self._handle.wait(seconds)
        if self.earlier:
            finish_all(self.earlier)
        if self._copies:
            with self._lock:
                self._copy()
        if self._copied is not None:
            self._stream().wait_event(self._copied)

    def _stream(self) -> Any:
        device = self._outputs[0].device
        return torch.get_device_module(device).current_stream(device)

    def _side_stream(self) -> Any:
        device, waiter = self._outputs[0].device, self._waiter or Waiter()
        waiter.stream = waiter.stream or torch.get_device_module(device).Stream(device)
        return waiter.stream

    def _copy(self) -> None:
        copy_out(self._copies)
        if self._copies and self._device() is not None:
            stream = self._stream()
            for pair in self._copies:
                for tensor in pair:
                    tensor.record_stream(stream)
            self._copied = stream.record_event()
        self._copies = ()

    def _watch(self) -> None:
        (self._waiter or Waiter()).add(self._attempt, self._fire)

    def _attempt(self) -> bool:
        self._finish_quietly(TICK)
        return self._has_ended()

    def _fire(self) -> None:
        try:
            trigger = (self._triggers or []).pop()
        except IndexError:
            return
        trigger.set_result(None)

    def _device_future(self, device: torch.device) -> Any:
        """Complete at once, as NCCL's is: whoever uses it makes its own stream wait."""
        module = torch.get_device_module(device)
        future: Any = torch.futures.Future(devices=[device])
        try:
            with module.stream(self._stream() if self._handle is None else self._side_stream()):
                future.set_result(self.result())
        except Exception as error:
            future = torch.futures.Future()
            future.set_exception(error)
            return future.then(lambda failed: failed.value())
        return future


def finish_all(works: Sequence[Work]) -> None:
    for work in works:
        work._finish_quietly(None)


def _is_asked_by_python() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame and is_ours(frame):
        frame = frame.f_back
    return frame is not None and "get_future" in frame.f_code.co_names


class Batch:
    """Several works as one handle."""

    def __init__(self, works: Sequence[Work]) -> None:
        self._works = works

    def done(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def wait(self, timeout: float | None = None) -> None:
        for work in self._works:
            work.wait(None if timeout is None else timedelta(seconds=timeout))


@opaque
class _Done(Work):
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


# What a blocking call gives. Making a Work costs as much as a small collective.
DONE = _Done(None, (), (), None)
