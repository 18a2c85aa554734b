"""Horovod's collectives on lists of tensors, with its checks and scaling, and with no gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from alcoll._native import Error
from alcoll.horovod import _job
from alcoll.horovod._job import Member
from alcoll.horovod._requests import Request, allreduce_one
from alcoll.horovod.common.exceptions import HorovodInternalError
from alcoll.horovod.common.process_sets import ProcessSet
from alcoll.horovod.torch import _framework
from alcoll.horovod.torch._framework import TORCH

_P = ParamSpec("_P")
_R = TypeVar("_R")

_is_compiling = torch.compiler.is_compiling


def entry(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Gives a function Horovod's exception, and keeps torch.compile out of it."""
    uncompiled = _disable_dynamo(function)

    @functools.wraps(function)
    def entered(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        try:
            return (uncompiled if _is_compiling() else function)(*arguments, **keywords)
        except Error as error:
            raise HorovodInternalError(error) from error

    return entered


def member_of(process_set: ProcessSet) -> Member:
    if _job.job is None:
        raise HorovodInternalError(_job.NOT_INITIALIZED)
    return _job.member(process_set.process_set_id)


class Call:
    """A request, and what makes its results the program's."""

    __slots__ = ("_finish", "_member", "_request", "_results")

    def __init__(
        self,
        member: Member,
        request: Request,
        finish: Callable[[list[Any]], list[Any]] | None = None,
    ) -> None:
        self._member, self._request, self._finish = member, request, finish
        self._results: list[Any] | None = None

    def run(self) -> list[Any]:
        return self._finished(self._member.negotiator.call(self._request))

    def start(self) -> None:
        self._member.negotiator.submit(self._request)

    def poll(self) -> bool:
        request = self._request
        if not (self._member.negotiator.poll(request) and _framework.has_ended(request)):
            return False
        if request.error is None:
            self.wait()
        return True

    def wait(self) -> list[Any]:
        if self._results is None:
            self._results = self._finished(self._member.negotiator.wait(self._request) or [])
        return self._results

    def _finished(self, results: list[Any]) -> list[Any]:
        if self._request.stream is not None:
            _framework.follow(self._request)
        return self._finish(results) if self._finish else results


def _inputs(tensors: Sequence[Tensor]) -> list[Tensor]:
    inputs = []
    for x in tensors:
        if not isinstance(x, Tensor):
            raise TypeError(f"expected a torch.Tensor, not a {type(x).__name__}")
        if x.is_sparse:
            raise ValueError("a sparse tensor needs sparse_allreduce_async, or to_dense()")
        inputs.append(x.detach() if x.requires_grad else x)
    if len(inputs) != 1 and len({x.device for x in inputs}) != 1:
        raise ValueError("a group needs at least one tensor, and all on one device")
    return inputs


def _writing_to(targets: Sequence[Tensor], results: list[Tensor]) -> list[Tensor]:
    """The negotiator works in place only where that suits all that it fuses."""
    for target, result in zip(targets, results, strict=True):
        if result is not target and result.data_ptr() != target.data_ptr():
            with torch.inference_mode(target.is_inference()):
                target.detach().copy_(result)
    return list(targets)


class Reduction(NamedTuple):
    op: str
    prescale: float = 1.0
    postscale: float = 1.0


def _scaled(x: Tensor, factor: float, dtype: torch.dtype) -> Tensor:
    """Integers are truncated."""
    if factor != 1:
        x = (x if _is_inexact(x) else x.double()) * factor
    return x.to(dtype)


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def plain_allreduce(
    tensor: Tensor, name: str | None, op: str, process_set: ProcessSet, in_place: bool
) -> Tensor | None:
    """A short cut for a blocking call with no scaling. None leaves it to `reduction`."""
    if type(tensor) is not Tensor or tensor.requires_grad or op == "adasum":
        return None
    return member_of(process_set).negotiator.attempt(allreduce_one, tensor, name, op, in_place)


def reduction(
    kind: str,
    tensors: Sequence[Tensor],
    name: str | None,
    how: Reduction,
    process_set: ProcessSet,
    in_place: bool = False,
) -> Call:
    member, inputs, (op, prescale, postscale) = member_of(process_set), _inputs(tensors), how
    if kind == "reduce_scatter":
        if op not in ("avg", "sum"):
            raise HorovodInternalError("reducescatter takes only op=hvd.Average and hvd.Sum")
        _check_rows("reducescatter", inputs, ValueError)
    elif op == "adasum":
        check_adasum(process_set, inputs)
    write = functools.partial(_writing_to, list(tensors)) if in_place else None
    if prescale == 1 and postscale == 1:
        request = Request(kind, inputs, TORCH, name or None, op=op, in_place=in_place)
        return Call(member, request, write)

    note = f"prescale_factor={float(prescale)}, postscale_factor={float(postscale)}"
    dtypes = [x.dtype for x in inputs]
    if op == "avg" and not all(map(_is_inexact, inputs)):
        # A mean of integers is truncated once, at the end. Nothing must overflow before that.
        op, postscale = "sum", postscale / len(member.ranks)
        inputs = [x.to(_widest(x)) for x in inputs]
    inputs = [_scaled(x, prescale, x.dtype) for x in inputs]

    def finish(results: list[Tensor]) -> list[Tensor]:
        results = [_scaled(y, postscale, dtype) for y, dtype in zip(results, dtypes, strict=True)]
        return write(results) if write else results

    return Call(member, Request(kind, inputs, TORCH, name or None, op=op, note=note), finish)


def _widest(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32) if _is_inexact(x) else torch.int64


def check_adasum(process_set: ProcessSet, tensors: Sequence[Tensor]) -> None:
    if process_set.process_set_id != 0:
        raise NotImplementedError("Adasum takes only the global process set")
    if not all(x.is_floating_point() for x in tensors):
        raise ValueError("Adasum takes only floating-point tensors")
    if not tensors:
        return
    # On a device, a host's ranks are averaged first.
    is_on_device = not tensors[0].is_cpu
    places = _job.current().places
    count = len({place.host for place in places}) if is_on_device else len(places)
    if count & (count - 1):
        unit = "hosts" if is_on_device else "ranks"
        raise NotImplementedError(f"Adasum needs a power of 2 {unit}, and there are {count}")


def _check_rows(call: str, tensors: list[Tensor], error: type[Exception]) -> None:
    if any(x.dim() == 0 for x in tensors):
        raise error(f"{call} needs tensors with at least one axis. Use unsqueeze(0) on a scalar.")


def allgather(tensors: Sequence[Tensor], name: str | None, process_set: ProcessSet) -> Call:
    member, inputs = member_of(process_set), _inputs(tensors)
    _check_rows("allgather", inputs, HorovodInternalError)
    return Call(member, Request("allgather", inputs, TORCH, name or None))


def root_in(member: Member, root_rank: int) -> int:
    try:
        return member.ranks.index(root_rank)
    except ValueError:
        raise ValueError(
            f"broadcast received invalid root rank {root_rank!r}. It must be the global rank of a "
            "member of the process set."
        ) from None


def broadcast(
    tensors: Sequence[Tensor],
    root_rank: int,
    name: str | None,
    process_set: ProcessSet,
    in_place: bool = False,
    note: str = "",
) -> Call:
    member = member_of(process_set)
    root, inputs = root_in(member, root_rank), _inputs(tensors)
    request = Request(
        "broadcast", inputs, TORCH, name or None, root=root, in_place=in_place, note=note
    )
    return Call(member, request, functools.partial(_writing_to, tensors) if in_place else None)


def alltoall(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None,
    name: str | None,
    process_set: ProcessSet,
) -> Call:
    """The results are the rows and the received splits."""
    member, (x,) = member_of(process_set), _inputs([tensor])
    _check_rows("alltoall", [x], ValueError)
    counts = _counts(splits, x.shape[0], len(member.ranks))
    device = splits.device if isinstance(splits, Tensor) else "cpu"

    def finish(results: list[Any]) -> list[Any]:
        return [results[0], torch.tensor(results[1], dtype=torch.int32, device=device)]

    # Rows past the splits stay behind.
    request = Request("alltoall", [x[: sum(counts)]], TORCH, name or None, splits=counts)
    return Call(member, request, finish)


def _counts(splits: Tensor | Sequence[int] | None, rows: int, size: int) -> list[int]:
    if isinstance(splits, Tensor) and splits.dtype != torch.int32:
        raise ValueError(f"alltoall expects splits of 32-bit integers, not of {splits.dtype}")
    given = torch.as_tensor([] if splits is None else splits, dtype=torch.int32)
    counts: list[int] = given.flatten().tolist()
    if not counts:
        if rows % size:
            raise ValueError(
                f"alltoall has no splits, and its {rows} rows are not an even multiple of the "
                f"{size} ranks. Pass splits."
            )
        return [rows // size] * size
    if len(counts) != size or min(counts) < 0 or sum(counts) > rows:
        raise ValueError(
            f"splits must share out at most the tensor's {rows} rows, with one number for each of "
            f"the {size} ranks, and is {counts}"
        )
    return counts
