"""Finds a store of torch's that the ranks share. It then has MASTER_PORT, so rank 0 listens at
another port, and tells the others of that and of a secret through the store."""

import contextlib
import datetime
import os
import sys
from collections.abc import Iterator
from typing import Any

from alcoll._c10d.store import StoreExchange, own_host
from alcoll._native import BackendError, Error

_lent: list[StoreExchange] = []


@contextlib.contextmanager
def lending(exchange: StoreExchange) -> Iterator[None]:
    """For a start-up whose caller has a store at hand."""
    _lent.append(exchange)
    try:
        yield
    finally:
        _lent.pop()


def store_host(size: int) -> str | None:
    """This host as the others reach it, or None if there is no store."""
    if _lent:
        return _lent[-1].host()
    if _agent_has_a_store():
        return os.environ.get("MASTER_ADDR", "")
    store = _default_store(size)
    return None if store is None else own_host(store)


def share(note: str | None, rank: int, size: int, timeout: float) -> str:
    """Rank 0's note."""
    if _lent:
        return _lent[-1].share(note)
    try:
        store = _agent_store() if _agent_has_a_store() else _default_store(size)
        return StoreExchange(store, rank, size, timeout, "at start-up").share(note)
    except (ImportError, RuntimeError, ValueError) as error:
        if isinstance(error, Error):
            raise
        reason = str(error).partition("\n")[0]
        raise BackendError(
            f"cannot use torch's store: {reason}. Check MASTER_ADDR and MASTER_PORT, and that the "
            "ranks' Python has torch."
        ) from None


def _agent_has_a_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _agent_store() -> Any:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    host, port = os.environ.get("MASTER_ADDR", ""), int(os.environ.get("MASTER_PORT", ""))
    limit = datetime.timedelta(seconds=15)
    return TCPStore(host.strip("[] "), port, is_master=False, timeout=limit)


def _default_store(size: int) -> Any:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() == size:
        return dist.distributed_c10d._get_default_store()
    return None
