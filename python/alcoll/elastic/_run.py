"""`run`: calls a training function again in each new world."""

import functools
import sys
import time
from collections.abc import Callable
from typing import Concatenate, Generic, ParamSpec, TypeVar

from alcoll import _native, _regroup
from alcoll.elastic import _errors
from alcoll.elastic._commits import WorldChange
from alcoll.elastic._state import State

_P = ParamSpec("_P")
_R = TypeVar("_R")
_S = TypeVar("_S", bound=State)

# So many regroups in a row that change nothing show a fault of the program's.
_FUTILE = 3
_POLL_SECONDS = 0.02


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
            with _regroup.expected():
                return _Run(state, call).loop()
        finally:
            state._commits.stop()

    return elastic  # type: ignore[return-value]


class _Run(Generic[_R]):
    def __init__(self, state: State, call: Callable[[], _R]) -> None:
        self._state, self._commits, self._call = state, state._commits, call
        self._is_new_world = False
        # What the function has returned here, and whether it is known to have done so on all ranks.
        self._results: list[_R] = []
        self._is_finished = False
        self._futile, self._last_number = 0, 0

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
                if not _errors.is_loss(error):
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
        if loss and self._futile >= _FUTILE:
            loss.add_note(
                f"alcoll.elastic.run gave up: {_FUTILE} regroups in a row found no rank lost, and "
                "training did not advance. Make communicators inside the function, since older "
                "ones stay failed, and check that all ranks make the same calls."
            )
            raise loss

    def _attempt(self) -> _R:
        if not (self._is_new_world and self._had_finished()):
            self._results, self._is_finished = [], False
            self._commits.spread()
            while _native.size() < _native.min_ranks():
                self._commits.look_for_changes()
                time.sleep(_POLL_SECONDS)
            for callback in self._state._reset_callbacks if self._is_new_world else ():
                callback()
            self._results = [self._call()]
            # A rank on which the function has failed needs the others to go back with it.
            self._commits.meet("the end of the function under alcoll.elastic.run")
        self._is_finished = True
        # As in a commit: if this ends anywhere, all ranks know that they need not go back.
        _native.barrier()
        return self._results[0]

    def _had_finished(self) -> bool:
        """Whether the loss came after the function had returned on all ranks, and none is new."""
        ours = {"is finished": self._is_finished, "has no result": not self._results}
        found = _native.allreduce(ours, "max")
        return found["is finished"] and not found["has no result"]
