"""The driver's side of `alcoll.ray.run`: a placement group, and an actor for each rank."""

import contextlib
import io
import math
import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
import ray.cloudpickle
from ray.exceptions import RayError
from ray.util import placement_group, remove_placement_group
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from alcoll._cli import forwarding
from alcoll._native import BackendError
from alcoll._spawn import task
from alcoll._spawn.outcome import Blame, Outcome, describe, results
from alcoll._spawn.ray_rank import Caller, Place, Rank

_ACTOR: Any = ray.remote(Rank)
_PLACEMENT_SECONDS = 60
# After a failure, for the other ranks to handle their `PeerError`, as under `alcoll run`.
_FAILURE_GRACE = 2
# The same while no rank is at fault, since Ray may be slow to tell of a death.
_CAUSE_GRACE = 10
# The driver's settings that ranks get. The rest describe the driver's own host or job.
_FORWARDED = ("BACKEND", "CHECK", "LINK_TIMEOUT", "LOG", "PORTS", "TIMEOUT", "TRACE", "WARN_AFTER")


def run(
    fn: Callable[..., Any],
    n: int,
    args: Sequence[Any],
    use_gpu: bool,
    num_cpus: float,
    placement_timeout: float | None,
) -> list[Any]:
    size = task.check_size(n)
    if not 0 < num_cpus < math.inf:
        raise ValueError(f"num_cpus must be a positive number, not {num_cpus}")
    if placement_timeout is not None and not placement_timeout > 0:
        raise ValueError(
            f"placement_timeout must be a positive number of seconds, not {placement_timeout}"
        )
    file = io.BytesIO()
    definitions = task.pack(fn, args, file, ray.cloudpickle.Pickler)
    if not ray.is_initialized():
        ray.init()
    bundle = {"CPU": num_cpus} | ({"GPU": 1} if use_gpu else {})
    with contextlib.ExitStack() as stack:
        group = stack.enter_context(_placed(bundle, size, placement_timeout))
        actors = [stack.enter_context(start_actor(_ACTOR, group, bundle, it)) for it in range(size)]
        packed = ray.put(file.getvalue())
        file.close()
        caller = Caller.here()
        calls = [actor.run.remote(env, caller, packed) for actor, env in assign(actors)]
        outcomes = _collect(calls)
    return results(outcomes, definitions)


def _placed(
    bundle: dict[str, float], size: int, timeout: float | None
) -> contextlib.AbstractContextManager[PlacementGroup]:
    request = f"{size} rank{'s' * (size > 1)} with {amounts(bundle)} each"
    if timeout is None and (room := _room(bundle)) < size:
        raise BackendError(
            f"Ray's nodes have room for {room} of {request}. Ask for less, or add nodes. To wait "
            "for an autoscaler, pass placement_timeout."
        )
    seconds = timeout or _PLACEMENT_SECONDS

    def too_late(left: str) -> Exception:
        return BackendError(
            f"Ray did not place {request} within {seconds:g} s; {left} are free. See "
            "`ray status` for what holds the rest, or raise placement_timeout."
        )

    return reserve([dict(bundle) for _ in range(size)], "PACK", seconds, too_late)


