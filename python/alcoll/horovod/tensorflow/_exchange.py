"""One of Horovod's collectives on a list of tensors, as a request to the negotiator."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from alcoll._uneven import Spec
from alcoll.horovod import _job
from alcoll.horovod._requests import NumPy, Request


class Tensors(NumPy):
    """Eager tensors, and the arrays that a graph passes."""

    has_stood_in = False

    def describe(self, x: Any) -> Spec:
        return Spec(x.dtype.name, tuple(x.shape), self.device_of(x))

    def device_of(self, x: Any) -> str:
        # alcoll takes the others through the host.
        is_on_gpu = "GPU" in getattr(x, "backing_device", "") and x.dtype != tf.int32
        return "cuda" if is_on_gpu and tf.test.is_built_with_cuda() else "cpu"

    def neutral(self, spec: Spec, op: str) -> Any:
        self.has_stood_in = True
        values = super().neutral(spec, op)
        if spec.device == "cpu":
            return values
        with tf.device("GPU"):
            return tf.identity(values)


_TENSORS = Tensors()


class Exchange(NamedTuple):
    kind: str
    set_id: int | None
    name: str | None = None
    op: str | None = None
    # A global rank.
    root_rank: int | None = None
    # What else the ranks must agree on.
    note: str = ""
    ignores_scope: bool = False

    def root_in(self, member: _job.Member) -> int | None:
        if self.root_rank is not None and self.root_rank not in member.ranks:
            raise ValueError(
                f"broadcast received invalid root rank {self.root_rank!r}. It must be the global "
                f"rank of a member of the process set, which has {member.ranks}."
            )
        return None if self.root_rank is None else member.ranks.index(self.root_rank)

    def request(self, member: _job.Member, inputs: Sequence[Any]) -> Request:
        """An alltoall's second input, if it has one, is its splits."""
        tensors, splits = list(inputs), None
        if self.kind in ("allgather", "alltoall", "reduce_scatter"):
            check_axes(self.kind, [len(x.shape) for x in tensors[: 1 if self.has_splits else None]])
        if self.has_splits:
            x, *given = tensors
            splits = _splits(x.shape[0], len(member.ranks), *given)
            # Rows past the splits stay behind.
            tensors = [x if sum(splits) == x.shape[0] else x[: sum(splits)]]
        if self.op == "adasum":
            tensors = [np.asarray(x) for x in tensors]
        root = self.root_in(member)
        return Request(
            self.kind,
            tensors,
            _TENSORS,
            self.name,
            op=self.op,
            root=root,
            splits=splits,
            note=self.note,
        )

    @property
    def has_splits(self) -> bool:
        """Its last result is then the splits that were received."""
        return self.kind == "alltoall"

    def dtypes(self, inputs: Sequence[Any]) -> list[Any]:
        """Those of the results."""
        return [inputs[0].dtype, tf.int32] if self.has_splits else [x.dtype for x in inputs]

    def call(self, *inputs: Any) -> list[Any]:
        member = _job.member(self.set_id)
        return member.negotiator.call(self.request(member, inputs))


def check_axes(kind: str, axes: Sequence[int | None]) -> None:
    if 0 not in axes:
        return
    text = f"{kind.replace('_', '')} needs tensors with at least one axis. Reshape a scalar to [1]."
    raise ValueError(text)


def uneven_rows(size: int) -> ValueError:
    return ValueError(
        "alltoall has no splits, and the tensor's rows are not an even multiple of the "
        f"{size} ranks. Pass splits."
    )


def _splits(rows: int, size: int, given: Any = ()) -> list[int]:
    counts = [int(each) for each in np.asarray(given)]
    if not counts:
        if rows % size:
            raise uneven_rows(size)
        return [rows // size] * size
    if len(counts) != size or min(counts) < 0 or sum(counts) > rows:
        raise ValueError(
            f"the splits {counts} must have an entry for each of the {size} ranks, none negative, "
            f"and a sum of at most the tensor's {rows} rows"
        )
    return counts
