"""Adasum: the sum of vectors that are orthogonal, and the mean of those that are parallel.

Two vectors combine to (1 - a.b / 2|a|^2) a + (1 - a.b / 2|b|^2) b, and the ranks' do so pairwise,
in a tree of neighbours. Each tensor is a vector. Every rank gets one slice of all ranks' vectors
and combines those, with one small allreduce for each level's dot products. So the traffic is that
of an allreduce.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from alcoll import _native
from alcoll._native import Communicator


class Arrays(Protocol):
    """What NumPy's arrays and torch's tensors spell differently."""

    def device_of(self, x: Any, /) -> str:
        """Its kind, such as "cpu"."""

    def widen(self, x: Any, /) -> Any:
        """A copy in float64."""

    def narrow(self, x: Any, model: Any, /) -> Any:
        """In the dtype of `model`."""


def adasum(comm: Communicator, x: Any, arrays: Arrays, hosts: Sequence[int]) -> Any:
    """`x` is any structure. On devices, ranks with one number in `hosts` are averaged first."""
    leaves, structure = _native.flatten(x)
    # The slices no longer show what the ranks must agree on.
    label = f"adasum of {structure} {[tuple(leaf.shape) for leaf in leaves]}"
    slices = comm.alltoall({label: [leaf.reshape(-1) for leaf in leaves]})[label]
    size = comm.size()
    rows = [arrays.widen(each.reshape(size, each.shape[0] // size)) for each in slices]
    if arrays.device_of(leaves[0]) != "cpu":
        rows = [_mean_by_host(each, hosts) for each in rows]
    while rows[0].shape[0] > 1:
        pairs = [(each[0:-1:2], each[1::2]) for each in rows]
        products = comm.allreduce([[_dot(a, b), _dot(a, a), _dot(b, b)] for a, b in pairs])
        for (a, b), (ab, aa, bb) in zip(pairs, products, strict=True):
            a *= _weight(ab, aa)
            b *= _weight(ab, bb)
            a += b
        rows = [each[::2] for each in rows]
    ours = [arrays.narrow(each[0], leaf) for each, leaf in zip(rows, leaves, strict=True)]
    wholes = zip(comm.allgather(ours), leaves, strict=True)
    return _native.unflatten(x, [whole.reshape(leaf.shape) for whole, leaf in wholes])


def _mean_by_host(rows: Any, hosts: Sequence[int]) -> Any:
    groups: dict[int, list[int]] = {}
    for rank, host in enumerate(hosts):
        groups.setdefault(host, []).append(rank)
    # A host's first rank is no lower than its place, so no row is overwritten before its use.
    for place, ranks in enumerate(groups.values()):
        rows[place] = rows[ranks].mean(0)
    return rows[: len(groups)]


def _dot(a: Any, b: Any) -> Any:
    return (a * b).sum(1)


def _weight(product: Any, square: Any) -> Any:
    # For a vector of zeros the product is zero too.
    return (1 - product / (2 * square + (square == 0)))[:, None]
