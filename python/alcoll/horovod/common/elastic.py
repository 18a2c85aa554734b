"""`hvd.elastic` for all frameworks: the states, and `run`.

A state may be the program's own, whose `sync` knows no root but rank 0. That rank is the oldest,
and its last commit will do: a commit saves between two collectives, so it has returned nowhere
until all ranks have saved.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from alcoll import _native
from alcoll.elastic import _errors
from alcoll.elastic._commits import INVALID, Agreement, WorldChange, state_is_lost
from alcoll.elastic._nodes import ATOMS
from alcoll.elastic._run import Run
from alcoll.elastic._snapshot import Snapshot
from alcoll.horovod import _backup, _job
from alcoll.horovod.common import basics
from alcoll.horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt

__all__ = ["HorovodInternalError", "HostsUpdatedInterrupt", "ObjectState", "State", "run"]

_P = ParamSpec("_P")
_R = TypeVar("_R")
_S = TypeVar("_S", bound="State")

# The bits of Horovod's HostUpdateResult.
_REMOVED, _ADDED = 1, 2


@contextlib.contextmanager
def collectively() -> Iterator[None]:
    """Round a state's calls on alcoll's world, which raise as Horovod's do."""
    if basics.size() != _native.size():
        raise ValueError("hvd.elastic needs all ranks of the job. Give hvd.init() no ranks.")
    with _job.internal_errors():
        yield