def amounts(bundle: dict[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in bundle.items())


@contextlib.contextmanager
def reserve(
    bundles: list[dict[str, float]],
    strategy: str,
    seconds: float,
    too_late: Callable[[str], Exception],
) -> Iterator[PlacementGroup]:
    """`too_late` makes the error, given what is free."""
    group = placement_group(bundles, strategy=strategy)
    try:
        deadline = time.monotonic() + seconds
        # In steps, since this wait does not see Ctrl-C.
        while not group.wait(1):
            if time.monotonic() > deadline:
                free = ray.available_resources()
                raise too_late(amounts({name: free.get(name, 0) for name in bundles[0]}))
        yield group
    finally:
        remove_placement_group(group)


def _room(bundle: dict[str, float]) -> int:
    """How many bundles the live nodes would hold if they were idle."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    # Ray counts in units of 0.0001, so 1 CPU holds ten of 0.1.
    return sum(
        min(int(node.get(name, 0) / amount + 1e-6) for name, amount in bundle.items())
        for node in nodes
    )


@contextlib.contextmanager
def start_actor(
    kind: Any, group: PlacementGroup, bundle: dict[str, float], index: int
) -> Iterator[Any]:
    """`index` is that of the group's bundle, or -1 for any."""
    actor = kind.options(
        num_cpus=bundle["CPU"],
        num_gpus=bundle.get("GPU", 0),
        max_restarts=0,
        scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
    ).remote()
    try:
        yield actor
    finally:
        ray.kill(actor)


def assign(actors: list[Any]) -> list[tuple[Any, dict[str, str]]]:
    """The actors in rank order, each with its variables. A node's ranks are consecutive."""
    try:
        places: list[Place] = ray.get([actor.place.remote() for actor in actors])
    except RayError as error:
        raise BackendError(
            f"Ray could not start the ranks. Is alcoll installed on every node?\n{error}"
        ) from None
    nodes: dict[str, list[tuple[Any, Place]]] = {}
    here = ray.get_runtime_context().get_node_id()
    for actor, place in sorted(
        zip(actors, places, strict=True), key=lambda it: _order(it[1], here)
    ):
        nodes.setdefault(place.node, []).append((actor, place))
    first, place = next(iter(nodes.values()))[0]
    names = (f"ALCOLL_{name}" for name in _FORWARDED)
    # These travel as arguments: Ray would put a runtime environment's on a command line.
    shared = {name: os.environ[name] for name in names if name in os.environ} | {
        "ALCOLL_SECRET": secrets.token_hex(32),
        # As `alcoll run` names a job, so that the ids of the nodes' own schedulers do not count.
        "ALCOLL_RUN_ID" if len(nodes) > 1 else "ALCOLL_JOB_ID": secrets.token_hex(16),
        "WORLD_SIZE": str(len(actors)),
        "MASTER_ADDR": place.address if len(nodes) > 1 else "127.0.0.1",
    }
    shared["MASTER_PORT"] = str(ray.get(first.reserve_port.remote(forwarding.ports(shared))))
    ranks: list[tuple[Any, dict[str, str]]] = []
    for members in nodes.values():
        local = {"LOCAL_WORLD_SIZE": str(len(members))}
        # Ray shows an actor only its own GPU, and NCCL needs to see the neighbours'.
        if gpus := [gpu for _, place in members for gpu in place.gpus]:
            local["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        for local_rank, (actor, _) in enumerate(members):
            own = {"RANK": str(len(ranks)), "LOCAL_RANK": str(local_rank)}
            ranks.append((actor, shared | local | own))
    return ranks


def _order(place: Place, here: str) -> tuple[object, ...]:
    """The driver's node comes first, so that it has the files that rank 0 writes."""
    return place.node != here, place.address, place.node, [(len(it), it) for it in place.gpus]


def _collect(calls: list[Any]) -> list[Outcome]:
    """Waits for all ranks, or after a failure for a moment."""
    pending = {call: rank for rank, call in enumerate(calls)}
    outcomes: list[Outcome] = []
    deadline = math.inf
    while pending and (left := deadline - time.monotonic()) > 0:
        for call in ray.wait(list(pending), timeout=min(left, 60))[0]:
            outcome = _outcome(pending.pop(call), call)
            outcomes.append(outcome)
            if outcome.blame != Blame.NONE:
                grace = _CAUSE_GRACE if outcome.blame == Blame.LOST_A_PEER else _FAILURE_GRACE
                deadline = min(deadline, time.monotonic() + grace)
    return outcomes


def _outcome(rank: int, call: Any) -> Outcome:
    try:
        outcome: Outcome = ray.get(call)
    except RayError as error:
        summary = f"rank {rank} died before it returned. Ray says: {describe(error)}"
        return Outcome(rank, Blame.DIED, summary=summary)
    return outcome
