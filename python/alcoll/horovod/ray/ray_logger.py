"""Lets rank 0 pass values to the `callbacks` of `RayExecutor.run` and `execute`."""

import warnings
from typing import Any

_queue: Any = None


def configure(queue: Any) -> None:
    global _queue
    _queue = queue


def log(info_dict: dict[Any, Any]) -> None:
    """Have each callback called with `info_dict`, in the driver."""
    if _queue is None:
        warnings.warn("ray_logger.log has no callbacks to reach from this rank", stacklevel=2)
    else:
        _queue.put(info_dict)
