"""Runs a function on ranks: on this host by `spawn`, and in a cluster by `alcoll.ray`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

_T = TypeVar("_T")


def spawn(fn: Callable[..., _T], n: int, args: Sequence[Any] = ()) -> list[_T]:
    """Run `fn(*args)` on `n` new ranks on this host, and return their results in rank order.

    `fn` may be a closure or a lambda. If ranks fail, the exception of the one at fault is raised
    here, with its traceback as the cause. No process outlives the call.
    """
    # `import alcoll` must not pay for cloudpickle and subprocess.
    from alcoll._spawn import local

    return local.run(fn, n, args)
