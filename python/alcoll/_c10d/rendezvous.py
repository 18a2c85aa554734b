"""Gives torch a new store, and the world's ranks, for a default group that follows a regroup.

The old store may have gone with its rank 0. Ranks wait for each other only in alcoll's calls here,
so that another loss raises at once.
"""

import contextlib
import os
import socket
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist

from alcoll import _native
from alcoll._c10d import joining
from alcoll._c10d.store import host_towards
from alcoll._cli import forwarding

_CONNECT_SECONDS = 5


def through_world(url: str) -> tuple[Any, int, int] | None:
    """The store, rank and size. None for a group of other ranks, which has a place to meet."""
    if _native.is_newcomer():
        raise _native.Error(
            "this process is a newcomer that the job has not admitted yet. Move "
            "init_process_group into the function under alcoll.elastic.run."
        )
    parts, rank, size = urlparse(url), _native.rank(), _native.size()
    query = {name: values[0] for name, values in parse_qs(parts.query).items()}
    asked = int(query.get("rank", rank)), int(query.get("world_size", size))
    if asked == (rank, size):
        joining.keep_world()
        return _store(rank, size), rank, size
    if parts.scheme == "env" and asked[1] != 1:
        raise ValueError(
            "init_process_group got rank {} of {}, but this is now rank {} of {}. Leave rank and "
            "world_size out, or pass alcoll.rank() and alcoll.size().".format(*asked, rank, size)
        )
    return None


def _store(rank: int, size: int) -> Any:
    store, address = _serve(_native.local_size() == size) if rank == 0 else (None, None)
    hosts, port = _native.broadcast_object(address)
    if rank:
        store = _connect(hosts, port)
    (culprit,) = _native.allreduce({"torch's store": rank if store is None else 0}, "max").values()
    if culprit:
        raise _native.BackendError(
            f"rank {culprit} cannot reach torch's new store at port {port} of "
            f"{' or '.join(hosts)}. Make a store yourself, and pass it to init_process_group."
        )
    return store


def _listen(is_one_host: bool) -> socket.socket:
    has_ipv6 = not is_one_host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    first, last = (None if is_one_host else forwarding.ports(os.environ)) or (0, 0)
    for port in range(first, last + 1):
        with contextlib.suppress(OSError):
            address = "127.0.0.1" if is_one_host else "", port
            return socket.create_server(
                address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=has_ipv6
            )
    raise _native.BackendError(
        "rank 0 has no free port for torch's new store. Widen ALCOLL_PORTS, or raise ulimit -n."
    )


def _serve(is_one_host: bool) -> tuple[Any, tuple[list[str], int]]:
    listener = _listen(is_one_host)
    hosts, port = ["127.0.0.1"], listener.getsockname()[1]
    store = vars(dist)["TCPStore"](
        hosts[0], port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    if not is_one_host:
        # The way to the first rank 0's host shows the job's network, even if that host is gone.
        first = os.environ.get("MASTER_ADDR", "").strip("[] ")
        hosts = [*([host_towards(first)] if first else []), socket.gethostname()]
    return store, (hosts, port)


def _connect(hosts: list[str], port: int) -> Any:
    stores: Any = vars(dist)["TCPStore"]
    for host in hosts:
        with contextlib.suppress(OSError, RuntimeError):
            # torch would go on trying a port whose process is dead.
            socket.create_connection((host, port), _CONNECT_SECONDS).close()
            return stores(host, port, timeout=timedelta(seconds=_CONNECT_SECONDS))
    return None
