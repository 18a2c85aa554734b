"""Cuts the tests into batches, which pytest-xdist's workers take in order, one at a time."""

import os
from collections import defaultdict
from pathlib import Path

TESTS = Path(__file__).parents[1]

# Batches run in the order of the first of these that they start with, and the rest after them.
ORDER = (
    # These bound how long an error takes, and mostly wait. So they run beside each other and the
    # compilers, which have a low priority, and not beside ranks that spin.
    "launch",
    "faults/test_timeouts",
    "faults/",
    "regroup/",
    "soak/",
    "oneccl/",
    "cluster/",
    "mpi/",
    "device/",
    # The longest, so that no worker is left to finish alone.
    "conformance/test_huge",
    "build/test_wheel",
    "training/",
    "tools/",
    "pool/",
)


def pool_of(item):
    """The backend, size and scope of the test's pool, if it has one."""
    return getattr(getattr(item, "callspec", None), "params", {}).get("pool")


def batch_of(item):
    """Tests that share ranks are in one batch. So are a file's others, which share fixtures."""
    file = Path(os.path.relpath(item.path, TESTS)).with_suffix("")
    # A launcher warns of the orphans of any job on the host, and these tests read its warnings.
    if file.parts[0] == "launch" or item.get_closest_marker("orphans"):
        return "launch"
    if pool := pool_of(item):
        backend, size, scope = pool
        if file.parts[0] == "training":
            return str(file.parent)
        if scope == "session":
            return f"pool/{backend}-{size}"
    return str(file)


def batches(items):
    found = defaultdict(list)
    for item in sorted(items, key=lambda item: item.path.parent.name == "conformance"):
        found[batch_of(item)].append(item)
    return dict(sorted(found.items(), key=lambda entry: _place(entry[0])))


def _place(name):
    starts = (index for index, start in enumerate(ORDER) if name.startswith(start))
    return next(starts, len(ORDER))
