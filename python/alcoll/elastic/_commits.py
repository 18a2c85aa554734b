"""How the ranks agree on commits, and on the one to go on from.

A collective may end on some ranks and fail on others, so a commit has its copy between two:

1. All ranks arrive. A rank that is lost before this has not done its part, and nothing is saved.
2. Each rank overwrites its snapshot, and numbers it.
3. All ranks have saved. Only then does commit() return anywhere.

After a loss the survivors take the highest number. It is at least that of every commit that has
returned, and every rank had reached it. One collective would not do: a survivor on which it failed
could not tell a rank that never came from one that returned and then died.
"""

import enum
import functools
import operator
import time
from typing import Any

from alcoll import _native
from alcoll.elastic import _torch
from alcoll.elastic._nodes import Parts
from alcoll.elastic._sampler import Sampler
from alcoll.elastic._snapshot import Path, Snapshot, show

# The number of a snapshot that is not the job's state, such as a newcomer's own.
INVALID = -1


class _News(enum.IntEnum):
    """Bits that are set if they hold on any rank."""

    BUSY = 1
    NEWCOMERS = 2
    RETIRING = 4
    STAYING = 8


class WorldChange(BaseException):
    """Takes all ranks from one commit back to `run`. It gets past `except Exception`."""

    def __init__(self, retires: bool) -> None:
        super().__init__("ranks are joining or leaving. Let this reach alcoll.elastic.run.")
        self.retires = retires


class Agreement:
    """The collectives round a commit, whatever it saves."""

    def __init__(self) -> None:
        self.number = INVALID
        self.is_running = False
        # Those that hold what is saved.
        self.devices: set[Any] = set()

    @staticmethod
    def has_newcomers(news: list[int]) -> bool:
        """`news` is what `arrive` reports under its label."""
        return any(each & _News.NEWCOMERS for each in news)

    def look_for_changes(self) -> None:
        """Collective. For ranks that wait at a commit."""
        if (change := self.arrive("waiting for ranks", {})[0]) is not None:
            raise WorldChange(retires=change)

    def meet(self, label: str) -> None:
        self.arrive(label, {})

    def arrive(self, label: str, notes: dict[str, int]) -> tuple[bool | None, dict[str, Any]]:
        """Gives whether this rank retires if the world is to change, and all ranks' notes."""
        are_waiting, retires = _native.elastic_news() if self.is_running else (False, False)
        ours = _News.NEWCOMERS * are_waiting | (_News.RETIRING if retires else _News.STAYING)
        pause = 0.00002
        while True:
            # A device may be stuck on a lost rank, and then computes garbage. A wait for it would
            # hide the loss, which this call shows.
            is_busy = _torch.is_busy(self.devices)
            reports = _native.allgather({label: ours | _News.BUSY * is_busy, **notes})
            if not all(type(each) is int for each in reports[label]):
                raise TypeError("a commit cannot be traced. Call it outside the compiled function.")
            news = functools.reduce(operator.or_, reports[label])
            if not news & _News.BUSY:
                break
            time.sleep(pause)
            pause = min(1.25 * pause, 0.001)
        # Newcomers come first, and the last ranks stay, so that someone is left with the state.
        if news & _News.NEWCOMERS:
            return False, reports
        return retires if news & _News.RETIRING and news & _News.STAYING else None, reports


class Commits(Agreement):
    def __init__(self, things: Parts) -> None:
        super().__init__()
        self._things = things
        self._snapshot: Snapshot | None = None
        # Set under `run`: the things that a newcomer has too, since they were there at the start.
        self._fixed: dict[Path, str] | None = None
        self._samplers: dict[Path, Sampler] = {}
        self._save(INVALID if _native.is_newcomer() else 0)

    def start(self) -> None:
        # A process that was admitted with an earlier State is a member like any other.
        self._save(self.number if _native.is_newcomer() else max(self.number, 0))
        self._fixed, self.is_running = self._whole().fixed, True

    def stop(self) -> None:
        self._fixed, self.is_running = None, False

    def commit(self) -> None:
        samplers = {(name,): x for name, x in self._things.items() if isinstance(x, Sampler)}
        samplers = self._samplers | samplers
        progress = {show(path): sampler._progress() for path, sampler in samplers.items()}
        change, reports = self.arrive("commit", progress)
        for path, sampler in samplers.items():
            sampler._settle(reports[show(path)])
        self._save(self.number + 1)
        _native.barrier()
        if change is not None:
            raise WorldChange(retires=change)

    def save(self) -> None:
        """Replaces this rank's snapshot by the present values."""
        self._save(self.number)

    def _save(self, number: int) -> None:
        snapshot = Snapshot(self._things)
        if self._fixed is not None:
            _refuse_late(snapshot.fixed, self._fixed)
        snapshot.allocate(self._snapshot)
        try:
            self._overwrite(snapshot, number)
        except BaseException:
            # After Ctrl-C the older copy is spoiled, but the things are still as they should be.
            self._overwrite(snapshot, number)
            raise

    def _overwrite(self, snapshot: Snapshot, number: int) -> None:
        self.number, self._snapshot = INVALID, None
        snapshot.fill()
        self._keep(snapshot, number)

    def _keep(self, snapshot: Snapshot, number: int) -> None:
        self._snapshot, self.number = snapshot, number
        self.devices, self._samplers = snapshot.devices, snapshot.find(Sampler)

    def _whole(self) -> Snapshot:
        if self._snapshot is None:
            raise _native.Error("this rank's last commit failed half-way, so it has no whole copy")
        return self._snapshot

    def restore(self) -> None:
        self._whole().restore(self._things)

    def spread(self) -> None:
        """Collective. Restores on all ranks the latest snapshot, from the lowest rank that has it.

        A rank keeps its own until all of the root's has come, in case the root is lost meanwhile.
        """
        rank, size = _native.rank(), _native.size()
        best = _native.allreduce({"sync": self.number * size + size - 1 - rank}, "max")["sync"]
        number, root = best // size, size - 1 - best % size
        if number == INVALID:
            raise state_is_lost()
        if rank == root:
            snapshot = self._whole()
            snapshot.send()
        else:
            snapshot = Snapshot.receive(root, self._things, self.devices)
        # On a device, the broadcast may yet fail.
        self.devices = snapshot.devices
        self.meet("sync")
        # This outranks the snapshots of ranks on which the sync fails.
        self._keep(snapshot, number + 1)
        self.restore()
        _native.barrier()


def state_is_lost() -> Exception:
    return _native.Error(
        "all ranks that had the training state were lost before a newcomer got it. Start the job "
        "again from a checkpoint."
    )


def _refuse_late(fixed: dict[Path, str], first: dict[Path, str]) -> None:
    for path, name in fixed.items():
        if first.get(path) != name:
            raise TypeError(
                f"cannot keep {show(path)}: a newcomer would have no {name} there to take its "
                "values. Put it in the State before the function under alcoll.elastic.run is "
                "called, or keep a copy of its state_dict() instead."
            )
