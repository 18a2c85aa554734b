"""Gives each of torch's groups a communicator.

The default group joins alcoll's world: the launcher's, or else one that the ranks describe to each
other through torch's store. Every group is then made by its members alone, because torch calls
a backend on no other rank.
"""

import contextlib
import os
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

import alcoll
from alcoll import _bootstrap
from alcoll._c10d.store import StoreExchange
from alcoll._native import BackendError, Communicator, Groups, identity

# These leave it open which processes belong together, and where they run.
_VAGUE_LAUNCHERS = ("no launcher", "RANK and WORLD_SIZE", "the arguments of init")

# The ranks in torch's order. It makes no call, so it outlasts the failure of any group.
_parent: Communicator | None = None
# The default group of another backend for which all ranks have joined.
_foreign: weakref.ref[Any] | None = None
# The world that was started with torch's ranks.
_adopted: Communicator | None = None
# How often each list of members has made a group.
_made: weakref.WeakKeyDictionary[Communicator, Counter[tuple[int, ...]]]
_made = weakref.WeakKeyDictionary()


def communicator(options: Any, name: str, timeout: float) -> tuple[Communicator, list[int]]:
    """The communicator of a new group, and its members' ranks in the default group."""
    global _parent
    rank, size, members = options.group_rank, options.group_size, options.global_ranks_in_group
    if not members:
        members = list(range(size))
        _parent = _join(options.store, rank, size, timeout)
    elif "alcoll" not in dist.get_backend_config() and not (
        _foreign and _foreign() is dist.group.WORLD
    ):
        _parent = _join_beside(options.store, size, timeout)
    return subgroup(members, name, timeout), members


def keep_world() -> None:
    """For a default group that takes its ranks from the world, whoever has started that."""
    global _adopted
    _adopted = None


def subgroup(members: Sequence[int], name: str, timeout: float) -> Communicator:
    assert _parent is not None
    return _among(_parent, members, name, timeout)


def _among(parent: Communicator, members: Sequence[int], name: str, timeout: float) -> Communicator:
    # torch's names will not do as keys: those of locally made groups can differ by rank.
    made = _made.setdefault(parent, Counter())
    made[tuple(members)] += 1
    return Groups.subgroup(parent, members, str(made[tuple(members)]), name, timeout)


def _join(store: Any, rank: int, size: int, timeout: float) -> Communicator:
    world = _world(store, rank, size, timeout)
    if size == 1:
        return _among(world, [world.rank()], "alone", timeout)
    return world.split(0, key=rank)


def _join_beside(store: Any, members: int, timeout: float) -> Communicator:
    """For a group of alcoll's under a default group of another backend."""
    global _foreign
    rank, size = dist.get_rank(), dist.get_world_size()
    if members == size:
        parent = _join(store, rank, size, timeout)
        _foreign = weakref.ref(dist.group.WORLD)
        return parent
    world = Groups.running()
    if world is None or world is _adopted or (world.rank(), world.size()) != (rank, size):
        raise BackendError(
            "a group of only some ranks cannot start alcoll, which needs all of them. First call "
            'new_group(backend="alcoll") on every rank, or init_process_group("alcoll").'
        )
    return world


def _world(store: Any, rank: int, size: int, timeout: float) -> Communicator:
    global _adopted
    world = Groups.running()
    # An earlier default group may have had other peers, and a world of one has none to lose.
    if world is not None and (world is _adopted or world.size() == 1 < size):
        alcoll.shutdown()
    elif world is not None:
        if size not in (1, world.size()):
            raise BackendError(
                f"init_process_group has {size} ranks, but alcoll is running with {world.size()}. "
                "Call alcoll.shutdown() first, or use new_group for a part of the job."
            )
        return world

    Groups.adopt(None)
    exchange = StoreExchange(store, rank, size, timeout)
    is_launched = _launched_size() == size and not _restarts_differ(exchange)
    if not is_launched:
        Groups.adopt(exchange.place())
    # torch's store has the port at which alcoll's ranks would meet.
    with _bootstrap.lending(exchange):
        alcoll.init(timeout=timeout)
    alcoll.init(timeout=Groups.default_timeout())
    _adopted = None if is_launched else alcoll.world()
    return alcoll.world()


def _restarts_differ(exchange: StoreExchange) -> bool:
    """On one host, torchrun's ranks find each other by a name that holds their restart count."""
    place = identity()
    if place["launcher"] != "torchrun" or place["local_size"] != place["size"]:
        return False
    return not exchange.is_same_everywhere(
        "restarts", os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    )


def _launched_size() -> int | None:
    # With torch's rank and size at hand, incomplete variables do no harm.
    with contextlib.suppress(BackendError):
        place = identity()
        if place["launcher"] not in _VAGUE_LAUNCHERS:
            return int(place["size"])
    return None
