"""`ElasticSampler`."""

import itertools
import random
from collections.abc import Iterator, Sized

import torch.utils.data

from alcoll.horovod.common.basics import rank, size


class ElasticSampler(torch.utils.data.Sampler[int]):
    """Deals what is left of an epoch round the ranks, and repeats indices to make equal shares.

    Keep it in a `TorchState`, call `record_batch` after each batch, and `set_epoch` after each
    epoch. All ranks must give the same seed.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.epoch, self.processed_num = 0, 0
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Start that epoch from its beginning, even if it is the present one."""
        self.epoch, self.processed_num = epoch, 0
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Say that every rank has done one more batch of that size."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Deal the indices that are not recorded as done."""
        self.rank, self.num_replicas = rank(), size()
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        self.remaining_indices = order[self.processed_num :]
        self.num_samples = -(-len(self.remaining_indices) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def _follow_the_world(self) -> None:
        """Nothing loads a state after ranks have only retired, or into a sampler outside one."""
        if (self.rank, self.num_replicas) != (rank(), size()):
            self.reset()

    def __iter__(self) -> Iterator[int]:
        self._follow_the_world()
        endless = itertools.cycle(self.remaining_indices)
        self.indices = [*itertools.islice(endless, self.rank, self.total_size, self.num_replicas)]
        return iter(self.indices)

    def __len__(self) -> int:
        self._follow_the_world()
        return self.num_samples
