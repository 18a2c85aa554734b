"""A release of torch between the oldest and the newest. `make torch-releases` runs them all."""

import os
from importlib.metadata import files
from importlib.util import find_spec
from pathlib import Path

import pytest
from harness.pool import environment
from harness.toolchains import ENVS, need
from launch.processes import Jobs, jobs  # noqa: F401

# Its ProcessGroup cannot be subclassed as those of 2.6 and 2.16 can.
RELEASE = "2.11"


def lend_alcoll(folder: Path) -> Path:
    """A folder with the alcoll under test and its entry points, and without the torch beside it."""
    folder.mkdir()
    [entry_points] = [file for file in files("alcoll") if file.name == "entry_points.txt"]
    for file in (
        entry_points.locate(),
        *(find_spec(n).origin for n in ("alcoll", "_alcoll_torch")),
    ):
        package = Path(file).parent
        (folder / package.name).symlink_to(package)
    return folder


@pytest.mark.slow
def test_a_middle_release(jobs: Jobs) -> None:  # noqa: F811
    need(f"torch-{RELEASE}")
    env = environment()
    env["PYTHONPATH"] += f"{os.pathsep}{lend_alcoll(jobs.folder / 'packages')}"
    python = ENVS / f"torch-{RELEASE}/bin/python"
    job = jobs.popen([python, "-m", "training.c10d.scripts", "essentials", RELEASE], env, text=True)
    result = jobs.finish(job, timeout=200)
    assert result.returncode == 0, result.stderr
