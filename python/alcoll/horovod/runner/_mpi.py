"""`horovodrun --mpi`: hands the job to mpiexec, with the flags that Horovod's users expect."""

import argparse
import os
import shlex
from typing import NoReturn

from alcoll._cli import launchers
from alcoll._cli.handover import Handover
from alcoll._cli.hosts import Layout

# Where each MPI takes options for ssh.
_SSH_VARIABLES = (
    "OMPI_MCA_plm_rsh_args",
    "PRTE_MCA_plm_ssh_args",
    "HYDRA_LAUNCHER_EXTRA_ARGS",
    "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS",
)


def words(text: str | None, option: str) -> list[str]:
    """As a shell would split them, but none is started."""
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise ValueError(f"{option}={text!r} cannot be split into words: {error}") from None


def execute(
    launcher: launchers.Launcher,
    layout: Layout,
    args: argparse.Namespace,
    placement: argparse.Namespace,
    ssh_options: list[str],
    command: list[str],
) -> NoReturn:
    launcher.check(layout)
    if any(len(word.split()) > 1 for word in ssh_options):
        raise ValueError("with --mpi, the path of --ssh-identity-file cannot hold a space")
    if ssh_options:
        os.environ.update(dict.fromkeys(_SSH_VARIABLES, " ".join(ssh_options)))
    # As in Horovod. An MPI labels each write, and unbuffered, `print` makes several for one line.
    os.environ.setdefault("PYTHONUNBUFFERED", "")
    own = words(args.binding_args, "--binding-args") + words(args.mpi_args, "--mpi-args")
    named = {word.lstrip("-").partition("=")[0] for word in own if word.startswith("-")}
    if args.binding_args or "bind-to" in named:
        placement.bind = "none"
    if named & {"rankfile", "rf"}:
        named |= {"map-by", "bind-to"}
    flags = _output_flags(launcher, args) + own

    class Job(Handover):
        def command(self, hostfile: str) -> list[str]:
            program, *rest = super().command(hostfile)
            # An MPI refuses these twice, and the user's choice wins.
            for name in named & {"map-by", "bind-to"}:
                if ours := {f"-{name}", f"--{name}"} & set(rest[: rest.index("alcoll._cli.start")]):
                    at = rest.index(ours.pop())
                    del rest[at : at + 2]
            return [program, *flags, *rest]

    Job(launcher, layout, placement, command).execute()


def _output_flags(launcher: launchers.Launcher, args: argparse.Namespace) -> list[str]:
    folder = args.output_filename
    if isinstance(launcher, launchers.OpenMpi):
        flags = ["--allow-run-as-root", "--tag-output"] + ["--timestamp-output"] * args.timestamps
        return flags + (["--output-filename", folder] if folder else [])
    if args.timestamps:
        raise ValueError(
            f"the mpiexec of {launcher.name} cannot give --prefix-output-with-timestamp\n"
            "Leave that out, or --mpi."
        )
    # Hydra takes % for the start of a pattern.
    stem = folder and os.path.join(folder.replace("%", "%%"), "rank.%r.std")
    return ["-l"] + (
        ["-outfile-pattern", f"{stem}out", "-errfile-pattern", f"{stem}err"] if stem else []
    )
