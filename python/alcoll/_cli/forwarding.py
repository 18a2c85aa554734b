"""Which of this process's variables the ranks on other hosts get."""

import os
import re
from collections.abc import Mapping

SECRET = "ALCOLL_SECRET"

# Another launcher's word on who this process is. It would mislead the new launcher and its ranks.
_OUTER_JOB = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ALCOLL_(JOB|RUN)_ID|_ALCOLL_SUPERVISION"
    r"|TORCHELASTIC_.*|OMPI_COMM_WORLD_.*|PMI_(RANK|SIZE|FD|PORT|ID|JOBID)"
    r"|MPI_LOCAL(RANKID|NRANKS)|PMIX_(RANK|ID|NAMESPACE|HOSTNAME|SERVER_.*)"
    r"|HOROVOD_((LOCAL_|CROSS_)?(RANK|SIZE)|HOSTNAME|ELASTIC|GLOO_RENDEZVOUS_(ADDR|PORT))"
)
# Names of this host, and of its terminals and sockets.
_SESSION = re.compile(
    r"_|HOST|HOSTNAME|OLDPWD|SHLVL|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|WINDOWID|STY|TMUX(_PANE)?"
    r"|SSH_.*|GPG_(TTY|AGENT_INFO)|DBUS_.*|XDG_(RUNTIME_DIR|SESSION_.*|SEAT|VTNR)|VSCODE_.*"
)
# What a login or the scheduler sets on each host.
_PER_HOST = re.compile(
    r"HOME|USER|LOGNAME|SHELL|MAIL|TMPDIR|KRB5CCNAME|(SLURM|SLURMD|SRUN|PBS|LSB)_.*"
    r"|(MPIR_CVAR_(CH3|NEMESIS)|MPICH)_INTERFACE_HOSTNAME"
)
# In an allocation, these name the devices that the scheduler gave on this node.
_DEVICES = re.compile(r"(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK")
_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_STEP = re.compile(r"SLURM_(PROCID|LOCALID|STEP_?ID|STEP_.*)")


def inherited() -> dict[str, str]:
    """This process's variables, as they would be outside any other job."""
    stale = ("MASTER_ADDR", "MASTER_PORT") if "RANK" in os.environ else ()
    return {
        name: value
        for name, value in os.environ.items()
        if not _OUTER_JOB.fullmatch(name) and name not in stale
    }


def for_srun(env: Mapping[str, str]) -> dict[str, str]:
    """srun passes on all that it has. No login comes between, and it replaces Slurm's own."""
    return {name: value for name, value in env.items() if not _SESSION.fullmatch(name)}


def for_mpiexec(env: Mapping[str, str]) -> list[str]:
    """The names to forward. mpiexec itself keeps the rest, since ssh needs its agent."""
    return sorted(name for name in _past_a_login(env) if name.isascii() and name.isidentifier())


def for_ssh(env: Mapping[str, str]) -> dict[str, str]:
    """The scheduler's job id goes too: programs name their files by it, and no login sets it."""
    return {name: env[name] for name in (*_past_a_login(env), *_JOB_IDS) if name in env}


def outside_a_step(env: Mapping[str, str]) -> dict[str, str]:
    """For ranks that no launcher comes before, which would take srun's task for their own."""
    return {name: value for name, value in env.items() if not _STEP.fullmatch(name)}


def _past_a_login(env: Mapping[str, str]) -> list[str]:
    allocated = any(name in env for name in _JOB_IDS)
    return [
        name
        for name in for_srun(env)
        if not _PER_HOST.fullmatch(name) and not (allocated and _DEVICES.fullmatch(name))
    ]


def secret(env: Mapping[str, str]) -> dict[str, str]:
    """A new secret for a job, unless the user has one. Never show it, or put it in a command."""
    return {SECRET: env.get(SECRET) or os.urandom(32).hex()}


def ports(env: Mapping[str, str]) -> tuple[int, int] | None:
    """The first and last port that a firewall lets through, if the user has said."""
    if not (text := env.get("ALCOLL_PORTS", "").strip()):
        return None
    match = re.fullmatch(r"([0-9]{1,5})(?:\s*-\s*([0-9]{1,5}))?", text)
    first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= first <= last <= 65535:
        raise ValueError(f"ALCOLL_PORTS must be a range such as 50000-50999, not {text!r}")
    return first, last


def working_directory() -> str:
    """As the shell names it: where a link such as /home leads may differ between hosts."""
    named = os.environ.get("PWD", "")
    if os.path.isabs(named) and os.path.exists(named) and os.path.samefile(named, "."):
        return named
    return os.getcwd()
