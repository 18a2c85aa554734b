"""Gives Horovod's environment variables their meaning in alcoll.

Those that are not named here only tune or build Horovod's internals, and have no effect.
"""

import math
import os
import sys
import warnings
from collections.abc import Iterator

from alcoll import _native, _regroup
from alcoll.horovod import _timeline

# alcoll's debug logs every call, as Horovod's trace does.
LOG_LEVELS = {
    "TRACE": "debug",
    "DEBUG": "info",
    "INFO": "info",
    "WARNING": "warn",
    "ERROR": "error",
    "FATAL": "error",
}
_CHOICES = {"HOROVOD_CONTROLLER": ("MPI", "GLOO"), "HOROVOD_CPU_OPERATIONS": ("MPI", "GLOO", "CCL")}
_SHORTEST_LINK_TIMEOUT = 3

# What the last `apply` has set, which the next must not take for the user's choice.
_applied: dict[str, str] = {}


def apply() -> None:
    """Set the ALCOLL_* variables that HOROVOD_* ones stand for. Those that are set already win."""
    for name, choices in _CHOICES.items():
        if (value := _text(name)) and value.upper() not in choices:
            raise ValueError(f"{name} is {value!r}. Set it to {' or '.join(choices)}, or unset it.")
    try:
        identity = _native.identity()
    except _native.Error:
        identity = None
    _refuse_other_launchers(identity)
    _warn_of_lone_mpi(identity)
    wanted = dict(_translations(is_first=not identity or identity["rank"] == 0))
    for name, value in _applied.items():
        if os.environ.get(name) == value:
            del os.environ[name]
    _applied.clear()
    _applied.update({name: value for name, value in wanted.items() if not _text(name)})
    os.environ.update(_applied)
    _timeline.reset()


def link_timeout() -> Iterator[tuple[str, str]]:
    """Gloo's timeout finds peers that have fallen silent. A slow rank does not run into it."""
    if seconds := _seconds("HOROVOD_GLOO_TIMEOUT_SECONDS"):
        yield "ALCOLL_LINK_TIMEOUT", str(max(seconds, _SHORTEST_LINK_TIMEOUT))


def _translations(is_first: bool) -> Iterator[tuple[str, str]]:
    yield from link_timeout()
    path = os.environ.get("HOROVOD_TIMELINE", "")
    # Horovod needs the folder only on rank 0's host.
    if path not in ("", "DYNAMIC") and (is_first or os.path.isdir(os.path.dirname(path) or ".")):
        yield "ALCOLL_TRACE", os.path.abspath(path)
    if interface := _text("HOROVOD_GLOO_IFACE"):
        yield "ALCOLL_INTERFACE", interface
    if level := _text("HOROVOD_LOG_LEVEL"):
        if level.upper() in LOG_LEVELS:
            yield "ALCOLL_LOG", LOG_LEVELS[level.upper()]
        else:
            message = f"HOROVOD_LOG_LEVEL={level} is ignored: it is none of {', '.join(LOG_LEVELS)}"
            warnings.warn(message, stacklevel=1)
    is_unchecked = _text("HOROVOD_STALL_CHECK_DISABLE").lower() not in ("", "0", "false")
    for name, ours in (
        ("HOROVOD_STALL_CHECK_TIME_SECONDS", "ALCOLL_WARN_AFTER"),
        ("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", "ALCOLL_TIMEOUT"),
    ):
        seconds = math.inf if is_unchecked else _seconds(name)
        if seconds is not None:
            yield ours, str(seconds or math.inf)


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _seconds(name: str) -> float | None:
    if not (text := _text(name)):
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError(f"{name} is {text!r}. Set it to a number of seconds, such as 60.")
    return seconds


def _refuse_other_launchers(identity: dict[str, object] | None) -> None:
    """Those that speak Gloo's rendezvous, even within a task of a launcher that alcoll knows."""
    size, address = _text("HOROVOD_SIZE"), _text("HOROVOD_GLOO_RENDEZVOUS_ADDR")
    if not address or not size:
        return
    if identity and str(identity["size"]) == size:
        # An elastic job that starts with one worker expects more.
        may_grow = _text("HOROVOD_ELASTIC") == "1" and identity["launcher"] == "no launcher"
        if not may_grow:
            return
    raise ValueError(
        f"HOROVOD_GLOO_RENDEZVOUS_ADDR={address} and HOROVOD_SIZE={size} come from a launcher that "
        "serves Gloo's rendezvous, which alcoll does not use\n"
        "Start the job with alcoll-horovod's horovodrun, mpirun or srun. Or also give each process "
        "RANK, WORLD_SIZE, MASTER_ADDR, MASTER_PORT and ALCOLL_SECRET."
    )


def _warn_of_lone_mpi(identity: dict[str, object] | None) -> None:
    """As under `horovodrun --gloo`."""
    mpi = sys.modules.get("mpi4py.MPI")
    if not (mpi and identity and _text("HOROVOD_SIZE")) or identity["size"] == 1:
        return
    if mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() == 1:
        message = "mpi4py sees each rank as a job of one. To use it, start them with mpiexec."
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _follow_world() -> None:
    """Scripts read these after a reset too."""
    if "HOROVOD_RANK" in os.environ:
        for question in (_native.rank, _native.size, _native.local_rank, _native.local_size):
            os.environ[f"HOROVOD_{question.__name__.upper()}"] = str(question())


_regroup.after_each(_follow_world)
