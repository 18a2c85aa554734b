"""Runs a function on ranks that are actors of a Ray cluster."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

__all__ = ["run"]

_T = TypeVar("_T")


def _require_ray() -> None:
    try:
        import ray  # noqa: F401
    except ModuleNotFoundError as error:
        if error.name != "ray":
            raise
        raise ModuleNotFoundError(
            "alcoll.ray needs Ray. Install it on every node: pip install 'alcoll[ray]'", name="ray"
        ) from None


def run(
    fn: Callable[..., _T],
    n: int,
    args: Sequence[Any] = (),
    use_gpu: bool = False,
    *,
    num_cpus: float = 1,
    placement_timeout: float | None = None,
) -> list[_T]:
    """Run `fn(*args)` on `n` new actors, and return their results in rank order.

    Each rank reserves `num_cpus` CPUs, and with `use_gpu` a GPU, whose index is `local_rank()`.
    A request that the cluster's nodes are too small for fails at once, and one that finds them
    busy after 60 s. With `placement_timeout`, both wait that many seconds, as autoscaling needs.

    If ranks fail, the exception of the one at fault is raised here, with its traceback as the
    cause. The actors and their placement group are always removed.
    """
    _require_ray()
    from alcoll._spawn import ray_job

    return ray_job.run(fn, n, args, use_gpu, num_cpus, placement_timeout)
