"""What the ranks make sure of before a step: that they take the same one, from the same place."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from alcoll.torch import _notes, _replicas, _samples
from alcoll.torch._reducer import Reducer

# Ranks on different hardware may round the same clipping, and the same updates, differently.
_GRADIENT_TOLERANCE = 1e-5
_WEIGHT_TOLERANCE = 1e-3
# Samples cost time for each tensor and a wait for a GPU, so most later steps do without them.
_PERIOD = 16

# The least and the greatest of all ranks' numbers.
Range = tuple[Tensor, Tensor]


class Auditor:
    def __init__(self, reducer: Reducer, frozen: dict[str, Tensor], grace: int) -> None:
        """`grace` is the number of steps that replicas may take before they are compared."""
        self._reducer, self._frozen, self._grace = reducer, frozen, grace
        # How many of the reducer's parameters need no full comparison with the other ranks'.
        self._trusted = 0
        self.has_parted = False
        # Whether samples have shown a change that torch did not, as one through `.data`.
        self._is_wary = False
        # Whether `synchronize()` has left changed gradients to the step.
        self._is_behind = False

    def doubt(self) -> None:
        self._trusted = 0

    def start_over(self) -> None:
        """After a regroup. The loss may have let only some ranks finish their step."""
        self._is_wary = self._is_behind = False
        if not self.has_parted:
            self.doubt()

    def part(self) -> None:
        """For a step that is meant to use each rank's own gradients."""
        self._trusted, self.has_parted = len(self._reducer.parameters), True

    def after_synchronize(self) -> None:
        """One rank may call `synchronize()` alone, so only new tensors make it ask the others."""
        results, parameters = self._reducer.results, self._reducer.parameters
        if results and results.has_other_tensors(parameters):
            self._audit(None, reduces=True)
        elif results:
            self._is_behind |= any(results.changes(parameters))

    def before_step(self, optimizer: Optimizer, reduces: bool) -> None:
        """Collective. One small exchange, unless some rank has news."""
        while not self._audit(optimizer, reduces):
            pass

    def _audit(self, optimizer: Optimizer | None, reduces: bool) -> bool:
        """Tells whether all ranks have come from their step, and none from `synchronize()`."""
        with torch.no_grad(), self._reducer.errors():
            return self._exchange(optimizer, reduces)

    def _exchange(self, optimizer: Optimizer | None, reduces: bool) -> bool:
        reducer = self._reducer
        parameters, results = reducer.parameters, reducer.results
        changes = results.changes(parameters) if results else (False, False)
        digest = 0 if optimizer is None else _replicas.digest_of_options(optimizer)
        news = [*changes, reduces or self._is_behind, optimizer is None, self._trusted, digest]
        note = torch.tensor([news, [-x for x in news]], dtype=torch.float64, device="cpu")
        most, negated = self._greatest("changes", note).tolist()
        is_edited, has_new, reduces, is_early, _, last_digest = most
        trusted, first_digest = -negated[-2], -negated[-1]
        differ, have_drifted = self._compare(bool(is_edited))
        self._is_wary |= bool(differ and not is_edited)
        if not reduces:
            self.has_parted |= bool(differ or has_new)
        elif differ or has_new or is_edited:
            self._reduce(differ, has_new)
        self._is_behind = False
        if optimizer is None or is_early:
            return False
        if not self.has_parted and (first_digest != last_digest or have_drifted):
            trusted = 0
        calls, doubted = reducer.config.comm, range(int(trusted), len(parameters))
        if reducer.steps < self._grace or calls.active_rank is not None:
            # A rank that has joined is behind, and catches up before the next comparison.
            self._trusted = int(trusted)
        elif doubted:
            names = {id(parameters[number]): reducer.names[number] for number in doubted}
            _replicas.check(calls.comm, optimizer, names, {} if trusted else self._frozen)
            self._trusted = len(parameters)
        return True

    def _compare(self, is_edited: bool) -> tuple[bool, bool]:
        """Whether the ranks' reduced gradients differ, and whether their weights do."""
        reducer = self._reducer
        parameters, results, steps = reducer.parameters, reducer.results, reducer.steps
        is_due = steps < _PERIOD or steps % _PERIOD == 0
        if not (is_due or is_edited or self._is_wary):
            return False, False
        reduced = [each.grad if results and each in results else None for each in parameters]
        gradients = _samples.elements(parameters, reduced)
        if is_edited:
            gradients = torch.cat([gradients, _samples.totals(parameters, reduced)])
        differ = _differ(self._range("gradients", gradients))
        if not is_due:
            return differ, False
        weights = _samples.elements(parameters, parameters)
        return differ, self._have_drifted(self._range("weights", weights))

    def _greatest(self, topic: str, note: Tensor) -> Tensor:
        reducer = self._reducer
        label, comm = f"{topic} of step {reducer.steps}", reducer.config.comm
        device = _notes.device_among(reducer.parameters)
        return _notes.exchange(lambda x: comm.allreduce({label: x}, "max")[label], note, device)

    def _range(self, topic: str, ours: Tensor) -> Range:
        most, negated = self._greatest(topic, torch.stack([ours, -ours]))
        return -negated, most

    def _have_drifted(self, weights: Range) -> bool:
        least, most = weights
        if torch.equal(least, most):
            return False
        floats = {each.dtype for each in self._reducer.parameters if each.is_floating_point()}
        tolerance = max([_WEIGHT_TOLERANCE, *(torch.finfo(dtype).eps for dtype in floats)])
        return bool((most - least).abs().sum() > tolerance * most.abs().sum())

    def _reduce(self, differ: bool, has_new: bool) -> None:
        reducer = self._reducer
        if differ and reducer.config.op == "sum":
            raise RuntimeError(
                'gradients that were summed over the ranks with op="sum" have since come to '
                'differ between them. Call zero_grad() before you set new ones, or use op="avg".'
            )
        if differ or has_new:
            reduced = [each for each in reducer.parameters if each in (reducer.results or ())]
            reducer.reduce_again(but=[] if differ else reduced)
        reducer.note_results()


def _differ(numbers: Range) -> bool:
    least, most = numbers
    if torch.equal(least, most):
        return False
    return bool((most - least > _GRADIENT_TOLERANCE * most.maximum(-least)).any())
