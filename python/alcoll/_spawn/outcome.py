"""How each rank ended, and which of several failures the caller gets."""

import enum
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from alcoll._native import Error, MismatchError, PeerError
from alcoll._spawn import pickling

_OTHERS_SHOWN = 8


class Blame(enum.IntEnum):
    """The higher, the more likely a rank is the cause of the job's failure."""

    NONE = enum.auto()
    LOST_A_PEER = enum.auto()
    # What the peers of a rank with invalid arguments get.
    MISMATCH = enum.auto()
    RAISED = enum.auto()
    # Its peers may have raised anything, since other libraries have no `PeerError`.
    DIED = enum.auto()

    @classmethod
    def of(cls, error: BaseException) -> "Blame":
        """Frameworks wrap alcoll's errors in their own, so the whole chain counts."""
        seen = set()
        link: BaseException | None = error
        while link is not None and id(link) not in seen:
            if isinstance(link, PeerError | MismatchError):
                return cls.LOST_A_PEER if isinstance(link, PeerError) else cls.MISMATCH
            seen.add(id(link))
            link = link.__cause__ or link.__context__
        return cls.RAISED


class Outcome(NamedTuple):
    rank: int
    blame: Blame
    # The result or the exception. Without either, the caller raises `summary`.
    pickled: bytes | None = None
    summary: str = ""
    traceback: str = ""

    @classmethod
    def of_failure(cls, rank: int, what: str, error: BaseException) -> "Outcome":
        text = "".join(traceback.format_exception(error)).rstrip()
        return cls(rank, Blame.of(error), None, f"rank {rank} {what}", text)


class RankTraceback(Exception):
    """The `__cause__` of what a job raises. Its text is the traceback on the rank."""


def describe(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def results(outcomes: list[Outcome], definitions: Sequence[pickling.Definition]) -> list[Any]:
    """Empties `outcomes`, which are in order of arrival. Raises if a rank has failed."""
    if failures := [outcome for outcome in outcomes if outcome.blame != Blame.NONE]:
        outcomes.clear()
        raise _exception(failures, definitions)
    outcomes.sort(key=lambda outcome: outcome.rank, reverse=True)
    values = []
    while outcomes:
        # One at a time, so that large results are not all held twice.
        outcome = outcomes.pop()
        try:
            values.append(pickling.loads(outcome.pickled or b"", definitions))
        except Exception as error:
            raise Error(
                f"the result of rank {outcome.rank} cannot be unpickled here: {describe(error)}. "
                "Return plain data, such as numbers and arrays."
            ) from error
    return values


def _exception(
    failures: list[Outcome], definitions: Sequence[pickling.Definition]
) -> BaseException:
    cause = max(failures, key=lambda failure: failure.blame)
    error: BaseException = Error(cause.summary)
    if cause.pickled is not None:
        try:
            error = pickling.loads(cause.pickled, definitions)
        except Exception as reason:
            error = Error(f"{cause.summary}\nIt cannot be unpickled here: {describe(reason)}")
    lines = [f"on rank {cause.rank}:", cause.traceback] if cause.traceback else []
    others = [failure.summary.partition("\n")[0] for failure in failures if failure is not cause]
    lines += [f"Also, {other}" for other in others[:_OTHERS_SHOWN]]
    if len(others) > _OTHERS_SHOWN:
        lines.append(f"Also, {len(others) - _OTHERS_SHOWN} more ranks failed.")
    if lines:
        error.__cause__ = RankTraceback("\n".join(lines))
    return error
