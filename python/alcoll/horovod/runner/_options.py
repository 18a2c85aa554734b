"""The options of `horovodrun`, and the variables that they stand for."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from alcoll._cli import elastic, hosts
from alcoll.horovod._environment import LOG_LEVELS


def _number(kind: Callable[[str], float], least: float, most: float = math.inf) -> Any:
    def read(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not (least <= value <= most and value < 1 << 60):
            what = "a whole number" if kind is int else "a number"
            span = f"from {least}" + (f" to {most}" if most < math.inf else "")
            raise argparse.ArgumentTypeError(f"expected {what} {span}, not {text!r}")
        return value

    return read


def _level(text: str) -> str:
    if text.upper() not in LOG_LEVELS:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(LOG_LEVELS)}, not {text!r}")
    return text.upper()


WHOLE = _number(int, 0)


class Setting(NamedTuple):
    """An option that reaches the ranks as a variable, and that a config file can give too."""

    option: str
    # None for a switch, which has a --no- form.
    read: Callable[[str], Any] | None
    # In a config file, as "section.key".
    key: str
    # After HOROVOD_.
    variable: str
    # Empty if it only tunes Horovod's internals.
    help: str = ""

    @property
    def dest(self) -> str:
        return self.option.replace("-", "_")


def _tuning(section: str, name: str, read: Any, variable: str = "") -> Setting:
    option = f"autotune-{name}" if section == "autotune" else name
    key, variable = name.replace("-", "_"), variable or option.replace("-", "_").upper()
    return Setting(option, read, f"{section}.{key}", variable)


SETTINGS = (
    Setting("timeline-filename", str, "timeline.filename", "TIMELINE", "write a timeline there"),
    Setting("stall-check", None, "stall_check.enabled", "STALL_CHECK_DISABLE", "default: on"),
    Setting(
        "stall-check-warning-time-seconds",
        WHOLE,
        "stall_check.warning_time_seconds",
        "STALL_CHECK_TIME_SECONDS",
        "warn when a call has stood still for so long; default: 60",
    ),
    Setting(
        "stall-check-shutdown-time-seconds",
        WHOLE,
        "stall_check.shutdown_time_seconds",
        "STALL_SHUTDOWN_TIME_SECONDS",
        "fail then; 0 is never; default: 1800",
    ),
    Setting(
        "gloo-timeout-seconds",
        WHOLE,
        "library_options.gloo_timeout_seconds",
        "GLOO_TIMEOUT_SECONDS",
        "a host that is silent for so long is lost; default: 8",
    ),
    Setting("log-level", _level, "logging.level", "LOG_LEVEL", ", ".join(LOG_LEVELS)),
    Setting("log-with-timestamp", None, "logging.with_timestamp", "LOG_HIDE_TIME"),
    Setting("timeline-mark-cycles", None, "timeline.mark_cycles", "TIMELINE_MARK_CYCLES"),
    Setting("autotune", None, "autotune.enabled", "AUTOTUNE"),
    _tuning("autotune", "log-file", str, "AUTOTUNE_LOG"),
    _tuning("autotune", "warmup-samples", WHOLE),
    _tuning("autotune", "steps-per-sample", WHOLE),
    _tuning("autotune", "bayes-opt-max-samples", WHOLE),
    _tuning("autotune", "gaussian-process-noise", _number(float, 0, 1)),
    _tuning("params", "fusion-threshold-mb", WHOLE, "FUSION_THRESHOLD"),
    _tuning("params", "cycle-time-ms", _number(float, 0), "CYCLE_TIME"),
    _tuning("params", "cache-capacity", WHOLE),
    _tuning("params", "hierarchical-allreduce", None),
    _tuning("params", "hierarchical-allgather", None),
    _tuning("params", "torus-allreduce", None),
    _tuning("library_options", "mpi-threads-disable", None),
    _tuning("library_options", "num-nccl-streams", WHOLE),
    _tuning("library_options", "thread-affinity", WHOLE),
)
_NEGATED = ("stall-check", "log-with-timestamp")


def variables(args: argparse.Namespace) -> dict[str, str]:
    found = {"NCCL_IB_DISABLE": "1"} if args.tcp else {}
    for setting in SETTINGS:
        if (value := getattr(args, setting.dest)) is None:
            continue
        if setting.read is None:
            value = int(value != (setting.option in _NEGATED))
        elif setting.option == "fusion-threshold-mb":
            value <<= 20
        found[f"HOROVOD_{setting.variable}"] = str(value)
    if args.interfaces:
        found["HOROVOD_GLOO_IFACE"] = found["ALCOLL_INTERFACE"] = args.interfaces[0]
        found["NCCL_SOCKET_IFNAME"] = ",".join(args.interfaces)
    return found


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Raises ValueError. What a config file gives is not filled in yet."""
    try:
        return _parser(abbreviates=False).parse_args(argv)
    except ValueError:
        # Only now, or words of the command could pass for ambiguous abbreviations.
        return _parser(abbreviates=True).parse_args(argv)


