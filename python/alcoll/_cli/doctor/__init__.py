"""`alcoll doctor`: show what was built and what works here. `exam` finds out."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Iterator
from typing import Any

_LABEL_WIDTH = 14


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="show what was built, what works here, and how to fix the rest",
        description="Show what was built, try each backend, and give a remedy for each problem.",
        epilog="The exit status is 1 if something that should work here is broken.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=20.0,
        metavar="SECONDS",
        help="how long the plugins may take to load, and each backend to run (default: 20)",
    )
    parser.set_defaults(handler=_doctor)


def seconds(text: str) -> float:
    if not 0 < (value := float(text)) <= 86400:
        raise argparse.ArgumentTypeError("must be above 0 and at most 86400")
    return value


def _doctor(args: argparse.Namespace) -> int:
    import json

    from alcoll._cli.doctor import exam

    # The children have sessions of their own, so they end only if this process unwinds.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    report = exam.examine(args.timeout)
    print(json.dumps(report, indent=2) if args.json else "\n".join(_lines(report)))
    return 0 if report["ok"] else 1


def _row(label: str, *texts: str | None) -> str:
    lines = [line for text in texts if text for line in text.splitlines()]
    return f"  {label:<{_LABEL_WIDTH}}" + f"\n  {'':<{_LABEL_WIDTH}}".join(lines)


def _device(device: dict[str, Any]) -> str:
    facts = [device["name"], f"{device['memory_bytes'] / 2**30:.1f} GiB", device["pci_bus_id"]]
    return f"device {device['index']}: {', '.join(filter(None, facts))}"


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"alcoll {report['version']} in {report['path']}, Python {report['python']}"

    yield "\nBuild"
    for name, part in (report["build"] or {}).get("components", {}).items():
        if name == "mkl":
            # Frameworks may need it, but alcoll does not.
            continue
        if part["enabled"]:
            yield _row(name, f"on, {part['version'] or 'version unknown'}", part["reason"])
        else:
            yield _row(name, f"off: {part['reason']}")

    yield "\nPlugins"
    for name, plugin in report["plugins"].items():
        if not plugin["loads"]:
            yield _row(name, "does not load; see below")
            continue
        devices = ["no devices"] if plugin["devices"] == [] else []
        devices += map(_device, plugin["devices"] or [])
        yield _row(name, f"loads: {plugin['version']}", *plugin["libraries"], *devices)
    if not report["plugins"]:
        yield _row("none", "host tensors need none")

    yield "\nBackends, by an allreduce on two ranks"
    for name, outcome in report["backends"].items():
        if outcome["works"] is None:
            yield _row(name, f"not tried: {outcome['detail']}")
        elif outcome["works"]:
            yield _row(name, f"works {outcome['detail']}".rstrip())
        else:
            yield _row(name, "fails; see below")

    yield "\nThis machine"
    driver, job, mpiexec = report["driver"], report["launcher"], report["mpiexec"]
    facts = [
        driver["nvidia"] and f"NVIDIA {driver['nvidia']}",
        driver["cuda"] and f"supports CUDA up to {driver['cuda']}",
    ]
    yield _row("driver", ", ".join(filter(None, facts)) or "no NVIDIA driver")
    route = report["cuda_tensors"]
    yield _row("CUDA tensors", f"{route['backend'] or 'no backend'}: {route['reason']}")
    if job is None:
        yield _row("launcher", "unknown; see below")
    else:
        yield _row("launcher", f"{job['launcher']}, rank {job['rank']} of {job['size']}")
    if mpiexec is None:
        yield _row("mpiexec", "not on PATH")
    else:
        state = "built" if mpiexec["built"] else "not built"
        family = mpiexec["plugin"] and f"needs plugin {mpiexec['plugin']}, which is {state}"
        yield _row("mpiexec", mpiexec["path"], family)

    yield "\nFrameworks"
    for name, version in report["frameworks"].items():
        yield _row(name, version or "not installed")

    if report["findings"]:
        yield "\nFindings"
    for finding in report["findings"]:
        # Nothing here needs what a note is about, so its remedy is only in the JSON.
        is_shown = finding["remedy"] and finding["level"] != "note"
        remedy = f"Remedy: {finding['remedy']}" if is_shown else None
        yield _row(finding["level"], f"{finding['subject']}: {finding['message']}", remedy)
    untried = [name for name, outcome in report["backends"].items() if outcome["works"] is None]
    if not report["ok"]:
        yield "\nSomething is broken: see the errors above."
    elif untried:
        yield f"\nNo fault was found. Not tried: {', '.join(untried)}."
    else:
        yield "\nNothing is broken."
