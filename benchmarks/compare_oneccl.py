"""Time allreduce on backend oneccl in turns with a plain C++ loop, and print Markdown.

The loop runs in processes of its own, on the same library and with the CCL_ and FI_ variables that
alcoll's ranks have. One more row enters no ratio: alcoll with its checks on.

The exit status is 1 if a job fails or a result is wrong. A missed target does not change it.
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import launchers
import measure
import report
from cases import Case, Contender
from jobs import START_LIMIT, TURN_LIMIT, JobError, Pool
from launchers import Team

import alcoll
from alcoll._cli.options import byte_sizes, rank_count

_HERE = Path(__file__).resolve().parent
_SIZES = "64Ki,256Ki,1Mi,4Mi,16Mi,64Mi"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("-n", dest="ranks", type=rank_count, default=2, help="default: %(default)s")
    add("--sizes", type=byte_sizes, default=_SIZES, help="default: %(default)s")
    add("--rounds", type=int, default=15, help="turns for each contender; default: %(default)s")
    add("--unbound", action="store_true", help="do not bind each rank to a CPU of its own")
    add("--json", metavar="FILE", type=Path, help="also write every round's times here")
    args = parser.parse_args()
    if args.rounds < 1 or args.ranks < 2:
        parser.error("--rounds must be at least 1, and -n at least 2")
    if args.json and (args.json.is_dir() or not os.access(args.json.parent, os.W_OK)):
        parser.error(f"cannot write {args.json}")
    return args


def _compile(folder: Path) -> Path:
    """Builds the plain loop against the oneCCL of alcoll's plugin."""
    plugins: Any = alcoll.build_info()["plugins"]
    plan = next((plugin for plugin in plugins if plugin["name"] == "oneccl"), None)
    if plan is None:
        raise JobError("alcoll was built without oneCCL")
    library = folder / "libplain.so"
    command = ["c++", "-std=c++17", "-O2", "-shared", "-fPIC", str(_HERE / "oneccl_plain.cpp")]
    command += [f"-idirafter{path}" for path in plan["include_dirs"] + plan["late_include_dirs"]]
    command += [*plan["libraries"], "-Wl,--disable-new-dtags", "-o", str(library)]
    command += [part for path in plan["rpaths"] for part in ("-Xlinker", f"-rpath={path}")]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise JobError(f"the plain loop does not compile:\n{result.stderr[-4000:]}")
    return library


class _Job:
    """Ranks started by hand, since each needs variables of its own."""

    def __init__(self, log: Path, stack: contextlib.ExitStack) -> None:
        self._log, self._stack = log, stack
        self._channels: list[Any] = []

    def start_rank(self, library: Path | None, cpu: int | None, env: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        settings = json.dumps([theirs.fileno(), library and str(library), cpu, START_LIMIT])
        with ours, theirs, self._log.open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, _HERE / "oneccl_rank.py", settings],
                env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            self._stack.enter_context(process)
            self._stack.callback(process.kill)
            self._channels.append(self._stack.enter_context(ours.dup()))

    def ask(self, *request: Any, limit: float = START_LIMIT) -> list[Any]:
        try:
            for channel in self._channels:
                channel.settimeout(limit)
                channel.sendall(json.dumps(request).encode() + b"\n")
            return [json.loads(channel.makefile("rb").readline()) for channel in self._channels]
        except (OSError, json.JSONDecodeError):
            output = self._log.read_text(errors="replace")[-4000:]
            raise JobError(f"{self._log.stem} failed in {request[0]}:\n{output}") from None


class _Jobs(Pool):
    """They all live until `stack` ends. The first to start must be one of alcoll's."""

    def __init__(self, bind: bool, stack: contextlib.ExitStack) -> None:
        super().__init__(bind)
        self._stack = stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="alcoll-")))
        self._plain = _compile(self._folder)
        self._running: dict[Team, _Job] = {}
        self.settings: list[dict[str, str]] = []

    def start(self, teams: Collection[Team]) -> None:
        for team in teams:
            job = _Job(self._folder / f"{team.library} {team.check}".strip(), self._stack)
            # The port names the job, and is held so that no other job has it.
            port = self._stack.enter_context(socket.socket())
            port.bind(("127.0.0.1", 0))
            cpus = launchers.cpus() if self._bind and team.ranks <= len(launchers.cpus()) else []
            for rank in range(team.ranks):
                env = {"RANK": str(rank), "WORLD_SIZE": str(team.ranks)}
                env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port.getsockname()[1])}
                if team.check:
                    env |= {"ALCOLL_BACKEND": "oneccl", "ALCOLL_CHECK": team.check}
                else:
                    env |= self.settings[rank]
                library = None if team.check else self._plain
                job.start_rank(library, cpus[rank] if cpus else None, env)
            if team.check:
                self.settings = job.ask("settings")
            else:
                job.ask("join", job.ask("invite")[0])
            self._running[team] = job

    def ask(self, team: Team, *request: Any, limit: float = TURN_LIMIT) -> list[Any]:
        return self._running[team].ask(*request, limit=limit)


def _case(ranks: int, sizes: list[int]) -> Case:
    return Case(
        f"allreduce, backend oneccl, checks off, {ranks} ranks",
        "allreduce",
        "numpy",
        sizes,
        Contender("alcoll", Team("oneccl", ranks, check="off")),
        [Contender("C++", Team("plain", ranks))],
        floor_target=1 / 1.1,
        extras=[Contender("alcoll, checks on", Team("oneccl", ranks, check="on"))],
    )


def main() -> int:
    args = _arguments()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    case = _case(args.ranks, args.sizes)
    try:
        with contextlib.ExitStack() as stack:
            jobs = _Jobs(not args.unbound, stack)
            result = report.summarise(case, measure.compare(jobs, case, args.rounds))
    except JobError as error:
        print(f"compare_oneccl.py: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    provider = jobs.settings[0].get("FI_PROVIDER")
    print(f"Provider {provider}; medians of {args.rounds} rounds; float32.\n")
    print(report.case_table(result))
    print(report.target_table([result], None))
    if args.json:
        results = {"settings": jobs.settings[0], "cases": [result]}
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
