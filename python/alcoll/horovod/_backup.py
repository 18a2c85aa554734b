"""The copy that a part of an elastic state keeps of its things."""

from typing import Any

from alcoll import _native
from alcoll.elastic._snapshot import Snapshot

# All that have held a part of a state. A commit must not read one that is stuck on a lost rank.
devices: set[Any] = set()


class Backup:
    """Of things by their names, which are restored in place where that can be."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = _filled(snapshot)

    def save(self, snapshot: Snapshot) -> None:
        snapshot.allocate(self._snapshot)
        self._snapshot = snapshot
        devices.update(snapshot.devices)
        try:
            snapshot.fill()
        except KeyboardInterrupt:
            # The older copy is spoiled, and the program may yet restore for a last checkpoint.
            snapshot.fill()
            raise

    def restore(self) -> dict[str, Any]:
        things: dict[str, Any] = {}
        self._snapshot.restore(things)
        return things


def sync(things: dict[str, Any]) -> dict[str, Any]:
    """Collective. Gives the things with rank 0's present values, in place where that can be.

    No backup changes, or a loss between two parts would leave a mixture of two commits.
    """
    if _native.rank() == 0:
        snapshot = _filled(Snapshot(things))
        snapshot.send()
    else:
        snapshot = Snapshot.receive(0, things, devices)
    devices.update(snapshot.devices)
    synced: dict[str, Any] = {}
    snapshot.restore(synced)
    return synced


def _filled(snapshot: Snapshot) -> Snapshot:
    snapshot.allocate(None)
    snapshot.fill()
    devices.update(snapshot.devices)
    return snapshot
