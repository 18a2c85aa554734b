"""The backends under test. A new entry here puts a backend through the whole suite."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from harness.seccomp import deny_direct_reads


def alcoll_run(size):
    return [sys.executable, "-m", "alcoll", "run", "-n", str(size)]


@dataclass(frozen=True)
class Backend:
    env: dict[str, str]
    # The words before a rank's command, for a number of ranks.
    launcher: Callable[[int], list[str]] = alcoll_run
    # Runs in each rank before `alcoll.init()`.
    prepare: Callable[[], None] = lambda: None
    # What start-up must log, to show that the ranks run what the entry stands for.
    logs: str = ""
    # A variant that differs only in how bulk data moves runs only those tests, at these sizes.
    bulk_only: tuple[int, ...] | None = None

    def runs(self, size, bulk):
        return self.bulk_only is None or (bulk and size in self.bulk_only)


BACKENDS = {
    "shm": Backend({"ALCOLL_BACKEND": "shm"}),
    "shm-denied": Backend(
        {"ALCOLL_BACKEND": "shm"},
        prepare=deny_direct_reads,
        logs="direct reads are denied",
        bulk_only=(2, 3, 7),
    ),
}
