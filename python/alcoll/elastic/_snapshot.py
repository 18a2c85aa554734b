"""A copy of a State's attributes, as a tree of nodes."""

import collections
import itertools
import sys
from collections.abc import Hashable
from typing import Any, Self

from alcoll import _native
from alcoll._adapters.protocol import is_a
from alcoll.elastic import _jax, _keras, _nodes, _torch
from alcoll.elastic._nodes import ATOMS, Buffered, Node, Parts, Unfit

# The keys that lead from the State to a thing.
Path = tuple[Any, ...]

_CONTAINERS: dict[type, type[Node]] = {
    list: _nodes.List,
    tuple: _nodes.Tuple,
    **dict.fromkeys(
        [dict, collections.OrderedDict, collections.defaultdict, collections.Counter], _nodes.Dict
    ),
}
_MAX_DEPTH = 100


def _kind_of(x: Any) -> type[Node]:
    if kind := _CONTAINERS.get(type(x)):
        return kind
    # On torch, a layer of Keras is a module too.
    is_torch = sys.modules.get("torch") and not is_a(x, "keras", "Layer")
    if is_torch and (kind := _torch.kind_of(x)):
        return kind
    if numpy := sys.modules.get("numpy"):
        if type(x) is numpy.ndarray and not x.dtype.hasobject:
            return _nodes.Array
        if isinstance(x, numpy.number | numpy.bool_):
            return _nodes.Constant
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        return _nodes.Tuple
    if kind := _keras.kind_of(x):
        return kind
    if _nodes.is_stateful(x):
        return _nodes.Stateful
    return (_jax.kind_of(x) if sys.modules.get("jax") else None) or _nodes.Pickled


def show(path: Path) -> str:
    steps = (f".{key}" if key == "state_dict()" else f"[{key!r}]" for key in path[1:])
    return f"state.{path[0]}{''.join(steps)}"


class Snapshot:
    """It has the values of arrays only after `fill`."""

    def __init__(self, things: Parts) -> None:
        # With each, the place where it was first met. Parents come first.
        self._nodes: list[tuple[Path, Node]] = []
        # The names of the types of those things that a receiver must have already.
        self.fixed: dict[Path, str] = {}
        self._arrays: dict[type[Buffered], list[Any]] = collections.defaultdict(list)
        self._roots = self._save(things, (), {})

    def _save(self, parts: Parts, path: Path, seen: dict[int, tuple[Any, Node]]) -> Parts:
        return {
            key: x if type(x) in ATOMS else self._node(x, (*path, key), seen)
            for key, x in parts.items()
        }

    def _node(self, x: Any, path: Path, seen: dict[int, tuple[Any, Node]]) -> Node:
        if known := seen.get(id(x)):
            return known[1]
        try:
            if len(path) > _MAX_DEPTH:
                path = path[:1]
                raise Unfit(f"it contains itself, or is nested more than {_MAX_DEPTH} deep")
            node = _kind_of(x)()
            parts = node.save(x)
        except Unfit as unfit:
            raise TypeError(f"cannot keep {show(path)}: {unfit}.") from unfit.__cause__
        self._nodes.append((path, node))
        if node.is_fixed:
            self.fixed[path] = type(x).__name__
        elif isinstance(node, Buffered):
            self._arrays[type(node)].append(node)
        node.children = parts and self._save(parts, path, seen)
        # Holding the thing keeps its id from being reused.
        seen[id(x)] = x, node
        return node

    def find(self, kind: type) -> dict[Path, Any]:
        """The stateful things of that class."""
        nodes = (pair for pair in self._nodes if pair[1].is_fixed)
        return {path: node.origin for path, node in nodes if isinstance(node.origin, kind)}

    @property
    def _tensors(self) -> list[_torch.Tensor]:
        return self._arrays.get(_torch.Tensor, [])

    @property
    def devices(self) -> set[Any]:
        return {node.device for node in self._tensors}

    def allocate(self, older: "Snapshot | None") -> None:
        """Takes over what fits of the memory of `older`, which stays whole until `fill`."""
        spare: dict[Hashable, list[Any]] = collections.defaultdict(list)
        for node in itertools.chain(*older._arrays.values()) if older else ():
            spare[node.layout].append(node.buffer)
        for node in itertools.chain(*self._arrays.values()):
            fitting = spare[node.layout]
            node.buffer = fitting.pop() if fitting else node.allocate()

    def fill(self) -> None:
        for kind, nodes in self._arrays.items():
            kind.fill(nodes)

    def restore(self, things: Parts) -> None:
        restored = _restore(self._roots, (), {})
        things.clear()
        things.update(restored)

    def send(self) -> None:
        """Collective, with `receive` on all other ranks."""
        root = _native.rank()
        _native.broadcast_object(self, root)
        _torch.broadcast(self._tensors, root)

    @classmethod
    def receive(cls, root: int, things: Parts, devices: set[Any]) -> Self:
        """The root's snapshot, which restores into `things`. This changes none of their values."""
        self: Self = _native.broadcast_object(None, root)
        self._adopt(things, root)
        for node in self._tensors:
            node.make_room(devices)
        _torch.broadcast(self._tensors, root)
        return self

    def _adopt(self, things: Parts, root: int) -> None:
        """Pairs each node with the thing that is in its place here."""
        # The things by their ids. One that is here twice may be two things on the root.
        taken: dict[int, Any] = {}
        paired: set[Node] = set()
        last: list[tuple[Node, Any, Path]] = []

        def pair(children: Parts, parts: Parts, path: Path) -> None:
            for key, node in children.items():
                x = parts.get(key)
                if type(node) in ATOMS or type(x) in ATOMS or node in paired or id(x) in taken:
                    continue
                if _kind_of(x) is type(node):
                    taken[id(x)] = x
                    paired.add(node)
                    (last.append if node.adopts_last else adopt)((node, x, (*path, key)))

        def adopt(found: tuple[Node, Any, Path]) -> None:
            node, x, path = found
            try:
                node.adopt(x)
                if node.children:
                    pair(node.children, node.parts(x), path)
            except Unfit as unfit:
                raise _mismatch(path, root, str(unfit)) from None

        pair(self._roots, things, ())
        while last:
            adopt(last.pop(0))
        for path, node in self._nodes:
            if node.is_fixed and node not in paired:
                problem = f"that has a {self.fixed[path]} there. Make the same State on all ranks"
                raise _mismatch(path, root, problem)


def _mismatch(path: Path, root: int, problem: str) -> Exception:
    return _native.MismatchError(f"cannot take {show(path)} from rank {root}: {problem}.")


def _restore(children: Parts, path: Path, done: dict[Node, Any]) -> Parts:
    for key, node in children.items():
        if type(node) not in ATOMS and node not in done:
            parts = _restore(node.children, (*path, key), done)
            try:
                done[node] = node.restore(parts)
            except Unfit as unfit:
                problem = f"cannot restore {show((*path, key))}: {unfit}."
                raise _native.Error(problem) from unfit.__cause__
    return {key: node if type(node) in ATOMS else done[node] for key, node in children.items()}
