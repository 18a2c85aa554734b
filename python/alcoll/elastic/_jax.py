"""How JAX's arrays and registered trees are saved. Nothing here imports JAX."""

import functools
import sys
from typing import Any

from alcoll.elastic._nodes import Node, Parts, Unfit, check_pickles


def kind_of(x: Any) -> type[Node] | None:
    jax = sys.modules["jax"]
    if isinstance(x, jax.core.Tracer):
        raise Unfit("it is a tracer. Set the State's attributes outside jit and grad")
    if isinstance(x, jax.Array):
        return Array
    return None if jax.tree_util.all_leaves([x]) else Tree


class Array(Node):
    """It is immutable, but must be copied even so: the program may donate it."""

    def save(self, x: Any) -> Parts:
        if x.is_deleted():
            raise Unfit("it has been donated. Assign the function's result to the State first")
        if not x.is_fully_addressable:
            raise Unfit("it is sharded over several processes, and all must hold the same state")
        self._value = x.copy()
        return {}

    def adopt(self, x: Any) -> None:
        # Unpickling has put it on the default device.
        if x.committed and x.shape == self._value.shape:
            self._value = sys.modules["jax"].device_put(self._value, x.sharding)

    def restore(self, parts: Parts) -> Any:
        return self._value.copy()


@functools.lru_cache(maxsize=64)
def _pickles(structure: Any) -> bool:
    try:
        check_pickles(structure)
    except Unfit:
        return False
    return True


class Tree(Node):
    """A receiver needs one of its own if the static fields hold closures, as with optax."""

    def save(self, x: Any) -> Parts:
        leaves, self._structure = sys.modules["jax"].tree_util.tree_flatten(x)
        self.is_fixed = not _pickles(self._structure)
        return dict(enumerate(leaves))

    def parts(self, x: Any) -> Parts:
        return dict(enumerate(sys.modules["jax"].tree_util.tree_leaves(x)))

    def __getstate__(self) -> Parts:
        return super().__getstate__() | ({"_structure": None} if self.is_fixed else {})

    def adopt(self, x: Any) -> None:
        if self.is_fixed:
            self._structure = sys.modules["jax"].tree_util.tree_structure(x)
            if self._structure.num_leaves != len(self.children):
                raise Unfit(f"it has {self._structure.num_leaves} leaves, not {len(self.children)}")

    def restore(self, parts: Parts) -> Any:
        return self._structure.unflatten(parts.values())
