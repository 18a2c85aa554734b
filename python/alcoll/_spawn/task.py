"""A function and its arguments: how the caller packs them, and how a rank runs them."""

import contextlib
import io
import linecache
import operator
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from alcoll._native import Error, shutdown
from alcoll._spawn import pickling
from alcoll._spawn.outcome import Blame, Outcome, describe

# Whether this process is a rank that is importing the modules of its task.
_is_loading = False


def check_size(n: Any, most: int | None = None) -> int:
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"n, the number of ranks, must be an int, not {type(n).__name__}")
    size = operator.index(n)
    if size < 1 or size > (most or size):
        allowed = f"from 1 to {most}" if most else "at least 1"
        raise ValueError(f"n, the number of ranks, must be {allowed}, not {size}")
    return size


def pack(
    fn: Callable[..., Any], args: Sequence[Any], file: Any, pickler_type: pickling.PicklerType
) -> list[pickling.Definition]:
    """Writes the task to `file`. Returns what the ranks' results may refer to."""
    if _is_loading:
        # Each generation of ranks would start another.
        raise Error(
            "the module of the function starts a job when it is imported, and each rank imports "
            'it. Move that call into a function, or under `if __name__ == "__main__":`.'
        )
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}. Pass f, not f().")
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args must be a tuple or a list, not {type(args).__name__}. Pass one as args=(x,)."
        )
    pickler = pickler_type(file)
    met = pickling.recording(pickler)
    try:
        pickler.dump((fn, args))
        definitions = list(met)
        # The pickler remembers them, so the ranks get the very objects that the task has.
        pickler.dump((definitions, _sources(definitions)))
    except (MemoryError, OSError):
        raise
    except Exception as error:
        raise TypeError(
            f"fn or args cannot be pickled: {describe(error)}. That includes the variables that "
            "fn uses. Make such an object inside fn."
        ) from error
    finally:
        del pickler.reducer_override
    return definitions


def _sources(definitions: Sequence[pickling.Definition]) -> dict[str, Any]:
    """The text of notebook cells, which no file holds. Tracebacks and `inspect` need it."""
    names = {it.__code__.co_filename for it in definitions if isinstance(it, FunctionType)}
    entries = {name: linecache.cache.get(name, ()) for name in names}
    return {name: entry for name, entry in entries.items() if len(entry) == 4 and entry[1] is None}


def run(rank: int, file: Any, pickler_type: pickling.PicklerType, *, leaves: bool) -> Outcome:
    """Runs the task in `file`. `leaves` is for a process that will run no exit handlers."""
    try:
        fn, args, definitions = _load(file)
    except BaseException as error:
        what = (
            f"cannot load fn or args: {describe(error)}\nRanks import the modules that these "
            "come from, so each must be a file on their sys.path."
        )
        return Outcome.of_failure(rank, what, error)
    process = os.getpid()
    try:
        result = fn(*args)
        if leaves:
            shutdown()
    except BaseException as error:
        # A child that `fn` has forked does not speak for the rank.
        if os.getpid() != process:
            raise
        if leaves:
            # While the exception is being handled, it waits for no call in flight.
            with contextlib.suppress(Error):
                shutdown()
        return _raised(rank, error, definitions, pickler_type)
    if os.getpid() != process:
        sys.exit()
    try:
        return Outcome(rank, Blame.NONE, pickling.dumps(result, definitions, pickler_type))
    except Exception as error:
        what = (
            f"returned a result that cannot be pickled: {describe(error)}. Return plain data, "
            "such as numbers and arrays."
        )
        return Outcome.of_failure(rank, what, error)


def _load(file: io.BytesIO) -> tuple[Callable[..., Any], Sequence[Any], list[pickling.Definition]]:
    global _is_loading
    _is_loading = True
    try:
        unpickler = pickle.Unpickler(file)
        fn, args = unpickler.load()
        definitions, sources = unpickler.load()
    finally:
        _is_loading = False
    linecache.cache.update(sources)
    # Plain pickle, as in `allgather_object` and `torch.save`, looks for them there.
    for it in definitions:
        if it.__module__ == "__main__" and it.__qualname__.isidentifier():
            vars(sys.modules["__main__"]).setdefault(it.__qualname__, it)
    return fn, args, definitions


def _raised(
    rank: int,
    error: BaseException,
    definitions: Sequence[pickling.Definition],
    pickler_type: pickling.PicklerType,
) -> Outcome:
    # The first frame is `run`.
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
    if isinstance(error, SystemExit):
        # Raised in the caller, it would end that without a word.
        code = "" if error.code is None else repr(error.code)
        return Outcome.of_failure(rank, f"called sys.exit({code}) instead of returning", error)
    outcome = Outcome.of_failure(rank, f"raised {describe(error)}", error)
    try:
        return outcome._replace(pickled=pickling.dumps_exception(error, definitions, pickler_type))
    except Exception as reason:
        summary = f"{outcome.summary}\nThat exception cannot be pickled: {describe(reason)}"
        return outcome._replace(summary=summary)
