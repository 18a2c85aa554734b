"""What `alcoll run --dry-run` prints. It resolves no name and contacts no host itself."""

import argparse
import itertools
import json
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

from alcoll import _native
from alcoll._cli import elastic, forwarding, launchers, tuning
from alcoll._cli.elastic import Elasticity
from alcoll._cli.handover import Handover
from alcoll._cli.hosts import Layout
from alcoll._cli.ssh import SshJob

# The descriptor that the printed command reads its hostfile from.
_HOSTFILE = 3

# For each number of ranks that some host has, the CPUs of each of them.
_Cpus = dict[int, list[list[int]]]


def show_local(
    layout: Layout, elasticity: Elasticity | None, args: argparse.Namespace, command: list[str]
) -> None:
    plan = _native.plan_job(layout.size, command, tuning.request(args))
    ranks = plan.pop("ranks")
    if any("env" in rank for rank in ranks):
        plan["rank_env"] = [rank.get("env", {}) for rank in ranks]
    cpus = {layout.size: [rank["cpus"] for rank in ranks]}
    _show(plan, layout, elasticity, cpus, as_json=args.json)


def show_on_hosts(
    layout: Layout, elasticity: Elasticity | None, args: argparse.Namespace, command: list[str]
) -> None:
    notes = ["The CPUs assume that every host is like this one. Each host works out its own."]
    plan: dict[str, Any] = {"command": command}
    try:
        launcher = launchers.find(args.launcher)
    except launchers.LauncherError as error:
        launcher = launchers.assume(args.launcher)
        notes += [_obstacle(error), f"The launcher's flags assume {launcher.name}."]
    else:
        try:
            if launcher:
                launcher.check(layout)
            else:
                SshJob(layout, args, command).check()
        except launchers.LauncherError as error:
            notes.append(_obstacle(error))
    if launcher:
        handover = Handover(launcher, layout, args, command)
        plan["env"] = handover.variables
        plan["launcher"] = handover.command(f"/dev/fd/{_HOSTFILE}")
        plan["hostfile"] = handover.hostfile
    else:
        job = SshJob(layout, args, command)
        plan["env"] = job.variables
        plan["launcher"] = job.login("HOST")
        plan["ssh_hosts"] = [host for at, host in enumerate(layout.hosts) if at != layout.here]
        notes.append("The command, its folder and its variables reach each host on ssh's stdin.")
        if unset := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in job.forwarded]:
            notes.append(f"Rank 0's host chooses {' and '.join(unset)} when the job starts.")
    if not os.environ.get(forwarding.SECRET):
        notes.append(f"A new {forwarding.SECRET} is made when the job starts.")
    plan["notes"] = notes
    cpus = {count: tuning.local_cpus(args, count) for count in set(layout.counts)}
    _show(plan, layout, elasticity, cpus, as_json=args.json)


def _obstacle(error: launchers.LauncherError) -> str:
    return "This job cannot start here: " + str(error).replace("\n", ". ")


def _show(
    plan: dict[str, Any],
    layout: Layout,
    elasticity: Elasticity | None,
    cpus: _Cpus,
    *,
    as_json: bool,
) -> None:
    if elasticity:
        plan["elastic"] = elastic.describe(elasticity)
    # End quietly under `| head`, and write bytes because arguments need not be valid text.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    pieces = (_json if as_json else _text)(plan, layout, cpus)
    while chunk := "".join(itertools.islice(pieces, 4096)):
        sys.stdout.buffer.write(os.fsencode(chunk))


def _json(plan: dict[str, Any], layout: Layout, cpus: _Cpus) -> Iterator[str]:
    """Ranks are formatted directly, which is several times as fast as building objects to dump."""
    yield '{"ranks": ['
    for rank, host, local, own in _ranks(layout, cpus, json.dumps, str):
        start = ", {" if rank else "{"
        yield f'{start}"rank": {rank}, "host": {host}, "local_rank": {local}, "cpus": {own}}}'
    yield f"], {json.dumps(plan).removeprefix('{')}\n"


def _text(plan: dict[str, Any], layout: Layout, cpus: _Cpus) -> Iterator[str]:
    yield f"command: {shlex.join(plan['command'])}\n"
    yield f"environment: {_assignments(plan['env'])}\n"
    for rank, variables in enumerate(plan.get("rank_env", ())):
        yield f"environment of rank {rank}: {_assignments(variables)}\n"
    if "ssh_hosts" in plan:
        yield f"launcher: {shlex.join(plan['launcher'])}\n"
        yield f"for each HOST of: {' '.join(plan['ssh_hosts'])}\n"
    elif "launcher" in plan:
        # No host has this name, so the text works in a shell as it stands.
        yield f"launcher: {shlex.join(plan['launcher'])} {_HOSTFILE}<<'END HOSTS'\n"
        yield f"{plan['hostfile']}END HOSTS\n"
    if limits := plan.get("elastic"):
        given = {name: str(value) for name, value in limits.items() if value is not None}
        yield f"elastic: {_assignments(given)}\n"
    for note in plan.get("notes", ()):
        yield f"note: {note}\n"
    for rank, host, local, own in _ranks(layout, cpus, str, _ranges):
        yield f"rank {rank}: host {host}, local rank {local}, CPUs {own}\n"


def _assignments(variables: dict[str, str]) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())


def _ranks(
    layout: Layout,
    cpus: _Cpus,
    show_host: Callable[[str], str],
    show_cpus: Callable[[list[int]], str],
) -> Iterator[tuple[int, str, int, str]]:
    """Each rank with its host, local rank and CPUs."""
    names = list(map(show_host, layout.hosts))
    shown = {count: list(map(show_cpus, lists)) for count, lists in cpus.items()}
    counts = layout.counts
    placed = [0] * len(counts)
    rank = 0
    for host, ranks in layout.blocks:
        name, own = names[host], shown[counts[host]]
        for local in range(placed[host], placed[host] + ranks):
            yield rank, name, local, own[local]
            rank += 1
        placed[host] += ranks


def _ranges(numbers: list[int]) -> str:
    """Write [0, 1, 2, 5] as "0-2,5"."""
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
