"""Run the tests that need a GPU, and the benchmark, by stages.

Each stage ends within 9 minutes, and can be run alone. A test that fails, hangs or crashes stops
neither its stage nor the next. The output ends with a summary of at most 8,000 characters.

The exit status is 0 if all that was asked for ran and passed, 2 if nothing could run, and else 1.
"""

import argparse
import collections
import contextlib
import ctypes
import importlib.metadata
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

STAGE_SECONDS = 510
# Above the tests' own limits, whose reports say more.
TEST_SECONDS = 100
# For an interrupted command to report and to end its ranks.
GRACE = 5
SUMMARY_CHARACTERS = 8000

STAGES = {
    "main": "allreduce, broadcast and DDP on torch's CUDA tensors, carried by NCCL",
    "training": "the frameworks, and the backend of torch.distributed",
    "streams": "the order of work on streams, graphs, and failures",
    "benchmark": "benchmarks/gpu.py",
    "plugins": "the plugins alone, one process with every GPU, and the commands",
    "nccl": "the conformance suite on that backend",
    "host-transfer": "the same on that backend",
    "rest": "every other file in tests/gpu",
}
FILES = {
    "main": ["main_job"],
    "training": ["c10d", "frameworks", "torch_training", "jax_training", "tensorflow_training"],
    "streams": ["streams", "graphs", "faults"],
    "plugins": ["cuda_plugin", "one_process", "commands"],
}
# Every test on two ranks. Three are the fewest whose order of reduction shows, and one is a case of
# its own.
CONFORMANCE = {
    "nccl": "gpu-nccl-2"
    " or (gpu-nccl-3 and (test_numerics or test_every_reduction))"
    " or (gpu-nccl-1 and test_collectives)",
    "host-transfer": "gpu-host-transfer-2",
}
LEFT_OUT = [
    # torch has no negative strides and no read-only tensors.
    "test_layouts.py::test_interleaved_views_of_one_array_in_one_call",
    "test_layouts.py::test_read_only_and_overlapping_views_cannot_be_written",
    "test_out.py::test_out_may_be_x_or_another_view_of_it",
    # Too many calls for ranks that take turns on one GPU.
    "test_programs.py::test_more_random_programs",
    "test_messages.py::test_thousands_of_sends_before_the_receives",
]

REMEDY = (
    "On a machine with Rust, run `make gpu-kit`. Bring the folder gpu-kit here, and run:\n"
    "  python tests/gpu/run.py --kit gpu-kit"
)


class Refusal(Exception):
    """Why no stage can run."""


@dataclass
class Outcome:
    counts: str = ""
    # What went wrong, by test or stage.
    failures: dict[str, str] = field(default_factory=dict)
    skips: list[str] = field(default_factory=list)


def install(kit, site):
    """Puts the kit's alcoll, and those of its packages that are missing here, first on the path."""
    names = {wheel.name.partition("-")[0] for wheel in kit.glob("*.whl")}
    if "alcoll" not in names:
        raise Refusal(f"{kit} has no wheel of alcoll. {REMEDY}")
    # The frameworks were installed to suit the environment's NumPy and ml_dtypes.
    wanted = [name for name in sorted(names) if name == "alcoll" or not is_installed(name)]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
    pip += ["--disable-pip-version-check", "--no-cache-dir", f"--find-links={kit}"]
    env = os.environ | {"PIP_ROOT_USER_ACTION": "ignore"}
    if subprocess.run([*pip, f"--target={site}", *wanted], env=env).returncode:
        raise Refusal(
            f"pip could not install {', '.join(wanted)} from {kit}. For this Python, build the "
            f"kit with: make gpu-kit GPU_PYTHON={sys.version_info.major}.{sys.version_info.minor}"
        )
    sys.path.insert(0, str(site))
    os.environ["PYTHONPATH"] = first_on_path(site)


def is_installed(name):
    return any(True for _ in importlib.metadata.distributions(name=name))


