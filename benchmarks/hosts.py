"""The contenders' jobs on two made-up hosts, each with half of the CPUs."""

import contextlib
import importlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jobs
import launchers
from launchers import Team

# The tests have a way to make hosts.
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
namespaces = importlib.import_module("harness.namespaces")

_THROUGH_THE_DELAY = """
ip link add name far up type bridge
ip link set node1 master far
ip link set end0 up txqueuelen 10000 master switch
ip link set end1 up txqueuelen 10000 master far
"""


class Pool(jobs.Pool):
    def __init__(self, hosts: list[Any]) -> None:
        super().__init__(bind=True)
        self.hosts = hosts

    def launch(self, team: Team, folder: Path) -> tuple[list[str], dict[str, str]]:
        cpus, each = launchers.cpus(), team.ranks // 2
        halves = cpus[: len(cpus) // 2] or cpus, cpus[len(cpus) // 2 :]
        binding = [half[rank % len(half)] for half in halves for rank in range(each)]
        settings = json.dumps([team.caller, str(folder / "socket"), binding, jobs.START_LIMIT])
        env = launchers.environment(team, folder) | namespaces.mpi_settings(
            launchers.ENVS / team.library
        )
        env |= {"GLOO_SOCKET_IFNAME": namespaces.INTERFACE, "ALCOLL_SECRET": secrets.token_hex()}
        slots = ",".join(f"{host.name}:{each}" for host in self.hosts)
        tools = launchers.ENVS / team.library / "bin"
        if team.library == "openmpi":
            options = ["--host", slots, "--bind-to", "none"]
            options += [word for name in env if name.isidentifier() for word in ("-x", name)]
        else:
            options = ["-hosts", ",".join(host.name for host in self.hosts), "-ppn", str(each)]
        if team.library in launchers.MPIS:
            words = [str(tools / "mpiexec"), *options, "-n", str(team.ranks), str(tools / "python")]
        else:
            words = [sys.executable, "-m", "alcoll", "run", "--launcher", "ssh", "--bind", "none"]
            words += ["-H", slots, sys.executable]
        return [*self.hosts[0].enter, *words, str(jobs.WORKER), settings], env


@contextlib.contextmanager
def two_hosts(delay: float) -> Iterator[list[Any]]:
    """Their link takes `delay` seconds each way."""
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(namespaces.Network(2))
        if delay:
            program = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "delay"
            source = Path(__file__).with_name("delay.c")
            subprocess.run([os.environ.get("CC", "cc"), "-O2", source, "-o", program], check=True)
            command = [*network._switch.enter, program, str(round(delay * 1e6))]
            pipe = subprocess.PIPE
            line = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe))
            if not (line.stdout and line.stdout.readline()):
                raise jobs.JobError("cannot delay the link, which needs /dev/net/tun")
            network._switch.shell(_THROUGH_THE_DELAY)
        yield network.hosts
