"""The first step of `alcoll check` on several hosts: can each host connect to each other?

Start-up needs some of those links, and a rank that lacks one knows only its peer's number. So this
comes before it, over links of its own, and rank 0, which all have reached, gathers the findings.
"""

import contextlib
import json
import os
import re
import socket
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from alcoll import _native
from alcoll._native import BackendError, PeerError, Stopwatch, Survey

# For a host's answer. A link that is refused or lost is known sooner.
_ANSWER_SECONDS = 10
# For a message to or from rank 0, which may come after such a wait.
_REPORT_SECONDS = 30
# More than a jumbo frame, so that a path which drops full packets fails too.
_PROBE = "." * 16384
_PAIRS_SHOWN = 10
_REMEDY = (
    "Let the hosts connect to each other on any TCP port, or on those of ALCOLL_PORTS. If another "
    "interface connects them, name it in ALCOLL_INTERFACE."
)


class _Host(NamedTuple):
    # Its first.
    rank: int
    name: str
    address: str
    interface: str


def verify() -> bool:
    """Whether all hosts connect. If not, rank 0 has said which do not."""
    try:
        survey = Survey.open()
    except BackendError as error:
        raise BackendError(_with_names(str(error))) from None
    if survey is None:
        return True
    identity = _native.identity()
    rank, (local_rank, address) = identity["rank"], survey.place()
    here = _Host(rank, os.uname().nodename, address, Survey.interface_of(address) or "no interface")
    if rank == 0:
        return _lead(_Mail(survey), here, range(1, identity["size"]))
    return _follow(_Mail(survey), here if local_rank == 0 else None)


class _Mail:
    """Lines of JSON between the ranks."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._unfinished: dict[int, bytes] = defaultdict(bytes)
        self._lines: dict[int, deque[bytes]] = defaultdict(deque)

    def send(self, ranks: Iterable[int], message: object) -> None:
        line = json.dumps(message).encode() + b"\n"
        for rank in ranks:
            self._survey.write(rank, line)

    def collect(
        self, ranks: Iterable[int], seconds: float
    ) -> tuple[dict[int, Any], dict[int, str]]:
        """The next message of each rank, and for each that sends none, why not."""
        awaited, watch = set(ranks), Stopwatch()
        messages, absent = {}, {}
        while awaited:
            for rank, data in self._survey.poll():
                *lines, self._unfinished[rank] = (self._unfinished[rank] + data).split(b"\n")
                self._lines[rank] += lines
            is_late = watch.elapsed() > seconds
            for rank in awaited:
                if self._lines[rank]:
                    messages[rank] = json.loads(self._lines[rank].popleft())
                elif (loss := self._survey.loss(rank)) or is_late:
                    absent[rank] = f"rank {rank} {loss or f'did not answer within {seconds} s.'}"
            awaited -= messages.keys() | absent.keys()
            time.sleep(0.002)
        return messages, absent

    def receive(self, ranks: Iterable[int]) -> dict[int, Any]:
        messages, absent = self.collect(ranks, _REPORT_SECONDS)
        if absent:
            raise PeerError(f"{os.uname().nodename}: {absent[min(absent)]}")
        return messages


def _lead(mail: _Mail, here: _Host, others: range) -> bool:
    notes = mail.receive(others)
    hosts = {0: here} | {rank: _Host(*notes[rank]) for rank in others if notes[rank]}
    mail.send(others, [(host.rank, host.address) for host in hosts.values()])
    findings = {0: _probe(mail, [(it.rank, it.address) for it in hosts.values() if it.rank])}
    findings |= mail.receive(others)
    # Both ends tell of a pair.
    failures: dict[tuple[int, ...], str] = {}
    for rank in hosts:
        for peer, route, reason in findings[rank]:
            there = hosts[peer]
            failures.setdefault(
                tuple(sorted((rank, peer))),
                f"{hosts[rank].name} ({route}) cannot connect to {there.name} ({there.address} on "
                f"{there.interface}): {reason}",
            )
    pairs = len(hosts) * (len(hosts) - 1) // 2
    if failures:
        print(f"{len(failures):,} of {pairs:,} pairs of hosts cannot connect:")
        for failure in list(failures.values())[:_PAIRS_SHOWN]:
            print(f"  {failure}")
        print(_REMEDY, flush=True)
    else:
        interfaces = ", ".join(sorted({host.interface for host in hosts.values()}))
        print(f"All {len(hosts):,} hosts connect to each other over {interfaces}.", flush=True)
    # Only now, since launchers end a job at its first failure.
    mail.send(others, not failures)
    # They answer by closing their links.
    mail.collect(others, _REPORT_SECONDS)
    return not failures


def _follow(mail: _Mail, here: _Host | None) -> bool:
    """One rank stands for its host."""
    mail.send([0], here)
    hosts = mail.receive([0])[0]
    mail.send([0], _probe(mail, [it for it in hosts if it[0] != here.rank]) if here else [])
    return bool(mail.receive([0])[0])


def _probe(mail: _Mail, peers: list[tuple[int, str]]) -> list[tuple[int, str, str]]:
    """Each peer from which no probe comes, with the route to it and the reason."""
    addresses = dict(peers)
    mail.send(addresses, _PROBE)
    _, absent = mail.collect(addresses, _ANSWER_SECONDS)
    if 0 in absent:
        raise PeerError(f"{os.uname().nodename} ({_route(addresses[0])}): {absent[0]}")
    return [(rank, _route(addresses[rank]), absent[rank]) for rank in sorted(absent)]


def _route(peer: str) -> str:
    """This host's address and interface on the way to `peer`. Nothing is sent."""
    try:
        with socket.socket(
            socket.AF_INET6 if ":" in peer else socket.AF_INET, socket.SOCK_DGRAM
        ) as it:
            it.connect((peer, 1))
            address = it.getsockname()[0].partition("%")[0]
    except OSError:
        return "no route"
    return f"{address} on {Survey.interface_of(address)}"


def _with_names(failure: str) -> str:
    """In a large job the meeting itself needs a few links, and knows their ends only by number."""
    if not (found := re.search(r"cannot reach rank \d+ at \[?([\da-f.:]+)\]?:\d+", failure)):
        return failure
    peer = found[1]
    with contextlib.suppress(OSError):
        peer = f"{socket.gethostbyaddr(peer)[0]} ({peer})"
    return f"{os.uname().nodename} ({_route(found[1])}) cannot connect to {peer}: {failure}"
