"""The ranks that train one model, and the small calls by which they compare themselves."""

from collections.abc import Hashable
from typing import Any

import alcoll
from alcoll.tensorflow._call import Call


class Peers:
    """Those of `comm`, or of whichever world is current."""

    # The step of a `fit` after which replicas must no longer differ.
    steps_apart = 1

    def __init__(self, comm: alcoll.Communicator | None = None) -> None:
        self._comm = comm

    @property
    def comm(self) -> alcoll.Communicator:
        return self._comm or alcoll.world()

    @property
    def key(self) -> Hashable:
        """The same for objects that stand for the same ranks."""
        return id(self._comm)

    @property
    def follows_regroup(self) -> bool:
        return self._comm is None

    def size(self) -> int:
        return self.comm.size()

    def reduce(self, x: dict[str, Any], op: str) -> dict[str, Any]:
        """An allreduce with no gradient. The ranks must agree on the keys."""
        return dict(Call(self.comm, "allreduce", {"op": op}).plainly(x))

    def maximum(self, label: str, x: Any) -> Any:
        return self.reduce({label: x}, "max")[label]
