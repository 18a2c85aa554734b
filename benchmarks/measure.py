"""Gives a case's contenders their turns.

On a virtual machine, times change severalfold for seconds on end as the host moves its CPUs. So
the contenders at one size take short turns in a row, which makes a round's ratios meaningful, and
the rounds of one size are spread over the whole case.
"""

import statistics
import time
from dataclasses import dataclass, field
from typing import Any

from cases import Case, Contender
from jobs import START_LIMIT, TURN_LIMIT, JobError, Pool
from launchers import Team

from alcoll._cli.options import show_size
from alcoll._cli.timing import calls_for

TURN = 0.02

# A rival that has used this many seconds at one size is far behind, and sits out later rounds.
_ALLOWANCE = 4


@dataclass
class _Entry:
    """One contender at one size."""

    pool: Pool
    case: Case
    contender: Contender
    nbytes: int
    calls: int = 0
    spent: float = 0.0
    times: list[float] = field(default_factory=list)

    def prepare(self) -> None:
        # Allocation and imports fall in this request, so it gets longer than a turn.
        limit = START_LIMIT if self.case.tensors == "torch" else TURN_LIMIT
        if not all(self._ask("verify", limit=limit)):
            raise JobError(f"{self} gave a wrong result")
        self.calls = calls_for(TURN, self._time)

    def take_turn(self) -> None:
        started = time.monotonic()
        self.times.append(self._time(self.calls))
        self.spent += time.monotonic() - started
        # Follow a lasting change of speed, but not one stalled turn.
        self.calls = max(round(TURN / min(self.times[-2:])), 1)

    def _time(self, calls: int) -> float:
        return float(max(self._ask("time", calls)))

    def _ask(self, *request: Any, limit: float = TURN_LIMIT) -> list[Any]:
        task = (self.nbytes, self.case.collective, self.case.tensors, self.contender.variant)
        return self.pool.ask(self.contender.team, *request, *task, limit=limit)

    def __str__(self) -> str:
        return f"{self.contender.label} at {show_size(self.nbytes)} in '{self.case.title}'"


def compare(pool: Pool, case: Case, rounds: int) -> dict[int, dict[str, list[float]]]:
    """Seconds per call by size, contender and round. A rival that sat out has fewer rounds."""
    pool.start([contender.team for contender in case.contenders])
    table = {
        nbytes: [_Entry(pool, case, contender, nbytes) for contender in case.contenders]
        for nbytes in case.sizes
    }
    # Round -1 checks the results and sizes the turns.
    for number in range(-1, rounds):
        for entries in table.values():
            first = number % len(entries)
            for entry in entries[first:] + entries[:first]:
                rival = entry.contender is not case.subject
                try:
                    if number < 0:
                        entry.prepare()
                    elif not rival or entry.spent < _ALLOWANCE:
                        entry.take_turn()
                except TimeoutError:
                    if entry.contender.team.caller == "alcoll":
                        raise JobError(f"{entry} did not end its turn in time") from None
                    entry.spent = _ALLOWANCE
    pool.free_tensors()
    return {
        nbytes: {entry.contender.label: entry.times for entry in entries}
        for nbytes, entries in table.items()
    }


def overlap(pool: Pool, ranks: int, nbytes: int, rounds: int) -> dict[str, Any]:
    """How often a non-blocking allreduce ends on all ranks in a sleep of twice its duration."""
    trials = [pool.ask(Team("alcoll", ranks), "overlap", nbytes) for _ in range(rounds)]
    if not all(correct for trial in trials for _, _, correct in trial):
        raise JobError("a non-blocking allreduce gave a wrong result")
    return {
        "bytes": nbytes,
        "blocking_us": 1e6 * statistics.median(trial[0][0] for trial in trials),
        "trials": rounds,
        "done": sum(all(done for _, done, _ in trial) for trial in trials),
    }
