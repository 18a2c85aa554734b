"""The parts of a snapshot: a class for each way of saving a thing, and Python's own kinds."""

import array
import collections
import io
import pickle
import random
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

from alcoll._adapters.protocol import is_a, is_keras_variable

# These are immutable, and stand for themselves.
ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes])

Parts = dict[Any, Any]


class Unfit(Exception):
    """Why a thing cannot be kept, or cannot take another rank's values."""


class Node:
    """A thing as it was when it was saved."""

    # The object to restore in place. It does not travel: a receiver puts in its own.
    origin: Any = None
    # Nodes and atoms.
    children: Parts
    # Whether only the program can make such a thing, so that a receiver must have one.
    is_fixed = False
    # Whether `adopt` needs all other nodes to have their origins.
    adopts_last = False

    def save(self, x: Any) -> Parts:
        """Keeps what is not in the thing's parts, and gives those."""
        self.origin = x
        return self.parts(x)

    def parts(self, x: Any) -> Parts:
        return {}

    def adopt(self, x: Any) -> None:
        """Makes a receiver's thing of the same kind the origin."""
        self.origin = x

    def restore(self, parts: Parts) -> Any:
        """Gives the thing as it was, from its restored parts. It shares no memory with the node."""
        raise NotImplementedError

    def __getstate__(self) -> Parts:
        return vars(self) | {"origin": None}


class Buffered(Node):
    """An array, whose copy goes into the memory of an earlier one with the same layout."""

    layout: Hashable
    buffer: Any = None

    def allocate(self) -> Any:
        raise NotImplementedError

    @classmethod
    def fill(cls, nodes: Sequence[Self]) -> None:
        raise NotImplementedError


def check_pickles(x: Any) -> None:
    _dump(pickle.Pickler(io.BytesIO(), pickle.HIGHEST_PROTOCOL), x)


def _dump(pickler: pickle.Pickler, x: Any) -> None:
    try:
        pickler.dump(x)
    except MemoryError:
        raise
    except Exception as error:
        raise Unfit(
            f"pickle cannot send it to another rank ({error}). Keep it outside the State, or give "
            "it state_dict() and load_state_dict()"
        ) from error


class Constant(Node):
    def save(self, x: Any) -> Parts:
        self._value = x
        return {}

    def restore(self, parts: Parts) -> Any:
        return self._value


class List(Node):
    def parts(self, x: Any) -> Parts:
        return dict(enumerate(x))

    def restore(self, parts: Parts) -> Any:
        if self.origin is None:
            self.origin = []
        self.origin[:] = parts.values()
        return self.origin


class Tuple(List):
    def save(self, x: Any) -> Parts:
        self._type = type(x)
        if self._type is not tuple:
            check_pickles(self._type)
        return self.parts(x)

    def restore(self, parts: Parts) -> Any:
        return tuple.__new__(self._type, parts.values())


class Dict(Node):
    def save(self, x: Any) -> Parts:
        self._type = type(x)
        self._arguments = (x.default_factory,) if self._type is collections.defaultdict else ()
        if self._arguments or not ATOMS.issuperset(map(type, x)):
            check_pickles([*self._arguments, *x])
        return super().save(x)

    def parts(self, x: Any) -> Parts:
        return dict(x)

    def restore(self, parts: Parts) -> Any:
        if type(self.origin) is not self._type:
            self.origin = self._type(*self._arguments)
        self.origin.clear()
        self.origin.update(parts)
        return self.origin


class Array(Buffered):
    """NumPy's."""

    def save(self, x: Any) -> Parts:
        self.layout = (x.shape, x.dtype)
        return super().save(x)

    def allocate(self) -> Any:
        return sys.modules["numpy"].empty_like(self.origin)

    @classmethod
    def fill(cls, nodes: Sequence[Self]) -> None:
        for node in nodes:
            node.buffer[...] = node.origin

    def restore(self, parts: Parts) -> Any:
        x = self.origin
        if x is None or (x.shape, x.dtype) != self.layout or not x.flags.writeable:
            self.origin = self.buffer.copy("K")
        else:
            x[...] = self.buffer
        return self.origin


