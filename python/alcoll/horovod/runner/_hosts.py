"""Where the ranks of `horovodrun` go, and what may become of an elastic job."""

import argparse
import math
import os
import time
from collections.abc import Callable

from alcoll import _native
from alcoll._cli.elastic import Elasticity
from alcoll._cli.hosts import Layout
from alcoll.horovod.runner._options import WHOLE

_ELASTIC_TIMEOUT = 600
_DISCOVERY_PERIOD = 1


def is_elastic(args: argparse.Namespace) -> bool:
    return (args.host_discovery_script, args.min_num_proc) != (None, None)


def seconds(option: int | None, variable: str) -> int | None:
    """An option's value, or else its variable's. As in Horovod, 0 is as good as none."""
    try:
        return option or WHOLE(os.environ.get(variable) or "0") or None
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"{variable}: {error}") from None


def check(args: argparse.Namespace) -> None:
    """Refuses options that contradict each other."""
    in_lsf = "LSB_JOBID" in os.environ
    if args.num_proc is None and not (in_lsf and args.host_discovery_script is None):
        raise ValueError("the number of ranks is required, as in: horovodrun -np 4 python train.py")
    if not is_elastic(args):
        return
    most = args.max_num_proc or math.inf
    for name, count in (("--min-np", args.min_num_proc), ("-np", args.num_proc)):
        if count and count > most:
            raise ValueError(f"{name} is {count}, which is more than --max-np {most}")
    shortest, longest = args.blacklist_cooldown_range or (0, 0)
    if shortest > longest:
        raise ValueError(
            f"--blacklist-cooldown-range takes the shorter time first: {longest} {shortest}"
        )


def plan(args: argparse.Namespace, say: Callable[[str], None]) -> tuple[Layout, Elasticity | None]:
    """The first ranks. This waits for a discovery script to print enough slots."""
    if not is_elastic(args):
        hosts = _named(args)
        _count_slots(hosts, args.num_proc or 1)
        return Layout(*hosts.layout(args.num_proc, None)), None
    first = max(args.num_proc or 1, args.min_num_proc or 1)
    timeout = seconds(args.elastic_timeout, "HOROVOD_ELASTIC_TIMEOUT") or _ELASTIC_TIMEOUT
    script, default_slots = args.host_discovery_script, args.slots_per_host or 1
    hosts = _discover(script, default_slots, first, timeout, say) if script else _named(args)
    most = args.max_num_proc or _native.MAX_RANKS
    layout = Layout(*hosts.layout(min(most, _count_slots(hosts, first)), None))
    cooldown = args.blacklist_cooldown_range
    return layout, Elasticity(
        min_ranks=args.min_num_proc or args.num_proc,
        max_ranks=most,
        max_restarts=None,
        listing=hosts.listing(None, _native.MAX_RANKS),
        discover=(script, None) if script else None,
        default_slots=default_slots,
        max_regroups=args.reset_limit,
        # Nothing else can bring a slot.
        wait_for_slots=timeout if script or cooldown else 0,
        cooldown=tuple(cooldown or (math.inf, math.inf)),  # type: ignore[arg-type]
    )


def _named(args: argparse.Namespace) -> _native.HostList:
    if args.hostfile is not None:
        return _native.HostList.from_file(args.hostfile)
    if args.hosts:
        return _native.HostList.from_list(args.hosts)
    # Horovod knows no other scheduler, so a script for Slurm names its hosts or means this one.
    if "LSB_JOBID" in os.environ:
        allocation = _native.HostList.from_allocation()
        if allocation and not (args.num_proc and allocation[1].is_local()):
            return allocation[1]
    if not args.num_proc:
        raise ValueError("LSF names no hosts, so -np is required")
    return _native.HostList.from_list(f"localhost:{args.num_proc}")


def _slots(hosts: _native.HostList) -> int:
    return Layout(*hosts.layout(None, None)).size


def _count_slots(hosts: _native.HostList, needed: int) -> int:
    if (slots := _slots(hosts)) < needed:
        raise ValueError(
            f"too few slots: {needed} ranks were asked for, but the hosts have {slots}\n"
            "Lower -np, add hosts, or give them slots, as in -H a:4 or a hostfile's `a slots=4`."
        )
    return slots


def _discover(
    script: str, default_slots: int, needed: int, timeout: int, say: Callable[[str], None]
) -> _native.HostList:
    """A script that fails at its first run is taken to be wrong, and later to be unlucky."""
    deadline, is_first = time.monotonic() + timeout, True
    while True:
        try:
            hosts = _native.HostList.from_command(script, None, default_slots)
        except OSError as error:
            state = str(error).replace("--discover", "--host-discovery-script")
            if is_first and not state.endswith("it names no hosts"):
                raise OSError(state) from None
        else:
            if _slots(hosts) >= needed:
                return hosts
            state = f"--host-discovery-script prints {_slots(hosts)}"
        if time.monotonic() >= deadline:
            raise TimeoutError(
                f"timed out after {timeout} s waiting for {needed} slots: {state}\n"
                "Add hosts, lower -np, or raise --elastic-timeout."
            )
        if is_first:
            say(f"waiting up to {timeout} s for {needed} slots: {state}")
        is_first = False
        time.sleep(_DISCOVERY_PERIOD)
