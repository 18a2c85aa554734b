"""`alcoll run`: start ranks on this host. The supervision is in the crate alcoll-launch."""

from __future__ import annotations

import argparse
import functools
import itertools
import os
import signal
import sys
from typing import Any

from alcoll import _native
from alcoll._cli.options import rank_count


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "run",
        help="start ranks on this host",
        usage="%(prog)s -n N [--dry-run [--json]] COMMAND [ARG ...]",
        description="Start N copies of a command on this host, as the ranks of one job.",
        epilog="example: alcoll run -n 4 python train.py --epochs 3",
        # Or argparse rejects arguments of the command that look like ambiguous abbreviations.
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n",
        "-np",
        dest="size",
        metavar="N",
        type=rank_count,
        required=True,
        help=f"the number of ranks, from 1 to {_native.MAX_LOCAL_RANKS}",
    )
    parser.add_argument("--dry-run", action="store_true", help="show the plan and start nothing")
    parser.add_argument("--json", action="store_true", help="with --dry-run, print JSON")
    parser.add_argument(
        "command",
        metavar="COMMAND",
        nargs=argparse.REMAINDER,
        help="the program and its arguments, which are passed on unchanged",
    )
    parser.set_defaults(handler=functools.partial(_handle, parser))


def _handle(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        parser.error("no command was given, as in: alcoll run -n 4 python train.py")
    if args.json and not args.dry_run:
        parser.error("--json needs --dry-run")
    try:
        if not args.dry_run:
            return _native.run_job(args.size, command)
        _print_plan(_native.plan_job(args.size, command), as_json=args.json)
    except OSError as error:
        print(f"alcoll run: {error}", file=sys.stderr)
        return 1
    return 0


def _print_plan(plan: dict[str, Any], *, as_json: bool) -> None:
    import json
    import shlex

    if as_json:
        lines = [json.dumps(plan)]
    else:
        lines = [
            f"command: {shlex.join(plan['command'])}",
            "environment: " + " ".join(f"{name}={value}" for name, value in plan["env"].items()),
            *(
                f"rank {rank['rank']}: host {rank['host']}, local rank {rank['local_rank']}, "
                f"CPUs {_ranges(rank['cpus'])}"
                for rank in plan["ranks"]
            ),
        ]
    # End quietly under `| head`, and write bytes because arguments need not be valid text.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.stdout.buffer.write(os.fsencode("\n".join(lines) + "\n"))


def _ranges(numbers: list[int]) -> str:
    """Write [0, 1, 2, 5] as "0-2,5"."""
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
