"""The arithmetic of dealing out an epoch. None of it takes time or memory for each sample.

An epoch is a sequence of positions, which a permutation turns into indices. What is left of it is
dealt round the ranks, so position `p` of the rest goes to rank `p % size`.
"""

import hashlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

_MASK = (1 << 64) - 1
_ODD = 0x9E3779B97F4A7C15


class Permutation:
    """A Feistel network over the next power of two, repeated until its result is in range."""

    def __init__(self, length: int, seed: int, epoch: int) -> None:
        self._length = length
        bits = max((length - 1).bit_length(), 6)
        self._widths = bits // 2, bits - bits // 2
        digest = hashlib.sha384(f"{seed} {epoch}".encode()).digest()
        self._keys = [int.from_bytes(digest[at : at + 8]) for at in range(0, len(digest), 8)]

    def __call__(self, position: int) -> int:
        low, high = self._widths
        while True:
            left, right = position >> low, position & ((1 << low) - 1)
            for key in self._keys:
                mixed = (right ^ key) * _ODD & _MASK
                mixed = (mixed ^ mixed >> 32) * _ODD & _MASK
                left, right, low, high = right, left ^ mixed >> (64 - high), high, low
            position = left << low | right
            if position < self._length:
                return position


def count_before(position: int, rank: int, size: int) -> int:
    """How many of a rank's positions come before this one."""
    return len(range(rank, position, size))


def extended(deals: list[list[int]], counts: Sequence[int]) -> list[list[int]]:
    """Adds how much each rank has used of one more deal. A gapless run is a deal to one rank."""
    total, size = sum(counts), len(counts)
    if any(count != count_before(total, rank, size) for rank, count in enumerate(counts)):
        return [*deals, list(counts)]
    if deals and len(deals[-1]) == 1:
        return [*deals[:-1], [deals[-1][0] + total]]
    return [*deals, [total]] if total else deals


class Rest:
    """The positions that earlier deals have left: some that slower ranks skipped, and a range."""

    def __init__(self, length: int, deals: list[list[int]]) -> None:
        self._skipped: list[int] = []
        self._start, self._end = 0, length
        for counts in deals:
            size = len(counts)
            first, last = min(counts) * size, min(max(counts) * size, len(self))
            unused = (at for at in range(first, last) if at // size >= counts[at % size])
            skipped = list(itertools.chain(map(self.__getitem__, unused), self._skipped[last:]))
            self._start += max(last - len(self._skipped), 0)
            self._skipped = skipped

    def __len__(self) -> int:
        return len(self._skipped) + self._end - self._start

    def __getitem__(self, at: int) -> int:
        skipped = self._skipped
        return skipped[at] if at < len(skipped) else self._start + at - len(skipped)


class Steps(NamedTuple):
    """Cuts positions into steps of `stride` each, the same on all ranks."""

    start: int
    end: int
    stride: int
    # How many positions the last step takes from the one before it.
    loan: int = 0

    @classmethod
    def of_batches(cls, start: int, end: int, batch_size: int, size: int) -> "Steps":
        """Avoids a last step that has nothing for some ranks, where there is a step before it."""
        stride = batch_size * size
        is_short = end - start > stride and 0 < (end - start) % stride < size
        return cls(start, end, stride, batch_size // 2 * size * is_short)

    @property
    def number(self) -> int:
        return len(range(self.start, self.end, self.stride))

    def cut(self, step: int) -> int:
        """The position at which that step starts."""
        if step >= self.number:
            return self.end
        return self.start + step * self.stride - self.loan * (step == self.number - 1)
