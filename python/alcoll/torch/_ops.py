"""The two operators that stand for our calls in a compiled graph.

Both have an ordered effect, without which torch would drop, merge and move them. The last result of
`call`, and the last tensor that `transpose` takes, is the call's number on its communicator.
"""

import ast
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops import effects
from torch.fx.experimental.symbolic_shapes import statically_known_true

from alcoll._native import Communicator, Error, flatten, next_call, world
from alcoll.torch._inductor import keep_order
from alcoll.torch._transposes import Call, has_gradient, share, transpose

Kernel = Callable[..., Any]

WORLD = 0
# Old versions of inductor take an effect's lone list for several results, so a second one is
# added. New ones lose track of run-time sizes if it is.
_NEEDS_FILLER = torch.__version__ < "2.9"

_numbers: weakref.WeakKeyDictionary[Communicator, int] = weakref.WeakKeyDictionary()
_communicators: weakref.WeakValueDictionary[int, Communicator] = weakref.WeakValueDictionary()
_next_number = itertools.count(WORLD + 1)


def place_of(comm: Communicator) -> tuple[int, int, int]:
    """A communicator as a graph holds it. Rank and size keep torch's caches of graphs apart."""
    if comm is world():
        return WORLD, comm.rank(), comm.size()
    if comm not in _numbers:
        _numbers[comm] = next(_next_number)
        _communicators[_numbers[comm]] = comm
    return _numbers[comm], comm.rank(), comm.size()


def _communicator(place: list[int]) -> Communicator:
    number, rank, size = place
    comm = world() if number == WORLD else _communicators.get(number)
    if comm is None:
        raise Error("a compiled graph's communicator is gone. Keep it until after backward().")
    if (comm.rank(), comm.size()) != (rank, size):
        raise Error(
            f"this graph was compiled for rank {rank} of {size}, which is now rank {comm.rank()} "
            f"of {comm.size()}. Call torch.compiler.reset() after joining another job, and "
            "export a program again after a regroup."
        )
    return comm


@dataclass(frozen=True)
class _Key:
    """Ranks compare a dict's keys by their `repr`."""

    text: str

    def __repr__(self) -> str:
        return self.text


_parse = functools.cache(ast.literal_eval)


