"""`RayExecutor`: actors that keep their ranks and state from one call to the next."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import ray
from ray.util import get_current_placement_group
from ray.util.queue import Queue

from alcoll._cli.hosts import Layout
from alcoll._spawn import ray_job
from alcoll._spawn.ray_rank import Caller
from alcoll.horovod.ray import elastic
from alcoll.horovod.ray.worker import BaseHorovodWorker
from alcoll.horovod.runner import _rank

_T = TypeVar("_T")
_Callbacks = Sequence[Callable[[Any], object]] | None

_WORKER: Any = ray.remote(BaseHorovodWorker)
_CALLBACK_PERIOD = 0.1


@dataclasses.dataclass
class MiniSettings:
    """Only `nics` and `placement_group_timeout_s` have an effect."""

    nics: Collection[str] | None = None
    verbose: int = 1
    key: str | None = None
    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    timeout_s: float = 300
    placement_group_timeout_s: float = 100
    elastic: bool = False


class RayExecutor:
    """Runs functions on `num_workers` ranks, or on `num_workers_per_host` on `num_hosts` nodes."""

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: Collection[str] | None = None,
    ) -> MiniSettings:
        """No ssh is used, so the key in `ssh_str` is written nowhere."""
        return MiniSettings(
            nics=nics,
            ssh_identity_file=ssh_identity_file,
            timeout_s=timeout_s,
            placement_group_timeout_s=placement_group_timeout_s,
        )

    def __init__(
        self,
        settings: MiniSettings,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: int | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[int] | None = None,
        elastic_timeout: int = 600,
        override_discovery: bool = True,
    ) -> None:
        if max_workers and not (min_workers and min_workers > 0):
            raise ValueError("max_workers is for an elastic job, which needs min_workers from 1 up")
        if min_workers and num_workers:
            raise ValueError("pass either num_workers, or min_workers for an elastic job")
        if min_workers is not None:
            elastic.refuse("min_workers")
        if (num_workers is None) == (num_hosts is None):
            raise ValueError("pass either num_workers, or num_hosts and num_workers_per_host")
        if gpus_per_worker and not use_gpu:
            raise ValueError("gpus_per_worker needs use_gpu=True")
        counts = {
            "num_workers": num_workers,
            "num_hosts": num_hosts,
            "num_workers_per_host": num_workers_per_host,
            "gpus_per_worker": gpus_per_worker if use_gpu else None,
        }
        for name, count in counts.items():
            if count is not None and count < 1:
                raise ValueError(f"{name} must be at least 1, not {count}")
        self.settings = settings
        # The actors, in rank order.
        self.workers: list[Any] = []
        self._is_spread, self._may_borrow = num_hosts is not None, use_current_placement_group
        # How many bundles, and how many workers in each.
        self._shape = (num_hosts, num_workers_per_host) if num_hosts else (num_workers or 1, 1)
        self._each = {"CPU": cpus_per_worker} | ({"GPU": gpus_per_worker or 1} if use_gpu else {})
        self._held = contextlib.ExitStack()

    def start(
        self,
        executable_cls: type | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, object] | None = None,
    ) -> None:
        """Start the workers, and on each make an `executable_cls` for `execute`."""
        self.shutdown()
        if not ray.is_initialized():
            ray.init()
        with contextlib.ExitStack() as stack:
            ranks = ray_job.assign(self._start_actors(stack))
            workers = [worker for worker, _ in ranks]
            nodes = ray.get([worker.node_id.remote() for worker in workers])
            counts = {node: len(list(run)) for node, run in itertools.groupby(nodes)}
            layout = Layout(list(counts), list(enumerate(counts.values())), None)
            extra = {name: str(value) for name, value in (extra_env_vars or {}).items()}
            shared, caller = self._network_variables() | extra, Caller.here()
            ray.get(
                [
                    worker.prepare.remote(env | _rank.variables(layout, node, env) | shared, caller)
                    for (worker, env), node in zip(ranks, nodes, strict=True)
                ]
            )
            arguments = executable_cls, executable_args, executable_kwargs
            ray.get([worker.start_executable.remote(*arguments) for worker in workers])
            self.workers, self._held = workers, stack.pop_all()

    def _start_actors(self, stack: contextlib.ExitStack) -> list[Any]:
        bundles, per_bundle = self._shape
        group = get_current_placement_group() if self._may_borrow else None
        indices = [-1 if group else index for index in range(bundles) for _ in range(per_bundle)]
        if group is None:
            bundle = {name: amount * per_bundle for name, amount in self._each.items()}
            seconds = self.settings.placement_group_timeout_s

            def too_late(left: str) -> Exception:
                return TimeoutError(
                    f"Ray did not place {bundles} {'hosts' if self._is_spread else 'workers'} with "
                    f"{ray_job.amounts(bundle)} each within {seconds:g} s; {left} are free. Ask "
                    "for less, add nodes, or raise placement_group_timeout_s."
                )

            strategy = "STRICT_SPREAD" if self._is_spread else "PACK"
            copies = [dict(bundle) for _ in range(bundles)]
            group = stack.enter_context(ray_job.reserve(copies, strategy, seconds, too_late))
        actors = (ray_job.start_actor(_WORKER, group, self._each, index) for index in indices)
        return list(map(stack.enter_context, actors))

    def _network_variables(self) -> dict[str, str]:
        nics = self.settings.nics or ()
        # A set has no order that two runs would share.
        names = [nics] if isinstance(nics, str) else sorted(nics) if isinstance(nics, set) else nics
        variables = {
            "HOROVOD_GLOO_IFACE": next(iter(names), ""),
            "NCCL_SOCKET_IFNAME": ",".join(names),
        }
        return variables if names else {}

    def execute(self, fn: Callable[[Any], _T], callbacks: _Callbacks = None) -> list[_T]:
        """Call `fn` with each worker's executable, and return the results in rank order.

        Each callback is called here with every value that rank 0 gives to `ray_logger.log`.
        """
        if not callbacks:
            return ray.get(self._submit(fn))
        queue, chief = Queue(actor_options={"num_cpus": 0}), self._running()[0]
        try:
            chief.set_queue.remote(queue)
            calls = pending = self._submit(fn)
            while pending:
                ended, pending = ray.wait(pending, timeout=_CALLBACK_PERIOD)
                for value in queue.get_nowait_batch(queue.size()):
                    for callback in callbacks:
                        callback(value)
                # Peers may wait for ever for a rank that has raised.
                ray.get(ended)
            return ray.get(calls)
        finally:
            chief.set_queue.remote(None)
            queue.shutdown(force=True)

    def run(
        self,
        fn: Callable[..., _T],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: _Callbacks = None,
    ) -> list[_T]:
        """`execute` for `fn(*args, **kwargs)`."""
        return self.execute(_bound(fn, args, kwargs), callbacks)

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """`run` that returns at once, with an ObjectRef for each rank."""
        return self._submit(_bound(fn, args, kwargs))

    def execute_single(self, fn: Callable[[Any], _T]) -> _T:
        """`execute` on rank 0 alone."""
        result: _T = ray.get(self._running()[0].execute.remote(fn))
        return result

    def shutdown(self) -> None:
        """End the workers, and give back the placement group that was made for them."""
        self.workers = []
        self._held.close()

    def _running(self) -> list[Any]:
        if not self.workers:
            raise RuntimeError("this RayExecutor has no workers. Call its start() first.")
        return self.workers

    def _submit(self, fn: Callable[[Any], Any]) -> list[Any]:
        return [worker.execute.remote(fn) for worker in self._running()]


def _bound(
    fn: Callable[..., _T], args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None
) -> Callable[[Any], _T]:
    return lambda _: fn(*args or (), **kwargs or {})
