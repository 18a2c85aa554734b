"""Finding the site's launcher, and the flags that make each kind follow a layout."""

import ipaddress
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from typing import ClassVar

from alcoll._cli import forwarding
from alcoll._cli.hosts import Layout

_TIMEOUT = 20


class LauncherError(OSError):
    """The job cannot be handed over."""


class Launcher:
    """Hosts always go in a file: lists on the command line are bounded in length, Open MPI 4 moves
    this host to the front of them, and Intel MPI ignores their counts."""

    name: ClassVar[str]
    # Matches what it says to --version.
    banner: ClassVar[str]
    # Whether it takes options from among the command's arguments.
    reads_arguments: ClassVar[bool] = False

    def __init__(self, program: str) -> None:
        self.program = program

    def check(self, layout: Layout) -> None:
        """Raise LauncherError if this launcher cannot start that layout."""

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """Settings for which it has no flag."""
        return {}

    def hostfile(self, layout: Layout) -> str:
        names = reachable_names(layout)
        return "".join(f"{names[host]}\n" * ranks for host, ranks in layout.blocks)

    def flags(self, layout: Layout, hostfile: str, env: Mapping[str, str]) -> list[str]:
        """`env` is the launcher's own environment. Flags are public: forward it by name."""
        raise NotImplementedError


class OpenMpi(Launcher):
    name = "Open MPI"
    banner = r"Open MPI|OpenRTE"
    reads_arguments = True

    def flags(self, layout: Layout, hostfile: str, env: Mapping[str, str]) -> list[str]:
        # The slots have been checked already, and Open MPI may count an allocation's otherwise.
        flags = ["-n", str(layout.size), "--hostfile", hostfile, "--map-by", "seq:OVERSUBSCRIBE"]
        own = {"OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"}
        if own.isdisjoint(env):
            flags += ["--bind-to", "none"]
        flags += ["--wdir", env["PWD"]]
        return flags + [word for name in forwarding.for_mpiexec(env) for word in ("-x", name)]


class _Hydra(Launcher):
    def check(self, layout: Layout) -> None:
        if address := next((host for host in reachable_names(layout) if ":" in host), None):
            raise LauncherError(
                f"the mpiexec of {self.name} cannot read the IPv6 address {address}\n"
                "Give that host by its name."
            )

    def hostfile(self, layout: Layout) -> str:
        names = reachable_names(layout)
        return "".join(f"{names[host]}:{ranks}\n" for host, ranks in layout.blocks)

    def flags(self, layout: Layout, hostfile: str, env: Mapping[str, str]) -> list[str]:
        names = ",".join(forwarding.for_mpiexec(env))
        size = str(layout.size)
        return ["-machinefile", hostfile, "-genvlist", names, "-wdir", env["PWD"], "-n", size]


class IntelMpi(_Hydra):
    name = "Intel MPI"
    banner = r"Intel\(R\) MPI"

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        # Or a scheduler's tasks per node override the file.
        variables = {"I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0"}
        if {"I_MPI_PIN", "I_MPI_PIN_DOMAIN", "I_MPI_PIN_PROCESSOR_LIST"}.isdisjoint(env):
            variables["I_MPI_PIN"] = "0"
        return variables


class Mpich(_Hydra):
    """A host that comes twice in its file counts as two, so interleaved ranks need a rank map."""

    name = "MPICH"
    banner = r"HYDRA"

    def check(self, layout: Layout) -> None:
        super().check(layout)
        if layout.is_interleaved and "-rankmap" not in _ask(self.program, "--help"):
            raise LauncherError(
                f"{self.program} has no -rankmap, which it needs to interleave hosts\n"
                "Put each host's lines together, pass --ppn, or use a newer MPICH."
            )

    def hostfile(self, layout: Layout) -> str:
        return super().hostfile(layout._replace(blocks=list(enumerate(layout.counts))))

    def flags(self, layout: Layout, hostfile: str, env: Mapping[str, str]) -> list[str]:
        # The variable alone binds only the ranks on this host.
        flags = ["-bind-to", env.get("HYDRA_BINDING") or "none"]
        if layout.is_interleaved:
            flags += ["-rankmap", "".join(f"{host}," * n for host, n in layout.blocks)[:-1]]
        return flags + super().flags(layout, hostfile, env)


