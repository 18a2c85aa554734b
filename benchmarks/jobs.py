"""Starts the contenders' jobs, talks to their ranks and ends them."""

import contextlib
import json
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import launchers
from launchers import Team

START_LIMIT = 120
TURN_LIMIT = 20

WORKER = Path(__file__).resolve().with_name("worker.py")


class JobError(Exception):
    """A job failed, or gave a wrong result."""


class Job:
    """One team's processes. They start at once and are awaited at the first request."""

    def __init__(
        self, team: Team, launch: Callable[[Team, Path], tuple[list[str], dict[str, str]]]
    ) -> None:
        self._team = team
        self._ranks: list[socket.socket] = []
        self._files: list[str] = []
        self._scratch = tempfile.TemporaryDirectory(prefix="alcoll-", ignore_cleanup_errors=True)
        folder = Path(self._scratch.name)
        self._log = folder / "log"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(folder / "socket"))
        self._listener.listen(team.ranks)
        command, env = launch(team, folder)
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Ctrl-C reaches only the driver, which then ends the jobs in order.
                start_new_session=True,
            )

    def join(self) -> str:
        """Wait until all ranks are up, and give the library's version."""
        deadline = time.monotonic() + START_LIMIT
        self._listener.settimeout(0.1)
        while len(self._ranks) < self._team.ranks:
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise self._failure("did not start")
            with contextlib.suppress(TimeoutError):
                self._ranks.append(self._listener.accept()[0])
        version, size, self._files = self.ask("describe")[0]
        if size != self._team.ranks:
            raise self._failure(f"has {size} ranks, so its launcher and library do not match")
        return str(version)

    def ask(self, *request: Any, limit: float = TURN_LIMIT) -> list[Any]:
        """Every rank's reply. Raises TimeoutError after `limit` seconds."""
        deadline = time.monotonic() + limit
        try:
            for rank in self._ranks:
                rank.sendall(json.dumps(request).encode() + b"\n")
            return [_reply(rank, deadline) for rank in self._ranks]
        except ConnectionError:
            raise self._failure(f"failed in {request}") from None

    def hang_up(self) -> None:
        """Let idle ranks leave, so that the MPIs remove their shared memory files."""
        for channel in (self._listener, *self._ranks):
            channel.close()

    def close(self, grace: float) -> None:
        self.hang_up()
        try:
            if not self._ended(grace):
                self._process.send_signal(signal.SIGTERM)
                self._ended(3)
        finally:
            self._process.kill()
            self._process.wait()
            self._scratch.cleanup()
            for file in self._files:
                Path(file).unlink(missing_ok=True)

    def _ended(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode is not None

    def _failure(self, what: str) -> JobError:
        self._ended(1)
        output = self._log.read_text(errors="replace")[-4000:]
        team = self._team
        name = f"alcoll over {team.library}" if team.check else team.library
        return JobError(f"{name} on {team.ranks} ranks {what}:\n{output}")


def _reply(rank: socket.socket, deadline: float) -> Any:
    line = b""
    while not line.endswith(b"\n"):
        rank.settimeout(max(deadline - time.monotonic(), 0.001))
        if not (part := rank.recv(4096)):
            raise ConnectionError
        line += part
    return json.loads(line)


class Pool:
    """The jobs that are alive. One that overruns its turn is ended, and started again on demand."""

    def __init__(self, bind: bool) -> None:
        self._bind = bind
        self._jobs: dict[Team, Job] = {}
        self.versions: dict[str, str] = {}

    def launch(self, team: Team, folder: Path) -> tuple[list[str], dict[str, str]]:
        """A job's command and environment. Its ranks report to the socket in `folder`."""
        cpus = launchers.cpus() if self._bind and team.ranks <= len(launchers.cpus()) else []
        settings = json.dumps([team.caller, str(folder / "socket"), cpus, START_LIMIT])
        return launchers.command(team, [str(WORKER), settings]), launchers.environment(team, folder)

    def start(self, teams: Collection[Team]) -> None:
        new = [team for team in dict.fromkeys(teams) if team not in self._jobs]
        for team in new:
            self._jobs[team] = Job(team, self.launch)
        for team in new:
            self.versions[team.caller] = self._jobs[team].join()

    def ask(self, team: Team, *request: Any, limit: float = TURN_LIMIT) -> list[Any]:
        self.start([team])
        try:
            return self._jobs[team].ask(*request, limit=limit)
        except TimeoutError:
            self._jobs.pop(team).close(grace=0)
            raise

    def keep(self, teams: Collection[Team], grace: float = 5) -> None:
        """End all other jobs."""
        with contextlib.ExitStack() as closing:
            for team in set(self._jobs) - set(teams):
                job = self._jobs.pop(team)
                closing.callback(job.close, grace)
                job.hang_up()

    def free_tensors(self) -> None:
        for team in list(self._jobs):
            self.ask(team, "forget")
