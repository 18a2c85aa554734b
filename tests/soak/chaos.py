"""Runs random jobs under random faults, and checks every rank: `python -m soak.chaos`."""

import argparse
import collections
import gc
import itertools
import os
import signal
import sys
import time

from harness.namespaces import Network
from soak import job, verdict
from soak.program import Fault, Program, Step, generate

SABOTAGES = [
    *["wrong", "hang", "crash", "orphan", "descriptor", "file", "desertion"],
    *["alarm", "silence", "status"],
]


def _sabotaged(kind):
    middle = ["message", "barrier"] if kind == "silence" else ["allreduce"]
    calls = [Step(name, members=[0, 1], length=9) for name in ("init", *middle, "shutdown")]
    return Program(0, 2, calls, [Fault(kind, rank=1, step=1)])


def _explain(program, record, problems):
    print(f"seed {program.seed}, {program.size} ranks:", *problems, *program.faults, sep="\n  ")
    for index, step in enumerate(program.steps):
        print(f"  step {index}: {step.name} of {step.length} on {step.comm} {step.members}")
    for event in record.events:
        if event["event"] != "done":
            print(f"  {event}")
    for rank, output in sorted(record.outputs.items()):
        print(f"  rank {rank} ended with {record.statuses.get(rank)}\n{output}".rstrip())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first job; the others count up")
    parser.add_argument("--faults", type=int, default=1000, help="stop once so many have struck")
    parser.add_argument("--limit", type=float, default=1, help="seconds that a PeerError may take")
    parser.add_argument("--patience", type=float, default=30, help="seconds that a job may take")
    parser.add_argument("--hosts", type=int, default=0, help="made-up ones, for backend tcp")
    parser.add_argument("--sabotage", choices=SABOTAGES, help="run one job that must be found bad")
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("ALCOLL_")]:
        del os.environ[name]
    # So that ranks are not left stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Or each rank's last collection would copy all of this process's pages.
    gc.freeze()

    # The hosts end with this process.
    hosts = Network(options.hosts).hosts if options.hosts else ()
    programs = map(generate, itertools.count(options.seed))
    faults, errors, waits = collections.Counter(), collections.Counter(), [0]
    jobs, bad, started = 0, [], time.monotonic()
    for program in [_sabotaged(options.sabotage)] if options.sabotage else programs:
        record = job.run(program, options.patience, hosts)
        if problems := list(verdict.problems(program, record, options.limit)):
            _explain(program, record, problems)
            bad.append(program.seed)
        jobs += 1
        faults.update(kind for kind, _, _ in verdict.struck(record))
        errors.update(event["kind"] for event in record.events if event["event"] == "error")
        waits += verdict.waits(record)
        if faults.total() >= options.faults or len(bad) == 10:
            break
    waits.sort()
    print(f"{jobs} jobs in {time.monotonic() - started:.0f} s; bad seeds: {bad or 'none'}")
    print(f"{faults.total()} faults: {dict(faults)}\nerrors: {dict(errors)}")
    print(f"PeerError after {waits[len(waits) * 99 // 100]:.2f} s (99%), {waits[-1]:.2f} s (worst)")
    sys.exit(bool(bad))


if __name__ == "__main__":
    main()
