"""torch must be as asynchronous on the double as on a GPU, or its other tests prove nothing."""

import signal
import sys

import pytest
from doubles.cuda import build, control
from gpu.marks import IS_REAL, on_torch
from harness import Framework, equal, raises

pytestmark = [pytest.mark.slow, pytest.mark.skipif(IS_REAL, reason="it is for the double")]

torch = Framework("torch")


def held():
    return control.Stream(ptr=torch.cuda.current_stream().cuda_stream).held()


@on_torch()
def test_copies_fills_and_arithmetic_run_in_the_streams_order(comm):
    source, landing = torch.arange(6.0).pin_memory(), torch.zeros(2, 2).pin_memory()
    x, y, done = torch.empty(6, device="cuda"), torch.empty(6, device="cuda"), torch.cuda.Event()
    before = control.kernel_launches()
    with held():
        y.copy_(x.fill_(2))
        x.zero_().copy_(source, non_blocking=True)
        z = (x * y).view(2, 3)
        landing.copy_(z @ z.T.contiguous(), non_blocking=True)
        done.record()
        # No copy has read it yet.
        source += 1
        equal((done.query(), landing.sum().item()), (False, 0), "behind a held stream")
    done.synchronize()
    expected = 2 * source.view(2, 3)
    equal(landing.tolist(), (expected @ expected.T).tolist(), "afterwards")
    equal(control.kernel_launches() - before, 5, "kernels")


@on_torch()
def test_ops_give_what_they_give_on_the_host(comm):
    ops = {
        "a mask": lambda x: x[x > 3],
        "a divisor": lambda x: 100 // x.long(),
        "out": lambda x: torch.add(x.T, 1, out=x.new_empty(0)),
        "two results": lambda x: torch.stack(x.max(0)),
        "a list": lambda x: torch.cat(torch.ops.aten._foreach_mul([x, x + 1], 0.5)),
        "a cast": lambda x: x.bfloat16()[:, ::2] * 3,
        "attention": lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x),
        "a convolution": lambda x: torch.conv2d(x[None, None], x[None, None, :, :2]),
    }
    x = torch.arange(1.0, 7).view(2, 3)
    for name, op in ops.items():
        torch.testing.assert_close(op(x.cuda()).cpu(), op(x), msg=name)
    with raises(RuntimeError, "two devices", "same device"):
        x.cuda() + x
    with raises(RuntimeError, "two shapes", "must match"):
        x.cuda() + x.cuda().T
    draws = []
    for seed in (1, 1, 2):
        torch.cuda.manual_seed(seed)
        draws += [tuple(torch.randn(3, device="cuda").tolist()) for _ in range(2)]
    equal((draws[:2] == draws[2:4], len(set(draws))), (True, 4), "random numbers")


@on_torch()
def test_the_caching_allocator_and_its_statistics(comm):
    nbytes = 32 << 20
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, taken = torch.cuda.memory_allocated(), control.device_bytes()
    address = torch.empty(nbytes, dtype=torch.uint8, device="cuda").data_ptr()
    equal(torch.empty(nbytes, dtype=torch.uint8, device="cuda").data_ptr(), address, "reuse")
    equal(torch.cuda.max_memory_allocated() - allocated, nbytes, "the peak")
    equal(control.device_bytes() - taken, nbytes, "cached")
    torch.cuda.empty_cache()
    equal(control.device_bytes(), taken, "given back")
    with raises(torch.OutOfMemoryError, "more than is free"):
        torch.empty(torch.cuda.mem_get_info()[0] + nbytes, dtype=torch.uint8, device="cuda")


@on_torch()
def test_events_time_a_graph(comm):
    x, graph = torch.zeros(3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.cuda._sleep(20_000_000)
        y = x.add_(1) * 2
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    graph.replay(), graph.replay()
    end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) >= 20, "two sleeps of 10 ms took less"
    equal(y.tolist(), [4] * 3, "after two replays")


def test_a_race_between_torchs_streams_is_caught(jobs):
    program = """
import torch
x, side = torch.empty(4, device="cuda"), torch.cuda.Stream()
torch.cuda._sleep(2_000_000_000)
x.fill_(1)
with torch.cuda.stream(side):
    x + 1
torch.cuda.synchronize()
"""
    process = jobs.popen([sys.executable, "-c", program], build.environment(torch=True), text=True)
    done = jobs.finish(process, timeout=120)
    assert done.returncode == -signal.SIGABRT, done.stderr
    assert "CUDA double: race: aten::fill_" in done.stderr and "aten::add" in done.stderr


TORCHS_NCCL = """
import os, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=rank if eager else None)
def mine(): return torch.arange(2.0, device="cuda") + 10 * rank
def check(x, expected): assert x.tolist() == expected, (x, expected)
def empty(count): return torch.empty(count, device="cuda")

dist.all_reduce(x := mine()); check(x, [10, 12])
dist.all_reduce(x := mine(), dist.ReduceOp.AVG, async_op=True).wait(); check(x, [5, 6])
dist.all_gather_into_tensor(x := empty(4), mine()); check(x, [0, 1, 10, 11])
dist.all_gather(xs := [empty(2), empty(2)], mine()); check(torch.cat(xs), [0, 1, 10, 11])
dist.reduce_scatter_tensor(x := empty(1), mine()); check(x, [10 + 2 * rank])
dist.broadcast(x := mine(), 1); check(x, [10, 11])
dist.all_to_all_single(x := empty(2), mine()); check(x, [rank, 10 + rank])
dist.barrier()
(dist.recv if rank else dist.send)(x := mine(), 1 - rank); check(x, [0, 1])
batch = [dist.P2POp(dist.isend, mine(), 1 - rank), dist.P2POp(dist.irecv, x, 1 - rank)]
for work in dist.batch_isend_irecv(batch): work.wait()
check(x, [10 - 10 * rank, 11 - 10 * rank])
dist.all_reduce(x := mine(), group=dist.new_group([0, 1])); check(x, [10, 12])
dist.destroy_process_group()
"""


def test_a_plain_script_runs_torchs_own_nccl_backend(jobs):
    # With a device named, torch connects at once and splits for each new group.
    program = f"for eager in (False, True):\n    exec({TORCHS_NCCL!r})"
    env = build.environment(torch=True) | {"OMP_NUM_THREADS": "1"}
    process = jobs.start(2, [sys.executable, "-c", program], env=env, text=True)
    done = jobs.finish(process, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
