"""What alcoll is installed for, as a user's script does it. It is the first stage of run.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from doubles.cuda import control
from faults.script import script
from gpu import machine
from gpu.marks import IS_REAL, NCCL, job_environment, with_torch

pytestmark = pytest.mark.slow


def nccl_calls(name):
    """By NCCL's own count, so that alcoll's word is not taken for it."""
    if IS_REAL:
        return Path(os.environ["NCCL_DEBUG_FILE"]).read_text().count(f" {name}: opCount ")
    return control.nccl_calls(f"nccl{name}")


def main(rank):
    if IS_REAL:
        machine.let_nccl_share()
        log = Path(f"nccl-{rank}.log").resolve()
        log.touch()
        os.environ |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,COLL"}
        os.environ["NCCL_DEBUG_FILE"] = str(log)
    # NCCL must be the default, except for ranks that share a GPU.
    if not (IS_REAL and machine.ranks_share()):
        del os.environ["ALCOLL_BACKEND"]

    import torch
    import torch.distributed as dist

    import alcoll

    torch.cuda.set_device(machine.own_device() if IS_REAL else rank)
    counts = dict.fromkeys(["AllReduce", "Broadcast"], 0)

    def check(step, name, result, expected):
        assert result.is_cuda, f"{step} gave a tensor on {result.device}"
        assert torch.equal(result.cpu(), expected), f"{step} gave {result}, not {expected}"
        before, counts[name] = counts[name], nccl_calls(name)
        # The test judges this, so that the later steps are checked in any case.
        verdict = "and NCCL carried it" if counts[name] > before else f"but NCCL saw no {name}"
        print(f"rank {rank}: {step} is right, {verdict}", flush=True)

    values = [torch.arange(1000.0) + 1000 * each for each in range(2)]
    t = values[rank].cuda()
    check("alcoll.allreduce", "AllReduce", alcoll.allreduce(t), sum(values))
    check("alcoll.broadcast", "Broadcast", alcoll.broadcast(t), values[0])

    dist.init_process_group("alcoll")
    dist.broadcast(x := t.clone(), 1)
    check("dist.broadcast", "Broadcast", x, values[1])
    dist.all_reduce(t)
    check("dist.all_reduce", "AllReduce", t, sum(values))

    # Small whole numbers keep every product exact, also in TF32.
    weights = [torch.arange(8.0).view(2, 4) + each for each in range(2)]
    batches = [torch.arange(12.0).view(3, 4) * (each + 1) for each in range(2)]
    layer = torch.nn.Linear(4, 2, bias=False)
    layer.weight.data = weights[rank].clone()
    model = torch.nn.parallel.DistributedDataParallel(layer.cuda())
    check("DDP's start", "Broadcast", layer.weight.data, weights[0])
    counts["AllReduce"] = nccl_calls("AllReduce")
    model(batches[rank].cuda()).sum().backward()
    layer.weight.data -= layer.weight.grad
    check("a step of DDP", "AllReduce", layer.weight.data, weights[0] - sum(batches).sum(0) / 2)
    dist.destroy_process_group()


def test_the_main_job(jobs):
    (jobs.folder / "job.py").write_text(script(main))
    env = job_environment(with_torch(*NCCL)[0]) | {"OMP_NUM_THREADS": "1"}
    paths = [Path(__file__).parents[1], (jobs.env | env).get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    # A file keeps what the ranks got to print, even if they hang.
    with open(jobs.folder / "output", "w") as output:
        job = jobs.start(2, [sys.executable, "job.py"], env=env, stdout=output, stderr=output)
    try:
        status = job.wait(50 if IS_REAL else 120)
    except subprocess.TimeoutExpired:
        job.terminate()
        job.wait(20)
        status = "none in time"
    output = (jobs.folder / "output").read_text()
    for log in sorted(jobs.folder.glob("nccl-*.log")):
        lines = log.read_text().splitlines()
        output += "".join(f"{line}\n" for line in lines if " WARN " in line or line == lines[-1])
    assert status == 0, f"exit status: {status}\n{output}"
    assert output.count("a step of DDP is right") == 2 and "NCCL saw no" not in output, output
