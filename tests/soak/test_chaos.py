"""Short runs of the soaks, and proof that the chaos command can fail."""

import os
import sys
from pathlib import Path

import pytest
from harness.namespaces import need_namespaces

pytestmark = pytest.mark.slow


def chaos(jobs, *options, module="soak.chaos"):
    paths = [str(Path(__file__).parents[1]), jobs.env.get("PYTHONPATH")]
    env = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", module, *options]
    return jobs.finish(jobs.popen(command, env, text=True), timeout=200)


# Sixteen ranks share the second in which each must hear of a fault.
@pytest.mark.alone
@pytest.mark.parametrize(("hosts", "faults"), [(0, 60), (3, 25)], ids=["shm", "tcp"])
def test_random_jobs_survive_random_faults(jobs, hosts, faults):
    if hosts:
        need_namespaces()
    result = chaos(jobs, f"--faults={faults}", f"--hosts={hosts}")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "PeerError':" in result.stdout


def test_a_run_that_loses_and_regains_ranks_ends_with_the_weights_of_one_process(jobs):
    need_namespaces()
    result = chaos(jobs, "--kills=20", module="soak.elastic")
    assert result.returncode == 0 and " kills, " in result.stdout, result.stdout + result.stderr
    jobs.until(lambda: not jobs.alive())


@pytest.mark.parametrize(
    ("sabotage", "finding"),
    [
        ("wrong", "wrong: rank 0"),
        ("hang", "hang: ranks [0, 1]"),
        ("crash", "crash: rank 1"),
        ("orphan", "orphan: "),
        ("descriptor", "leak: rank 1"),
        ("file", "leftover: "),
        ("desertion", "unexplained error: rank 0"),
        ("alarm", "false alarm: rank 0"),
        ("silence", "silent loss: rank 1"),
        ("status", "crash: rank 1 ended with status 1"),
    ],
)
def test_the_verdict_notices(jobs, sabotage, finding):
    result = chaos(jobs, f"--sabotage={sabotage}", f"--patience={1 if sabotage == 'hang' else 30}")
    assert result.returncode == 1 and finding in result.stdout, result.stdout + result.stderr
    jobs.until(lambda: not jobs.alive())
