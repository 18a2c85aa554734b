"""The actor that is one rank of a `RayExecutor`."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import ray

from alcoll._spawn.ray_rank import Rank
from alcoll.horovod.ray import ray_logger

_T = TypeVar("_T")


class BaseHorovodWorker(Rank):
    executable: Any = None

    def __init__(self, world_rank: int = 0, world_size: int = 1) -> None:
        """A `RayExecutor` numbers its workers later, when it knows their nodes."""
        own = {"HOSTNAME": self.node_id(), "RANK": world_rank, "SIZE": world_size}
        self.update_env_vars({f"HOROVOD_{name}": value for name, value in own.items()})

    def node_id(self) -> str:
        return self.place().node

    def hostname(self) -> str:
        return socket.gethostname()

    def get_gpu_ids(self) -> Sequence[int | str]:
        return ray.get_gpu_ids()  # type: ignore[no-any-return, unused-ignore]

    def update_env_vars(self, env_vars: Mapping[str, object]) -> None:
        os.environ.update({name: str(value) for name, value in env_vars.items()})

    def env_vars(self) -> dict[str, str]:
        return os.environ.copy()

    def start_executable(
        self,
        executable_cls: type | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Make the object that `execute` passes to its function."""
        if executable_cls is not None:
            self.executable = executable_cls(*executable_args or (), **executable_kwargs or {})

    def execute(self, func: Callable[[Any], _T]) -> _T:
        return func(self.executable)

    def set_queue(self, queue: Any) -> None:
        ray_logger.configure(queue)
