"""Handing a job to the site's launcher.

This process becomes the launcher, so signals and the exit status need no relay. The launcher's
hostfile is in memory, so nothing is left to remove however the job ends.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
from typing import NoReturn

from alcoll import _native
from alcoll._cli import forwarding, launchers, start, tuning
from alcoll._cli.hosts import Layout

# Below the ports that Linux gives to outgoing connections. Rank 0's host cannot be asked for one.
_PORTS = (20000, 29999)


class Handover:
    def __init__(
        self,
        launcher: launchers.Launcher,
        layout: Layout,
        args: argparse.Namespace,
        command: list[str],
    ) -> None:
        self.launcher = launcher
        self._layout = layout
        self.hostfile = launcher.hostfile(layout)
        words = [*tuning.words(args), "--", *command]
        self._rank = start.command(words, hide_options=launcher.reads_arguments)

        env = forwarding.inherited()
        defaults = {
            "MASTER_ADDR": launchers.reachable_names(layout)[0],
            "MASTER_PORT": str(random.randint(*(forwarding.ports(env) or _PORTS))),
            "PYTHONUNBUFFERED": "1",
            **tuning.job_variables(args),
            **launcher.variables(env),
        }
        # What is set for the job, as opposed to inherited.
        self.variables = {name: value for name, value in defaults.items() if name not in env}
        if isinstance(launcher, launchers.Srun):
            env = forwarding.for_srun(env)
        elif isinstance(launcher, launchers.OpenMpi) and "PATH" in env:
            env[start.SAVED_PATH] = env["PATH"]
        self._env = env | self.variables | forwarding.secret(env)
        self._env["PWD"] = forwarding.working_directory()
        if isinstance(launcher, launchers.Mpich):
            # MPICH 5.0 does not pass on the last variable of its environment. Bash has this there.
            self._env.pop("_", None)
            self._env["_"] = launcher.program

    def command(self, hostfile: str) -> list[str]:
        """The launcher's command line, if `self.hostfile` is at that path."""
        flags = self.launcher.flags(self._layout, hostfile, self._env)
        return [self.launcher.program, *flags, *self._rank]

    def execute(self) -> NoReturn:
        # Slurm itself ends a step that has lost a node.
        if not (self._layout.is_local or isinstance(self.launcher, launchers.Srun)):
            _native.start_watchdog()
        with tempfile.TemporaryFile("w") as file:
            file.write(self.hostfile)
            file.flush()
            os.set_inheritable(file.fileno(), True)
            # Unlike /dev/fd, this also works in the child of a site's wrapper script.
            command = self.command(f"/proc/{os.readlink('/proc/self')}/fd/{file.fileno()}")
            # Python ignores these, and that would be inherited.
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            sys.stderr.flush()
            try:
                os.execve(command[0], command, self._env)
            except OSError as error:
                raise OSError(f"cannot run {command[0]}: {error.strerror}") from None
