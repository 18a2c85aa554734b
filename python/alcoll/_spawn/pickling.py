"""Pickles that come back to the process that defined their classes and functions.

cloudpickle sends what `__main__` defines by value. If a result brought a class back that way, it
would replace the methods of the caller's class by copies with other globals. So both sides keep a
list of the definitions that went out, and results name those by their index.
"""

import contextlib
import io
import marshal
import pickle
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any

# cloudpickle's Pickler, or that of Ray's copy, which also knows Ray's own objects.
PicklerType = Callable[[io.BytesIO], Any]
Definition = type | FunctionType


def recording(pickler: Any) -> list[Definition]:
    """A list that gets every class and function that `pickler` meets from now on."""
    definitions: list[Definition] = []
    reduce = pickler.reducer_override

    def record(value: object) -> object:
        if isinstance(value, type | FunctionType):
            definitions.append(value)
        elif isinstance(value, CodeType):
            # cloudpickle may drop its file name, and with that the lines of a traceback.
            with contextlib.suppress(ValueError):
                return marshal.loads, (marshal.dumps(value),)
        return reduce(value)

    pickler.reducer_override = record
    return definitions


def dumps(value: object, definitions: Sequence[Definition], pickler_type: PicklerType) -> bytes:
    file = io.BytesIO()
    pickler = pickler_type(file)
    indices = {id(definition): index for index, definition in enumerate(definitions)}
    reduce = pickler.reducer_override

    def refer(value: object) -> object:
        index = indices.get(id(value))
        return reduce(value) if index is None else (_definition, (index,))

    pickler.reducer_override = refer
    try:
        pickler.dump(value)
    finally:
        # Or a cycle would keep all that was pickled alive.
        del pickler.reducer_override
    return file.getvalue()


def loads(data: bytes, definitions: Sequence[Definition]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == (__name__, _definition.__name__):
                return definitions.__getitem__
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(data)).load()


def _definition(index: int) -> Definition:
    """Only a name in the pickle, which `loads` resolves."""
    raise pickle.UnpicklingError("only the caller of the job can load a rank's result")


def dumps_exception(
    error: BaseException, definitions: Sequence[Definition], pickler_type: PicklerType
) -> bytes:
    """Pickle calls an exception's class with its `args`. That fails, or garbles the message, if
    the class has an `__init__` with other parameters. Such a one is rebuilt without it."""
    try:
        data = dumps(error, definitions, pickler_type)
        copy = loads(data, definitions)
        if type(copy) is type(error) and str(copy) == str(error):
            return data
    except Exception:
        pass
    return dumps(_WithoutInit(error), definitions, pickler_type)


class _WithoutInit:
    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        kind = type(self._error)
        builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        # An OSError's `args` leave out its file names.
        args = builtin.__reduce__(self._error)[1]  # type: ignore[call-arg]
        return _rebuild, (kind, builtin, args, vars(self._error))


def _rebuild(kind: type, builtin: Any, args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    error = builtin.__new__(kind, *args)
    builtin.__init__(error, *args)
    vars(error).update(state)
    return error
