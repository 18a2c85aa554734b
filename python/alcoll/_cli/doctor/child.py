"""Programs that may crash or hang, as a vendor's library can make any."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time

# It skips `site` to start fast, so it is told the folders in which the loader looks.
_START = """
import os, sys
sys.prefix, path = sys.argv[1:3]
sys.path[:] = path.split(os.pathsep)
del sys.argv[1:3]
"""


def python(program: str, *arguments: str) -> list[str]:
    """The command of a Python that sees what this one does."""
    path = os.pathsep.join(sys.path)
    return [sys.executable, "-S", "-c", _START + program, sys.prefix, path, *arguments]


class Child:
    """It writes to files, which no grandchild can hold up."""

    def __init__(
        self, stack: contextlib.ExitStack, command: list[str], env: dict[str, str] | None = None
    ) -> None:
        self._out = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._err = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=self._out,
            stderr=self._err,
            start_new_session=True,
        )
        stack.callback(self._end)

    def _end(self) -> None:
        # The first lets a launcher end its ranks.
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self._process.poll() is None:
                os.killpg(self._process.pid, number)
                # A process that is stuck in a driver outlives even SIGKILL.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(2)

    def finish(self, deadline: float) -> tuple[int | None, str, str]:
        """The exit status, or `None` if it is still running, and both streams."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0))
        out, err = (
            os.pread(file.fileno(), 1 << 20, 0).decode(errors="replace")
            for file in (self._out, self._err)
        )
        return self._process.returncode, out, err


def describe_failure(status: int | None, printed: str) -> str:
    """How a child ended, and its last words."""
    if status is None:
        what = "did not finish in time"
    elif status < 0:
        what = f"crashed ({signal.strsignal(-status)})"
    else:
        what = f"ended with status {status}"
    lines = [line for line in printed.splitlines() if line.strip()]
    return what + "".join(f"\n  {line}" for line in lines[-4:])
