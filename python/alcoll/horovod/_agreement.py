"""What follows from all ranks' pending requests. Every rank comes to the same plan."""

import enum
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from alcoll import _native
from alcoll._native import CollectiveTimeout, Communicator, DeadlockError, Error, MismatchError
from alcoll.horovod._requests import Framework, Request, Signature

# A kind and a name, or an unnamed request's place among those that are pending.
Key = tuple[str, str] | int
JOIN = ("join", "join")

# For so long a rank must be seen to wait, so that a thread that is just waking does not count.
_DEADLOCK_SECONDS = 2.0
_SHOWN = 6


class Verdict(enum.Enum):
    """A rank's word on rounds in which nothing is ready."""

    MAY_SUBMIT = enum.auto()
    BLOCKED = enum.auto()
    TIMED_OUT = enum.auto()


@dataclass
class Report:
    pending: dict[Key, Signature]
    has_joined: bool
    verdict: Verdict


@dataclass
class Plan:
    ready: dict[Key, Signature] = field(default_factory=dict)
    errors: dict[Key, Error] = field(default_factory=dict)
    have_all_joined: bool = False
    has_leftovers: bool = False
    reports: Sequence[Report] = ()
    ranks: Sequence[int] = ()


def plan(reports: Sequence[Report], ranks: Sequence[int]) -> Plan:
    active = [report.pending for report in reports if not report.has_joined]
    result = Plan(have_all_joined=not active, reports=reports, ranks=ranks)
    keys = dict.fromkeys(key for report in reports for key in report.pending)
    for key in keys:
        if all(key in pending for pending in active):
            sides = {rank: r.pending.get(key) for rank, r in zip(ranks, reports, strict=True)}
            signature = next(filter(None, sides.values()))
            if error := _objection(key, signature, sides):
                result.errors[key] = error
            else:
                result.ready[key] = signature
    if active and not (result.ready or result.errors):
        verdicts = {report.verdict for report in reports}
        if verdicts == {Verdict.BLOCKED} or Verdict.TIMED_OUT in verdicts:
            kind = CollectiveTimeout if Verdict.TIMED_OUT in verdicts else DeadlockError
            text = _unmatched(result)
            result.errors = {key: kind(text) for key in keys}
    is_settled = len(result.ready) + len(result.errors) == len(keys)
    result.has_leftovers = not is_settled or 0 < len(active) < len(reports)
    return result


def _objection(key: Key, first: Signature, sides: dict[int, Signature | None]) -> Error | None:
    if any(side is not None and side != first for side in sides.values()):
        texts = {rank: str(side) for rank, side in sides.items() if side is not None}
        return MismatchError(
            f"Mismatched {_name(key)}\n{_lines(texts)}Every rank must make the same call with the "
            "same dtype and shape. No data was changed."
        )
    joined = [rank for rank, side in sides.items() if side is None]
    if joined and first.kind not in ("allreduce", "barrier"):
        kind = "broadcast" if "broadcast_object" in first.note else first.kind.replace("_", "")
        return MismatchError(
            f"{kind.capitalize()} is not supported with Join at this time: "
            f"{_ranks(joined)} called join(), and has no data for it. Make this call after join()."
        )
    return None


def stand_in(signature: Signature, framework: Framework) -> Request:
    """A joined rank's part in another's request."""
    tensors = [framework.neutral(spec, signature.op or "sum") for spec in signature.specs]
    request = Request(signature.kind, tensors, framework, op=signature.op, note=signature.note)
    framework.note_stream(request)
    return request


def _name(key: Key) -> str:
    return "unnamed call" if isinstance(key, int) else f"{key[0]} {key[1]!r}"


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {_some(map(str, ranks))}"


def _some(words: Iterable[str]) -> str:
    every = list(words)
    return ", ".join(every[:_SHOWN]) + f" and {len(every) - _SHOWN} more" * (len(every) > _SHOWN)


def _lines(texts: dict[int, str]) -> str:
    groups: dict[str, list[int]] = {}
    for rank, text in texts.items():
        groups.setdefault(text, []).append(rank)
    shown = list(groups.items())[: 2 * _SHOWN]
    return "".join(f"  {_ranks(ranks)}: {text}\n" for text, ranks in shown)


def _unmatched(plan: Plan) -> str:
    texts = {
        rank: "join()"
        if report.has_joined
        else _some(f"{_name(key)}, {each}" for key, each in report.pending.items())
        for rank, report in zip(plan.ranks, plan.reports, strict=True)
    }
    return (
        f"ranks wait for calls that others have not made\n{_lines(texts)}Every rank must make the "
        "same calls with the same names. Blocking ones must also come in the same order."
    )


class Stall:
    """A run of rounds in which nothing is ready, as this rank sees it."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self._warn_after = comm, _native.properties(comm)["warn_after"]
        self._watch: _native.Stopwatch | None = None
        # The number of submissions, and when this rank was first seen to be blocked with that.
        self._blocked: tuple[int, float] | None = None
        self._has_warned = False

    @property
    def has_begun(self) -> bool:
        return self._watch is not None

    def seconds(self) -> float:
        return self._watch.elapsed() if self._watch else 0.0

    def note(self, plan: Plan) -> None:
        if plan.ready or plan.errors or not plan.has_leftovers:
            self._watch, self._blocked, self._has_warned = None, None, False
            return
        self._watch = self._watch or _native.Stopwatch()
        is_due = self._comm.rank() == 0 and self.seconds() > self._warn_after
        if is_due and not self._has_warned:
            self._has_warned = True
            print(f"alcoll: warning: {_unmatched(plan)}", file=sys.stderr, flush=True)

    def verdict(self, submissions: int, is_awaited: bool, has_joined: bool) -> Verdict:
        seconds = self.seconds()
        if has_joined:
            return Verdict.BLOCKED
        if seconds < _DEADLOCK_SECONDS / 10:
            return Verdict.MAY_SUBMIT
        if seconds > _native.properties(self._comm)["timeout"]:
            return Verdict.TIMED_OUT
        if not (is_awaited and _native.is_alone()):
            self._blocked = None
        elif self._blocked is None or self._blocked[0] != submissions:
            self._blocked = submissions, seconds
        elif seconds - self._blocked[1] > _DEADLOCK_SECONDS:
            return Verdict.BLOCKED
        return Verdict.MAY_SUBMIT
