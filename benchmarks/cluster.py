"""Time collectives on two made-up hosts, in turns with gloo and the MPIs, and print Markdown.

The hosts are network namespaces of this machine, which takes root. Each has half of the CPUs.
Their link is TCP over a virtual wire, whose cost is CPU time: the bytes that cross it say more
about a real network than the times do. alcoll's checks are on.

  allreduce, broadcast   backend tcp against gloo and the MPIs
  mpi                    allreduce on backend mpi, against mpi4py on the first MPI of --peers
  algorithms             allreduce on backend tcp, against the choices of algorithm=

The exit status is 1 if a job fails or a result is wrong. A missed target does not change it.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import compare
import jobs
import launchers
import measure
import report
from cases import SIZES, Case, Contender
from hosts import Pool, namespaces, two_hosts
from launchers import Team

from alcoll._cli.options import ALGORITHMS, byte_sizes, show_size

CASES = ("allreduce", "broadcast", "mpi", "algorithms")
PLANNED_HOSTS, PLANNED_RANKS = 1000, 100_000


def _case(name: str, args: argparse.Namespace) -> Case:
    ranks, where = 2 * args.ppn, f"2 hosts x {args.ppn}"
    subject = Contender("alcoll", Team("alcoll", ranks))
    if name == "mpi":
        mpi = next(peer for peer in args.peers if peer in launchers.MPIS)
        subject = Contender("alcoll", Team(mpi, ranks, check="on"))
        title, rivals = f"allreduce on {mpi}, {where}", [Contender("mpi4py", Team(mpi, ranks))]
        return Case(title, "allreduce", "numpy", args.sizes, subject, rivals)
    if name == "algorithms":
        rivals = [Contender(each, subject.team, each) for each in ALGORITHMS["allreduce"]]
        title = f"allreduce, auto against the portable algorithms, {where}"
        return Case(title, "allreduce", "numpy", args.sizes, subject, rivals)
    rivals = [Contender(peer, Team(peer, ranks)) for peer in args.peers]
    title, extras = f"{name} on tcp, {where}", []
    if name == "broadcast":
        # Only then may the root run ahead of the others, as MPI's does.
        extras.append(Contender("alcoll, checks off", Team("alcoll", ranks, check="off")))
    return Case(title, name, "numpy", args.sizes, subject, rivals, 1.3, 0.9, extras)


def _link_bytes(pool: Pool, case: Case, contender: Contender, nbytes: int) -> float:
    """Both ways together, for one call."""
    task = (nbytes, case.collective, case.tensors, contender.variant)
    # A check is one call and a barrier, unlike a turn, which has warm-up calls too.
    samples = []
    for _ in range(3 if nbytes < 16 << 20 else 1):
        before = sum(pool.hosts[0].traffic())
        if not all(pool.ask(contender.team, "verify", *task)):
            raise jobs.JobError(f"{contender.label} gave a wrong result at {show_size(nbytes)}")
        samples.append(sum(pool.hosts[0].traffic()) - before)
    return min(samples)


def _measure(pool: Pool, case: Case, rounds: int) -> report.Record:
    result = report.summarise(case, measure.compare(pool, case, rounds))
    for row in result["rows"]:
        row["link_bytes"] = {
            contender.label: _link_bytes(pool, case, contender, row["bytes"])
            for contender in case.contenders
        }
        pool.free_tensors()
    return result


def _link_table(result: report.Record) -> str:
    rows = result["rows"]
    header = ["KiB over the link, both ways", *(show_size(row["bytes"]) for row in rows)]
    lines = [
        [label, *(f"{row['link_bytes'][label] / 1024:,.1f}" for row in rows)]
        for label in rows[0]["link_bytes"]
    ]
    return report._table(header, lines)


def _planning() -> float:
    """The best of three runs' seconds, from the start of Python. Nothing is launched."""
    hosts = f"node[1-{PLANNED_HOSTS}]:{PLANNED_RANKS // PLANNED_HOSTS}"
    command = [sys.executable, "-m", "alcoll", "run", "--dry-run", "--json", "-H", hosts]
    command += ["-n", str(PLANNED_RANKS), "--launcher", "ssh", "true"]
    times = []
    for _ in range(3):
        started = time.monotonic()
        result = subprocess.run(command, capture_output=True, timeout=60)
        times.append(time.monotonic() - started)
        if result.returncode:
            raise jobs.JobError(f"planning failed:\n{result.stderr.decode()}")
    return min(times)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="default: allreduce broadcast mpi")
    add("--peers", default=",".join(launchers.PEERS), help="default: %(default)s")
    add("--ppn", type=int, default=1, help="ranks on each host; default: %(default)s")
    add("--delay", type=float, default=0, metavar="MS", help="of the link, each way")
    add("--sizes", type=byte_sizes, default=SIZES, help="default: %(default)s")
    add("--rounds", type=int, default=7, help="turns for each contender; default: %(default)s")
    add("--json", metavar="FILE", type=Path, help="also write every round's times here")
    args = parser.parse_args()
    args.cases, args.peers = args.cases or CASES[:3], args.peers.split(",")
    if not (set(args.cases) <= set(CASES) and set(args.peers) <= set(launchers.PEERS)):
        parser.error(f"the cases are {', '.join(CASES)}; the peers {', '.join(launchers.PEERS)}")
    if "mpi" in args.cases and not set(args.peers) & set(launchers.MPIS):
        parser.error("the case mpi needs an MPI in --peers")
    if min(args.rounds, args.ppn) < 1 or not 0 <= args.delay < 500:
        parser.error("--rounds and --ppn must be at least 1, and --delay from 0 to below 500")
    if args.json and (args.json.is_dir() or not os.access(args.json.parent, os.W_OK)):
        parser.error(f"cannot write {args.json}")
    if (
        lack := next(filter(None, map(launchers.missing, args.peers)), None)
        or namespaces.obstacle()
    ):
        parser.error(lack)
    return args


def _run(args: argparse.Namespace, pool: Pool) -> dict[str, Any]:
    machine = compare._machine()
    print(f"{machine}; medians of {args.rounds} rounds; float32; {args.delay:g} ms of delay.\n")
    results = []
    for case in (_case(name, args) for name in args.cases):
        pool.keep([contender.team for contender in case.contenders])
        results.append(_measure(pool, case, args.rounds))
        print(report.case_table(results[-1]), _link_table(results[-1]), sep="\n", flush=True)
    pool.keep([])
    print(report.target_table(results, None), flush=True)
    seconds = _planning()
    verdict = report._verdict(seconds < 1)
    print(f"Planning {PLANNED_RANKS:,} ranks takes {seconds:.2f} s; under 1 s: {verdict}.\n")
    print("; ".join(pool.versions.values()))
    return {"machine": machine, "versions": pool.versions, "cases": results, "planning_s": seconds}


def main() -> int:
    args = _arguments()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        with two_hosts(args.delay / 1e3) as hosts:
            pool = Pool(hosts)
            try:
                results = _run(args, pool)
            finally:
                pool.keep([], grace=2)
    except (jobs.JobError, TimeoutError) as error:
        print(f"cluster.py: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
