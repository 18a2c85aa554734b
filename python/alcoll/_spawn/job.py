"""A launcher as the caller's child: its output, its signals, and its word on the ranks."""

import os
import re
import secrets
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

from alcoll._cli import forwarding
from alcoll._native import Error
from alcoll._spawn.outcome import Blame, Outcome
from alcoll._spawn.output import Relay

# The caller may have found alcoll itself only through a change to its path.
_PROGRAM = "import sys; sys.path[:] = {!a}; import {} as it; sys.exit(it.main(*sys.argv[1:]))"
_VERDICT = re.compile(r"alcoll run: rank (\d+) failed first: (.+)")
_INTERRUPTED = b"alcoll run: SIGINT: ranks have"
# For the launcher to say so, if it has had the same Ctrl-C as the caller.
_ECHO_SECONDS = 0.25
# An outer `alcoll run` sets these for its own number of ranks.
_PLACEMENT = (
    "ALCOLL_LOADER_CPUS",
    "ALCOLL_PROGRESS_CPU",
    "CCL_WORKER_AFFINITY",
    "OMP_NUM_THREADS",
    "OMP_PLACES",
    "OMP_PROC_BIND",
)


def python(module: str, *words: object) -> list[str]:
    # Such as -O and -W. multiprocessing gets them in the same way.
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    program = _PROGRAM.format([str(entry) for entry in sys.path], module)
    return [sys.executable, *flags, "-c", program, *map(str, words)]


def environment() -> dict[str, str]:
    env = forwarding.inherited()
    if "ALCOLL_STARTER" in env:
        env = {name: value for name, value in env.items() if name not in _PLACEMENT}
    # That is for the job around this one: only an MPI launcher can start its ranks.
    if env.get("ALCOLL_BACKEND", "").strip().lower() == "mpi":
        del env["ALCOLL_BACKEND"]
    return env | {"ALCOLL_SECRET": secrets.token_hex(32)}


class Job:
    def __init__(
        self,
        command: list[str],
        env: dict[str, str],
        reports: socket.socket,
        receive: Callable[[socket.socket], list[Outcome]],
        descriptors: Sequence[int] = (),
    ) -> None:
        """`receive` is called whenever `reports` is readable."""
        self._reports, self._receive = reports, receive
        self.outcomes: list[Outcome] = []
        self._stderr = Relay("stderr")
        self._selector = selectors.PollSelector()
        self._selector.register(reports, selectors.EVENT_READ)
        # In the caller's process group, so that Ctrl-Z and a thread's Ctrl-C reach the ranks.
        self._launcher = subprocess.Popen(
            command,
            env=env,
            pass_fds=descriptors,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def finish(self) -> None:
        """Returns or raises only when every process has ended."""
        with self._launcher as launcher:
            try:
                assert launcher.stdout and launcher.stderr
                self._selector.register(launcher.stdout, selectors.EVENT_READ, Relay("stdout"))
                self._selector.register(launcher.stderr, selectors.EVENT_READ, self._stderr)
                self._follow()
            except BaseException as error:
                self._stop(error)
                raise

    def _stop(self, reason: BaseException) -> None:
        try:
            if not isinstance(reason, KeyboardInterrupt):
                self._launcher.terminate()
            elif not self._is_interrupted():
                self._launcher.send_signal(signal.SIGINT)
            self._follow()
        finally:
            self._launcher.kill()
            self._selector.unregister(self._reports)
            self._follow()
            self._launcher.wait()

    def _is_interrupted(self) -> bool:
        """A terminal's Ctrl-C reaches the launcher too, which would kill the ranks at a second."""
        deadline = time.monotonic() + _ECHO_SECONDS
        while _INTERRUPTED not in self._stderr.recent:
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self._pump(left)
        return True

    def _follow(self) -> None:
        """Until the pipes close. The supervisor holds them until it has reaped all others."""
        while any(key.data for key in self._selector.get_map().values()):
            self._pump(None)

    def _pump(self, timeout: float | None) -> None:
        for key, _ in self._selector.select(timeout):
            if key.fileobj is self._reports:
                self.outcomes += self._receive(self._reports)
            elif data := os.read(key.fd, 1 << 16):
                key.data.write(data)
            else:
                self._selector.unregister(key.fileobj)

    def status(self) -> int:
        return self._launcher.returncode

    def all_outcomes(self, size: int) -> list[Outcome]:
        """Those that the ranks have sent, and what the launcher knows of the others."""
        outcomes, status, last = self.outcomes, self.status(), self._stderr.last_line()
        blames = {outcome.rank: outcome.blame for outcome in outcomes}
        worst = max(blames.values(), default=Blame.NONE)
        # After a success, such a line is that of a job within this one.
        if status > 0 and (verdict := _VERDICT.search(last)):
            rank, how = int(verdict[1]), verdict[2]
            if rank not in blames:
                summary = f"rank {rank} died before it returned: {how}"
                outcomes.append(Outcome(rank, Blame.DIED, summary=summary))
            elif blames[rank] == Blame.NONE:
                summary = f"rank {rank} returned, but then failed: {how}. See its stderr."
                # It may be the cause of a PeerError, but not of another rank's own exception.
                outcomes.append(Outcome(rank, Blame.MISMATCH, summary=summary))
        elif status != 0 and worst == Blame.NONE:
            cause = last or f"its exit status is {status}"
            how = f"was killed by signal {-status}" if status < 0 else f"failed: {cause}"
            raise Error(f"the launcher of the ranks {how}")
        elif worst == Blame.NONE and len(blames) < size:
            rank = min(set(range(size)) - set(blames))
            raise Error(f"rank {rank} exited with status 0 before it returned")
        return outcomes
