"""A wait that the search for deadlocks sees through."""

import threading


def wait_for_thread(condition: threading.Condition) -> None:
    """For a condition that only this process's Python threads notify.

    The caller counts as blocked meanwhile, since the census of threads knows this function's name.
    """
    condition.wait()
