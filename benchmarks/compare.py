"""Time alcoll in turns with mpi4py on three MPIs and with torch's gloo, and print Markdown.

A case is a collective on NumPy arrays, or one of:
  torch       allreduce on torch tensors, against peers passed the tensor and passed t.numpy()
  fresh       allreduce into a new array, against mpi4py with numpy.empty_like
  bare        allreduce and the calls that move data, against C loops over shared memory
  denied      the calls that move data, where no process may read another's memory
  mpi         allreduce and broadcast on backend mpi, against mpi4py on the same library
  crowded     allreduce and broadcast with four ranks for each core
  algorithms  auto against the portable algorithms
  fused       ResNet-50's gradients in one call against one flat tensor
  overlap     a non-blocking allreduce of the largest size during a sleep
  trace       allreduce with and without ALCOLL_TRACE

The exit status is 1 if a job fails or a result is wrong. A missed target does not change it.
"""

import argparse
import importlib.util
import json
import os
import platform
import re
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cases
import launchers
import measure
import report
from jobs import JobError, Pool

from alcoll._cli.options import byte_sizes, rank_count


def _one_of(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        for name in text.split(","):
            if name not in choices:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(choices)}")
        return list(dict.fromkeys(text.split(",")))

    return names


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", type=_one_of(cases.NAMES), help="default: all")
    add(
        "--peers",
        type=_one_of([*launchers.PEERS, "none"]),
        default=",".join(launchers.PEERS),
        help="default: %(default)s; or none",
    )
    add("-n", dest="ranks", type=rank_count, default=2, help="default: %(default)s")
    add("--sizes", type=byte_sizes, default=cases.SIZES, help="default: %(default)s")
    add("--rounds", type=int, default=9, help="turns for each contender; default: %(default)s")
    add("--cores", type=rank_count, help="CPUs to use; default: one for each rank, or all")
    add("--unbound", action="store_true", help="do not bind each rank to a CPU of its own")
    add("--json", metavar="FILE", type=Path, help="also write every round's times here")
    args = parser.parse_args()
    args.cases = list(dict.fromkeys(name for names in args.cases for name in names)) or cases.NAMES
    args.peers = [peer for peer in args.peers if peer != "none"]
    if args.rounds < 1 or args.ranks < 2:
        parser.error("--rounds must be at least 1, and -n at least 2")
    if args.json and (args.json.is_dir() or not os.access(args.json.parent, os.W_OK)):
        parser.error(f"cannot write {args.json}")
    if {"torch", "fused"} & set(args.cases) and not importlib.util.find_spec("torch"):
        parser.error("the cases torch and fused need torch; install it or name other cases")
    if lacks := [lack for peer in args.peers if (lack := launchers.missing(peer))]:
        parser.error("; ".join([*lacks, "choose others with --peers"]))
    return args


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(launchers.cpus())} CPUs of {model[1] if model else platform.machine()}"


def _run(args: argparse.Namespace, pool: Pool) -> dict[str, Any]:
    # The jobs inherit this, so the crowded cases stay small on a large machine.
    os.sched_setaffinity(0, launchers.cpus()[: args.cores or args.ranks])
    cores = len(launchers.cpus())
    print(f"{_machine()}; medians of {args.rounds} rounds; float32.\n", flush=True)
    queue = [
        case
        for name in args.cases
        for case in cases.build(name, args.peers, args.ranks, args.sizes, cores)
    ]
    results = []
    while queue:
        pool.keep({contender.team for case in queue for contender in case.contenders})
        case = queue.pop(0)
        results.append(report.summarise(case, measure.compare(pool, case, args.rounds)))
        print(report.case_table(results[-1]), flush=True)
    overlap = None
    if "overlap" in args.cases:
        pool.keep([launchers.Team("alcoll", args.ranks)])
        overlap = measure.overlap(pool, args.ranks, max(args.sizes), args.rounds)
    print(report.target_table(results, overlap))
    print("; ".join(pool.versions.values()), flush=True)
    return {"machine": _machine(), "versions": pool.versions, "cases": results, "overlap": overlap}


def main() -> int:
    args = _arguments()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    pool = Pool(bind=not args.unbound)
    try:
        results = _run(args, pool)
    except (JobError, TimeoutError) as error:
        print(f"compare.py: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        pool.keep([], grace=2)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