def _parser(abbreviates: bool) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="horovodrun",
        usage="%(prog)s -np N [OPTION ...] COMMAND [ARG ...]",
        description="Start a script written for Horovod, on alcoll.",
        epilog="example: horovodrun -np 8 -H node1:4,node2:4 python train.py",
        allow_abbrev=abbreviates,
    )
    add, switch = parser.add_argument, "store_true"
    add("-np", "--num-proc", metavar="N", type=hosts.count, help="the number of ranks")
    add("-v", "--version", action=switch, help="show the version of Horovod that this stands for")
    add("-cb", "--check-build", action=switch, help="show the frameworks and libraries")
    add("--verbose", action=switch, help="say where the ranks go")
    add("--config-file", metavar="FILE", help="YAML with settings; options win over it")
    add("--output-filename", metavar="DIR", help="copy output to DIR/rank.N/stdout and stderr")
    add("-prefix-timestamp", "--prefix-output-with-timestamp", action=switch, dest="timestamps")
    add("command", metavar="COMMAND", nargs=argparse.REMAINDER, help="the program and arguments")

    group = parser.add_argument_group("hosts")
    add = group.add_mutually_exclusive_group().add_argument
    add("-H", "--hosts", metavar="LIST", help="as a:2,b:2; default: this host")
    add("-hostfile", "--hostfile", metavar="FILE", help="with lines such as a slots=2")
    add(
        "--host-discovery-script",
        metavar="COMMAND",
        type=elastic.shell_command,
        help="prints the hosts of an elastic job, one a:2 on each line",
    )
    add = group.add_argument
    add("-p", "--ssh-port", metavar="PORT", type=_number(int, 1, 65535))
    add("-i", "--ssh-identity-file", metavar="FILE")
    add("--start-timeout", metavar="S", type=WHOLE, help="for each host's login; default: 60")
    add(
        "--network-interfaces",
        "--network-interface",
        dest="interfaces",
        metavar="LIST",
        action="extend",
        type=lambda text: text.replace(",", " ").split(),
        help="alcoll uses the first, and NCCL all",
    )
    add("--tcp", action=switch, help="keep NCCL off InfiniBand")

    add = parser.add_argument_group("elastic jobs").add_argument
    add("--min-num-proc", "--min-np", metavar="N", type=hosts.count, help="default: -np")
    add("--max-num-proc", "--max-np", metavar="N", type=hosts.count, help="default: no limit")
    add("--slots-per-host", metavar="N", type=hosts.count, help="for a host printed without slots")
    add("--elastic-timeout", metavar="S", type=WHOLE, help="to wait for slots; default: 600")
    add("--reset-limit", metavar="N", type=WHOLE, help="fail at the reset after so many")
    add(
        "--blacklist-cooldown-range",
        metavar=("MIN", "MAX"),
        nargs=2,
        type=_number(int, 1),
        help="seconds until a lost rank's slot is used again; default: never",
    )

    group = parser.add_argument_group("launcher")
    add = group.add_mutually_exclusive_group().add_argument
    for name, text in (
        ("gloo", "alcoll run: the default, unless mpi4py is installed"),
        ("mpi", "mpiexec"),
        ("jsrun", "refused"),
    ):
        add(f"--{name}", dest="controller", action="store_const", const=name, help=text)
    group.add_argument("--mpi-args", metavar="WORDS", help="for mpiexec; implies --mpi")
    group.add_argument("--binding-args", metavar="WORDS", help="the same, to bind ranks")

    used = parser.add_argument_group("settings").add_argument
    add = parser.add_argument_group("accepted, with no effect").add_argument
    for setting in SETTINGS:
        how: dict[str, Any] = {"type": setting.read, "metavar": "VALUE"}
        how = how if setting.read else {"action": argparse.BooleanOptionalAction}
        (used if setting.help else add)(f"--{setting.option}", help=setting.help or None, **how)
    stamps: dict[str, Any] = {"dest": "log_with_timestamp", "default": None}
    add("--log-without-timestamp", "--log-hide-timestamp", action="store_false", **stamps)
    add("--no-log-hide-timestamp", action=switch, **stamps)
    add("--disable-cache", action=switch)
    return parser
