"""`DistributedOptimizer`: an optimizer's methods, put around a reducer."""

import contextlib
import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from alcoll import _regroup
from alcoll._native import Communicator
from alcoll.torch import _catching_up
from alcoll.torch._audit import Auditor
from alcoll.torch._buckets import ReduceConfig
from alcoll.torch._compression import Compression, Compressor
from alcoll.torch._reducer import Reducer

_BUCKET_BYTES = 16 << 20
_Step = Callable[..., Any]
_O = TypeVar("_O", bound=Optimizer)
_D = TypeVar("_D", bound="Distributed")


class Distributed(Optimizer):
    """What `DistributedOptimizer` puts in front of an optimizer's own class."""

    _alcoll_reducer: Reducer
    _alcoll_auditor: Auditor
    _alcoll_names: dict[int, str]
    _alcoll_skips = False
    _alcoll_grace = 0
    _alcoll_scaler: weakref.ref[Any] | None = None

    def synchronize(self) -> None:
        """Reduce the gradients now, unless backward() has done so."""
        self._track()
        self._alcoll_reducer.synchronize()
        self._alcoll_auditor.after_synchronize()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Within this block, step() uses the gradients as they are."""
        before, self._alcoll_skips = self._alcoll_skips, True
        try:
            yield
        finally:
            self._alcoll_skips = before

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._alcoll_reducer.passes_per_step = _positive("backward_passes_per_step", passes)

    def zero_grad(self, *arguments: Any, **keywords: Any) -> None:
        self._restart()
        super().zero_grad(*arguments, **keywords)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._track()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._alcoll_auditor.doubt()

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A copy is a plain optimizer, which loads without alcoll.
        plain = type(self).__bases__[1]
        state = self.__getstate__()
        return object.__new__, (plain,), {k: v for k, v in state.items() if "_alcoll_" not in k}

    def _track(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                self._alcoll_reducer.track(parameter, self._alcoll_names.get(id(parameter)))

    def _restart(self) -> None:
        self._alcoll_reducer.restart()
        self._track()

    def _before_use(self) -> None:
        if not self._alcoll_skips:
            self._track()
            self._alcoll_reducer.synchronize()
        if self._alcoll_reducer.results:
            self._alcoll_auditor.before_step(self, reduces=not self._alcoll_skips)
        else:
            self._alcoll_auditor.part()

    def _reducing(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        return functools.partial(self._evaluate, closure, itertools.count())

    def _evaluate(self, closure: Callable[[], Any], counter: Iterator[int]) -> Any:
        """Reduces the loss too, since a line search must take one course on all ranks."""
        # The first evaluation may leave gradients as they are, which are then reduced already.
        if next(counter):
            self._restart()
        loss = closure()
        self._before_use()
        if self._alcoll_skips or not isinstance(loss, Tensor | float):
            return loss
        config, ours = (
            self._alcoll_reducer.config,
            loss.detach() if isinstance(loss, Tensor) else loss,
        )
        with self._alcoll_reducer.errors():
            return config.comm.allreduce(ours, config.op)

    def _start_over_after_join(self) -> tuple[bool, Any]:
        """Gives what the other ranks are to `_adopt`, if this one has taken every step."""
        self._alcoll_reducer.forget_steps()
        scaler = self._alcoll_scaler and self._alcoll_scaler()
        return self._alcoll_auditor.has_parted, scaler and scaler.state_dict()

    def _adopt(self, has_parted: bool, scale: Any) -> None:
        self._alcoll_auditor.has_parted = has_parted
        self._alcoll_auditor.start_over()
        if scale and (scaler := self._alcoll_scaler and self._alcoll_scaler()):
            scaler.load_state_dict(scale)


_all: weakref.WeakSet[Distributed] = weakref.WeakSet()


def start_over() -> None:
    """For a new world."""
    _catching_up.forget_dropped()
    for optimizer in list(_all):
        optimizer._alcoll_reducer.start_over()
        optimizer._alcoll_auditor.start_over()
        # Or it would take the next gradients for the dropped ones, which it may have unscaled.
        scaler = optimizer._alcoll_scaler and optimizer._alcoll_scaler()
        getattr(scaler, "_per_optimizer_states", {}).pop(id(optimizer), None)


_regroup.after_each(start_over)


def put_in_front(
    mixin: type[_O], optimizer: Optimizer, wrap: Callable[[_Step], _Step] = lambda step: step
) -> _O:
    """The object stays the same, so that schedulers and hooks made earlier keep working."""
    plain = type(optimizer)
    # An LR scheduler sets one on the instance.
    patched = vars(optimizer).pop("step", None)

    # The marks that torch leaves on a step, so as not to wrap it twice, are copied too.
    @functools.wraps(patched or plain.step)
    def step(self: Optimizer, *arguments: Any, **keywords: Any) -> Any:
        return (patched or functools.partial(plain.step, self))(*arguments, **keywords)

    members = {"step": wrap(step), "__module__": mixin.__module__, "_alcoll_is_wrapped": True}
    optimizer.__class__ = type(plain.__name__, (mixin, plain), members)
    return cast(_O, optimizer)


def _distribute_step(local_step: _Step) -> _Step:
    uncompiled: Callable[..., Any] = torch.compiler.disable
    before_use = uncompiled(Distributed._before_use)
    restart = uncompiled(Reducer.restart)

    @functools.wraps(local_step)
    def step(self: Distributed, *arguments: Any, **keywords: Any) -> Any:
        if arguments and callable(arguments[0]):
            arguments = (self._reducing(arguments[0]), *arguments[1:])
        elif keywords.get("closure") is not None:
            keywords["closure"] = self._reducing(keywords["closure"])
        else:
            before_use(self)
        result = local_step(self, *arguments, **keywords)
        restart(self._alcoll_reducer, stepped=True)
        return result

    return step


@functools.cache
def _teach_grad_scaler() -> None:
    """GradScaler looks for overflows before it calls the optimizer, and offers no hook.

    If it saw a rank's own gradients, as after fewer passes than announced, ranks would disagree
    on skipping the step.
    """

    def synchronizing(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(scaler: Any, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
            if isinstance(optimizer, Distributed) and scaler.is_enabled():
                optimizer._alcoll_scaler = weakref.ref(scaler)
                optimizer._before_use()
            return method(scaler, optimizer, *arguments, **keywords)

        return wrapper

    for name in ("unscale_", "step"):
        setattr(torch.GradScaler, name, synchronizing(getattr(torch.GradScaler, name)))


def _positive(name: str, value: int) -> int:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be an integer of at least 1, not {value!r}")
    return value


def _names(optimizer: Optimizer, pairs: list[tuple[str, Tensor]]) -> dict[int, str]:
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters should be a sequence of tuples (name, parameter), "
            "such as model.named_parameters()"
        )
    if repeated := [name for name, n in Counter(name for name, _ in pairs).items() if n > 1]:
        raise ValueError(f"names in named_parameters must be unique, and these are not: {repeated}")
    names = {id(parameter): name for name, parameter in pairs}
    ours = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if unnamed := sum(id(parameter) not in names for parameter in ours):
        raise ValueError(
            f"{unnamed} of the optimizer's parameters were not named in named_parameters. "
            "Name them all, or pass None."
        )
    return names


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: str = "avg",
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    sparse_as_dense: bool = False,
    *,
    comm: Communicator | None = None,
    bucket_bytes: int = _BUCKET_BYTES,
) -> Distributed:
    """Make `optimizer` use gradients that are reduced over all ranks, and return it. Collective.

    Every `backward_passes_per_step`-th backward() reduces the gradients as they appear, and
    returns with the results in `.grad`. Horovod's `gradient_predivide_factor`, `num_groups` and
    `groups` have no effect: the average cannot overflow, and buckets follow the backward pass.
    """
    if op not in ("avg", "sum"):
        raise ValueError(f'op must be "avg" or "sum", not {op!r}')
    if gradient_predivide_factor != 1 and op != "avg":
        raise ValueError('gradient_predivide_factor needs op="avg"')
    return distribute(
        Distributed,
        optimizer,
        named_parameters,
        compression,
        backward_passes_per_step,
        op,
        sparse_as_dense,
        comm,
        bucket_bytes,
    )


def check_arguments(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None,
    compression: Compressor,
    passes: int,
) -> tuple[dict[int, str], dict[str, Tensor]]:
    """Gives the parameters' names by their ids, and the frozen parameters."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    if hasattr(optimizer, "_alcoll_is_wrapped"):
        raise ValueError("this optimizer is distributed already. Wrap it only once.")
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise TypeError(f"compression must be Compression.none, fp16 or bf16, not {compression!r}")
    _positive("backward_passes_per_step", passes)
    pairs = [] if named_parameters is None else list(named_parameters)
    names = {} if named_parameters is None else _names(optimizer, pairs)
    return names, {name: x for name, x in pairs if not x.requires_grad}


def distribute(
    mixin: type[_D],
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None,
    compression: Compressor,
    passes: int,
    op: str,
    densify: bool,
    comm: Communicator | None,
    capacity: int = _BUCKET_BYTES,
) -> _D:
    """Puts `mixin` in front of the optimizer's class."""
    names, frozen = check_arguments(optimizer, named_parameters, compression, passes)
    _positive("bucket_bytes", capacity)
    reducer = Reducer(ReduceConfig(comm, op, compression), passes, capacity, densify)
    result = put_in_front(mixin, optimizer, _distribute_step)
    result._alcoll_reducer, result._alcoll_names = reducer, names
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    # Names pair the parameters even if ranks list them in different orders.
    for parameter in sorted(parameters, key=lambda each: names.get(id(each), "")):
        reducer.track(parameter, names.get(id(parameter)))
    result._alcoll_auditor = Auditor(reducer, frozen, mixin._alcoll_grace)
    _all.add(result)
    _catching_up.add(result)
    _teach_grad_scaler()
    return result
