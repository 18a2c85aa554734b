"""Gives Horovod's environment variables their meaning in alcoll."""

import os


def apply() -> None:
    """Set the ALCOLL_* variables that HOROVOD_* ones stand for. Those that are set already win."""
    timeline = os.environ.get("HOROVOD_TIMELINE", "")
    if timeline not in ("", "DYNAMIC"):
        os.environ.setdefault("ALCOLL_TRACE", timeline)
