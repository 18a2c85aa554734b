"""Starting a job's ranks through ssh. The supervision is in the crate alcoll-launch."""

import argparse
import json
import os
import shlex
import shutil
import signal
import sys
from typing import NamedTuple

from alcoll import _native
from alcoll._cli import forwarding, tuning
from alcoll._cli.elastic import Elasticity
from alcoll._cli.hosts import Layout
from alcoll._cli.launchers import LauncherError

# No terminal, no prompt, and no master of shared connections, which would outlive the job.
_OPTIONS = ("-T", "-oBatchMode=yes", "-oConnectTimeout=10", "-oControlMaster=no")
_AGENT = ("-P", "-m", "alcoll._cli.agent")
# Python may need these to start and to find alcoll, so they cannot wait for the agent.
_FOR_PYTHON = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE")
# Shows that the login is over, reads those variables up to an empty line, and runs the agent. It
# has no quote, backslash or "!" that csh or fish would read otherwise within single quotes.
_BOOTSTRAP = 'echo; while IFS= read -r v && [ -n "$v" ]; do export "$v"; done; exec "$@"'
_REMOTE = shlex.join(["exec", "/bin/sh", "-c", _BOOTSTRAP, "sh", sys.executable, *_AGENT])


class Extras(NamedTuple):
    """What `alcoll run` has no option for."""

    ssh_options: tuple[str, ...] = ()
    start_timeout: float | None = None
    # Labels each line with its rank: whether with the time too, and a folder for copies.
    labels: tuple[bool, str | None] | None = None
    # Gets each host's name, as the list has it.
    host_variable: str | None = None


class SshJob:
    def __init__(
        self,
        layout: Layout,
        args: argparse.Namespace,
        command: list[str],
        extras: Extras | None = None,
    ) -> None:
        if max(layout.counts) > _native.MAX_LOCAL_RANKS:
            raise ValueError(
                f"a host takes from 1 to {_native.MAX_LOCAL_RANKS} ranks, not {max(layout.counts)}"
            )
        self._layout, self._command, self._request = layout, command, tuning.request(args)
        self._env = forwarding.outside_a_step(forwarding.inherited())
        self._extras = extras or Extras()
        self._ssh = [*_program(args.launcher), *self._extras.ssh_options]
        self._ports = forwarding.ports(self._env)
        self.forwarded = forwarding.for_ssh(self._env)
        defaults = {"PYTHONUNBUFFERED": "1", **tuning.job_variables(args)}
        # What is set for the job, as opposed to inherited.
        self.variables = {name: value for name, value in defaults.items() if name not in self._env}

    def login(self, host: str) -> list[str]:
        """The command that starts the agent of another host. It holds nothing of the job's."""
        return [*self._ssh, *_OPTIONS, host, _REMOTE]

    def check(self) -> None:
        if not (self._layout.is_local or shutil.which(self._ssh[0])):
            raise LauncherError(
                f"ranks on other hosts need ssh, mpiexec or srun, and {self._ssh[0]!r} was not "
                "found\nInstall OpenSSH's client, name it in ALCOLL_SSH, or pass --launcher PATH."
            )

    def run(self, elasticity: Elasticity | None) -> int:
        self.check()
        # ssh and this host's agent inherit the rest.
        for name in os.environ.keys() - self._env.keys():
            del os.environ[name]
        hosts = [
            (self._layout.hosts[index], index == self._layout.here, ranks)
            for index, ranks in enumerate(self._layout.ranks)
        ]
        commands = [sys.executable, *_AGENT], [*self._ssh, *_OPTIONS], _REMOTE
        payload, timeout = (self._preamble(), self._description()), self._extras.start_timeout
        return _native.run_over_ssh(hosts, commands, payload, self._ports, timeout, elasticity)

    def _preamble(self) -> bytes:
        lines = []
        for name in filter(self._env.get, _FOR_PYTHON):
            # The agent starts in another folder.
            value = os.pathsep.join(map(os.path.abspath, self._env[name].split(os.pathsep)))
            if "\n" not in value:
                lines.append(f"{name}={value}\n")
        return os.fsencode("".join(lines) + "\n")

    def _description(self) -> bytes:
        """What `agent` reads."""
        folder = forwarding.working_directory()
        env = self.forwarded | self.variables | forwarding.secret(self._env) | {"PWD": folder}
        labels = self._extras.labels
        description = {
            "command": list(map(_portable, self._command)),
            "env": {_portable(name): _portable(value) for name, value in env.items()},
            "request": self._request,
            "labels": labels and (labels[0], labels[1] and _portable(labels[1])),
            "host_variable": self._extras.host_variable,
            "nohup": signal.getsignal(signal.SIGHUP) == signal.SIG_IGN,
        }
        return json.dumps(description).encode()


def _portable(text: str) -> str:
    """A character for each byte: the other host's Python may have another encoding."""
    return os.fsencode(text).decode("latin-1")


def _program(wanted: str | None) -> list[str]:
    if wanted not in (None, "ssh"):
        return [wanted]
    text = os.environ.get("ALCOLL_SSH", "")
    try:
        return [text] if shutil.which(text) else shlex.split(text) or ["ssh"]
    except ValueError as error:
        raise ValueError(f"ALCOLL_SSH={text!r} is not a command: {error}") from None
