"""The hidden `alcoll _rank`: places one rank that another launcher started, and becomes it."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys

from alcoll import _native
from alcoll._cli import tuning


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser("_rank", allow_abbrev=False)
    tuning.add_options(parser)
    parser.add_argument("command", metavar="COMMAND", nargs=argparse.REMAINDER)
    parser.set_defaults(handler=_handle)


def _handle(args: argparse.Namespace) -> int:
    return become(args, args.command[1:] if args.command[:1] == ["--"] else args.command)


def become(args: argparse.Namespace, command: list[str]) -> int:
    """Place this process and replace it with `command`. Return a status only if that fails."""
    if not command or not command[0]:
        _say("no command was given")
        return 2
    try:
        cpus, variables, warnings = _native.rank_setup(tuning.request(args))
    except ValueError as error:
        _say(str(error))
        return 2
    for warning in warnings:
        _say(f"warning: {warning}")
    if cpus:
        # A sandbox may forbid it, and the rank is then only slower.
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cpus)
    return execute(command, variables)


def execute(command: list[str], variables: dict[str, str]) -> int:
    """Replace this process with `command`. Return a status only if that fails."""
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | variables)
    except FileNotFoundError:
        _say(f"{command[0]}: command not found")
        return 127
    except OSError as error:
        _say(f"{command[0]}: cannot be run: {error.strerror}")
        return 126


def _say(text: str) -> None:
    sys.stderr.write(f"alcoll run: {os.uname().nodename}: {text}\n")
    sys.stderr.flush()