def first_on_path(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def check_machine():
    """A line that says what is tested, and on what."""
    needed = ["alcoll", "pytest", "numpy", "ml_dtypes"]
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        raise Refusal(f"not installed: {', '.join(missing)}. {REMEDY}")
    import alcoll

    components = alcoll.build_info()["components"]
    for name in ("cuda", "nccl"):
        if not components[name]["enabled"]:
            raise Refusal(
                f"the alcoll in {Path(alcoll.__file__).parent} has no {name.upper()} plugin: "
                f"{components[name]['reason']}\n{REMEDY}\n"
                "Or build it here: ALCOLL_NCCL=on pip install ."
            )
    try:
        gpus = [device.name for device in alcoll.devices() if device.kind == "cuda"]
        if not gpus:
            raise Refusal("there is no NVIDIA GPU here. To see why, run: alcoll doctor")
        versions = [alcoll._native.inspect_plugin(name)["version"] for name in ("cuda", "nccl")]
    except alcoll.BackendError as error:
        raise Refusal(error) from None
    for name in filter(is_installed, ["torch", "jax"]):
        versions.append(f"{name} {importlib.metadata.version(name)}")
    return "; ".join([f"{len(gpus)} x {gpus[0]}", *versions])


def adopt_orphans():
    """Ranks have sessions of their own, so only this finds those of a pytest that was killed."""
    set_child_subreaper = 36
    ctypes.CDLL(None).prctl(set_child_subreaper, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def children():
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(path.read_bytes().rpartition(b") ")[2].split()[1]) == os.getpid():
                found.append(int(path.parent.name))
    return found


def end_descendants():
    # A process that is stuck in the driver may never go.
    deadline = time.monotonic() + GRACE
    while (left := children()) and time.monotonic() < deadline:
        for pid in left:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, os.WNOHANG)
        time.sleep(0.01)


def supervise(command, is_overdue, **env):
    """The command's exit status, or None if it had to be stopped. No process of it is left."""
    env = os.environ | {"PYTHONUNBUFFERED": "1"} | env
    process = subprocess.Popen(command, cwd=ROOT, env=env, stdin=subprocess.DEVNULL)
    try:
        while process.poll() is None and not is_overdue():
            time.sleep(0.05)
        return process.returncode
    finally:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        end_descendants()


def selection(stage):
    """The arguments for pytest."""
    if stage in CONFORMANCE:
        left_out = [f"--deselect=tests/conformance/{name}" for name in LEFT_OUT]
        left_out.append("--ignore=tests/conformance/test_huge.py")
        return ["tests/conformance", *left_out, f"-k={CONFORMANCE[stage]}"]
    paths = {each: [f"tests/gpu/test_{name}.py" for name in FILES[each]] for each in FILES}
    if stage == "rest":
        return ["tests/gpu", *(f"--ignore={path}" for each in paths.values() for path in each)]
    return paths[stage]


class Progress:
    """The file that progress.py writes, for all runs of pytest in one stage."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def of(self, *kinds):
        """The text of each test's first such event."""
        found = {}
        # The last line may be half written.
        for event, test, text in map(json.loads, self.path.read_text().split("\n")[:-1]):
            if event in kinds:
                found.setdefault(test, text)
        return found

    def note(self, event, test, text=""):
        with self.path.open("a") as file:
            print(json.dumps([event, test, text]), file=file)

    def silence(self):
        return time.time() - self.path.stat().st_mtime


def run_tests(stage, deadline, patience, folder):
    progress = Progress(folder / f"{stage}.jsonl")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--no-summary"]
    command += ["--continue-on-collection-errors", "-p", "no:cacheprovider", "-p", "gpu.progress"]
    env = {"HARNESS_BACKENDS": "gpu.backends", "GPU_PROGRESS": str(progress.path)}
    env["PYTHONPATH"] = first_on_path(ROOT / "tests")

    def is_overdue():
        # Collection imports much, and may take longer than a short patience.
        limit = patience if progress.path.stat().st_size > before else max(patience, TEST_SECONDS)
        return time.monotonic() > deadline or progress.silence() > limit

    while True:
        progress.path.touch()
        before = progress.path.stat().st_size
        status = supervise([*command, *selection(stage)], is_overdue, **env)
        is_late = status is None and time.monotonic() > deadline
        how = f"hung for {patience:g} s" if status is None else f"ended with status {status}"
        how = "was stopped, as the time was up" if is_late else how
        unended = progress.of("started").keys() - progress.of("ended").keys()
        for test in unended:
            progress.note("hung" if status is None else "failed", test, f"pytest {how}")
            progress.note("ended", test)
        waiting = progress.of("planned").keys() - progress.of("started").keys()
        if is_late or not (unended and waiting):
            break

    failures, skips = progress.of("failed", "hung"), progress.of("skipped")
    passed = progress.of("passed").keys() - failures.keys()
    nothing_collected = 5
    if waiting:
        failures[stage] = f"{len(waiting)} tests did not run: pytest {how}"
    elif not unended and status not in (0, nothing_collected, 1 if failures else 0):
        failures[stage] = f"outside any test, pytest {how}"
    elif not passed and not failures and stage != "rest":
        failures[stage] = "no test ran"
    counts = f"{len(passed)} passed, {len(failures.keys() - {stage})} failed, {len(skips)} skipped"
    return Outcome(counts, failures, list(skips.values()))


def run_benchmark(deadline):
    # Even if each of the five cases hangs, each has had its turn.
    command = [sys.executable, "benchmarks/gpu.py", "--rounds=5", f"--limit={STAGE_SECONDS // 5}"]
    if not importlib.util.find_spec("torch"):
        command.append("kernels")
    status = supervise(command, lambda: time.monotonic() > deadline)
    how = "was stopped, as the time was up" if status is None else f"ended with status {status}"
    return Outcome("its tables are above", {} if status == 0 else {"benchmark": f"gpu.py {how}"})


def shorten(text, room):
    """Keeps more of the end, where a traceback has its error."""
    text, gap = text.strip(), " [...] "
    head = room // 3
    return text if len(text) <= room else text[:head] + gap + text[head + len(gap) - room :]


def summary(machine, results):
    lines = ["===== summary", machine]
    for stage, (seconds, outcome) in results.items():
        verdict = "FAILED" if outcome.failures else "passed"
        lines.append(f"{stage:<14}{seconds:4.0f} s  {verdict}  {outcome.counts}".rstrip())
    outcomes = [outcome for _, outcome in results.values()]
    skips = collections.Counter(reason for each in outcomes for reason in each.skips)
    lines += [f"{count} x {shorten(reason, 100)}" for reason, count in skips.most_common(6)]

    # The cases of one test mostly fail for one reason.
    by_test = collections.defaultdict(list)
    for outcome in outcomes:
        for test, text in outcome.failures.items():
            by_test[test.partition("[")[0]].append((test, text))
    shown = list(by_test.values())[:25]
    room = (SUMMARY_CHARACTERS - len("\n".join(lines)) - 100) // max(len(shown), 1)
    for (test, text), *others in shown:
        title = shorten(f"FAILED {test}" + f" and {len(others)} more cases" * bool(others), 150)
        lines.append(f"\n{title}\n{shorten(text, min(room - len(title) - 3, 2500))}")
    if len(by_test) > len(shown):
        lines.append(f"\nAnd {len(by_test) - len(shown)} more tests, whose reports are above.")
    return "\n".join(lines)


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="stages:\n" + "\n".join(f"  {name:<15}{what}" for name, what in STAGES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help="in the order given; default: all")
    add("--kit", type=Path, help="the folder from `make gpu-kit`, to install for this run only")
    add("--seconds", type=float, default=float("inf"), help="a limit for all stages together")
    add(
        "--patience",
        type=float,
        default=TEST_SECONDS,
        help="the seconds after which a test has hung; default: %(default)s",
    )
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.stages if name not in STAGES]:
        parser.error(f"no stage {unknown[0]!r}; choose from {', '.join(STAGES)}")
    if not (args.seconds > 0 and args.patience > 0):
        parser.error("--seconds and --patience must be above 0")
    return args


def run(args, folder):
    end = time.monotonic() + args.seconds
    if args.kit:
        install(args.kit.resolve(), folder / "site")
    machine = check_machine()
    adopt_orphans()
    stages = args.stages or STAGES
    results = {
        stage: (0, Outcome(failures={stage: "it did not run to its end"})) for stage in stages
    }
    with contextlib.suppress(KeyboardInterrupt):
        for stage in results:
            if (started := time.monotonic()) > end:
                break
            print(f"\n===== {stage}: {STAGES[stage]}", flush=True)
            deadline = min(started + STAGE_SECONDS, end)
            if stage == "benchmark":
                outcome = run_benchmark(deadline)
            else:
                outcome = run_tests(stage, deadline, args.patience, folder)
            results[stage] = time.monotonic() - started, outcome
    print(f"\n{summary(machine, results)}")
    return 1 if any(outcome.failures for _, outcome in results.values()) else 0


def main():
    args = arguments()
    # A script's background job ignores SIGINT, and so would the stages.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="alcoll-") as folder:
            return run(args, Path(folder))
    except Refusal as refusal:
        print(f"run.py: {refusal}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
