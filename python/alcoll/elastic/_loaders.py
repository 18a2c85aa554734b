"""Finds out who iterates over a sampler, since torch's DataLoader does not say.

A loader with workers draws indices long before the program has their batches.
"""

from types import FrameType
from typing import Any, NamedTuple

from alcoll._adapters.protocol import is_a


class Reader(NamedTuple):
    # The BatchSampler that groups the indices.
    batcher: Any = None
    reads_ahead: bool = False
    # The attributes of a loader's iterator, if they tell how many of our items it has handed out.
    # Holding the iterator itself would keep its workers alive.
    attributes: dict[str, Any] | None = None

    def handed_out(self) -> int | None:
        return None if self.attributes is None else int(self.attributes["_num_yielded"])


def reader_of(sampler: object, frame: FrameType | None) -> Reader:
    """`frame` is the one that asks for the first item."""
    batcher = None
    while frame:
        if str(frame.f_globals.get("__name__")).startswith("torch.utils.data."):
            owner = frame.f_locals.get("self")
            if type(owner).__name__ == "BatchSampler" and owner.sampler is sampler:  # type: ignore[union-attr]
                batcher = owner
            elif is_a(owner, "torch.utils.data.dataloader", "_BaseDataLoaderIter"):
                return _through_loader(vars(owner), sampler, batcher)
        frame = frame.f_back
    return Reader(batcher)


def _through_loader(attributes: dict[str, Any], sampler: object, batcher: Any) -> Reader:
    if attributes.get("_num_workers") == 0:
        return Reader(batcher)
    is_direct = attributes.get("_index_sampler") is (sampler if batcher is None else batcher)
    is_known = is_direct and "_num_yielded" in attributes and attributes.get("_in_order", True)
    return Reader(batcher, True, attributes if is_known else None)
