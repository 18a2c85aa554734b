"""The same seeded programs on real Horovod and on the layer. `make test-horovod SEED=n` runs it."""

import functools
import json
import math
import os
import sys
from pathlib import Path

import pytest
from harness.toolchains import ENVS, is_installed
from launch.processes import jobs  # noqa: F401

from . import departures

pytestmark = pytest.mark.timeout(1800)

SEED = os.environ.get("DIFFERENTIAL_SEED", "0")
RANK = Path(__file__).with_name("rank.py")
PROGRAMS = """
    with_no_job blocking gradients shuffled threads sparse objects dynamic_sets join adasum
    optimizers sparse_gradients adasum_optimizers broadcasts uneven_inputs
    signatures basics mismatches bad_arguments corners on_purpose
"""
TOLERANCES = {"float16": 4e-3, "float32": 2e-6, "float64": 1e-9}


def run(jobs, side, size):  # noqa: F811
    """Outcomes by program, then by its number, rank and label."""
    folder = jobs.folder / side
    folder.mkdir()
    if side == "horovod":
        programs = ENVS / "horovod/bin"
        start = [programs / "mpiexec", "-n", str(size), programs / "python"]
    else:
        start = [*jobs.alcoll, "run", "-n", str(size), sys.executable]
    env = {"OMP_NUM_THREADS": "1", "HOROVOD_DYNAMIC_PROCESS_SETS": "1", "PYTHONPATH": ""}
    job = jobs.popen([*start, RANK, folder, SEED], env, text=True)
    result = jobs.finish(job, timeout=800)
    assert result.returncode == 0, f"{side} has failed:\n{result.stdout[-800:]}{result.stderr}"
    return load(folder, size)


def load(folder, size):
    found = {}
    for rank in range(size):
        for line in (folder / f"{rank}.jsonl").read_text().splitlines():
            program, number, outcomes = json.loads(line)
            for label, outcome in outcomes.items():
                found.setdefault(program, {})[number, rank, label] = outcome
    return found


def differences(theirs, ours, tolerance=0.0, path=""):
    """The places where they differ, but for messages and rounding."""
    below = functools.partial(differences, tolerance=tolerance)
    if isinstance(theirs, dict) and isinstance(ours, dict) and "raises" in theirs.keys() & ours:
        if theirs["raises"] != ours["raises"]:
            yield f"{path}: {theirs} against {ours}"
    elif isinstance(theirs, dict) and isinstance(ours, dict) and theirs.keys() == ours.keys():
        for key in theirs:
            dtype = theirs["dtype"] if key == "values" else key
            wider = max(tolerance, TOLERANCES.get(dtype, 0))
            yield from differences(theirs[key], ours[key], wider, f"{path}.{key}")
    elif isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        for number, pair in enumerate(zip(theirs, ours, strict=True)):
            yield from below(*pair, path=f"{path}[{number}]")
    elif type(theirs) is type(ours) is float:
        if not math.isclose(theirs, ours, rel_tol=tolerance, abs_tol=tolerance):
            yield f"{path}: {theirs} against {ours}"
    elif type(theirs) is not type(ours) or theirs != ours:
        yield f"{path}: {str(theirs)[:300]} against {str(ours)[:300]}"


def faults(program, theirs, ours):
    if program == "on_purpose":
        yield from faults_in_departures(theirs, ours)
        return
    for key in theirs if program == "signatures" else theirs | ours:
        if first := next(differences(theirs.get(key, "nothing"), ours.get(key, "nothing")), None):
            yield f"{program} {key[0]}, rank {key[1]}, {key[2]}\n    {first}"


def faults_in_departures(theirs, ours):
    ranks = {rank for _, rank, _ in ours}
    for entry in departures.on(len(ranks)):
        label = entry.expression
        answers = {(0, rank, label): ours[0, rank, f"the answer to {label}"] for rank in ranks}
        for key, answer in answers.items():
            if first := next(differences(answer, ours[key]), None):
                yield f"rank {key[1]}, {label}\n    {first}"
        if entry in departures.STUCK:
            continue
        if not any(any(differences(answer, theirs[key])) for key, answer in answers.items()):
            yield f"{label}\n    Horovod is right too"
        has_raised = any("'raises'" in str(theirs[key]) for key in answers)
        if has_raised != (entry in departures.REFUSED):
            yield f"{label}\n    is in the wrong list"


@pytest.mark.parametrize("size", [2, 3, 4])
def test_the_layer_gives_what_horovod_gives(jobs, size):  # noqa: F811
    if not is_installed("horovod"):
        pytest.skip("`make test-horovod` installs Horovod")
    theirs, ours = run(jobs, "horovod", size), run(jobs, "alcoll", size)
    # Horovod's Adasum needs a power of two.
    programs = [name for name in PROGRAMS.split() if size != 3 or "adasum" not in name]
    assert list(theirs) == list(ours) == programs
    found = [fault for name in programs for fault in faults(name, theirs[name], ours[name])]
    assert not found, f"seed {SEED}, Horovod against the layer:\n" + "\n".join(found)


def test_the_comparison_sees_small_differences():
    x = {"dtype": "float32", "shape": [2], "values": [1.0, 2.0]}
    assert not any(differences(x, x | {"values": [1.0, 2.000001]}))
    for other in [{"values": [1.0, 2.0001]}, {"values": [1, 2]}, {"shape": [2, 1]}]:
        assert any(differences(x, x | other))
    assert any(differences([x], {"tuple": [x]}))
    assert any(differences({"raises": "ValueError"}, {"raises": "TypeError"}))
    assert any(differences({"raises": "ValueError"}, x))
