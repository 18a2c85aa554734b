"""What torch.compile traces in place of our calls, which are C functions.

Importing this module registers it. The functions here never run outside the compiler.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import is_constant_source
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable
from torch._dynamo.variables.builder import SourcelessBuilder

from alcoll import _native
from alcoll.torch import _ops

Place = tuple[int, int, int]
_F = TypeVar("_F")

_constant: Callable[[_F], _F] = torch.compiler.assume_constant_result
_breaks: Callable[[_F], _F] = torch.compiler.disable


@_constant
def _world() -> Any:
    return _native.world()


@_constant
def _world_place() -> Any:
    return _ops.place_of(_native.world())


@_constant
def _liberties() -> tuple[bool, bool]:
    """Whether this graph may have sizes that only run time knows, and whether it may break."""
    tracer = InstructionTranslator.current_tx()
    return bool(tracer.output.shape_env.allow_dynamic_output_shape_ops), not tracer.one_graph


def _outline(x: Any, tensors: list[Tensor]) -> str:
    """Collects the tensors in the eager calls' order, and gives their nesting as a literal."""
    if isinstance(x, dict):
        keys = {repr(key): key for key in x}
        # On Python 3.13, older releases of dynamo drop the `!r` of an f-string.
        items = [repr(text) + ":" + _outline(x[keys[text]], tensors) for text in sorted(keys)]
        return "{" + ",".join(items) + "}"
    if isinstance(x, (list, tuple)):
        return "[" + ",".join([_outline(item, tensors) for item in x]) + "]"
    if not isinstance(x, Tensor):
        _only_tensors_compile()
    tensors.append(x)
    return "0"


def _rebuild(x: Any, tensors: list[Tensor]) -> Any:
    if isinstance(x, dict):
        keys = {repr(key): key for key in x}
        items = {text: _rebuild(x[keys[text]], tensors) for text in sorted(keys)}
        result = x.copy()
        for key in x:
            result[key] = items[repr(key)]
        return result
    if isinstance(x, (list, tuple)):
        members = [_rebuild(item, tensors) for item in x]
        return type(x)(*members) if hasattr(x, "_fields") else type(x)(members)
    return tensors.pop(0)


# Each of these breaks the graph at the call, which then runs eagerly. With fullgraph=True the
# error shows the name.
@_breaks
def _only_tensors_compile() -> None: ...


@_breaks
def _async_op_does_not_compile() -> None: ...


@_breaks
def _rows_depend_on_other_ranks() -> None: ...


def _call(
    place: Place,
    name: str,
    x: Any,
    out: Any,
    async_op: bool,
    op: str = "sum",
    root: int = 0,
    algorithm: str = "auto",
    splits: Any = None,
) -> Any:
    if async_op:
        _async_op_does_not_compile()
    xs: list[Tensor] = []
    outs: list[Tensor] = []
    outline = _outline(x, xs)
    if out is not None:
        if _outline(out, outs) != outline:
            raise ValueError("out must be nested like x, with the same lengths and keys")
        xs = [tensor.detach() for tensor in xs]
    if splits is not None:
        splits = splits.tolist() if isinstance(splits, Tensor) else list(splits)
    rows = None
    if name in ("allgather", "alltoall"):
        rows = [tensor.shape[0] for tensor in outs] if outs else _rows(place, name, xs, splits)
    results = _ops.emit(xs, list(place), outline, rows, name, op, root, algorithm, splits)
    if out is None:
        return _rebuild(x, list(results))
    with torch.no_grad():
        for target, result in zip(outs, results):  # noqa: B905
            if target.dtype != result.dtype or target.shape != result.shape:
                raise ValueError("out must have exactly the result's dtype and shape")
            target.copy_(result)
    return out


def _rows(place: Place, name: str, xs: list[Tensor], splits: Any) -> list[int] | None:
    """None leaves the rows to run time. Otherwise all ranks must make the very same call."""
    _, rank, size = place
    may_vary, may_break = _liberties()
    if may_vary:
        return None
    if may_break:
        _rows_depend_on_other_ranks()
    return [size * _ops.own_rows(name, x, splits, rank, size) for x in xs]


def _allreduce(
    place: Place,
    x: Any,
    op: str = "sum",
    *,
    out: Any = None,
    algorithm: str = "auto",
    async_op: bool = False,
) -> Any:
    return _call(place, "allreduce", x, out, async_op, op=op, algorithm=algorithm)


def _allreduce_(
    place: Place, x: Any, op: str = "sum", *, algorithm: str = "auto", async_op: bool = False
) -> Any:
    return _call(place, "allreduce", x, x, async_op, op=op, algorithm=algorithm)


def _broadcast(
    place: Place,
    x: Any,
    root: int = 0,
    *,
    out: Any = None,
    algorithm: str = "auto",
    async_op: bool = False,
) -> Any:
    return _call(place, "broadcast", x, out, async_op, root=root, algorithm=algorithm)


def _broadcast_(
    place: Place, x: Any, root: int = 0, *, algorithm: str = "auto", async_op: bool = False
) -> Any:
    return _call(place, "broadcast", x, x, async_op, root=root, algorithm=algorithm)


def _reduce_scatter(
    place: Place, x: Any, op: str = "sum", *, out: Any = None, async_op: bool = False
) -> Any:
    return _call(place, "reduce_scatter", x, out, async_op, op=op)


def _allgather(place: Place, x: Any, *, out: Any = None, async_op: bool = False) -> Any:
    return _call(place, "allgather", x, out, async_op)


def _alltoall(
    place: Place, x: Any, splits: Any = None, *, out: Any = None, async_op: bool = False
) -> Any:
    return _call(place, "alltoall", x, out, async_op, splits=splits)


def _barrier(place: Place, *, async_op: bool = False) -> None:
    _call(place, "barrier", [], None, async_op)


_METHODS: dict[str, Callable[..., Any]] = {
    "allreduce": _allreduce,
    "allreduce_": _allreduce_,
    "broadcast": _broadcast,
    "broadcast_": _broadcast_,
    "reduce_scatter": _reduce_scatter,
    "allgather": _allgather,
    "alltoall": _alltoall,
    "barrier": _barrier,
    "rank": lambda place: place[1],
    "size": lambda place: place[2],
}


def _on_world(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **keywords: method(_world_place(), *arguments, **keywords)


def _substitute_functions() -> None:
    substitute = functools.partial(torch.compiler.substitute_in_graph, skip_signature_check=True)
    for name, method in _METHODS.items():
        substitute(getattr(_native, name))(_on_world(method))
    for function in (_native.local_rank, _native.local_size):
        substitute(function, can_constant_fold_through=True)(lambda: 0)
    substitute(_native.world)(lambda: _world())


def _substitute_methods() -> None:
    """torch has no public way to make a C object's method depend on which object it is."""
    original = UserDefinedObjectVariable.call_method

    def call_method(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if type(self.value) is not _native.Communicator or name not in _METHODS or not self.source:
            return original(self, tx, name, args, kwargs)
        if not is_constant_source(self.source):
            install_guard(self.source.make_guard(GuardBuilder.ID_MATCH))
        place = ConstantVariable.create(_ops.place_of(self.value))
        return SourcelessBuilder.create(tx, _METHODS[name]).call_function(
            tx, [place, *args], kwargs
        )

    UserDefinedObjectVariable.call_method = call_method  # type: ignore[method-assign]


_substitute_functions()
_substitute_methods()
