"""The same program on real Horovod with TensorFlow 2.15, and on the layer with today's."""

import json
import sys
from pathlib import Path

import pytest
from harness import needs
from harness.toolchains import ENVS, is_installed
from launch.processes import jobs  # noqa: F401

from .test_differential import differences

RANK = Path(__file__).with_name("tensorflow_rank.py")
# Horovod's modules import these for their own use, and its `init` shows only *args and **kwargs.
INTERNAL = """
    LocalGradientAggregationHelper check_extension check_num_rank_power_of_2 gpu_available
    handle_average_backwards_compatibility is_version_greater_equal_than refs_to_vars split_list
    vars_to_refs init
"""


def run(jobs, start):  # noqa: F811
    path = jobs.folder / "outcomes.json"
    job = jobs.popen([*start, RANK, path], {"OMP_NUM_THREADS": "1", "PYTHONPATH": ""}, text=True)
    result = jobs.finish(job, timeout=400)
    assert result.returncode == 0, result.stderr
    return json.loads(path.read_text())


@needs("tensorflow", "keras")
@pytest.mark.timeout(900)
def test_the_layer_gives_what_horovod_gives(jobs):  # noqa: F811
    if not is_installed("horovod-tf"):
        pytest.skip("`make test-horovod` installs Horovod")
    programs = ENVS / "horovod-tf/bin"
    theirs = run(jobs, [programs / "mpiexec", "-n", "2", programs / "python"])
    ours = run(jobs, [*jobs.alcoll, "run", "-n", "2", sys.executable])
    found = [
        f"{name}: {signature} against {ours['signatures'].get(name)}"
        for name, signature in theirs["signatures"].items()
        if name.rpartition(".")[2] not in INTERNAL.split()
        and signature != ours["signatures"].get(name)
    ]
    for rank, outcomes in enumerate(theirs["ranks"]):
        for name, outcome in outcomes.items():
            is_training = name.startswith(("fit", "session", "tape"))
            assert not (is_training and "raises" in outcome), (name, outcome)
            tolerance = 2e-3 if "fp16" in name else 1e-4 if is_training else 0.0
            places = differences(outcome, ours["ranks"][rank][name], tolerance)
            found += [f"rank {rank}, {name}{place}" for place in list(places)[:1]]
    assert not found, "Horovod against the layer:\n" + "\n".join(found)