def is_stateful(x: Any) -> bool:
    methods = (getattr(x, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(x, type) and all(map(callable, methods))


class Stateful(Node):
    """Anything with `state_dict` and `load_state_dict`."""

    is_fixed = True

    def parts(self, x: Any) -> Parts:
        return {"state_dict()": x.state_dict()}

    def restore(self, parts: Parts) -> Any:
        self.origin.load_state_dict(parts["state_dict()"])
        return self.origin


def _is_kept_apart(x: Any) -> bool:
    """A pickle would tie these to the sender's device, or cut them off from the program's own."""
    return type(x) not in ATOMS and (
        is_a(x, "torch", "Tensor")
        or is_a(x, "tensorflow", "Variable")
        or is_keras_variable(x)
        or is_a(x, "keras", "Layer")
        or is_a(x, "keras", "Optimizer")
        or (hasattr(type(x), "state_dict") and is_stateful(x))
    )


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, whole: Any) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._whole = whole
        self.parts: Parts = {}

    def persistent_id(self, obj: Any) -> int | None:
        if obj is self._whole or not _is_kept_apart(obj):
            return None
        self.parts[len(self.parts)] = obj
        return len(self.parts) - 1


class _Unpickler(pickle.Unpickler):
    parts: Parts

    def persistent_load(self, pid: Any) -> Any:
        return self.parts[pid]


class Pickled(Node):
    """Any other value."""

    def save(self, x: Any) -> Parts:
        self.origin = x
        self._data, parts = self._pickle(x)
        return parts

    def parts(self, x: Any) -> Parts:
        return self._pickle(x)[1]

    def _pickle(self, x: Any) -> tuple[bytes, Parts]:
        file = io.BytesIO()
        pickler = _Pickler(file, x)
        _dump(pickler, x)
        return file.getvalue(), pickler.parts

    def restore(self, parts: Parts) -> Any:
        unpickler = _Unpickler(io.BytesIO(self._data))
        unpickler.parts = parts
        saved = unpickler.load()
        is_alike = type(saved) is type(self.origin) and saved is not self.origin
        if not (is_alike and _overwrite(self.origin, saved)):
            self.origin = saved
        return self.origin


def _overwrite(x: Any, saved: Any) -> bool:
    """Gives `x` the value of `saved`, if its type has a way to."""
    if isinstance(x, random.Random):
        x.setstate(saved.getstate())
    elif is_a(x, "numpy.random", "Generator") and type(x.bit_generator) is type(
        saved.bit_generator
    ):
        x.bit_generator.state = saved.bit_generator.state
    elif is_a(x, "numpy.random", "RandomState") or is_a(x, "torch", "Generator"):
        x.set_state(saved.get_state())
    elif is_a(x, "cupy", "ndarray") and (x.shape, x.dtype) == (saved.shape, saved.dtype):
        x[...] = saved
    elif type(x) is bytearray or (type(x) is array.array and x.typecode == saved.typecode):
        x[:] = saved
    elif type(x) is set or (type(x) is collections.deque and x.maxlen == saved.maxlen):
        refill: Callable[[Any], None] = x.update if isinstance(x, set) else x.extend
        x.clear()
        refill(saved)
    elif _is_its_attributes(type(x)):
        vars(x).clear()
        vars(x).update(vars(saved))
    else:
        return False
    return True


def _is_its_attributes(kind: Any) -> bool:
    """Whether an instance is mutable, and has no state but that in its `__dict__`."""
    return kind is types.SimpleNamespace or (
        kind.__new__ is object.__new__
        and kind.__setattr__ is object.__setattr__
        and kind.__reduce_ex__ is object.__reduce_ex__
        and kind.__reduce__ is object.__reduce__
        and kind.__dictoffset__ != 0
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
    )
