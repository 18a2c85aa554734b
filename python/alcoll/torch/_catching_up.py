"""An optimizer's part in a `join`, which it has even if the program has dropped it just before."""

import functools
import weakref
import zlib
from typing import Any

import torch

from alcoll import _uneven
from alcoll._native import Communicator
from alcoll._uneven import Joinable
from alcoll.torch import _notes
from alcoll.torch._broadcast import broadcast_optimizer_state, broadcast_parameters
from alcoll.torch._tensors import TorchTensors


class Record:
    """Keeps the optimizer's communicator open, and none of its memory."""

    def __init__(self, optimizer: Any) -> None:
        reducer = optimizer._alcoll_reducer
        self._optimizer = weakref.ref(optimizer)
        self._config, self._names = reducer.config, reducer.names
        self._parameters: list[weakref.ref[torch.Tensor]] = reducer.references
        self.parent: Communicator | None = reducer.config.parent
        self._device = _notes.device_among(reducer.parameters)
        shapes = [
            (name, tuple(x.shape)) for name, x in zip(self._names, reducer.parameters, strict=True)
        ]
        self._digest = zlib.crc32(repr(shapes).encode())

    def label(self) -> str:
        """The same on all ranks. Twins count from the newest, since ranks differ in old ones."""
        newer = _records[_records.index(self) + 1 :]
        twins = sum(each._digest == self._digest for each in newer)
        return f"optimizer {self._digest:x}.{twins}"

    def calls(self, comm: Communicator | None = None) -> Joinable | None:
        if comm is not None:
            self._config.connect(comm)
        calls: Joinable | None = self._config.connection
        if calls is not None:
            alive = [x for each in self._parameters if (x := each()) is not None]
            calls.tensors = TorchTensors(_notes.device_among(alive) if alive else self._device)
        return calls

    def catch_up(self, root: int) -> None:
        """On all ranks. `root` has taken every step."""
        comm, optimizer = self._config.comm.comm, self._optimizer()
        named = {name: each() for name, each in zip(self._names, self._parameters, strict=True)}
        has_parameters = all(x is not None for x in named.values())
        ours = None if optimizer is None else optimizer._start_over_after_join()
        reports = comm.allgather_object((has_parameters, ours))
        has_parted, scale = reports[root][1] or (False, None)
        if optimizer is not None:
            optimizer._adopt(has_parted, scale)
        if has_parted or not all(has for has, _ in reports):
            return
        broadcast_parameters(named, root, comm=comm)
        if optimizer is not None and all(theirs for _, theirs in reports):
            broadcast_optimizer_state(optimizer, root, comm=comm)


_records: list[Record] = []


def add(optimizer: Any) -> None:
    """To wrap is collective, so the ranks are past any `join` for those that were dropped."""
    forget_dropped()
    _records.append(record := Record(optimizer))
    # Weakly, or the two would hold each other, and so the communicator, until a collection.
    optimizer._alcoll_reducer.config.label = functools.partial(Record.label, weakref.proxy(record))


def forget_dropped() -> None:
    _records[:] = [each for each in _records if each._optimizer() is not None]


_uneven.sources.append(lambda: list(_records))
