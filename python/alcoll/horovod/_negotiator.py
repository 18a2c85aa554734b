"""Pairs the ranks' requests by name, over a communicator whose calls pair by order.

Ranks advance in lockstep rounds, and a rank takes part while it has a request pending. In an
*optimistic* round each simply makes the call for its first requests, with their names as keys.
alcoll's check then shows, at no further cost, whether all ranks had the same. If not, no data has
changed, and *negotiated* rounds follow: ranks exchange what they have pending, and make the calls
that are ready everywhere. Once nothing is left over, they are optimistic again.

Whoever waits for a request makes the rounds. A thread does so while nobody waits.
"""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from alcoll import _native
from alcoll._native import Communicator, Error, MismatchError
from alcoll._threads import wait_for_thread
from alcoll._uneven import Absence
from alcoll.horovod import _agreement, _requests
from alcoll.horovod._agreement import Key, Report, Stall
from alcoll.horovod._requests import Framework, Request

_T = TypeVar("_T")

# How long the thread lets requests gather, so that they can be fused or their program can come.
_CYCLE_SECONDS = 0.001
# To wake the thread costs more than a small call, so it looks for work this many times by itself.
_IDLE_CYCLES = 20
# How long it leaves a request alone whose device other communicators use too. NCCL needs one order
# of launches on all ranks, which only the program's own thread can keep.
_HOLD_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 0.02

# A call that ends so has changed nothing, and has ended with one of them on all ranks.
_HARMLESS = (MismatchError, TypeError, ValueError)

_REENTERED = (
    "a collective was called while this thread was inside another, as by a signal handler. "
    "Set a flag there, and make the call from the main loop."
)


def _key(request: Request) -> object:
    return request if request.name is None else (request.kind, request.name)


def _fresh(error: BaseException) -> BaseException:
    """One that is raised keeps its frames, and they the request with its tensors."""
    return type(error)(*error.args)


