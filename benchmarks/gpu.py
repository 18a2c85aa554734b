"""Measure alcoll on CUDA tensors beside its rivals, and print Markdown.

The cases:
  calls          host time for each call, blocking and async; on the double also its launches
  bandwidth      sum and avg in float32 and bfloat16, broadcast and allgather
  memory         device memory beyond the caller's tensors, with a job for each contender
  kernels        alcoll's kernels against a copy on the device that moves as many bytes
  host-transfer  bandwidth against torch.distributed on gloo

The first three set alcoll's own API, and torch.distributed on alcoll, against torch.distributed on
NCCL. Contenders that are timed take turns in the same processes, on the same tensors.

Each rank takes a GPU of its own if there are enough. Otherwise all share the first, and NCCL
connects them through loopback sockets: ratios then mean something, but bandwidths do not.

The exit status is 1 if a job fails or a result is wrong. A missed aim does not change it.
"""

import argparse
import importlib
import importlib.util
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import report
from jobs import JobError
from report import Record

import alcoll
from alcoll._cli.options import byte_sizes, rank_count, show_size

_HERE = Path(__file__).resolve().parent
_SIZES = {
    "calls": "1Ki",
    "bandwidth": "4Mi,64Mi",
    "memory": "64Mi",
    "kernels": "1536Mi",
    "host-transfer": "64Mi",
}
# The double's speed at moving data says nothing.
_ON_DOUBLE = {"calls": "8Mi", "memory": "8Mi"}


class _Table(NamedTuple):
    title: str
    # The least ratio of the rival's cost to alcoll's, in every row.
    aim: float
    # The figure for a cost and a size.
    figure: Callable[[float, int], float] = lambda seconds, nbytes: nbytes / seconds / 1e9
    digits: int = 2


_TABLES = {
    "host time": _Table("Host time for each call, µs", 1, lambda seconds, _: seconds * 1e6, 1),
    "launches": _Table("Launches for each call, NCCL's and others", 1, lambda count, _: count, 0),
    "bandwidth": _Table("Bandwidth, GB/s", 0.98),
    "memory": _Table("Peak device memory of a rank, MiB", 1, lambda used, _: used / 2**20, 0),
    "kernels": _Table("Kernels, GB/s", 0.8),
    "host-transfer": _Table("Bandwidth of host-transfer, GB/s", 1.5),
}


class _Machine(NamedTuple):
    description: str
    share: bool
    env: dict[str, str]


class _Measured(NamedTuple):
    rows: list[Record]
    versions: list[str]
    # A job that fails keeps the rows that it had finished.
    failure: str = ""


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="default: all")
    add("-n", dest="ranks", type=rank_count, default=2, help="default: %(default)s")
    add("--sizes", type=byte_sizes, help="for all but host time; default: each case's own")
    add("--rounds", type=int, default=7, help="turns for each contender; default: %(default)s")
    add("--limit", type=float, default=300, help="seconds for each case; default: %(default)s")
    add("--double", action="store_true", help="on the tests' double of CUDA and NCCL, with no GPU")
    add("--json", metavar="FILE", type=Path, help="also write every round's costs here")
    args = parser.parse_intermixed_args()
    known = list(_ON_DOUBLE if args.double else _SIZES)
    args.cases = list(dict.fromkeys(args.cases)) or known
    if unknown := [name for name in args.cases if name not in known]:
        where = " on the double" * args.double
        parser.error(f"no case {unknown[0]!r}{where}; choose from {', '.join(known)}")
    if args.rounds < 1 or args.ranks < 2:
        parser.error("--rounds must be at least 1, and -n at least 2")
    if args.json and (args.json.is_dir() or not os.access(args.json.parent, os.W_OK)):
        parser.error(f"cannot write {args.json}")
    if args.cases != ["kernels"] and not importlib.util.find_spec("torch"):
        parser.error("only the case kernels runs without torch")
    return args


def _double(ranks: int) -> _Machine:
    remedy = "To set the double up, run: make plugins .venv/.test .venv/.frameworks"
    if not importlib.util.find_spec("pytest"):
        raise JobError(f"pytest is not installed. {remedy}")
    import pytest

    sys.path.append(str(_HERE.parent / "tests"))
    try:
        env = importlib.import_module("doubles.cuda.build").environment(torch=True)
    except (pytest.skip.Exception, pytest.fail.Exception) as missing:
        raise JobError(f"{missing}. {remedy}") from None
    description = (
        f"No GPU: {ranks} ranks on the double of CUDA and NCCL, whose own work is timed too"
    )
    return _Machine(description, False, env | {"DOUBLE_DEVICES": str(ranks)})


def _gpus(ranks: int) -> _Machine:
    if not (gpus := alcoll.devices()):
        raise JobError("there is no NVIDIA GPU here. Pass --double, or run: alcoll doctor")
    if len(gpus) < ranks:
        return _Machine(f"{ranks} ranks share one {gpus[0].name}, through sockets", True, {})
    return _Machine(f"{ranks} ranks on {ranks} x {gpus[0].name}", False, {})


