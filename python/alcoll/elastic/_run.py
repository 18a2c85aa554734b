"""`run`: calls a training function again in each new world."""

import functools
import itertools
import sys
import time
from collections.abc import Callable
from typing import Concatenate, Generic, ParamSpec, TypeVar

from alcoll import _native, _regroup
from alcoll.elastic import _errors
from alcoll.elastic._commits import Agreement, WorldChange
from alcoll.elastic._state import State

_P = ParamSpec("_P")
_R = TypeVar("_R")
_S = TypeVar("_S", bound=State)

_POLL_SECONDS = 0.02

# Numbers this process's calls of such functions. Ranks go on together only in the same one.
_numbers = itertools.count(1)
# Set if the last call has ended in a new world, which the other ranks have met in their next.
_is_callback_due = False


def run(function: Callable[Concatenate[_S, _P], _R]) -> Callable[Concatenate[_S, _P], _R]:
    """Decorate a function whose first argument is a `State`, so that it outlives lost ranks.

    All ranks start from rank 0's state. After a loss, and when ranks join or retire, they regroup,
    restore one and the same commit, and call the function again.
    """
    if not callable(function):
        raise TypeError(f"run decorates a function, and got a {type(function).__name__}")

    @functools.wraps(function)
    def elastic(state: _S, *arguments: _P.args, **keywords: _P.kwargs) -> _R:
        if not isinstance(state, State):
            raise TypeError(
                "the first argument of a function under alcoll.elastic.run must be an "
                f"alcoll.elastic.State, not a {type(state).__name__}"
            )
        call = functools.partial(function, state, *arguments, **keywords)
        if state._commits.is_running:
            return call()
        state._commits.start()
        try:
            return _StateRun(state, call).loop()
        finally:
            state._commits.stop()

    return elastic  # type: ignore[return-value]


class Run(Generic[_R]):
    """One call of such a function. A subclass knows the state."""

    # So many regroups in a row that change nothing show a fault of the program's.
    _futile_limit = 3
    _name = "alcoll.elastic.run"

    def __init__(self, commits: Agreement, call: Callable[[], _R]) -> None:
        self._commits, self._call = commits, call
        self._number, self._is_new_world = next(_numbers), False
        # What the function has returned here, and whether it is known to have done so on all ranks.
        self._results: list[_R] = []
        self._is_finished = False
        self._futile, self._last_number = 0, 0

    def _resume(self, is_reset: bool) -> None:
        """Collective. Gives all ranks one state, and calls `_await_ranks` and the callbacks."""
        raise NotImplementedError

    def _is_loss(self, error: Exception) -> bool:
        return _errors.is_loss(error)

    @_regroup.expected()
    def loop(self) -> _R:
        if _native.is_newcomer():
            self._regroup(None)
        while True:
            try:
                # A function that waits for a blocked device is woken with the error.
                with _native.Rescue():
                    return self._attempt()
            except WorldChange as change:
                _errors.release(change)
                retires, loss = change.retires, None
            except Exception as error:
                if not self._is_loss(error):
                    raise
                retires, loss = False, error
            if retires:
                _native.shutdown()
                sys.exit(0)
            try:
                self._regroup(loss)
            except _native.RegroupError as error:
                if self._is_finished:
                    return self._results[0]
                raise error from loss
            _errors.release(loss)
            del loss

    def _regroup(self, loss: Exception | None) -> None:
        change = _regroup.admit()
        self._is_new_world = True
        # The sync counts as a commit, and the function may begin with another.
        has_advanced = self._commits.number > self._last_number + 2
        is_futile = not (change.lost or change.joined or has_advanced)
        self._futile = self._futile + 1 if loss and is_futile else 0
        self._last_number = self._commits.number
        if loss and self._futile >= self._futile_limit:
            loss.add_note(
                f"{self._name} gave up: {self._futile} regroups in a row found no rank lost, and "
                "training did not advance. Make communicators inside the function, since older "
                "ones stay failed, and check that all ranks make the same calls."
            )
            raise loss

    def _attempt(self) -> _R:
        global _is_callback_due
        latest, has_finished = self._compare() if self._is_new_world else (self._number, False)
        if latest > self._number:
            return self._catch_up(latest)
        if not has_finished:
            self._results, self._is_finished = [], False
            is_reset, _is_callback_due = self._is_new_world or _is_callback_due, False
            self._resume(is_reset)
            self._results = [self._call()]
            # A rank on which the function has failed needs the others to go back with it.
            self._commits.meet(f"the end of the function under {self._name}")
        self._is_finished = True
        # As in a commit: if this ends anywhere, all ranks know that they need not go back.
        _native.barrier()
        return self._results[0]

    def _await_ranks(self) -> None:
        while _native.size() < _native.min_ranks():
            self._commits.look_for_changes()
            time.sleep(_POLL_SECONDS)

    def _renumber(self, number: int) -> None:
        """Takes this call for a later one."""
        global _numbers
        self._number, _numbers = number, itertools.count(number + 1)

    def _compare(self) -> tuple[int, bool]:
        """The latest call that any rank is in, and whether this one has returned on all ranks."""
        ours = {
            "call": self._number,
            "finished": self._number * self._is_finished,
            "no result": self._number * (not self._results),
        }
        found = _native.allreduce(ours, "max")
        return found["call"], found["finished"] == self._number > found["no result"]

    def _catch_up(self, latest: int) -> _R:
        """The loss has let other ranks out of this call, and they wait in their next."""
        global _is_callback_due
        if not self._is_finished:
            raise _native.Error(
                f"the job is in call {latest} of a function under {self._name}, and this "
                f"newcomer in call {self._number}. In a job that grows, make one such call, and "
                "keep its phase in the State."
            )
        _is_callback_due = True
        return self._results[0]


class _StateRun(Run[_R]):
    def __init__(self, state: State, call: Callable[[], _R]) -> None:
        super().__init__(state._commits, call)
        self._state = state

    def _resume(self, is_reset: bool) -> None:
        self._state._commits.spread()
        self._await_ranks()
        for callback in self._state._reset_callbacks if is_reset else ():
            callback()
