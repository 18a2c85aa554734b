"""A smoke run of benchmarks/compare_horovod.py. Nothing here depends on how fast anything is."""

import sys

import pytest
from harness.toolchains import ROOT, is_installed
from launch.processes import jobs  # noqa: F401


@pytest.mark.timeout(600)
def test_every_row_has_all_three_contenders(jobs):  # noqa: F811
    if not is_installed("horovod"):
        pytest.skip("`make test-horovod` installs Horovod")
    command = [sys.executable, ROOT / "benchmarks/compare_horovod.py", "--rounds=1", "--sizes=4"]
    result = jobs.finish(jobs.popen(command, text=True), timeout=580)
    assert result.returncode == 0, result.stderr
    rows = [line.split("|")[2:5] for line in result.stdout.splitlines()[4:]]
    assert len(rows) == 8
    assert all(float(time.replace(",", "")) > 0 for row in rows for time in row)
