"""A smoke run of benchmarks/cluster.py. Nothing here depends on how fast anything is."""

import json
import sys

import pytest
from harness.installed import need_plugins
from harness.namespaces import need_namespaces
from harness.toolchains import ROOT

pytestmark = pytest.mark.slow


def test_it_counts_the_bytes_of_one_call(jobs):
    need_namespaces()
    need_plugins("mpi-openmpi")
    options = ["--rounds=1", "--sizes=1Mi", "--peers=openmpi", "--delay=0.1", "--json=out.json"]
    options += ["--ppn=2", "mpi", "algorithms", "allreduce"]
    process = jobs.popen([sys.executable, ROOT / "benchmarks/cluster.py", *options], text=True)
    result = jobs.finish(process, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "### Targets" in result.stdout and "Planning 100,000 ranks" in result.stdout
    rows = [case["rows"][0] for case in json.loads((jobs.folder / "out.json").read_text())["cases"]]
    mpi, tcp, _ = (
        {key: it / row["bytes"] for key, it in row["link_bytes"].items()} for row in rows
    )
    assert [mpi["alcoll"], tcp["alcoll"]] == pytest.approx([2, 2], rel=0.05)
    assert tcp["recursive_doubling"] == pytest.approx(4, rel=0.05)
    assert mpi["mpi4py"] >= 2
