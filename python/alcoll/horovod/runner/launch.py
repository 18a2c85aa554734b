"""The `horovodrun` command, over the parts of `alcoll run`."""

import argparse
import importlib.util
import os
import shlex
import shutil
import sys
from collections.abc import Sequence

from alcoll import _native
from alcoll._cli import forwarding, launchers, ssh, tuning
from alcoll.horovod import _environment
from alcoll.horovod._version import __version__
from alcoll.horovod.runner import _config, _hosts, _mpi, _options, _rank


def run_commandline() -> None:
    sys.exit(main(sys.argv[1:]))


def main(argv: Sequence[str]) -> int:
    """Run a job to its end, and return its exit status. Like `alcoll run`, it forks."""
    try:
        args = _options.parse(argv)
        for key in _config.fill_in(args) if args.config_file is not None else ():
            _say(f"warning: --config-file: {key} is no setting of Horovod's, and is ignored")
        if args.version or args.check_build:
            print(__version__ if args.version else _build())
            return 0
        return _run(args)
    except ValueError as error:
        _say(f"error: {error}")
        return 2
    except OSError as error:
        _say(str(error))
        return 1
    except KeyboardInterrupt:
        return 130


def check(args: argparse.Namespace) -> None:
    """Refuses what cannot be had on any host."""
    if args.controller == "jsrun":
        raise ValueError(
            "--jsrun is not supported: alcoll cannot read which rank jsrun has started\n"
            "Leave it out to start the ranks of an LSF allocation through ssh, or pass --mpi."
        )
    _hosts.check(args)


def _run(args: argparse.Namespace) -> int:
    check(args)
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not command[0]:
        raise ValueError("no command was given, as in: horovodrun -np 4 python train.py")
    _set_variables(args)
    placement = _placement(args)
    mpiexec = _mpiexec(args, placement)
    layout, elasticity = _hosts.plan(args, _say)
    if layout.is_local and shutil.which(command[0]) is None:
        hint = f"\nName the interpreter: python {command[0]}" if command[0].endswith(".py") else ""
        is_there = os.sep in command[0] and os.path.exists(command[0])
        _say(f"{command[0]}: {'cannot be run' if is_there else 'command not found'}{hint}")
        return 126 if is_there else 127
    if args.verbose:
        places = ", ".join(f"{it}:{n}" for it, n in zip(layout.hosts, layout.counts, strict=True))
        through = mpiexec.program if mpiexec else "alcoll run"
        _say(f"starting {shlex.join(command)} on {places} through {through}")
    folder = args.output_filename or None
    if folder:
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise OSError(f"cannot make the folder of --output-filename: {error}") from None

    command, labels = _rank.command(layout, bool(elasticity), command), (args.timestamps, folder)
    if mpiexec:
        _mpi.execute(mpiexec, layout, args, placement, _ssh_options(args), command)
    spare = elasticity and sum(slots for *_, slots in elasticity.listing) - layout.size
    if layout.is_local and not (spare or args.host_discovery_script):
        return _native.run_job(layout.size, command, tuning.request(placement), elasticity, labels)
    timeout = _hosts.seconds(args.start_timeout, "HOROVOD_START_TIMEOUT")
    # ssh takes the first value that it is given.
    options = _ssh_options(args) + (
        [f"-oConnectTimeout={min(timeout, 1 << 20)}"] if timeout else []
    )
    extras = ssh.Extras(tuple(options), timeout, labels, _rank.HOST_VARIABLE)
    job = ssh.SshJob(layout, placement, command, extras)
    # As in Horovod, it is about the devices of this host.
    job.forwarded.pop("CUDA_VISIBLE_DEVICES", None)
    return job.run(elasticity)


def _set_variables(args: argparse.Namespace) -> None:
    # A job within a rank must not pass for that rank.
    for name in os.environ.keys() - forwarding.inherited().keys():
        del os.environ[name]
    os.environ.update(_options.variables(args))
    # The launcher has links of its own.
    for name, value in _environment.link_timeout():
        os.environ.setdefault(name, value)


def _placement(args: argparse.Namespace) -> argparse.Namespace:
    """The options of `alcoll run` for placement and networks."""
    parser = argparse.ArgumentParser(exit_on_error=False)
    tuning.add_options(parser)
    parser.set_defaults(launcher="ssh")
    try:
        return parser.parse_args([f"--interface={name}" for name in (args.interfaces or [])[::-1]])
    except argparse.ArgumentError as error:
        raise ValueError(f"--network-interfaces: {error.message}") from None


def _mpiexec(args: argparse.Namespace, placement: argparse.Namespace) -> launchers.Launcher | None:
    """None for alcoll's own launcher, which plays the part of Gloo's."""
    binding = _mpi.words(args.binding_args, "--binding-args")
    if [word.lstrip("-") for word in binding] == ["bind-to", "none"]:
        placement.bind, binding = "none", []
    named = "--mpi-args" if args.mpi_args else "--binding-args" if binding else None
    if not named and args.controller != "mpi":
        # Horovod takes mpirun by default, and a script that uses mpi4py counts on that.
        is_open = not (args.controller or args.timestamps or _hosts.is_elastic(args))
        return launchers.find_mpiexec() if is_open and importlib.util.find_spec("mpi4py") else None
    # Horovod does the same, in silence.
    if args.controller == "gloo" or _hosts.is_elastic(args):
        kind = "with --gloo" if args.controller == "gloo" else "in an elastic job"
        _say(f"note: {named or '--mpi'} is ignored {kind}, where no mpiexec starts the ranks")
        return None
    if launcher := launchers.find_mpiexec():
        return launcher
    if named:
        raise ValueError(
            f"{named} is for mpiexec, and none was found\n"
            + _native.localize_remedy(
                "Leave the option out, put one on PATH, or install MPICH:\n  pip install mpich"
            )
        )
    _say("note: --mpi found no mpiexec, so alcoll starts the ranks itself")
    return None


def _ssh_options(args: argparse.Namespace) -> list[str]:
    port = ["-p", str(args.ssh_port)] if args.ssh_port else []
    return port + (["-i", args.ssh_identity_file] if args.ssh_identity_file else [])


def _build() -> str:
    """Scripts search this for lines such as `[X] PyTorch`."""
    from alcoll.horovod.common import util

    has, mpi, gloo = util.extension_available, util.mpi_built(), util.gloo_built()
    frameworks = {"TensorFlow": has("tensorflow"), "PyTorch": has("torch"), "MXNet": has("mxnet")}
    libraries = {"NCCL": util.nccl_built(), "DDL": util.ddl_built(), "CCL": util.ccl_built()}
    controllers = {"MPI": mpi, "Gloo": gloo}
    lines = [f"Horovod v{__version__}:"]
    for title, marks in (
        ("Frameworks", frameworks),
        ("Controllers", controllers),
        ("Tensor Operations", libraries | controllers),
    ):
        lines += ["", f"Available {title}:"]
        lines += [f"    [{'X' if is_there else ' '}] {name}" for name, is_there in marks.items()]
    note = f"This is alcoll {_native.__version__}, whose shm and tcp backends play Gloo's part."
    return "\n".join([*lines, "", note])


def _say(text: str) -> None:
    print(f"horovodrun: {text}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    run_commandline()