class State:
    """What training resumes from. A subclass has `save`, `restore` and `sync`, and may `reset`."""

    def __init__(self, bcast_object: Callable[[Any], Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object, self._rank = bcast_object, get_rank
        self._reset_callbacks: list[Callable[[], object]] = []
        self._agreement = Agreement()
        self._agreement.devices = _backup.devices
        self._announced, self._retires, self._is_resuming = 0, False, False

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Have `run` call these on all ranks of each new world, before it syncs the state."""
        callbacks = list(callbacks)
        if not all(map(callable, callbacks)):
            raise TypeError("callbacks must be a list of functions that take no arguments")
        self._reset_callbacks += callbacks

    def on_reset(self) -> None:
        self._announced = 0
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def on_hosts_updated(self, timestamp: float, update_res: int) -> None:
        """Have the next check raise, as if the launcher had reported this change."""
        self._announced |= int(update_res)

    def commit(self) -> None:
        """Make the present values the ones to go on from, and check the hosts. Collective."""
        with collectively():
            self._agreement.meet("commit")
        self.save()
        self._agreement.number += 1
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Raise `HostsUpdatedInterrupt` on all ranks if any are to join or retire. Collective."""
        with collectively():
            notes = {"announced": self._announced}
            change, reports = self._agreement.arrive("check_host_updates", notes)
        updates = functools.reduce(operator.or_, reports["announced"])
        self._announced, self._retires = 0, bool(change)
        if change is not None:
            updates |= (
                _ADDED if Agreement.has_newcomers(reports["check_host_updates"]) else _REMOVED
            )
        if updates:
            raise HostsUpdatedInterrupt(updates == _REMOVED)

    def save(self) -> None:
        """Copy the present values."""
        raise NotImplementedError(f"{type(self).__name__} must define save()")

    def restore(self) -> None:
        """Go back to the values that were last saved."""
        raise NotImplementedError(f"{type(self).__name__} must define restore()")

    def sync(self) -> None:
        """Give all ranks rank 0's values. Collective."""
        raise NotImplementedError(f"{type(self).__name__} must define sync()")

    def reset(self) -> None:
        """Is called in each new world, before the callbacks."""


class ObjectState(State):
    """Keeps each keyword argument as an attribute."""

    def __init__(
        self, bcast_object: Callable[[Any], Any], get_rank: Callable[[], int], **kwargs: Any
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._names = list(kwargs)
        # Values that no snapshot can give to a newcomer. They are held by reference.
        self._uncopied: dict[str, Any] = {}
        self._fixed: dict[Any, str] | None = None
        self._assign(kwargs)
        snapshot = self._snapshot()
        self._fixed, self._objects = snapshot.fixed, _backup.Backup(snapshot)

    def save(self) -> None:
        self._objects.save(self._snapshot())

    def restore(self) -> None:
        self._assign(self._objects.restore() | self._uncopied)

    def sync(self) -> None:
        if self._names:
            copied, uncopied = self._divide()
            with collectively():
                self._assign(_backup.sync(copied))
            self._assign(self._bcast_object(uncopied))
        # `run` saves by itself, once a subclass has synced its own parts too.
        if not self._is_resuming:
            self.save()

    def _assign(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def _snapshot(self) -> Snapshot:
        if snapshot := self._try_snapshot({name: getattr(self, name) for name in self._names}):
            self._uncopied = {}
            return snapshot
        copied, self._uncopied = self._divide()
        return Snapshot(copied)

    def _divide(self) -> tuple[dict[str, Any], dict[str, Any]]:
        values = {name: getattr(self, name) for name in self._names}
        copied = {name: x for name, x in values.items() if self._try_snapshot({name: x})}
        return copied, {name: x for name, x in values.items() if name not in copied}

    def _try_snapshot(self, values: dict[str, Any]) -> Snapshot | None:
        try:
            snapshot = Snapshot(values)
        except TypeError:
            return None
        # A newcomer has only those models and the like that the state was made with.
        is_late = self._fixed is not None and not snapshot.fixed.items() <= self._fixed.items()
        return None if is_late else snapshot

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...


def run(func: Callable[Concatenate[_S, _P], _R]) -> Callable[Concatenate[_S, _P], _R]:
    """Decorate a function whose first argument is a state, so that it outlives lost ranks.

    The state is synced before each call. After a `HorovodInternalError` it is restored first, and
    after a `HostsUpdatedInterrupt` it keeps its present values.
    """
    if not callable(func):
        raise TypeError(f"run decorates a function, and got a {type(func).__name__}")

    @functools.wraps(func)
    def elastic(state: _S, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not isinstance(state, State):
            raise TypeError(
                "the first argument of a function under hvd.elastic.run must be a state of "
                f"hvd.elastic, such as a TorchState, not a {type(state).__name__}"
            )
        call = functools.partial(func, state, *args, **kwargs)
        agreement = state._agreement
        if agreement.is_running:
            return call()
        with collectively():
            agreement.number = INVALID if _native.is_newcomer() else max(agreement.number, 0)
        # A loss in the first sync must not undo a checkpoint that was loaded into the state.
        state.save()
        agreement.is_running = True
        try:
            return _HorovodRun(state, call).loop()
        finally:
            agreement.is_running = False

    return elastic  # type: ignore[return-value]


class _HorovodRun(Run[_R]):
    # A program may raise HorovodInternalError by itself, to try a step again.
    _futile_limit = 20
    _name = "hvd.elastic.run"

    def __init__(self, state: State, call: functools.partial[_R]) -> None:
        super().__init__(state._agreement, call)
        self._state = state
        self._must_restore, self._skips_sync = False, False
        arguments = [*call.args[1:], *call.keywords.values()]
        name = getattr(call.func, "__qualname__", "")
        self._signature = repr([name, *(x for x in arguments if type(x) in ATOMS)])

    def _is_loss(self, error: Exception) -> bool:
        if isinstance(error, HorovodInternalError):
            # The same ranks would only make the same mistake again.
            return not (error.__cause__ and _errors.is_fault(error.__cause__))
        return super()._is_loss(error)

    def _regroup(self, loss: Exception | None) -> None:
        if loss is not None:
            self._must_restore, self._skips_sync = True, False
        super()._regroup(loss)

    def _attempt(self) -> _R:
        try:
            if self._is_new_world:
                _job.connect()
                self._follow_the_job()
            return super()._attempt()
        except HostsUpdatedInterrupt as interrupt:
            self._state.save()
            self._commits.number += self._commits.number != INVALID
            self._skips_sync = bool(interrupt.skip_sync)
            raise WorldChange(self._state._retires) from interrupt

    def _follow_the_job(self) -> None:
        """A program may call the function in a loop, which a newcomer enters where the job is."""
        number, signature = max(_native.allgather_object((self._number, self._signature)))
        if self._commits.number == INVALID and signature == self._signature:
            self._renumber(number)

    def _resume(self, is_reset: bool) -> None:
        state, number = self._state, self._commits.number
        if self._must_restore:
            state.restore()
        ours = {"newest": number, "oldest": -number, "syncs": int(not self._skips_sync)}
        ours["root"] = INVALID if _native.rank() else number
        found = _native.allreduce(ours, "max")
        if found["root"] == INVALID:
            raise state_is_lost()
        self._must_restore, self._skips_sync = False, False
        are_alike = found["newest"] == -found["oldest"] > 0
        # Callbacks may read the state or train, and newcomers that wait may outlast the others.
        is_early = (is_reset and state._reset_callbacks) or _native.size() < _native.min_ranks()
        if is_early and not are_alike:
            self._sync_and_save(True, found["newest"] + 1)
        self._await_ranks()
        if is_reset:
            state.on_reset()
        self._sync_and_save(bool(found["syncs"]) or not are_alike, found["newest"] + 1)

    def _sync_and_save(self, syncs: bool, number: int) -> None:
        self._state._is_resuming = True
        try:
            if syncs:
                self._state.sync()
        finally:
            self._state._is_resuming = False
        self._commits.meet("sync")
        self._state.save()
        self._commits.number = number
        _native.barrier()
