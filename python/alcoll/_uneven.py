"""Uneven inputs: ranks that have run out of data stand in for the others' calls.

A rank that has *joined* repeats one call, the roll call. The next call of an *active* rank
mismatches with that, which changes no data. From then on the active ranks answer the roll call
before each call and describe it, and the joined ranks make it with neutral tensors. So a program
pays nothing until a rank joins.
"""

import functools
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from alcoll import _native
from alcoll._native import BackendError, Communicator, Error, MismatchError

# The roll call's key, by which a mismatch shows that it is with a joined rank.
_ROLL_CALL = "join(), which stands in only for optimizers and SyncBatchNorm"


@dataclass(frozen=True)
class Spec:
    """What ranks must agree on in a tensor. `device` is a kind, such as "cuda"."""

    dtype: str
    shape: tuple[int, ...]
    device: str

    def without_rows(self) -> "Spec":
        return Spec(self.dtype, (0, *self.shape[1:]), self.device)


class Tensors(Protocol):
    def describe(self, x: Any, /) -> Spec: ...

    def neutral(self, spec: Spec, op: str, /) -> Any:
        """A tensor that leaves the result of `op` as it is, but for the divisor of a mean."""


class Waitable(Protocol):
    def wait(self) -> Any: ...


class Joinable:
    """A communicator's calls, for which joined ranks can stand in."""

    def __init__(self, comm: Communicator, tensors: Tensors) -> None:
        self.comm, self.tensors = comm, tensors
        self.size = comm.size
        # The lowest rank that was active in the last call, if that had stand-ins.
        self.active_rank: int | None = None

    def allreduce(self, x: Any, op: str) -> Any:
        return self._make("allreduce", x, op)

    def allgather(self, x: Any) -> Any:
        """A joined rank has no rows."""
        return self._make("allgather", x)

    def dup(self, label: str) -> Communicator:
        """For the participant with that label, which a joined rank then stands in for too."""
        try:
            return self.comm.dup()
        except MismatchError as error:
            if _ROLL_CALL not in str(error):
                raise
        self._describe("dup", label, ())
        return self.comm.dup()

    def start_allreduce_(self, x: Any, op: str) -> Waitable:
        """All ranks must wait for these calls in one order, and before their next other call."""
        handle = None
        if self.active_rank is None:
            try:
                handle = self.comm.allreduce_(x, op, async_op=True)
            except MismatchError as error:
                if _ROLL_CALL not in str(error):
                    raise
        return _Started(handle, functools.partial(self._announce, "allreduce_", x, op))

    def _make(self, method: str, x: Any, *arguments: str) -> Any:
        if self.active_rank is None:
            try:
                return getattr(self.comm, method)(x, *arguments)
            except MismatchError as error:
                if _ROLL_CALL not in str(error):
                    raise
        return self._announce(method, x, *arguments)

    def _announce(self, method: str, x: Any, *arguments: str) -> Any:
        specs = [
            None if isinstance(leaf, float) else self.tensors.describe(leaf)
            for leaf in _native.flatten(x)[0]
        ]
        self._describe(method, _native.unflatten(x, specs), arguments)
        return getattr(self.comm, method)(x, *arguments)

    def _describe(self, method: str, subject: Any, arguments: tuple[str, ...]) -> None:
        self._call_roll(is_active=True)
        self.comm.broadcast_object((method, subject, arguments), self.active_rank or 0)

    def _call_roll(self, is_active: bool) -> bool:
        """Whether any rank is active."""
        size = self.comm.size()
        ours = self.comm.rank() if is_active else size
        lowest = self.comm.allreduce({_ROLL_CALL: ours}, "min")[_ROLL_CALL]
        if lowest < size:
            self.active_rank = lowest
        return lowest < size

    def stand_in(self, absence: "Absence") -> None:
        """Returns once all ranks have come here."""
        while True:
            try:
                if not self._call_roll(is_active=False):
                    return
                method, specs, arguments = self.comm.broadcast_object(None, self.active_rank or 0)
                absence.note_call()
                if method == "dup":
                    absence.adopt(specs, self.comm.dup())
                    continue
                leaves = [self._neutral(spec, *arguments) for spec in _native.flatten(specs)[0]]
                getattr(self.comm, method)(_native.unflatten(specs, leaves), *arguments)
            except MismatchError:
                # The active ranks have the error too. They raise it, or answer the roll call.
                continue

    def _neutral(self, spec: Spec | None, op: str | None = None) -> Any:
        if spec is None:
            return 0.0
        return self.tensors.neutral(spec if op else spec.without_rows(), op or "sum")


