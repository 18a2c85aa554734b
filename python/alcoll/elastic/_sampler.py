"""`Sampler`: deals out what is left of an epoch."""

import operator
import sys
from collections.abc import Callable, Iterator, Sized
from types import FrameType
from typing import Any

from alcoll import _native
from alcoll.elastic._loaders import Reader, reader_of
from alcoll.elastic._shares import Permutation, Rest, Steps, count_before, extended


def _integer(name: str, value: Any, least: int | None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


class _Deal:
    """The rest of an epoch in one world, and how far this rank's latest pass over it has come."""

    def __init__(self, rest: Rest, index_of: Callable[[int], int]) -> None:
        self.rank, self.size, self.world = _native.rank(), _native.size(), _native.epoch()
        self.rest, self._index_of = rest, index_of
        self.length = count_before(len(rest), self.rank, self.size)
        # All ranks' counts at the last commit.
        self.counts: list[int] = []
        self.begin(0, None, Reader())

    def begin(self, count: int, steps: Steps | None, reader: Reader) -> None:
        self.first, self.steps, self.reader = count, steps, reader
        # In steps if there are any, else in indices.
        self.drawn = self.recorded = self._handed_out = 0

    def index(self, count: int) -> int:
        return self._index_of(self.rest[count * self.size + self.rank])

    def batch(self, steps: Steps, step: int) -> list[int]:
        counts = (count_before(steps.cut(at), self.rank, self.size) for at in (step, step + 1))
        return list(map(self.index, range(*counts)))

    def used(self, is_recorded: bool) -> tuple[int, int]:
        """This rank's count, and the position that all have reached if they keep in step."""
        if is_recorded:
            done = self.recorded
        elif self.reader.reads_ahead:
            # Persistent workers keep their iterator, which counts from 0 again for the next pass.
            done = self._handed_out = max(self._handed_out, self.reader.handed_out() or 0)
        else:
            done = self.drawn
        if self.steps is not None:
            position = self.steps.cut(done)
            return count_before(position, self.rank, self.size), position
        count = min(self.first + done, self.length)
        return count, min(count * self.size, len(self.rest))


class _Pass:
    """An iterator that starts at its first item, since a DataLoader makes some that it drops."""

    def __init__(self, sampler: "Sampler") -> None:
        self._sampler = sampler
        self._items: Iterator[Any] | None = None

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        if self._items is None:
            self._items = self._sampler._begin(sys._getframe(1))
        if (item := next(self._items)) is None:
            # BatchSampler ends its batch here, and asks again for the next.
            raise StopIteration
        return item


class Sampler:
    """Gives each rank its share of the indices of `dataset` that this epoch has not committed.

    Keep it in a `State`. No index is repeated or dropped, so shares may differ by one. With
    `batch_size` for each rank, or `global_batch_size` for all together, it gives lists of indices,
    and the same number of them on every rank.
    """

    def __init__(
        self,
        dataset: Sized,
        shuffle: bool = True,
        seed: int = 0,
        *,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
    ) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(
                f"dataset must have a length, and a {type(dataset).__name__} has none. For n "
                "samples, pass range(n)."
            )
        if batch_size is not None and global_batch_size is not None:
            raise ValueError("pass batch_size or global_batch_size, not both")
        self.dataset, self.shuffle, self.seed = dataset, bool(shuffle), _integer("seed", seed, None)
        self.batch_size, self.global_batch_size = (
            None if value is None else _integer(name, value, 1)
            for name, value in [
                ("batch_size", batch_size),
                ("global_batch_size", global_batch_size),
            ]
        )
        self.epoch, self._length = 0, len(dataset)
        # For each earlier deal of this epoch, how many indices each rank has used.
        self._past: list[list[int]] = []
        self._deal: _Deal | None = None
        self._is_recorded = False
        # The instruction that last asked for the length.
        self._measurer: tuple[int, int] | None = None

    def set_epoch(self, epoch: int) -> None:
        """Start that epoch, in an order of its own. For the present one this does nothing."""
        if (epoch := _integer("epoch", epoch, 0)) != self.epoch:
            self.epoch, self._length, self._past, self._deal = epoch, len(self.dataset), [], None

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Say that the present iteration's batches up to `batch_idx`, counted from 0, are done.

        From the first call on, only this counts as progress.
        """
        batches = _integer("batch_idx", batch_idx, 0) + 1
        batch_size = _integer("batch_size", batch_size, 0)
        deal, self._is_recorded = self._dealt(), True
        deal.recorded = batches if deal.steps is not None else batches * batch_size

    def collate(self, samples: list[Any]) -> Any:
        """torch's `default_collate`, which also takes an empty batch and gives no rows for it."""
        from torch.utils._pytree import tree_map
        from torch.utils.data import default_collate

        if samples:
            return default_collate(samples)
        model = default_collate([self.dataset[0]])  # type: ignore[index]
        return tree_map(lambda x: x[:0], model, is_leaf=_is_texts)

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "length": self._length,
            "shuffle": self.shuffle,
            "seed": self.seed,
            "used": [list(counts) for counts in self._deals()],
            "is_recorded": self._is_recorded,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["used"] and state["length"] != len(self.dataset):
            raise ValueError(
                f"the sampler's state is that of {state['length']} samples, and this dataset has "
                f"{len(self.dataset)}. Give every rank the whole dataset."
            )
        self.epoch, self.shuffle, self.seed = state["epoch"], state["shuffle"], state["seed"]
        self._length, self._deal = len(self.dataset), None
        self._past = [list(counts) for counts in state["used"]]
        self._is_recorded |= state["is_recorded"]

    def __len__(self) -> int:
        """The items that were left for this rank when the epoch was last dealt."""
        self._measurer = _instruction(sys._getframe(1))
        deal = self._dealt()
        steps = self._steps(deal, 0, Reader())
        return deal.length if steps is None else steps.number

    def __iter__(self) -> Iterator[Any]:
        return _Pass(self)

    def __getstate__(self) -> dict[str, Any]:
        # A worker that is spawned gets a copy along with `collate`.
        return vars(self) | {"_past": self._deals(), "_deal": None}

    def _deals(self) -> list[list[int]]:
        if (deal := self._deal) is None:
            return self._past
        count, position = deal.used(self._is_recorded)
        is_settled = deal.counts and deal.counts[deal.rank] == count
        return extended(self._past, deal.counts if is_settled else [position])

    def _dealt(self) -> _Deal:
        if self._deal is None or self._deal.world != _native.epoch():
            self._past, self._deal = self._deals(), None
            order = Permutation(self._length, self.seed, self.epoch) if self.shuffle else int
            self._deal = _Deal(Rest(self._length, self._past), order)
        return self._deal

    def _steps(self, deal: _Deal, start: int, reader: Reader) -> Steps | None:
        end, batcher = len(deal.rest), reader.batcher
        if self.global_batch_size:
            return Steps(start, end, self.global_batch_size)
        if self.batch_size:
            return Steps.of_batches(start, end, self.batch_size, deal.size)
        if batcher is None:
            return None
        if batcher.drop_last:
            stride = batcher.batch_size * deal.size
            return Steps(start, end - (end - start) % stride, stride)
        return Steps.of_batches(start, end, batcher.batch_size, deal.size)

    def _begin(self, caller: FrameType) -> Iterator[Any]:
        deal, reader = self._dealt(), reader_of(self, caller)
        gives_batches = bool(self.batch_size or self.global_batch_size)
        if gives_batches and reader.batcher is not None:
            raise ValueError(
                "this Sampler gives whole batches. Pass it to the DataLoader as batch_sampler."
            )
        # list() asks for the length and then takes all items, which says nothing of their use.
        if self._measurer == _instruction(caller):
            reader = Reader(reads_ahead=True)
        self._measurer = None
        count, position = deal.used(self._is_recorded)
        steps = self._steps(deal, position, reader)
        deal.begin(count, steps, reader)
        if steps is None:
            return _indices(deal)
        return _batches(deal, steps) if gives_batches else _batched_indices(deal, steps)

    def _progress(self) -> int:
        """For a commit: how many indices this rank has used."""
        if self._deal is None:
            return 0
        deal = self._dealt()
        is_blind = deal.reader.reads_ahead and deal.reader.attributes is None
        if is_blind and deal.drawn and not self._is_recorded:
            raise _native.Error(
                "the Sampler's indices were read ahead, as by list(), so it cannot tell which are "
                "done. Call sampler.record_batch(batch_idx, batch_size) before each commit."
            )
        return deal.used(self._is_recorded)[0]

    def _settle(self, counts: list[int]) -> None:
        """For a commit: takes every rank's `_progress`."""
        if any(counts):
            self._dealt().counts = counts


def _instruction(frame: FrameType) -> tuple[int, int]:
    return id(frame), frame.f_lasti


def _is_texts(x: Any) -> bool:
    return isinstance(x, list | tuple) and all(isinstance(each, str | bytes) for each in x)


def _indices(deal: _Deal) -> Iterator[int]:
    for count in range(deal.first, deal.length):
        deal.drawn += 1
        yield deal.index(count)


def _batches(deal: _Deal, steps: Steps) -> Iterator[list[int]]:
    for step in range(steps.number):
        deal.drawn += 1
        yield deal.batch(steps, step)


def _batched_indices(deal: _Deal, steps: Steps) -> Iterator[int | None]:
    """None follows a batch that is short."""
    for batch in _batches(deal, steps):
        yield from batch
        if len(batch) * deal.size < steps.stride:
            yield None
