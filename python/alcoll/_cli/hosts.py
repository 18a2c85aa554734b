"""The options that say how many ranks run where. The parsing is in the crate alcoll-launch."""

from __future__ import annotations

import argparse
import os
from typing import NamedTuple

import alcoll
from alcoll import _native

# Hosts, and the scheduler whose allocation they are.
Source = tuple[_native.HostList, str | None]


class Layout(NamedTuple):
    hosts: list[str]
    # Consecutive ranks on one host, from rank 0 on: an index into `hosts`, and how many.
    blocks: list[tuple[int, int]]
    # The index of this host, if it has ranks.
    here: int | None
    # "Slurm", "PBS" or "LSF", if the hosts are its allocation.
    scheduler: str | None = None

    @property
    def size(self) -> int:
        return sum(ranks for _, ranks in self.blocks)

    @property
    def counts(self) -> list[int]:
        """The number of ranks on each host."""
        counts = [0] * len(self.hosts)
        for host, ranks in self.blocks:
            counts[host] += ranks
        return counts

    @property
    def ranks(self) -> list[list[int]]:
        """The ranks of each host."""
        ranks: list[list[int]] = [[] for _ in self.hosts]
        first = 0
        for host, count in self.blocks:
            ranks[host] += range(first, first + count)
            first += count
        return ranks

    @property
    def is_local(self) -> bool:
        return len(self.hosts) == 1 and self.here == 0

    @property
    def is_interleaved(self) -> bool:
        return len(self.blocks) > len(self.hosts)


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "ranks and hosts",
        "The hosts default to the Slurm, PBS or LSF allocation, else to this host.",
    )
    group.add_argument(
        "-n",
        "-np",
        dest="size",
        metavar="N",
        type=count,
        help="the number of ranks; default: one for each slot of the hosts",
    )
    group.add_argument("--ppn", "-ppn", metavar="N", type=count, help="ranks on each host")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--hostfile",
        "-hostfile",
        metavar="FILE",
        help="one host on each line, as node1, node1:4, node1 slots=4 or node[01-04]",
    )
    source.add_argument(
        "-H",
        "--host",
        "--hosts",
        dest="hosts",
        metavar="LIST",
        action="append",
        help="hosts and their slots, as a:2,b:2",
    )


def count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 20 and 1 <= int(text) <= _native.MAX_RANKS):
        raise argparse.ArgumentTypeError(
            f"expected a whole number from 1 to {_native.MAX_RANKS:,}, not {text!r}"
        )
    return int(text)


def layout(args: argparse.Namespace) -> Layout | None:
    """Deal the ranks out. None stands for this host, when no hosts are named or allocated."""
    found = source(args)
    return None if found is None else Layout(*found[0].layout(args.size, args.ppn), found[1])


def source(args: argparse.Namespace) -> Source | None:
    """The hosts that are named or allocated, if any."""
    if args.hostfile is not None:
        return _native.HostList.from_file(args.hostfile), None
    if args.hosts:
        return _native.HostList.from_list(",".join(args.hosts)), None
    # `srun alcoll run -n 4` asks for a job on each node, and `sbatch -c 8` for one slot.
    only_size = args.size and not args.ppn
    if only_size and _is_a_rank():
        return None
    allocation = _native.HostList.from_allocation()
    if not allocation or (only_size and allocation[1].is_local()):
        return None
    return allocation[1], allocation[0]


def this_host(args: argparse.Namespace, default: int | None = None) -> Layout:
    """The layout that None stands for, with `default` ranks if the options give no number."""
    size = args.size or args.ppn or default
    if not size:
        raise ValueError("the following arguments are required: -n, or hosts from --hostfile or -H")
    if args.size and args.ppn and args.size > args.ppn:
        raise ValueError(
            f"too few slots: {args.size} ranks at --ppn {args.ppn} need more hosts than this one\n"
            "Name them with --hostfile or -H."
        )
    return Layout([os.uname().nodename], [(0, size)], 0)


def _is_a_rank() -> bool:
    try:
        return bool(_native.identity()["launcher"] != "no launcher")
    except alcoll.Error:
        return False
