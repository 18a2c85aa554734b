"""The start of every rank's script.

It imports neither alcoll nor mpi4py, since the order of the two is under test.
"""

import contextlib
import os
import re
import time
from pathlib import Path

rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("PMI_RANK") or 0)


@contextlib.contextmanager
def raises(kind, *texts):
    try:
        yield
    except kind as error:
        assert all(text in str(error) for text in texts), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def post(name):
    Path(name).touch()


def wait_for(*names):
    until(lambda: all(map(os.path.exists, names)))


def threads():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((task / "comm").read_text().strip())
    return names


def mapped(pattern):
    return set(re.findall(rf"{pattern}$", Path("/proc/self/maps").read_text(), re.MULTILINE))


def expect_no_finalize():
    """Tells the fixture of the files that MPICH removes only in MPI_Finalize."""
    Path(f"litter{rank}").write_text("\n".join(mapped(r"/dev/shm/mpich_\w+")))