class Negotiator:
    def __init__(
        self,
        comm: Communicator,
        ranks: Sequence[int],
        hosts: Sequence[int],
        shares_device: Callable[[], bool],
    ) -> None:
        """`ranks` name the communicator's in messages, and `hosts` number their hosts."""
        self._comm, self._ranks, self._hosts = comm, ranks, hosts
        properties = _native.properties(comm)
        self._has_check: bool = properties["compares"]
        self._allows_thread: bool = properties["allows_threads"]
        self._shares_device = shares_device
        self._absence: Absence | None = None

        # Held by whoever makes rounds. It guards the next two, which are the same on all ranks.
        self._turn: Any = threading.RLock()
        self._is_optimistic = self._has_check
        self._stall = Stall(comm)

        # Guards the rest.
        self._lock = threading.RLock()
        # In the order of submission. Named ones are found by their kind and name.
        self._pending: dict[object, Request] = {}
        self._submissions = self._waiters = 0
        self._held_until = 0.0
        self._failure: BaseException | None = None
        self._thread: threading.Thread | None = None
        self._is_parked = True
        # For the waiters, when a request is done or the turn is free; for the thread; and for a
        # pause between rounds, when a request has come.
        self._progress, self._work, self._news = (threading.Condition(self._lock) for _ in range(3))

    def call(self, request: Request) -> list[Any]:
        """Gives the results or raises the error."""
        label = 0 if request.name is None else request.name
        results = self.attempt(_requests.perform_one, self._hosts, label, request)
        if results is None:
            self._queue(request)
            results = self.wait(request)
        return results or []

    def attempt(self, call: Callable[..., _T], *arguments: object) -> _T | None:
        """An optimistic round for a request that is not queued, on the caller's thread and stream.

        `call` gets the communicator too. None says that the request must be submitted after all.
        """
        if self._turn._is_owned():
            raise Error(_REENTERED)
        try:
            is_ours = self._turn.acquire(False)
            if is_ours and self._is_optimistic and not self._pending and self._failure is None:
                return call(self._comm, *arguments)
        except _HARMLESS:
            self._is_optimistic = False
        except BaseException as error:
            self.fail(error)
            raise
        finally:
            self._end_turn()
        return None

    def join(self, framework: Framework, absence: Absence) -> None:
        """Stands in for the other ranks' allreduces, until all have come here."""
        self._absence = absence
        absence.comms.append(self._comm)
        try:
            self.call(Request("join", [], framework, "join"))
        finally:
            self._absence = None

    def submit(self, request: Request) -> None:
        with self._lock:
            self._queue(request)
            if request.stream is not None and self._shares_device():
                self._held_until = time.monotonic() + _HOLD_SECONDS
            self._unpark()

    def _queue(self, request: Request) -> None:
        request.framework.note_stream(request)
        with self._lock:
            if self._failure:
                raise _fresh(self._failure)
            if self._pending.setdefault(_key(request), request) is not request:
                raise ValueError(
                    f"a {request.kind} with the same name as another, {request.name!r}, is still "
                    "in progress. Synchronize that one first, or use another name."
                )
            self._submissions += 1
            if self._stall.has_begun:
                self._news.notify()

    def poll(self, request: Request) -> bool:
        # With no wait at all, a loop that polls would keep the GIL from the thread.
        self._settle(request, 1e-5)
        return request.is_done

    def wait(self, request: Request, timeout: float | None = None) -> list[Any] | None:
        """Gives the results or raises the error. None if `timeout` seconds have passed."""
        self._settle(request, timeout)
        if not request.is_done:
            return None
        if request.error is not None:
            raise _fresh(request.error)
        return request.results

    def _settle(self, request: Request, timeout: float | None) -> None:
        if request.is_done:
            return
        if self._turn._is_owned():
            raise Error(_REENTERED)
        if timeout is not None and self._allows_thread:
            with self._lock:
                if request.stream is not None:
                    self._held_until = 0.0
                self._unpark()
                self._work.notify()
                self._progress.wait_for(lambda: request.is_done, timeout)
            return
        try:
            self._await_turn(request)
            while not request.is_done:
                self._make_round(is_awaited=timeout is None)
                # The round may have taken longer, but nobody else would have made it.
                if timeout is not None:
                    break
        finally:
            self._end_turn()

    def _await_turn(self, request: Request) -> None:
        """Or the end of the request."""
        with self._lock:
            self._waiters += 1
            try:
                while not (request.is_done or self._turn.acquire(False)):
                    wait_for_thread(self._progress)
            finally:
                self._waiters -= 1

    def _end_turn(self) -> None:
        if self._turn._is_owned():
            self._turn.release()
        if self._pending:
            with self._lock:
                if self._waiters:
                    self._progress.notify_all()
                elif self._pending:
                    self._unpark()

    def _unpark(self) -> None:
        if not (self._is_parked and self._allows_thread):
            return
        self._is_parked = False
        self._work.notify()
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="alcoll-names", daemon=True)
            self._thread.start()

    def _serve(self) -> None:
        idle = 0
        while self._failure is None:
            with self._lock:
                self._work.wait(_CYCLE_SECONDS)
                if not (self._pending and self._turn.acquire(False)):
                    idle += 1
                    self._is_parked = idle > _IDLE_CYCLES and self._failure is None
                    while self._is_parked:
                        idle = 0
                        wait_for_thread(self._work)
                    continue
            idle = 0
            # A waiter takes over, since it may make the calls that are held.
            while self._make_round(is_awaited=True) and not self._waiters:
                pass
            self._end_turn()

    def _make_round(self, is_awaited: bool) -> bool:
        """False if there is nothing to do."""
        try:
            with self._lock:
                pending, submissions = self._labelled(), self._submissions
            if not pending:
                return False
            if self._is_optimistic:
                self._is_optimistic = self._try_first(pending)
            elif not self._negotiate(pending, submissions, is_awaited):
                self._pause(submissions)
        except BaseException as error:
            self.fail(error)
            # An error of alcoll's reaches the program through the requests.
            if not isinstance(error, Error) and threading.current_thread() is not self._thread:
                raise
        return True

    def _labelled(self) -> dict[Key, Request]:
        """All ranks have finished the same unnamed requests, so the rest pair by their places."""
        is_thread = threading.current_thread() is self._thread
        is_held = is_thread and time.monotonic() < self._held_until
        labelled: dict[Key, Request] = {}
        unnamed = 0
        for request in self._pending.values():
            if is_held and request.stream is not None:
                break
            if request.name is None:
                labelled[unnamed], unnamed = request, unnamed + 1
            else:
                labelled[request.kind, request.name] = request
        return labelled

    def _try_first(self, pending: dict[Key, Request]) -> bool:
        batch = _requests.fuse(pending)[0]
        try:
            self._perform(batch)
        except _HARMLESS:
            return False
        return True

    def _negotiate(self, pending: dict[Key, Request], submissions: int, is_awaited: bool) -> bool:
        """Whether this rank is to go straight on."""
        joining = pending.pop(_agreement.JOIN, None)
        report = Report(
            {key: request.signature for key, request in pending.items()},
            has_joined=joining is not None,
            verdict=self._stall.verdict(submissions, is_awaited, joining is not None),
        )
        plan = _agreement.plan(self._comm.allgather_object(report), self._ranks)
        for key, error in plan.errors.items():
            if key in pending:
                self._finish([pending[key]], error)
        ready = {}
        for key, signature in plan.ready.items():
            if key in pending:
                ready[key] = pending[key]
            elif joining and self._absence:
                ready[key] = _agreement.stand_in(signature, joining.framework)
                self._absence.note_call()
        for batch in _requests.fuse(ready):
            self._perform_agreed(batch)
        if joining and plan.have_all_joined:
            joining.results = []
            self._finish([joining])
        self._is_optimistic = self._has_check and not plan.has_leftovers
        self._stall.note(plan)
        return bool(joining or plan.ready or plan.errors)

    def _perform_agreed(self, batch: dict[Key, Request]) -> None:
        try:
            self._perform(batch)
        except _HARMLESS as error:
            if len(batch) == 1:
                self._finish(list(batch.values()), _fresh(error))
                return
            # One of them is invalid, which must not fail the others.
            for key, request in batch.items():
                self._perform_agreed({key: request})

    def _perform(self, batch: dict[Key, Request]) -> None:
        labelled = {key if isinstance(key, int) else key[1]: each for key, each in batch.items()}
        requests = list(batch.values())
        call = functools.partial(_requests.perform, self._comm, self._hosts, labelled)
        requests[0].framework.launch(requests, call)
        self._finish(requests)

    def _finish(self, requests: list[Request], error: BaseException | None = None) -> None:
        with self._lock:
            for request in requests:
                # A stand-in is not pending.
                if self._pending.get(key := _key(request)) is request:
                    del self._pending[key]
                    request.error, request.is_done = error, True
            self._progress.notify_all()

    def _pause(self, submissions: int) -> None:
        """All ranks have requests, and none is ready. One with news waits for the others' pause."""
        with self._lock:
            seconds = min(self._stall.seconds() / 8, _LONGEST_PAUSE_SECONDS)
            self._news.wait_for(lambda: self._submissions != submissions, seconds)

    def drain(self) -> None:
        """Sees the pending requests through, since other ranks may be waiting for theirs."""
        for request in list(self._pending.values()):
            self._settle(request, None)

    def fail(self, error: BaseException) -> None:
        """Ends all requests, now and later."""
        if not isinstance(error, Error):
            # A round is half done, and the other ranks are in the rest of it.
            _native.Groups.abort(self._comm)
            error = Error(f"an earlier collective was ended by {error!r}")
        with self._lock:
            self._failure = self._failure or _fresh(error)
            for request in self._pending.values():
                request.error, request.is_done = self._failure, True
            self._pending.clear()
            self._is_parked = False
            self._progress.notify_all()
            self._work.notify()

    def close(self, reason: Error) -> None:
        self.fail(reason)
        self._comm.close()
