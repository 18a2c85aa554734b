"""The actor that is one rank of `alcoll.ray.run`."""

import contextlib
import io
import os
import socket
import sys
from typing import NamedTuple

import ray
import ray.cloudpickle

from alcoll._cli import forwarding
from alcoll._native import BackendError
from alcoll._spawn import task
from alcoll._spawn.outcome import Outcome


class Place(NamedTuple):
    node: str
    address: str
    gpus: list[str]


class Caller(NamedTuple):
    folder: str
    path: list[str]
    argv: list[str]

    @classmethod
    def here(cls) -> "Caller":
        return cls(os.getcwd(), list(map(os.path.abspath, sys.path)), sys.argv)


class Rank:
    def place(self) -> Place:
        node = ray.get_runtime_context().get_node_id()
        return Place(node, ray.util.get_node_ip_address(), list(map(str, ray.get_gpu_ids())))

    def reserve_port(self, allowed: tuple[int, int] | None) -> int:
        """A port for rank 0 to listen on, which no other job gets while this actor lives."""
        first, last = allowed or forwarding.ports(os.environ) or (0, 0)
        self._reservation = socket.socket()
        for port in range(first, last + 1):
            with contextlib.suppress(OSError):
                self._reservation.bind(("", port))
                # Only now, so that a listener may share the port but another reservation may not.
                self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                return int(self._reservation.getsockname()[1])
        raise BackendError(f"no port of ALCOLL_PORTS={first}-{last} is free for rank 0. Widen it.")

    def prepare(self, env: dict[str, str], caller: Caller) -> None:
        # srun often starts Ray's nodes. Its word on those is not one on these ranks.
        for name in os.environ.keys() - forwarding.outside_a_step(forwarding.inherited()).keys():
            del os.environ[name]
        os.environ.update(env)
        _imitate(caller)

    def run(self, env: dict[str, str], caller: Caller, packed: bytes) -> Outcome:
        self.prepare(env, caller)
        outcome = task.run(
            int(env["RANK"]), io.BytesIO(packed), ray.cloudpickle.Pickler, leaves=True
        )
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        return outcome


def _imitate(caller: Caller) -> None:
    """As far as this node has the driver's files."""
    sys.argv = caller.argv
    sys.path += [entry for entry in caller.path if entry not in sys.path and os.path.exists(entry)]
    # Ray has put its actors in the copy of a `working_dir`.
    if not ray.get_runtime_context().runtime_env.get("working_dir"):
        with contextlib.suppress(OSError):
            os.chdir(caller.folder)
