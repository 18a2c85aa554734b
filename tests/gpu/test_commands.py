"""The commands on CUDA tensors, with no backend named."""

import json
import sys

import pytest
from gpu.marks import IS_REAL, NCCL, job_environment, real_only
from harness import needs

pytestmark = pytest.mark.slow


def command(jobs, *arguments):
    env = job_environment(NCCL[0])
    del env["ALCOLL_BACKEND"]
    process = jobs.popen([sys.executable, "-m", "alcoll", *arguments], env, text=True)
    done = jobs.finish(process, timeout=90)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_doctor_finds_nccl(jobs):
    found = json.loads(command(jobs, "doctor", "--json"))
    assert found["cuda_tensors"]["backend"] == "nccl"
    assert found["backends"]["host-transfer"]["works"]


@real_only
@needs("torch")
def test_check(jobs):
    assert "cases passed" in command(jobs, "check", "-n", "2", "--device", "cuda")


@pytest.mark.skipif(IS_REAL, reason="it is for the double")
def test_check_with_the_doubles_arrays_in_place_of_torch(ranks):
    def main(rank):
        import numpy as np
        from doubles.cuda import array

        from alcoll import _cli
        from alcoll._cli import suite

        class GpuDouble:
            def upload(self, memory, name):
                return array.asarray(np.frombuffer(memory, name), device=rank)

            def download(self, tensor):
                return memoryview(tensor.get().view(np.uint8))

        # Teaches NumPy the name bfloat16.
        import ml_dtypes  # noqa: F401

        _cli.ranks._gpu, groups = GpuDouble, suite.groups
        # The rows whose calls differ on a device, or pair up by hand.
        suite.groups = lambda gpu: [row for row in groups(gpu) if row[0].startswith("s")]
        sys.exit(_cli.main(["check", "--device=cuda"]))

    assert "cases passed" in ranks.run(2, main, job_environment(NCCL[0]), timeout=90)[0]
