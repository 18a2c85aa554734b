"""A rank's place in a process set, as a number or, where a graph outlasts a regroup, as an op."""

from typing import Any

from alcoll.horovod import _job
from alcoll.horovod.tensorflow import _routes, _sessions


def _ranks(set_id: int | None) -> list[int]:
    return _job.current().ranks_of(set_id)


def size(set_id: int | None) -> Any:
    if _sessions.is_building():
        return _routes.number(lambda: len(_ranks(set_id)), None)
    return len(_ranks(set_id))


def rank(set_id: int | None) -> Any:
    """0 outside the set, where its calls fail anyway."""

    def find() -> int:
        ours = _job.current().rank()
        return _ranks(set_id).index(ours) if ours in _ranks(set_id) else 0

    return _routes.number(find, None) if _sessions.is_building() else find()
