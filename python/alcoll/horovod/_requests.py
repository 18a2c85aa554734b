"""A call that waits for its name to be ready on all ranks, and how such calls are made together."""

import array
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from alcoll._native import Communicator
from alcoll._uneven import Spec, Tensors
from alcoll.horovod import _adasum

# alcoll's limit for an exchange.
_MAX_FUSED_TENSORS = 8192
# In these, ranks may differ in their number of rows.
_BY_ROWS = ("allgather", "alltoall")

_T = TypeVar("_T")
# A name, or an unnamed request's place among those that are pending.
Label = str | int


class Framework(Tensors, _adasum.Arrays, Protocol):
    def note_stream(self, request: "Request") -> None:
        """Sets its `stream`, on the thread that submits it."""

    def launch(self, requests: Sequence["Request"], call: Callable[[], None]) -> None:
        """Runs `call`, perhaps on another thread than the requests', after their `stream`s."""


class NumPy:
    def describe(self, x: Any) -> Spec:
        return Spec(x.dtype.name, tuple(x.shape), "cpu")

    def neutral(self, spec: Spec, op: str) -> Any:
        import numpy

        dtype, value = numpy.dtype(spec.dtype), float(op == "prod")
        if op in ("min", "max") and dtype.kind in "iu":
            limits = numpy.iinfo(dtype)
            return numpy.full(spec.shape, limits.max if op == "min" else limits.min, dtype)
        if op in ("min", "max"):
            value = op == "min" if dtype.kind == "b" else math.inf if op == "min" else -math.inf
        return numpy.full(spec.shape, value, dtype)

    def device_of(self, x: Any) -> str:
        return "cpu"

    def note_stream(self, request: "Request") -> None:
        pass

    def widen(self, x: Any) -> Any:
        return x.astype("float64")

    def narrow(self, x: Any, model: Any) -> Any:
        return x.astype(model.dtype)

    def launch(self, requests: Sequence["Request"], call: Callable[[], None]) -> None:
        call()


NUMPY = NumPy()


@dataclass(frozen=True)
class Signature:
    """What the ranks must agree on in a request."""

    kind: str
    op: str | None
    root: int | None
    note: str
    specs: tuple[Spec, ...]

    def __str__(self) -> str:
        words = []
        for spec in self.specs:
            axes = [str(length) for length in spec.shape]
            if self.kind in _BY_ROWS:
                axes[0] = "any"
            place = "" if spec.device == "cpu" else f" on {spec.device}"
            words.append(f"{spec.dtype}[{', '.join(axes)}]{place}")
        words += [f"op={self.op}"] if self.op else []
        words += [f"root={self.root}"] if self.root is not None else []
        return f"{self.kind}({', '.join([*words, self.note] if self.note else words)})"


class Request:
    """`root` is a rank of the process set, and `note` any further text that ranks must agree on."""

    # What a framework needs to keep the call in order on a device. None for host memory.
    stream: Any = None
    is_done = False
    results: list[Any]
    error: BaseException | None = None
    _signature: Signature | None = None

    def __init__(
        self,
        kind: str,
        tensors: list[Any],
        framework: Framework,
        name: str | None = None,
        *,
        op: str | None = None,
        root: int | None = None,
        splits: Sequence[int] | None = None,
        in_place: bool = False,
        note: str = "",
    ) -> None:
        self.kind, self.tensors, self.framework, self.name = kind, tensors, framework, name
        self.op, self.root, self.splits, self.in_place, self.note = op, root, splits, in_place, note

    @property
    def signature(self) -> Signature:
        if self._signature is None:
            specs = [self.framework.describe(x) for x in self.tensors]
            if self.kind in _BY_ROWS:
                specs = [spec.without_rows() for spec in specs]
            self._signature = Signature(self.kind, self.op, self.root, self.note, tuple(specs))
        return self._signature

    def fusion_class(self) -> Hashable:
        """Requests of one class go in one call. Equal signatures have equal classes."""
        if self.kind in ("alltoall", "barrier", "join"):
            return self
        return self.kind, self.op, self.root, self.framework.device_of(self.tensors[0])


def fuse(requests: dict[Any, Request]) -> list[dict[Any, Request]]:
    """Divides them into calls, in the order of each call's first request."""
    batches: list[dict[Any, Request]] = []
    growing: dict[Hashable, tuple[dict[Any, Request], int]] = {}
    for key, request in requests.items():
        kind = request.fusion_class()
        batch, count = growing.get(kind, (None, 0))
        if batch is None or count + len(request.tensors) > _MAX_FUSED_TENSORS:
            batch, count = {}, 0
            batches.append(batch)
        batch[key] = request
        growing[kind] = batch, count + len(request.tensors)
    return batches


def allreduce_one(comm: Communicator, x: Any, name: str | None, op: str, in_place: bool) -> Any:
    """The commonest call, as `perform_one` would make it. A request would double its time."""
    allreduce = comm.allreduce_ if in_place else comm.allreduce
    return allreduce({name: [x]}, op)[name][0] if name else allreduce(x, op)


def perform_one(
    comm: Communicator, hosts: Sequence[int], label: Label, request: Request
) -> list[Any]:
    tensors, in_place = request.tensors, request.in_place
    if label == 0 and len(tensors) == 1 and not request.note:
        return _call(comm, hosts, request, tensors[0], in_place, lambda y: [y])
    key = _key(label, request)
    return _call(comm, hosts, request, {key: tensors}, in_place, lambda y: y[key])


def perform(comm: Communicator, hosts: Sequence[int], batch: dict[Label, Request]) -> None:
    """Sets the requests' results. alcoll's check compares the labels too, as they are keys."""
    first = next(iter(batch.values()))
    if len(batch) == 1:
        first.results = perform_one(comm, hosts, next(iter(batch)), first)
        return
    keyed = {_key(label, request): request for label, request in batch.items()}
    inputs = {key: request.tensors for key, request in keyed.items()}
    # Otherwise those that are in place get a copy of their results, which costs little.
    in_place = all(request.in_place for request in batch.values())
    outputs: Any = _call(comm, hosts, first, inputs, in_place, lambda y: y)
    for key, request in keyed.items():
        request.results = outputs[key]


def _key(label: Label, request: Request) -> Hashable:
    return (label, request.note) if request.note else label


def _call(
    comm: Communicator,
    hosts: Sequence[int],
    request: Request,
    x: Any,
    in_place: bool,
    unpack: Callable[[Any], _T],
) -> _T | list[Any]:
    kind, op = request.kind, request.op or ""
    if op == "adasum":
        return unpack(_adasum.adasum(comm, x, request.framework, hosts))
    if kind == "allreduce":
        return unpack(comm.allreduce_(x, op) if in_place else comm.allreduce(x, op))
    if kind == "broadcast":
        root = request.root or 0
        return unpack(comm.broadcast_(x, root) if in_place else comm.broadcast(x, root))
    if kind == "allgather":
        return unpack(comm.allgather(x))
    if kind == "reduce_scatter":
        return unpack(comm.reduce_scatter(x, op))
    if kind == "alltoall":
        splits = request.splits or []
        received: Any = unpack(comm.alltoall(x, splits))
        return [*received, comm.alltoall(array.array("q", splits)).tolist()]
    if kind == "barrier":
        comm.barrier()
    else:
        comm.allreduce({kind: 0})
    return []
