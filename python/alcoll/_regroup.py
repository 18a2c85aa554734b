"""`regroup`, and what it does to the frameworks, which have the old world in their traces."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from alcoll import _native
from alcoll._imports import after_import

_actions: list[Callable[[], object]] = []
# How many functions under `alcoll.elastic.run` are running.
_runs = 0
_lock = threading.Lock()
# The last world for which the frameworks were renewed.
_renewed: weakref.ref[_native.Communicator] | None = None


def regroup(timeout: float | None = None) -> _native.Change:
    """Go on with the ranks that are left, in their old order. All of them call it.

    Older communicators stay failed, and compiled functions are traced again at their next call.
    `timeout` is how many seconds a rank that is alive may take to come, in place of the job's
    timeout. A rank that cannot go on gets `RegroupError`.
    """
    return _follow(_native.regroup(timeout))


def admit() -> _native.Change:
    """`regroup`, which also takes in the newcomers. On one of those, waits to be taken in."""
    return _follow(_native.admit())


def after_each(action: Callable[[], object]) -> None:
    """Has every regroup call `action`, which must make no collective call."""
    _actions.append(action)


def _follow(change: _native.Change) -> _native.Change:
    """Several threads may return from one regroup, and the first may be training again."""
    global _renewed
    with _lock:
        if _renewed is None or _renewed() is not _native.world():
            _renew()
            _renewed = weakref.ref(_native.world())
    return change


def _renew() -> None:
    for action in _actions:
        action()
    # Any function may have used rank() or size() while it was traced, even one that makes no call.
    if dynamo := sys.modules.get("torch._dynamo"):
        # A full reset would break programs that were exported earlier.
        getattr(dynamo, "reset_code_caches", dynamo.reset)()
    if jax := sys.modules.get("jax"):
        jax.clear_caches()
    if caches := sys.modules.get("tensorflow.core.function.polymorphism.function_cache"):
        _expire_traces(caches.FunctionCache)


@functools.cache
def _expire_traces(cache_type: Any) -> None:
    """Nothing lists the tf.functions, so each empties its own cache when it is next called."""
    lookup = cache_type.lookup

    @functools.wraps(lookup)
    def lookup_in_this_world(cache: Any, *arguments: Any, **keywords: Any) -> Any:
        # A cache has no room for attributes, but its table has.
        marks = vars(cache._primary)
        if marks.get("_alcoll_epoch") != (epoch := _native.epoch()):
            cache.clear()
            marks["_alcoll_epoch"] = epoch
        return lookup(cache, *arguments, **keywords)

    # If TensorFlow has changed, graphs that make calls still notice, and raise.
    if hasattr(getattr(cache_type(), "_primary", None), "__dict__"):
        cache_type.lookup = lookup_in_this_world


@contextlib.contextmanager
def expected() -> Iterator[None]:
    """Says that the program will outlive a rank that is lost meanwhile."""
    global _runs
    _runs += 1
    try:
        yield
    finally:
        _runs -= 1


def _meeting_in_world(handler: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(handler)
    def meet(url: str, **options: Any) -> Any:
        if _is_for_alcoll() and (_runs or _native.epoch() or _native.is_newcomer()):
            from alcoll._c10d.rendezvous import through_world

            if met := through_world(url):
                return iter([met])
        return handler(url, **options)

    return meet


def _is_for_alcoll() -> bool:
    """torch tells a rendezvous nothing of the backend, which its caller has in a variable."""
    frame = sys._getframe(2)
    while str(frame.f_globals.get("__name__")).startswith("torch.") and frame.f_back:
        if frame.f_code.co_name == "init_process_group":
            return "alcoll" in str(frame.f_locals.get("backend")).lower()
        frame = frame.f_back
    return False


def _hook_rendezvous() -> None:
    """The launcher's variables, by which torch's ranks meet, describe only the first world."""
    handlers = getattr(sys.modules["torch.distributed.rendezvous"], "_rendezvous_handlers", {})
    for scheme in handlers.keys() & {"env", "tcp", "file"}:
        handlers[scheme] = _meeting_in_world(handlers[scheme])


def install() -> None:
    after_import("torch.distributed.rendezvous", _hook_rendezvous)
