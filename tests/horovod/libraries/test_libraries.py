"""Libraries that were written for Horovod, as released. `make test-horovod` installs them."""

import sys
from pathlib import Path

import pytest
from harness.toolchains import ENVS, is_installed
from launch.processes import jobs  # noqa: F401

HERE = Path(__file__).parent
HOROVODRUN = [Path(sys.executable).with_name("horovodrun"), "-np", "2"]


@pytest.mark.parametrize(
    ("launcher", "program", "size"),
    [
        pytest.param([], ["with_ignite.py", "plain"], 1, id="ignite stays alone"),
        pytest.param([], ["with_ignite.py", "spawned"], 2, id="ignite spawns"),
        pytest.param(HOROVODRUN, ["with_ignite.py", "launched"], 2, id="ignite under horovodrun"),
        pytest.param(HOROVODRUN, ["with_lightning.py"], 2, id="lightning"),
    ],
)
def test_training_is_that_of_one_process(jobs, launcher, program, size):  # noqa: F811
    if not is_installed("horovod-libraries"):
        pytest.skip("`make test-horovod` installs the libraries")
    import torch

    env = {"PYTHONPATH": f"{ENVS / 'horovod-libraries'}:{HERE}", "OMP_NUM_THREADS": "1"}
    command = [*launcher, sys.executable, HERE / program[0], *program[1:]]
    result = jobs.finish(jobs.popen(command, env, text=True), timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr
    weights = [torch.load(path) for path in jobs.folder.glob("weights?")]
    assert len(weights) == size
    assert all(torch.equal(each, weights[0]) for each in weights)
