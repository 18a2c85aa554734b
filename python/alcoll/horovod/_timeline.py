"""Horovod's timeline, which is alcoll's trace."""

import os

from alcoll import _native, _regroup
from alcoll.horovod import _job

# Whether the program has started or stopped the timeline since `init`.
_is_switched = False
# The file that it has started, if that is still being written.
_path: str | None = None


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Record rank 0's calls in a new file, until `stop_timeline`. There are no cycles to mark."""
    _job.current()
    if not os.environ.get("HOROVOD_TIMELINE"):
        raise ValueError(
            "a timeline can be started only if HOROVOD_TIMELINE is set\n"
            "Set HOROVOD_TIMELINE=DYNAMIC, or pass --timeline-filename DYNAMIC to horovodrun."
        )
    path = os.path.abspath(file_path)
    if path != _path:
        _switch(path, fresh=True)


def stop_timeline() -> None:
    """Finish the timeline's file."""
    _job.current()
    _switch(None, fresh=False)


def reset() -> None:
    global _is_switched, _path
    _is_switched, _path = False, None


def _switch(path: str | None, fresh: bool) -> None:
    global _is_switched, _path
    _is_switched, _path = True, None
    # The call is not collective, so no other rank could know when the file has been emptied.
    _native.set_trace(path if _job.current().rank() == 0 else None, fresh)
    _path = path


def _resume() -> None:
    """A new world starts with the settings of the first."""
    if _is_switched and _job.job:
        _switch(_path, fresh=False)


_regroup.after_each(_resume)
