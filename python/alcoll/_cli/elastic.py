"""The options of `alcoll run` that let a job shrink and grow. The policy is in alcoll-launch."""

import argparse
import os
import shlex
import shutil
from typing import NamedTuple

from alcoll import _native
from alcoll._cli import hosts


class Elasticity(NamedTuple):
    min_ranks: int
    max_ranks: int
    # None is no limit.
    max_restarts: int | None
    # Every host that the job may use: its name, whether it is this one, and its slots.
    listing: list[tuple[str, bool, int]]
    # The shell command of --discover, and --ppn.
    discover: tuple[str, int | None] | None
    # The rest have no option here. See `Discover` and `Elasticity` in alcoll-launch.
    default_slots: int | None = None
    max_regroups: int | None = None
    wait_for_slots: float = 0
    cooldown: tuple[float, float] | None = None


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "elastic jobs",
        "With any of these, a lost rank or host does not end the job. "
        "The program must use alcoll.elastic or alcoll.regroup.",
    ).add_argument
    add(
        "--min-ranks",
        metavar="M",
        type=hosts.count,
        help="end the job below M ranks; default: 1 with --discover, else all ranks",
    )
    add(
        "--max-restarts",
        metavar="K",
        type=_restarts,
        help="replace up to K lost ranks in all; default: 0",
    )
    add(
        "--discover",
        metavar="COMMAND",
        type=shell_command,
        help="run this every second, and use the hosts that it prints, as node1:4; "
        "-n is then the most ranks",
    )


def is_wanted(args: argparse.Namespace) -> bool:
    return (args.min_ranks, args.max_restarts, args.discover) != (None, None, None)


def plan(args: argparse.Namespace) -> tuple[hosts.Layout, Elasticity]:
    """The first ranks, and what may become of the job. With no host named, this runs --discover."""
    if os.path.basename(args.launcher or "ssh") != "ssh":
        raise ValueError(
            f"--min-ranks, --max-restarts and --discover do not work with {args.launcher}: "
            "mpiexec and srun cannot add a rank to a job, and end it when one is lost\n"
            "Leave --launcher out, or pass --launcher ssh."
        )
    discover, size = args.discover and (args.discover, args.ppn), args.size
    source: hosts.Source | None
    if discover and args.hostfile is None and not args.hosts:
        source = _native.HostList.from_command(*discover), None
    else:
        source = hosts.source(args)
    if source is None:
        layout, listing = hosts.this_host(args), []
    else:
        listing = source[0].listing(args.ppn, size or _native.MAX_RANKS)
        if discover and size:
            size = min(size, sum(slots for _, _, slots in listing))
        layout = hosts.Layout(*source[0].layout(size, args.ppn), source[1])

    least = args.min_ranks or (1 if discover else layout.size)
    if least > layout.size:
        remedy = "raise -n" if layout.size == args.size else "give it more hosts or slots"
        raise ValueError(
            f"--min-ranks is {least}, but the job would start with {layout.size}\n"
            f"Lower --min-ranks, or {remedy}."
        )
    most = (args.size or _native.MAX_RANKS) if discover else layout.size
    return layout, Elasticity(least, most, args.max_restarts or 0, listing, discover)


def describe(elasticity: Elasticity) -> dict[str, int | str | None]:
    """For --dry-run."""
    is_bounded = elasticity.max_ranks < _native.MAX_RANKS
    return {
        "min_ranks": elasticity.min_ranks,
        "max_ranks": elasticity.max_ranks if is_bounded else None,
        "max_restarts": elasticity.max_restarts,
        "discover": elasticity.discover[0] if elasticity.discover else None,
    }


def _restarts(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 15):
        raise argparse.ArgumentTypeError(
            f"expected a whole number from 0, of at most 15 digits, not {text!r}"
        )
    return int(text)


def shell_command(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("expected a command that prints hosts, as ./hosts.sh")
    # A path with a space in it is one word, and a script in this folder needs no "./".
    if shutil.which(text):
        return shlex.quote(text)
    if os.path.isfile(text) and not shutil.which(text.split()[0]):
        if not os.access(text, os.X_OK):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not executable. Use chmod +x, or, for a list of hosts that "
                f"changes, pass {shlex.quote('cat ' + shlex.quote(text))}"
            )
        return shlex.quote(os.path.join(os.curdir, text))
    return text
