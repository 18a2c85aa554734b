"""Gives contenders on a GPU their turns, inside a rank, and reports to gpu.py."""

import json
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

import alcoll

_TURN = 0.05
# Few enough that no launch queue fills up, which would make the host wait for the device.
_MOST_CALLS = 32

Call = Callable[[], object]
# Costs by contender and round, of which less is better. The last contender is the rival.
Costs = dict[str, list[float]]


def compare(
    contenders: Mapping[str, Call],
    rounds: int,
    synchronize: Call,
    fewest: int,
    around: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> tuple[Costs, Costs]:
    """The slowest rank's seconds per call: until it returned, and until the device was done.

    All contenders make equally many calls in a turn, at least `fewest`, inside `around()`.
    """

    def turn(call: Call, calls: int) -> tuple[float, float]:
        synchronize()
        with around():
            alcoll.barrier()
            started = time.perf_counter()
            for _ in range(calls):
                call()
            returned = time.perf_counter()
        synchronize()
        done = time.perf_counter()
        host, total = alcoll.allreduce((returned - started, done - started), op="max")
        return host / calls, total / calls

    labels = list(contenders)
    slowest = max(turn(call, 2)[1] for call in contenders.values())
    calls = min(max(round(_TURN / slowest), fewest), _MOST_CALLS)
    host: Costs = {label: [] for label in labels}
    total: Costs = {label: [] for label in labels}
    for number in range(rounds):
        first = number % len(labels)
        for label in labels[first:] + labels[:first]:
            returned, done = turn(contenders[label], calls)
            host[label].append(returned)
            total[label].append(done)
    return host, total


class Row(NamedTuple):
    # One of gpu.py's.
    table: str
    name: str
    bytes: int
    costs: Costs


def hand_in(folder: str, rows: Iterable[Row], versions: list[str]) -> None:
    """After each row, so that a job that fails later still leaves what it has measured."""
    done = []
    for row in rows:
        done.append(row._asdict())
        if alcoll.rank() == 0:
            draft = Path(folder, "draft.json")
            draft.write_text(json.dumps({"rows": done, "versions": versions}))
            draft.replace(draft.with_name("rows.json"))
