"""One rank of gpu.py's comparisons with torch.distributed."""

import functools
import importlib
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import gpu_turns
import torch
import torch.distributed as dist
from gpu_turns import Call, Row

import alcoll

# The size at which host time is measured.
_SMALL = 1024
_LAYERS = 100

# Newer releases renamed these, and the old names pay for a warning on every call.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

# Each contender's process group, or None for alcoll's own API.
Groups = dict[str, Any]


class Work(NamedTuple):
    collective: str
    op: str = ""
    dtype: str = "float32"

    def __str__(self) -> str:
        return " ".join(filter(None, self))


_WORKS = [
    *itertools.starmap(
        Work,
        itertools.product(["allreduce", "reduce_scatter"], ["sum", "avg"], ["float32", "bfloat16"]),
    ),
    Work("broadcast"),
    Work("allgather"),
]


def _place(share: bool) -> None:
    rank = int(os.environ["RANK"])
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    if share:
        # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
        os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_NET": "Socket"}
        os.environ |= {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
    torch.cuda.set_device(0 if share else rank)


def _tensors(dtype: str, nbytes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Zeros: a whole of that size, and one rank's part of it."""
    kind = getattr(torch, dtype)
    part = torch.zeros(max(nbytes // kind.itemsize // alcoll.size(), 1), dtype=kind, device="cuda")
    return part.new_zeros(len(part) * alcoll.size()), part


def _call(
    work: Work, group: Any, whole: torch.Tensor, part: torch.Tensor, is_async: bool = False
) -> Call:
    """With all arguments bound, so that the host's time is the library's alone."""
    bind = functools.partial
    forms: dict[str, Callable[..., Any]]
    if group is None:
        forms = {
            "allreduce": bind(alcoll.allreduce_, whole, work.op),
            "reduce_scatter": bind(alcoll.reduce_scatter, whole, work.op, out=part),
            "broadcast": bind(alcoll.broadcast_, whole),
            "allgather": bind(alcoll.allgather, part, out=whole),
        }
    else:
        op = dist.ReduceOp.AVG if work.op == "avg" else dist.ReduceOp.SUM
        forms = {
            "allreduce": bind(dist.all_reduce, whole, op, group),
            "reduce_scatter": bind(_reduce_scatter, part, whole, op, group),
            "broadcast": bind(dist.broadcast, whole, 0, group),
            "allgather": bind(_all_gather, whole, part, group),
        }
    form = forms[work.collective]
    return (lambda: form(async_op=True).wait()) if is_async else form


def _contenders(work: Work, groups: Groups, nbytes: int, is_async: bool = False) -> dict[str, Call]:
    """Their calls on the same tensors, after a check of what each gives."""
    rank, size = alcoll.rank(), alcoll.size()
    whole, part = _tensors(work.dtype, nbytes)
    mine = slice(rank * len(part), (rank + 1) * len(part))
    # A prime period shows a misplaced chunk.
    pattern = (torch.arange(len(whole), device="cuda") % 251).float()
    total = (size * pattern + sum(range(size))) / (size if work.op == "avg" else 1)
    owners = torch.arange(len(whole), device="cuda") // len(part)
    result, expected = {
        "allreduce": (whole, total),
        "reduce_scatter": (part, total[mine]),
        "broadcast": (whole, pattern),
        "allgather": (whole, pattern + owners),
    }[work.collective]
    calls = {label: _call(work, group, whole, part, is_async) for label, group in groups.items()}
    for label, call in calls.items():
        part.copy_(whole.copy_(pattern + rank)[mine])
        call()
        # Each rank's addition may round.
        rounding = size * torch.finfo(whole.dtype).eps
        if not torch.allclose(result.float(), expected, rtol=rounding, atol=0):
            sys.exit(f"{label} gave a wrong result for {work} of {nbytes} bytes")
    # Sums of these stay finite however often they are repeated.
    whole.zero_()
    return calls


def _calls(groups: Groups, sizes: list[int], rounds: int, double: Any) -> Iterator[Row]:
    def launches(call: Call) -> list[float]:
        torch.cuda.synchronize()
        before = double.nccl_launches() + double.kernel_launches()
        call()
        torch.cuda.synchronize()
        return [alcoll.allreduce(double.nccl_launches() + double.kernel_launches() - before, "max")]

    def count(name: str, nbytes: int, calls: dict[str, Call]) -> Row:
        return Row("launches", name, nbytes, {label: launches(calls[label]) for label in calls})

    # The double's streams are threads, which unlike a GPU would take the caller's core.
    stream = torch.cuda.current_stream().cuda_stream
    around = double.Stream(ptr=stream).held if double else nullcontext
    for work, is_async in itertools.product(_WORKS, (False, True)):
        name, calls = f"{work}{', async' * is_async}", _contenders(work, groups, _SMALL, is_async)
        host, _ = gpu_turns.compare(calls, rounds, torch.cuda.synchronize, 8, around)
        yield Row("host time", name, _SMALL, host)
        if double:
            yield count(name, _SMALL, calls)
    for work, nbytes in itertools.product(_WORKS, sizes if double else []):
        yield count(str(work), nbytes, _contenders(work, groups, nbytes))


def _bandwidth(table: str, groups: Groups, sizes: list[int], rounds: int) -> Iterator[Row]:
    works = _WORKS if table == "bandwidth" else [Work("allreduce", "sum")]
    for nbytes, work in itertools.product(sizes, works):
        calls = _contenders(work, groups, nbytes)
        _, total = gpu_turns.compare(calls, rounds, torch.cuda.synchronize, 3)
        yield Row(table, str(work), nbytes, total)


def _memory(join: Callable[[], Groups], nbytes: int, share: bool, double: Any) -> Iterator[Row]:
    """By the driver's count, which includes NCCL's buffers, every pool and torch's cache."""

    def used() -> float:
        if double:
            return float(double.peak_device_bytes())
        free, total = torch.cuda.mem_get_info()
        return (total - free) / (alcoll.size() if share else 1)

    def settled() -> float:
        torch.cuda.synchronize()
        # Where ranks share a GPU, each sees the memory of all.
        alcoll.barrier()
        now = used()
        alcoll.barrier()
        return now

    def every_call() -> Iterator[object]:
        for work, is_async in itertools.product(_WORKS, (False, True)):
            whole, part = tensors[work.dtype]
            yield _call(work, group, whole, part, is_async)()

    def layers() -> Iterator[None]:
        """As FSDP2 goes through a model: the host runs ahead, and drops each output after use."""
        whole, part = tensors["float32"]
        for _ in range(_LAYERS):
            layer = torch.empty_like(whole)
            _call(Work("allgather"), group, layer, part, is_async=True)()
            part.copy_(layer[: len(part)])
            del layer
            yield

    tensors = {dtype: _tensors(dtype, nbytes) for dtype in ("float32", "bfloat16")}
    peak = before = settled()
    [(label, group)] = join().items()
    for name, steps in [("every call", every_call()), (f"then {_LAYERS} layers", layers())]:
        peak = max(peak, *(used() for _ in steps), settled())
        yield Row("memory", name, nbytes, {label: [alcoll.allreduce(peak - before, "max")]})


def main(
    case: str,
    contenders: list[str],
    share: bool,
    on_double: bool,
    sizes: list[int],
    rounds: int,
    folder: str,
) -> None:
    def join() -> Groups:
        # The default group only makes the others, so that all take the same path through torch.
        rank, size = alcoll.rank(), alcoll.size()
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        backends = {"torch on alcoll": "alcoll", "torch on nccl": "nccl", "torch on gloo": "gloo"}
        return {
            label: None if label == "alcoll" else dist.new_group(backend=backends[label])
            for label in contenders
        }

    _place(share)
    double = importlib.import_module("doubles.cuda.control") if on_double else None
    route = os.environ["ALCOLL_BACKEND"] = "host-transfer" if case == "host-transfer" else "nccl"
    alcoll.init()
    if case == "calls":
        rows = _calls(join(), sizes, rounds, double)
    elif case == "memory":
        rows = _memory(join, max(sizes), share, double)
    else:
        rows = _bandwidth(case, join(), sizes, rounds)

    versions = [f"alcoll {alcoll.__version__}", f"torch {torch.__version__}"]
    if route == "nccl":
        versions.append(alcoll._native.inspect_plugin("nccl")["version"])
    gpu_turns.hand_in(folder, rows, versions)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
