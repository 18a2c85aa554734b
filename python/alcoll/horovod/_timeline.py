"""Horovod's timeline, which is alcoll's trace."""

_REMEDY = "Set HOROVOD_TIMELINE to a file's name before the job starts."


def start_timeline(file_path: str, mark_cycles: bool = False) -> None:
    raise ValueError(f"a timeline cannot be started while the job runs\n{_REMEDY}")


def stop_timeline() -> None:
    raise ValueError(f"a timeline cannot be stopped while the job runs\n{_REMEDY}")
