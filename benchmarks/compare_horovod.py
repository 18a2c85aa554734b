"""Time `horovod.torch` on alcoll in turns with Horovod 0.28.1 over MPICH, and print Markdown.

Horovod runs with its defaults, and tuned: each row has the faster of cycles of 0 and 0.1 ms. A
ratio is the median, over the rounds, of its time divided by alcoll's. Its background thread never
sleeps for long, so each job is suspended between its turns. `make .envs/horovod/.ready` installs
it.

The two sides have different releases of torch, so each step is also timed with no communication.
The exit status is 1 if a job fails or a result is wrong. A missed target does not change it.
"""

import argparse
import contextlib
import functools
import os
import signal
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jobs import START_LIMIT, Job, JobError
from launchers import ENVS, Team

from alcoll._cli.options import byte_sizes, rank_count, show_size

_RANK = Path(__file__).resolve().with_name("horovod_rank.py")
_TURN = 0.1
_TUNED = {
    "HOROVOD_STALL_CHECK_DISABLE": "1",
    # These save it the page faults of its temporaries.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
}
_SETTINGS = {
    "alcoll": {},
    "Horovod": {},
    # With no pause its thread takes a core, which pays only if one is free.
    **{f"Horovod, {ms} ms": _TUNED | {"HOROVOD_CYCLE_TIME": ms} for ms in ("0", "0.1")},
}


class _Case(NamedTuple):
    title: str
    # A function of the rank program, and its arguments.
    task: tuple[Any, ...]
    # The least ratio to Horovod with its defaults.
    target: float | None = None


def _cases(args: argparse.Namespace) -> Iterator[_Case]:
    for nbytes in args.sizes:
        target = 50 if nbytes <= 1024 else 3 if nbytes == 64 << 20 else None
        yield _Case(f"allreduce, {show_size(nbytes)}", ("allreduce", nbytes), target)
    most = max(args.sizes)
    yield _Case(f"allreduce_, {show_size(most)}", ("allreduce", most, True))
    yield _Case("100 named calls of 1 KiB, in one order", ("named", 100, False))
    yield _Case("the same, in each rank's own order", ("named", 100, True))
    for width, layers in [(128, 20), (2048, 6)]:
        title = f"step, {layers * width * (width + 1) / 1e6:.2g} million parameters"
        yield _Case(title, ("step", width, layers, True), 1)
        yield _Case("the same, with no communication", ("step", width, layers, False))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("-n", dest="ranks", type=rank_count, default=2, help="default: %(default)s")
    add("--sizes", type=byte_sizes, default="4,1Ki,256Ki,4Mi,64Mi", help="default: %(default)s")
    add("--rounds", type=int, default=15, help="turns for each contender; default: %(default)s")
    add("--only", choices=["allreduce", "named", "step"], help="leave the other rows out")
    args = parser.parse_args()
    if args.rounds < 1 or args.ranks < 2:
        parser.error("--rounds must be at least 1, and -n at least 2")
    if not (ENVS / "horovod/bin/mpiexec").exists():
        parser.error("Horovod is not installed. Run `make .envs/horovod/.ready`.")
    return args


def _launch(team: Team, folder: Path) -> tuple[list[str], dict[str, str]]:
    # Unbound, Horovod's threads often meet on one CPU, and it then takes ten times as long.
    binding = "core" if team.ranks <= len(os.sched_getaffinity(0)) else "none"
    run = [sys.executable, "-m", "alcoll", "run"]
    if team.library == "alcoll":
        start = [*run, "-n", str(team.ranks), sys.executable]
    else:
        # `alcoll run` ends all that descends from it; a killed mpiexec leaves its ranks spinning.
        tools = ENVS / "horovod/bin"
        mpiexec = [str(tools / "mpiexec"), "-bind-to", binding, "-n", str(team.ranks)]
        start = [*run, "--bind", "none", "-n", "1", *mpiexec, str(tools / "python")]
    env = {**os.environ, **_SETTINGS[team.library], "OMP_NUM_THREADS": "1"}
    return [*start, str(_RANK), str(folder / "socket"), str(START_LIMIT)], env


class _Contender:
    def __init__(self, name: str, ranks: int, closing: contextlib.ExitStack) -> None:
        self.name, self._job = name, Job(Team(name, ranks), _launch)
        closing.callback(self._job.close, 5)
        self.version = self._job.join()
        self._pids = self._job.ask("pid")
        closing.callback(self._signal, signal.SIGCONT)
        self._signal(signal.SIGSTOP)

    def _signal(self, number: int) -> None:
        for pid in self._pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def ask(self, *request: Any) -> list[Any]:
        self._signal(signal.SIGCONT)
        try:
            return self._job.ask(*request, limit=START_LIMIT)
        finally:
            self._signal(signal.SIGSTOP)

    def seconds(self, calls: int) -> float:
        """For one call, on the slowest rank."""
        return float(max(self.ask("time", calls)))


def _take_turns(contenders: list[_Contender], case: _Case, rounds: int) -> list[list[float]]:
    for each in contenders:
        if not all(each.ask("prepare", *case.task)):
            raise JobError(f"{each.name} gave a wrong result in '{case.title}'")
    times = {each: [min(each.seconds(calls) for calls in (1, 3))] for each in contenders}
    for number in range(rounds):
        first = number % len(contenders)
        for each in contenders[first:] + contenders[:first]:
            times[each].append(each.seconds(max(round(_TURN / min(times[each][-2:])), 2)))
    return [each[1:] for each in times.values()]


def _ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(other / own for own, other in zip(ours, theirs, strict=True))


def _row(case: _Case, times: list[list[float]]) -> str:
    times = [*times[:2], min(times[2:], key=statistics.median)]
    ratios = list(map(functools.partial(_ratio, times[0]), times[1:]))
    target = case.target
    verdict = f"{target:g}x, {'met' if ratios[0] >= target else 'MISSED'}" if target else ""
    micros = [f"{1e6 * statistics.median(each):,.1f}" for each in times]
    return f"| {' | '.join([case.title, *micros, *(f'{x:.2f}x' for x in ratios), verdict])} |"


def main() -> None:
    args = _arguments()
    # The jobs must be resumed and ended.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with contextlib.ExitStack() as closing:
        contenders = [_Contender(name, args.ranks, closing) for name in _SETTINGS]
        ours, theirs, *_ = (each.version for each in contenders)
        print(f"{args.ranks} ranks, one thread each. alcoll has {ours}, and Horovod {theirs}.\n")
        print("| | alcoll, µs | Horovod, µs | tuned, µs | ratio | to tuned | target |")
        print("|---|--:|--:|--:|--:|--:|---|")
        for case in _cases(args):
            if args.only in (None, case.task[0]):
                print(_row(case, _take_turns(contenders, case, args.rounds)), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (JobError, TimeoutError) as error:
        sys.exit(f"compare_horovod.py: {error}")