def _job(
    name: str, contenders: list[str], args: argparse.Namespace, machine: _Machine, deadline: float
) -> _Measured:
    """Runs a job, whose rank 0 leaves its rows in a file."""
    with tempfile.TemporaryDirectory(prefix="alcoll-") as folder:
        settings = {
            "case": name,
            "contenders": contenders,
            "share": machine.share,
            "on_double": args.double,
            "sizes": args.sizes or byte_sizes((_ON_DOUBLE if args.double else _SIZES)[name]),
            "rounds": args.rounds,
            "folder": folder,
        }
        ranks, script = (1, "gpu_kernels.py") if name == "kernels" else (args.ranks, "gpu_rank.py")
        launcher = [sys.executable, "-m", "alcoll", "run", "-n", str(ranks)]
        command = [*launcher, sys.executable, str(_HERE / script), json.dumps(settings)]
        env = os.environ | machine.env
        with subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=sys.stderr) as job:
            try:
                status = job.wait(deadline - time.monotonic())
                failure = f"failed with status {status}" if status else ""
            except subprocess.TimeoutExpired:
                failure = f"did not end within {args.limit:g} s"
            finally:
                # The launcher's ranks end with it.
                job.kill()
        if not (file := Path(folder, "rows.json")).exists():
            return _Measured([], [], failure)
        return _Measured(**json.loads(file.read_text()), failure=failure)


def _measure(name: str, args: argparse.Namespace, machine: _Machine) -> _Measured:
    deadline = time.monotonic() + args.limit
    contenders = ["alcoll", "torch on alcoll", "torch on nccl"]
    if name == "host-transfer":
        contenders = ["alcoll", "torch on gloo"]
    if name != "memory":
        return _job(name, contenders, args, machine, deadline)
    # In one process, the first would pay for the kernels and pools that the others then use.
    first, *others = (_job(name, [label], args, machine, deadline) for label in contenders)
    for label, each in zip(contenders, (first, *others), strict=True):
        if each.failure:
            return _Measured([], [], f"{each.failure}, for {label}")
    for other in others:
        for row, more in zip(first.rows, other.rows, strict=True):
            row["costs"] |= more["costs"]
    return first


def _ratio(theirs: float, ours: float) -> float:
    return theirs / ours if ours else (math.inf if theirs else 1)


def _summarise(name: str, rows: list[Record], on_double: bool) -> Record:
    table = _TABLES[name]
    *subjects, rival = rows[0]["costs"]
    for row in rows:
        costs = row["costs"]
        row["figures"] = {
            label: table.figure(statistics.median(costs[label]), row["bytes"]) for label in costs
        }
        row["ratios"] = {
            label: statistics.median(map(_ratio, costs[rival], costs[label])) for label in subjects
        }
    worst = {label: min(row["ratios"][label] for row in rows) for label in subjects}
    title = table.title + ", on the double" * on_double
    return {"title": title, "aim": table.aim, "worst": worst, "rows": rows}


def _markdown(record: Record, digits: int) -> str:
    rows, aim = record["rows"], record["aim"]
    header = ["", "size", *rows[0]["figures"], *["ratio"] * len(record["worst"])]
    lines = [
        [
            row["name"],
            show_size(row["bytes"]),
            *(f"{figure:,.{digits}f}" for figure in row["figures"].values()),
            *(f"{ratio:.2f}" for ratio in row["ratios"].values()),
        ]
        for row in rows
    ]
    verdicts = "; ".join(
        f"{label} {'met it' if worst >= aim else 'MISSED it'}, at worst {worst:.3f}"
        for label, worst in record["worst"].items()
    )
    table = report._table(header, lines)
    return f"### {record['title']}\n\n{table}\nThe aim is a ratio of {aim:g} or more: {verdicts}.\n"


def _run(args: argparse.Namespace) -> bool:
    machine = (_double if args.double else _gpus)(args.ranks)
    print(f"{machine.description}; medians of {args.rounds} rounds.")
    print("Each ratio is the last contender's cost over another's, in order.\n", flush=True)
    records, versions, ok = {}, [], True
    for case in args.cases:
        measured = _measure(case, args, machine)
        versions += measured.versions
        for name in dict.fromkeys(row["table"] for row in measured.rows):
            rows = [row for row in measured.rows if row["table"] == name]
            records[name] = _summarise(name, rows, args.double)
            print(_markdown(records[name], _TABLES[name].digits), flush=True)
        if measured.failure:
            # GPU time is scarce, so the other cases still run.
            partial = "; its tables are incomplete" * bool(measured.rows)
            print(f"gpu.py: case {case} {measured.failure}{partial}", file=sys.stderr)
            ok = False
    versions = list(dict.fromkeys(versions))
    print("; ".join(versions))
    if args.json:
        results = {"machine": machine.description, "versions": versions, "tables": records}
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    return ok


def main() -> int:
    args = _arguments()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        return 0 if _run(args) else 1
    except (JobError, alcoll.Error) as error:
        print(f"gpu.py: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
