"""`alcoll check`: verify an installation. The cases are in `suite`."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

import alcoll
from alcoll._cli import ranks

if TYPE_CHECKING:
    from alcoll._cli.gpu import Gpu

_FAILURES_SHOWN = 10


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "check",
        help="verify every collective, dtype, op and algorithm",
        description="Verify every collective, dtype, op and algorithm, blocking and not.",
        epilog="examples: alcoll check -n 4; mpiexec -n 4 alcoll check",
        allow_abbrev=False,
    )
    ranks.add_options(parser)
    parser.set_defaults(handler=lambda args: _handle(parser.prog, args))


def _handle(prog: str, args: argparse.Namespace) -> int:
    from alcoll._cli import connectivity

    try:
        # With -n, all ranks are on this host.
        if not args.size and not connectivity.verify():
            return 1
    except (alcoll.Error, OSError, ValueError) as error:
        sys.stderr.write(f"{prog}: {type(error).__name__}: {error}\n")
        return 1
    return ranks.run(prog, args, _check)


def _check(gpu: Gpu | None) -> bool:
    from alcoll._cli import suite

    ranks.say(f"{ranks.heading(gpu)}\n\n{'call':<32}{'cases':>6}  result")
    total, failures = 0, []
    for name, cases in suite.groups(gpu):
        # The name comes first, so that a hang shows where it is.
        ranks.say(f"{name:<32}", end="")
        outcomes = list(cases)
        mine = {label: f"rank {alcoll.rank()}: {fault}" for label, fault in outcomes if fault}
        # A rank trusts its own findings even if the exchange is broken.
        wrong = dict(mine)
        for theirs in alcoll.allgather_object(mine):
            wrong = theirs | wrong
        ranks.say(f"{len(outcomes):>6}  {f'{len(wrong)} FAILED' if wrong else 'ok'}")
        total += len(outcomes)
        failures += [f"{name} ({label}) on {fault}" for label, fault in wrong.items()]
    if not failures:
        ranks.say(f"\nAll {total:,} cases passed.")
        if alcoll.size() == 1:
            ranks.say("One rank exchanges nothing. To check more, run: alcoll check -n 4")
        return True
    ranks.say(f"\n{len(failures):,} of {total:,} cases failed, among them:")
    for failure in failures[:_FAILURES_SHOWN]:
        ranks.say(f"  {failure}")
    return False
