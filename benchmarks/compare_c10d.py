"""Time torch.distributed on alcoll in turns with gloo, and print Markdown.

One job has a group of each backend. It times `dist.all_reduce` of float32, and a training step of
an MLP with 25 million parameters under DDP, FSDP2 and alcoll's DistributedOptimizer. A ratio is the
median, over the rounds, of gloo's time divided by alcoll's.

The exit status is 1 if the job fails or a result is wrong. A missed target does not change it.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import alcoll
from alcoll._cli.options import byte_sizes, rank_count, show_size

_SIZES = "4,1Ki,16Ki,64Ki,256Ki,4Mi,64Mi"
_TURN = 0.03
_WIDTH, _LAYERS, _BATCH = 2048, 6, 8

Calls = dict[str, Callable[[], object]]
Times = dict[str, list[float]]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("-n", dest="ranks", type=rank_count, default=2, help="default: %(default)s")
    add("--sizes", type=byte_sizes, default=_SIZES, help="default: %(default)s")
    add("--rounds", type=int, default=15, help="turns for each contender; default: %(default)s")
    add("--only", choices=["all_reduce", "step"], help="leave the other table out")
    add("--rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 1 or args.ranks < 2:
        parser.error("--rounds must be at least 1, and -n at least 2")
    return args


def _seconds(call: Callable[[], object], count: int) -> float:
    """For one call, on the slowest rank."""
    alcoll.barrier()
    started = time.perf_counter()
    for _ in range(count):
        call()
    return alcoll.allreduce((time.perf_counter() - started) / count, "max")


def _take_turns(calls: Calls, rounds: int) -> Times:
    # The first calls allocate, and DDP rebuilds its buckets in the second.
    warm = {name: min(_seconds(call, 1) for _ in range(3)) for name, call in calls.items()}
    times: Times = {name: [] for name in calls}
    names = list(calls)
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            count = max(round(_TURN / min(times[name][-2:] or [warm[name]])), 1)
            times[name].append(_seconds(calls[name], count))
    return times


def _row(title: str, ours: list[float], gloo: list[float], target: float | None) -> str:
    ratio = statistics.median(theirs / own for theirs, own in zip(gloo, ours, strict=True))
    verdict = f"{target:g}x, {'met' if ratio >= target else 'MISSED'}" if target else ""
    micros = [f"{1e6 * statistics.median(each):,.1f}" for each in (ours, gloo)]
    return f"| {title} | {' | '.join(micros)} | {ratio:.2f}x | {verdict} |"


def _all_reduce(groups: dict[str, Any], nbytes: int, rounds: int) -> str:
    import torch
    import torch.distributed as dist

    def on(group: Any) -> Callable[[], object]:
        x = torch.ones(max(nbytes // 4, 1))
        dist.all_reduce(x, group=group)
        if not (x == alcoll.size()).all():
            sys.exit(f"{group.name()} gave a wrong sum")
        x.zero_()
        return lambda: dist.all_reduce(x, group=group)

    times = _take_turns({name: on(group) for name, group in groups.items()}, rounds)
    target = 30 if nbytes <= 256 << 10 else 2 if nbytes == 64 << 20 else None
    return _row(f"all_reduce, {show_size(nbytes)}", times["alcoll"], times["gloo"], target)


def _steps(groups: dict[str, Any], rounds: int) -> list[str]:
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    from alcoll.torch import DistributedOptimizer

    torch.manual_seed(alcoll.rank())
    x = torch.randn(_BATCH, _WIDTH)
    biases = []

    def on(wrapper: str, group: Any = None) -> Callable[[], object]:
        torch.manual_seed(0)
        linears = [torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS)]
        model: Any = torch.nn.Sequential(
            *(it for each in linears for it in (each, torch.nn.ReLU()))
        )
        if wrapper.endswith("DDP"):
            model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
        if wrapper == "silent DDP":
            model.register_comm_hook(None, noop_hook)
        if wrapper == "FSDP2":
            mesh = DeviceMesh.from_group(group, "cpu")
            for module in (*linears, model):
                fully_shard(module, mesh=mesh)
        optimizer: Any = torch.optim.SGD(model.parameters(), lr=0.1)
        if wrapper == "optimizer":
            optimizer = DistributedOptimizer(optimizer)

        def step() -> None:
            optimizer.zero_grad()
            (model(x) - 1).square().mean().backward()
            optimizer.step()

        step()
        bias: Any = linears[-1].bias
        biases.append((bias.full_tensor() if wrapper == "FSDP2" else bias).detach().clone())
        return step

    steps = {
        f"{wrapper} {name}": on(wrapper, group)
        for wrapper in ("DDP", "FSDP2")
        for name, group in groups.items()
    }
    steps["optimizer"] = on("optimizer")
    steps["silent"] = on("silent DDP", groups["gloo"])
    if not all(torch.allclose(bias, biases[0], atol=1e-6) for bias in biases[:-1]):
        sys.exit("the contenders' weights differ after a step")
    times = _take_turns(steps, rounds)
    return [
        _row("DDP step", times["DDP alcoll"], times["DDP gloo"], 1.7),
        _row("DistributedOptimizer step, against DDP", times["optimizer"], times["DDP gloo"], 1.3),
        _row("DDP step with no communication", times["silent"], times["DDP gloo"], None),
        _row("FSDP2 step", times["FSDP2 alcoll"], times["FSDP2 gloo"], None),
    ]


def _rank(args: argparse.Namespace) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("alcoll")
    groups = {"alcoll": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    rows = []
    if args.only != "step":
        rows += [_all_reduce(groups, nbytes, args.rounds) for nbytes in args.sizes]
    if args.only != "all_reduce":
        rows += _steps(groups, args.rounds)
    if alcoll.rank() == 0:
        print(f"torch {torch.__version__}, {alcoll.size()} ranks, one thread each\n")
        print("| | alcoll, µs | gloo, µs | ratio | target |\n|---|--:|--:|--:|---|")
        print("\n".join(rows))
    dist.destroy_process_group()


def main() -> None:
    args = _arguments()
    if args.rank:
        return _rank(args)
    command = [sys.executable, "-m", "alcoll", "run", "-n", str(args.ranks)]
    command += [sys.executable, __file__, "--rank", *sys.argv[1:]]
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    os.execve(sys.executable, command, os.environ | settings)


if __name__ == "__main__":
    main()