class Srun(Launcher):
    """Its binding is the scheduler's, which placement respects, so no flag turns it off."""

    name = "Slurm"
    banner = r"^slurm"

    def hostfile(self, layout: Layout) -> str:
        # Slurm knows its nodes by their names in the allocation.
        return super().hostfile(layout._replace(here=None) if layout.scheduler else layout)

    def flags(self, layout: Layout, hostfile: str, env: Mapping[str, str]) -> list[str]:
        counts = layout.counts
        flags = [f"--ntasks={layout.size}", f"--nodelist={hostfile}"]
        # Blocks follow Slurm's order of nodes, which is the allocation's.
        if layout.scheduler == "Slurm" and min(counts) == max(counts):
            flags += [f"--nodes={len(counts)}", "--distribution=block"]
        else:
            flags += ["--distribution=arbitrary"]
        flags += [f"--ntasks-per-node={max(counts)}"]
        if "SLURM_STEP_ID" in env:
            # Or it would wait for the step that it runs in.
            flags += ["--overlap"]
        return [*flags, "--kill-on-bad-exit=1", "--export=ALL", f"--chdir={env['PWD']}"]


def find(wanted: str | None) -> Launcher | None:
    """The launcher that `--launcher` names, else srun under Slurm, else the first mpiexec.

    None stands for ssh, which is handed no job.
    """
    if wanted is not None:
        if os.path.basename(wanted) == "ssh":
            return None
        if program := shutil.which(wanted):
            return _identify(program)
        raise LauncherError(f"the launcher {wanted!r} was not found, or cannot be run")
    if _in_slurm() and (program := shutil.which("srun")):
        return _identify(program)
    return find_mpiexec()


def find_mpiexec() -> Launcher | None:
    homes = filter(None, os.environ.get("ALCOLL_MPI_HOME", "").split(os.pathsep))
    folders = [os.path.join(home, "bin") for home in homes]
    for folder in (*folders, *os.get_exec_path(), os.path.dirname(sys.executable)):
        for name in ("mpiexec", "mpirun"):
            if program := shutil.which(name, path=folder):
                return _identify(program)
    return None


def assume(wanted: str | None) -> Launcher:
    """What a dry run shows when there is no launcher to ask."""
    program = wanted or ("srun" if _in_slurm() else "mpiexec")
    return Srun(program) if os.path.basename(program) == "srun" else Mpich(program)


def reachable_names(layout: Layout) -> list[str]:
    """The hosts' names, with one that other hosts can use in place of "localhost"."""
    names = list(layout.hosts)
    if layout.here is not None and len(names) > 1 and _is_loopback(names[layout.here]):
        names[layout.here] = os.uname().nodename
    return names


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.lower().partition(".")[0] == "localhost"


def _in_slurm() -> bool:
    return any(map(os.environ.get, ("SLURM_JOB_ID", "SLURM_JOB_NODELIST", "SLURM_NODELIST")))


def _identify(program: str) -> Launcher:
    # Given its whole path, Open MPI finds its daemon on hosts that lack it in their PATH.
    program = os.path.abspath(program)
    # srun needs its configuration even to tell its version, and may ask a server for that.
    if os.path.basename(program) == "srun":
        return Srun(program)
    answer = _ask(program, "--version")
    for kind in (OpenMpi, IntelMpi, Mpich, Srun):
        if re.search(kind.banner, answer):
            return kind(program)
    raise LauncherError(
        f"{program} is not the launcher of Open MPI, MPICH, Intel MPI or Slurm: "
        f"to --version it says {answer.strip()[:200]!r}\n"
        "Pass --launcher PATH or --launcher ssh, "
        "or start the ranks yourself with the settings of `alcoll env`."
    )


def _ask(program: str, option: str) -> str:
    try:
        return subprocess.run(
            [program, option],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_TIMEOUT,
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LauncherError(f"cannot run {program} {option}: {error}") from None