def _nest(outline: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(outline, list):
        return [_nest(item, tensors) for item in outline]
    if isinstance(outline, dict):
        return {_Key(key): _nest(item, tensors) for key, item in outline.items()}
    return next(tensors)


def _run(xs: list[Tensor], place: list[int], outline: str, rows: Any, *options: Any) -> Any:
    comm, call = _communicator(place), Call(*options)
    number = torch.full((1,), next_call(comm), dtype=torch.int64, device="cpu")
    if call.name == "barrier":
        comm.barrier()
        return [number]
    keywords = call.options()
    if rows is not None or call.name not in ("allgather", "alltoall"):
        # The graph relies on the results' shapes and strides, and `out` has both checked.
        results = _results(xs, place, outline, rows, *options)
        keywords["out"] = _nest(_parse(outline), iter(results))
    with torch.no_grad():
        result = getattr(comm, call.name)(_nest(_parse(outline), iter(xs)), **keywords)
    return [*(x.contiguous() for x in flatten(result)[0]), number]


def own_rows(name: str, x: Tensor, splits: Any, rank: int, size: int) -> Any:
    """The rows that an allgather or alltoall brings a rank from itself."""
    rows = x.shape[0] if x.dim() else 1
    if name == "allgather":
        return rows
    # The call itself refuses splits of the wrong length.
    return share(rows, rank, size) if splits is None else sum(splits[rank : rank + 1])


def _results(xs: list[Tensor], place: list[int], outline: str, rows: Any, *options: Any) -> Any:
    name, (_, rank, size) = options[0], place
    if name in ("allreduce", "broadcast", "barrier"):
        return [x.new_empty(x.shape) for x in xs]
    if name == "reduce_scatter":
        # The call itself refuses a 0-d tensor.
        rows = [share(x.shape[0] if x.dim() else 0, rank, size) for x in xs]
    elif rows is None:
        # torch compiles much more for a size that is known to be neither 0 nor 1.
        kept = [own_rows(name, x, options[-1], rank, size) for x in xs]
        least = [sum(statically_known_true(count >= n) for n in (1, 2)) for count in kept]
        rows = [torch.library.get_ctx().new_dynamic_size(min=count) for count in least]
    return [x.new_empty(count, *x.shape[1:]) for x, count in zip(xs, rows, strict=True)]


def _fake_run(*arguments: Any) -> Any:
    return [*_results(*arguments), torch.empty(1, dtype=torch.int64, device="cpu")]


def _run_transpose(tensors: list[Tensor], place: list[int], rows: list[int], *options: Any) -> Any:
    *gs, number = tensors
    with torch.no_grad():
        results = transpose(_communicator(place), int(number), Call(*options), gs, rows)
    return [x.contiguous() for x in results]


def _gradients(tensors: list[Tensor], place: list[int], rows: list[int], *options: Any) -> Any:
    gs = tensors[:-1]
    if options[0] in ("allreduce", "broadcast"):
        return [g.new_empty(g.shape) for g in gs]
    return [g.new_empty(count, *g.shape[1:]) for g, count in zip(gs, rows, strict=True)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    xs, ctx.place, _, _, *ctx.options = inputs
    ctx.shapes = [x.shape if has_gradient(x) else None for x in xs]
    ctx.save_for_backward(_without_filler(output)[-1])


def _backward(ctx: Any, gradients: list[Tensor], *_: Any) -> Any:
    chosen = [g for g, shape in zip(gradients[:-1], ctx.shapes, strict=True) if shape is not None]
    rows = [shape[0] if shape else 1 for shape in ctx.shapes if shape is not None]
    tensors = [*chosen, *ctx.saved_tensors]
    results = iter(
        _without_filler(torch.ops.alcoll.transpose(tensors, ctx.place, rows, *ctx.options))
    )
    xs = [None if shape is None else next(results).reshape(shape) for shape in ctx.shapes]
    return xs, *[None] * (3 + len(ctx.options))


def _with_filler(kernel: Kernel) -> Callable[..., Any]:
    def run(tensors: list[Tensor], *arguments: Any) -> Any:
        device = tensors[0].device if tensors else "cpu"
        return kernel(tensors, *arguments), torch.empty(0, dtype=torch.int8, device=device)

    return run if _NEEDS_FILLER else kernel


def _define(name: str, arguments: str, real: Kernel, fake: Kernel) -> None:
    options = "str name, str op, int root, str algorithm, SymInt[]? splits"
    results = "(Tensor[], Tensor)" if _NEEDS_FILLER else "Tensor[]"
    # Whether a CUDA graph may hold a call depends on the backend, which is chosen later.
    unsafe = getattr(torch.Tag, "cudagraph_unsafe", None)
    _library.define(
        f"{name}(Tensor[] tensors, int[] place, {arguments}, {options}) -> {results}",
        tags=[] if unsafe is None else [unsafe],
    )
    _library.impl(name, _with_filler(real), "CompositeExplicitAutograd")

    def traced(*arguments: Any) -> Any:
        # inductor comes here as it lowers a call, so before it orders that and the next.
        keep_order()
        return fake(*arguments)

    torch.library.register_fake(f"alcoll::{name}", _with_filler(traced), lib=_library)
    overload = getattr(torch.ops.alcoll, name).default
    effects._register_effectful_op(overload, effects._EffectType.ORDERED)
    torch.fx.node.has_side_effect(overload)


def emit(*arguments: Any) -> Any:
    return _without_filler(torch.ops.alcoll.call(*arguments))[:-1]


def _without_filler(results: Any) -> Any:
    return results[0] if _NEEDS_FILLER else results


_library: Any = torch.library.Library("alcoll", "DEF")  # type: ignore[no-untyped-call]
_define("call", "str outline, SymInt[]? rows", _run, _fake_run)
_define("transpose", "SymInt[] rows", _run_transpose, _gradients)
torch.library.register_autograd("alcoll::call", _backward, setup_context=_remember, lib=_library)
