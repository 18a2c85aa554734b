"""`alcoll run`: start ranks on this host or through ssh, or hand them to the site's launcher.

The supervision of ranks is in the crate alcoll-launch.
"""

from __future__ import annotations

import argparse
import functools
import sys

from alcoll import _native
from alcoll._cli import elastic, hosts, tuning


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "run",
        help="start ranks on this host or on many",
        usage="%(prog)s [-n N] [--ppn N] [--hostfile FILE | -H LIST] [OPTION ...] "
        "COMMAND [ARG ...]",
        description="Start copies of a command as the ranks of one job. "
        "Ranks on other hosts are started through srun, mpiexec or ssh.",
        epilog="example: alcoll run -n 4 python train.py --epochs 3",
        # Or argparse rejects arguments of the command that look like ambiguous abbreviations.
        allow_abbrev=False,
    )
    hosts.add_options(parser)
    elastic.add_options(parser)
    tuning.add_options(parser)
    parser.add_argument(
        "--launcher",
        metavar="PROGRAM",
        help="ssh, or the mpiexec or srun to use; "
        "default: srun under Slurm, else the first mpiexec, else ssh",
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
        if elastic.is_wanted(args):
            layout, elasticity = elastic.plan(args)
        else:
            layout, elasticity = hosts.layout(args) or hosts.this_host(args), None
        for text in tuning.unmet(args):
            print(f"alcoll run: note: {text}", file=sys.stderr)
        if layout.is_local and args.launcher in (None, "ssh") and not args.discover:
            return _run_here(layout, elasticity, args, command)
        if elasticity:
            args.launcher = args.launcher or "ssh"
        return _run_on_hosts(layout, elasticity, args, command)
    except ValueError as error:
        parser.error(str(error))
    except OSError as error:
        print(f"alcoll run: {error}", file=sys.stderr)
        return 1


def _run_here(
    layout: hosts.Layout,
    elasticity: elastic.Elasticity | None,
    args: argparse.Namespace,
    command: list[str],
) -> int:
    if layout.size > _native.MAX_LOCAL_RANKS:
        raise ValueError(
            f"the number of ranks on this host must be from 1 to {_native.MAX_LOCAL_RANKS}, "
            f"not '{layout.size}'"
        )
    if not args.dry_run:
        return _native.run_job(layout.size, command, tuning.request(args), elasticity)
    from alcoll._cli import dry_run

    dry_run.show_local(layout, elasticity, args, command)
    return 0


def _run_on_hosts(
    layout: hosts.Layout,
    elasticity: elastic.Elasticity | None,
    args: argparse.Namespace,
    command: list[str],
) -> int:
    from alcoll._cli import dry_run, handover, launchers, ssh

    if args.dry_run:
        dry_run.show_on_hosts(layout, elasticity, args, command)
        return 0
    launcher = launchers.find(args.launcher)
    if launcher is None:
        return ssh.SshJob(layout, args, command).run(elasticity)
    launcher.check(layout)
    handover.Handover(launcher, layout, args, command).execute()
