"""Waits that the search for deadlocks sees through."""

import threading
from collections.abc import Callable
from typing import Any


def wait_for_thread(condition: threading.Condition) -> None:
    """For a condition that only this process's Python threads notify.

    The caller counts as blocked meanwhile, since the census of threads knows this function's name.
    """
    condition.wait()


def as_kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    """For Python that a graph runs as one of its calls, which come one at a time.

    While it is blocked, so is the thread that waits for the graph. The census knows this name too.
    """
    return function(*arguments)
