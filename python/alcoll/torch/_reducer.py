"""Reduces an optimizer's gradients while backward runs.

A round has three parts, and every rank makes the same calls in each whatever it has computed:

1. The buckets, in order, each as soon as it is full. Zeros stand for missing gradients.
2. A census of which parameters had a gradient on any rank, and in which order they came.
3. What the buckets missed: new, sparse and seldom used parameters, and second arrivals.

The census lays out the next round's buckets, so the first round has none.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from alcoll._native import Error
from alcoll.torch import _buckets, _edits, _notes, _passes
from alcoll.torch._buckets import BucketCall, ReduceConfig

_serials = itertools.count()
# By the parameter's id, which its reducer keeps valid.
_owners: weakref.WeakValueDictionary[int, "Reducer"] = weakref.WeakValueDictionary()


def _weakly(method: Callable[..., Any], number: int) -> Callable[[Tensor], Any]:
    """A hook that lets a dropped optimizer go at once, and so at the same point on all ranks."""
    reference = weakref.WeakMethod(method)
    return lambda tensor: bound(number, tensor) if (bound := reference()) else None


class Reducer:
    def __init__(
        self, config: ReduceConfig, passes_per_step: int, capacity: int, densify: bool
    ) -> None:
        self.config = config
        self.passes_per_step = passes_per_step
        self.steps = 0
        # Whether a parameter that no rank has used gets zeros in place of no gradient.
        self.fills_unused = False
        # What calls are made under, for a program that expects other exceptions than alcoll's.
        self.errors: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self._is_synchronized = False
        self._capacity, self._densify = capacity, densify
        self.serial = next(_serials)
        # Autograd has a thread for each device.
        self._lock = threading.RLock()
        self.parameters: list[Tensor] = []
        self.names: list[str] = []
        self.references: list[weakref.ref[Tensor]] = []
        self._numbers: dict[int, int] = {}
        self._hooks: dict[int, list[Any]] = {}
        self._order: list[int] = []
        self._buckets: list[list[int]] = []
        self.results: _edits.Results | None = None
        # The sums that the last step has used, and the parameters whose own are about to grow.
        self._spent: _edits.Results | None = None
        self._grows_spent: set[int] = set()
        self._rival_op: str | None = None
        self._clear()

    def __del__(self) -> None:
        for hook in itertools.chain(*self._hooks.values()):
            hook.remove()

    def _clear(self) -> None:
        self._passes = 0
        self._arrived: dict[int, int] = {}
        self._calls: list[BucketCall] = []
        self._streams = _buckets.Streams()
        self._sent: dict[int, Tensor] = {}
        # Those of them that were not zeros made for the purpose.
        self._present: set[int] = set()
        # Those whose gradient has come again since.
        self._repeated: set[int] = set()
        # How many of the next bucket's members are known to have arrived.
        self._complete = 0

    def track(self, parameter: Tensor, name: str | None) -> None:
        """May be repeated, and must be for a parameter that has begun to require grad."""
        number = self._numbers.setdefault(id(parameter), len(self.parameters))
        if number == len(self.parameters):
            self.parameters.append(parameter)
            self.references.append(weakref.ref(parameter))
            self.names.append(name or f"parameter {number}")
        if parameter.requires_grad and number not in self._hooks:
            if rival := _owners.get(id(parameter)):
                rival._give_up(parameter, self.config.op)
            _owners[id(parameter)] = self
            self._hooks[number] = [
                parameter.register_hook(_weakly(self._before, number)),  # type: ignore[no-untyped-call]
                self._hook_after(number),
            ]

    def _hook_after(self, number: int) -> Any:
        hook = _weakly(self._after, number)
        return self.parameters[number].register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]

    def _give_up(self, parameter: Tensor, op: str) -> None:
        """Two reducers must not write one gradient at once, so the newer takes the hooks."""
        for hook in self._hooks[self._numbers[id(parameter)]]:
            hook.remove()
        self._rival_op = op if self._rival_op != "sum" else "sum"

    def _before(self, number: int, incoming: Tensor | None) -> Tensor | None:
        parameter = self.parameters[number]
        with self._lock:
            if self._calls and not _passes.is_awaited(self.serial):
                # The last pass raised. Other ranks expect the rest of its round.
                self.synchronize()
            if number in self._sent and parameter.grad is self._sent[number]:
                # A second arrival, as under reentrant checkpoints, must not add to one in flight.
                parameter.grad = None
                self._repeated.add(number)
            self._grows_spent.discard(number)
            if self._spent and self._spent.is_intact(parameter):
                self._grows_spent.add(number)
            hooks = self._hooks[number]
            if next(reversed(hooks[1].hooks_dict_ref())) != hooks[1].id:
                # A hook that came later would change the gradient while it is being reduced.
                hooks[1].remove()
                hooks[1] = self._hook_after(number)
        if incoming is not None and parameter.grad is None and _buckets.is_shared(incoming):
            return incoming.clone()
        return None

    def _after(self, number: int, parameter: Tensor) -> None:
        with self._lock:
            self._is_synchronized = False
            _passes.at_end(self.serial, self._end_pass)
            self._refuse_second_sum(number in self._grows_spent)
            if self._passes + 1 < self.passes_per_step:
                return
            self._arrived.setdefault(number, len(self._arrived))
            self._streams.note(parameter)
            while len(self._calls) < len(self._buckets):
                bucket = self._buckets[len(self._calls)]
                while self._complete < len(bucket) and bucket[self._complete] in self._arrived:
                    self._complete += 1
                if self._complete < len(bucket):
                    return
                self._streams.join()
                with self.errors():
                    self._launch(bucket)

    def _end_pass(self) -> None:
        self._passes += 1
        if self._passes >= self.passes_per_step:
            self.synchronize()

    def _refuse_second_sum(self, is_known: bool) -> None:
        results, self.results = self.results, None
        is_sum = self.config.op == "sum"
        if is_known or (results and is_sum and any(map(results.is_held_by, self.parameters))):
            raise RuntimeError(
                'with op="sum", gradients that are already summed over the ranks cannot take more. '
                "Raise backward_passes_per_step, or call the optimizer's zero_grad() first."
            )

    def restart(self, stepped: bool = False) -> None:
        """For when the gradients have been used or are to be cleared."""
        if self._calls:
            self.synchronize()
        self._clear()
        has_spent = stepped and self.results and self.config.op == "sum"
        self._spent = _edits.Results(self.parameters, are_sums=True) if has_spent else None
        self.results = None
        self.steps += stepped
        self._is_synchronized = False

    def _dense(self, number: int) -> Tensor | None:
        gradient = self.parameters[number].grad
        return gradient if gradient is not None and gradient.layout == torch.strided else None

    def _start(self, gradients: dict[int, Tensor]) -> None:
        named = {self.names[number]: gradient for number, gradient in gradients.items()}
        with torch.no_grad():
            self._calls.append(BucketCall(self.config, f"step {self.steps}", named))

    def _launch(self, bucket: list[int]) -> None:
        gradients = {}
        for number in bucket:
            gradient = self._dense(number)
            if gradient is None:
                gradient = torch.zeros_like(self.parameters[number])
            else:
                self._present.add(number)
            gradients[number] = gradient
        self._start(gradients)
        self._sent |= gradients
        self._complete = 0

    def synchronize(self) -> None:
        """Ends the round, unless the gradients are as the last one left them."""
        with self._lock, torch.no_grad(), self.errors():
            if self._is_synchronized:
                return
            if self._rival_op and "sum" in (self._rival_op, self.config.op):
                raise RuntimeError(
                    "a newer DistributedOptimizer reduces some of these parameters' gradients, "
                    'and op="sum" would count them twice. Use op="avg", or wrap only one.'
                )
            try:
                spent, self._spent = self._spent, None
                self._refuse_second_sum(
                    any(map(spent.is_intact, self.parameters)) if spent else False
                )
                raced = self._finish()
            except Error:
                self._abandon_calls()
                raise
            finally:
                self._clear()
            self._is_synchronized = True
            self.note_results()
            if raced:
                raise RuntimeError(
                    f"the gradient of {self.names[raced[0]]} was changed while it was being "
                    "reduced, so it is spoiled. Change a gradient in its own parameter's "
                    "register_post_accumulate_grad_hook, or after backward()."
                )

    def _abandon_calls(self) -> None:
        """Keeps their errors, of which the program has had one, from being printed."""
        for call in self._calls:
            with contextlib.suppress(Error):
                call.handle.wait()

    def start_over(self) -> None:
        """After a regroup: drops the step in progress, and all that a newcomer would not know.

        The next round has no buckets, so its first call comes where the ranks wait for each other
        anyway, and can make the new communicator.
        """
        with self._lock:
            self._abandon_calls()
            self._clear()
            self.config.disconnect()
            self.forget_steps()
            self.results = self._spent = None
            self._is_synchronized = False
            # Each may be this rank's own, reduced, or anything between.
            for parameter in self.parameters:
                parameter.grad = None

    def forget_steps(self) -> None:
        """Drops what only the ranks that took the last steps know."""
        self.steps, self._order, self._buckets = 0, [], []

    def note_results(self) -> None:
        self.results = _edits.Results(self.parameters, self.config.op == "sum")

    def reduce_again(self, but: list[Tensor]) -> None:
        """Makes a round for the gradients of all other parameters."""
        hidden = [parameter.grad for parameter in but]
        for parameter in but:
            parameter.grad = None
        self._is_synchronized, self.results = False, None
        try:
            self.synchronize()
        finally:
            for parameter, gradient in zip(but, hidden, strict=True):
                if gradient is not None:
                    parameter.grad = gradient

    def _finish(self) -> list[int]:
        """Gives the parameters whose gradients something else has changed in flight."""
        _buckets.separate(p for n, p in enumerate(self.parameters) if n not in self._arrived)
        for bucket in self._buckets[len(self._calls) :]:
            self._launch(bucket)
        changed = {name for call in self._calls for name in call.finish()}
        missed = {
            number: gradient
            for number, parameter in enumerate(self.parameters)
            if (gradient := parameter.grad) is not None and gradient is not self._sent.get(number)
        }
        replaced = missed.keys() & self._present - self._repeated
        raced = [n for n in self._present if n in replaced or self.names[n] in changed]
        places, dense, sparse_dims = self._census(missed)
        results = self._reduce_missed(missed, dense, sparse_dims)
        for number, sent in self._sent.items():
            was_cleared = number in self._present and self.parameters[number].grad is None
            if places[number] and not was_cleared:
                results[number] = sent.add_(results[number]) if number in results else sent
        for number, gradient in results.items():
            if self.parameters[number].grad is not gradient:
                self.parameters[number].grad = gradient
        if self.fills_unused:
            for parameter in self.parameters:
                if parameter.grad is None and parameter.requires_grad:
                    parameter.grad = torch.zeros_like(parameter)
        order = sorted((n for n, place in enumerate(places) if place), key=places.__getitem__)
        if order != self._order:
            self._order = order
            self._buckets = _buckets.plan(((n, self.parameters[n]) for n in order), self._capacity)
        return raced

    def _census(self, missed: dict[int, Tensor]) -> list[list[int]]:
        """Three numbers for each parameter, each the largest on any rank.

        They are its place among the dense gradients, from 1; whether the buckets missed a dense
        gradient; and the sparse dimensions of a sparse one.
        """
        count = len(self.parameters)
        places, dense, sparse_dims = ([0] * count for _ in range(3))
        for number, gradient in missed.items():
            if gradient.is_sparse and not self._densify:
                sparse_dims[number] = gradient.sparse_dim()
            else:
                dense[number] = 1
        for number in range(count):
            if dense[number] or number in self._present:
                places[number] = 1 + self._arrived.get(number, count)
        label, comm = f"parameters of step {self.steps}", self.config.comm
        note = torch.tensor([places, dense, sparse_dims], dtype=torch.int32, device="cpu")
        device = _notes.device_among(self.parameters)
        return _notes.exchange(
            lambda x: comm.allreduce({label: x}, "max")[label], note, device
        ).tolist()

    def _reduce_missed(
        self, missed: dict[int, Tensor], dense: list[int], sparse_dims: list[int]
    ) -> dict[int, Tensor]:
        results = {}
        for number in itertools.compress(itertools.count(), dense):
            parameter, gradient = self.parameters[number], missed.get(number)
            results[number] = (
                torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            )
        finished = len(self._calls)
        for bucket in _buckets.plan(results.items(), self._capacity):
            self._start({number: results[number] for number in bucket})
        for call in self._calls[finished:]:
            call.finish()
        for number, dims in enumerate(sparse_dims):
            if dims and not dense[number]:
                parameter, gradient = self.parameters[number], missed.get(number)
                results[number] = _buckets.reduce_sparse(self.config, parameter, gradient, dims)
        return results