class _Started:
    def __init__(self, handle: Waitable | None, announce: Callable[[], Any]) -> None:
        self._handle, self._announce = handle, announce
        self._is_over = False

    def wait(self) -> None:
        if self._is_over:
            return
        try:
            if self._handle is not None:
                self._handle.wait()
                return
        except MismatchError as error:
            if _ROLL_CALL not in str(error):
                raise
        self._is_over = True
        self._announce()


class Participant(Protocol):
    """Something with a communicator of its own, such as an optimizer."""

    # What it was made for, or None for the world.
    parent: Communicator | None

    def label(self) -> str: ...

    def calls(self, comm: Communicator | None = None) -> Joinable | None:
        """None between a regroup and its next use, unless it is given its new `comm`."""

    def catch_up(self, root: int) -> None:
        """Collective. Gives all ranks the state of one that stayed active."""


# Each gives its participants in the order in which they were made.
sources: list[Callable[[], Iterable[Participant]]] = []


def has_participants() -> bool:
    return any(True for source in sources for _ in source())


class Absence:
    """A joined rank's wait. Nothing tells it on which communicator the next call will come."""

    def __init__(self, participants: list[Participant]) -> None:
        self._participants = participants
        self.calls = 0
        self.comms: list[Communicator] = []
        self.helpers: list[_StandIn] = []

    def serve(self, calls: Joinable | None) -> None:
        if calls is not None:
            self.comms.append(calls.comm)
            self.helpers.append(_StandIn(calls, self))

    def adopt(self, label: str, comm: Communicator) -> None:
        for each in self._participants:
            if each.calls() is None and each.label() == label:
                self.serve(each.calls(comm))
                return

    def note_call(self) -> None:
        """The active ranks are at work, so the waits on idle communicators must not time out."""
        self.calls += 1
        for comm in self.comms:
            _native.renew(comm)


def join(
    comm: Communicator,
    tensors: Tensors,
    wait: Callable[[Absence], object] = lambda _: None,
    *,
    is_whole: bool,
) -> int:
    """Stands in until all ranks have come, and gives the one that came last.

    That covers `comm` and the participants made for it, or all of them if it `is_whole`.
    `wait` stands in for other calls meanwhile.
    """
    if not _native.properties(comm)["compares"]:
        raise BackendError(
            "join() finds the other ranks' calls by their check, which ALCOLL_CHECK has turned "
            "off. Unset that variable, or give all ranks the same number of batches."
        )
    started = time.monotonic()
    participants = [
        each for source in sources for each in source() if is_whole or each.parent is comm
    ]
    absence = Absence(participants)
    for each in participants:
        absence.serve(each.calls())
    absence.serve(whole := Joinable(comm, tensors))
    wait(absence)
    # The one for `comm` may add to the list.
    for helper in absence.helpers:
        helper.join()
        # A participant's communicator may have failed long ago, or some rank may have dropped it.
        # Ranks that need it have the error themselves, and a lost rank shows on `comm` too.
        if helper.error and (helper.calls is whole or not isinstance(helper.error, Error)):
            raise helper.error
    comm.barrier()
    # Lengths of time can be compared where the hosts' clocks cannot.
    absences = comm.allgather_object((absence.calls, time.monotonic() - started))
    for each in participants:
        if (calls := each.calls()) and calls.active_rank is not None:
            root, calls.active_rank = calls.active_rank, None
            each.catch_up(root)
    return absences.index(min(absences))


class _StandIn(threading.Thread):
    def __init__(self, calls: Joinable, absence: Absence) -> None:
        super().__init__(name="alcoll-join", daemon=True)
        self.calls, self._absence = calls, absence
        self.error: Exception | None = None
        self.start()

    def run(self) -> None:
        try:
            self.calls.stand_in(self._absence)
        except Exception as error:
            self.error = error
            # Or the active ranks would wait for this one.
            _native.Groups.abort(self.calls.comm)
        finally:
            # The two would hold each other, and so the communicator, until a collection.
            del self._absence
