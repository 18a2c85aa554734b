"""From the SIGKILL of a rank to the first finished allreduce: a regroup beside torchrun's restart.

All ranks make small allreduces in a loop, in which one of them kills itself. Each trial is a job of
its own, and the victims are spread over the ranks from rank 0 on.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

_LIMIT = 900
_STEPS = 20
_ELEMENTS = 256


def _train(allreduce: Callable[[], object], is_victim: bool, folder: Path) -> None:
    """Ends with the loss. The monotonic clock is the same in all processes."""
    for _ in range(_STEPS):
        allreduce()
    if is_victim:
        (folder / "killed").write_text(str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)
    while True:
        allreduce()


def _finish(total: float, size: int, folder: Path, barrier: Callable[[], object]) -> None:
    now = time.monotonic()
    # No rank's exit may take a core from one that has yet to finish.
    barrier()
    if total != size:
        sys.exit(f"the sum over {size} ranks is {total}")
    (folder / f"finished-{os.getpid()}").write_text(str(now))


def _regrouping_rank(victim: int, folder: Path) -> None:
    import numpy

    import alcoll

    x = numpy.ones(_ELEMENTS, numpy.float32)
    try:
        _train(lambda: alcoll.allreduce(x), alcoll.rank() == victim, folder)
    except alcoll.PeerError:
        alcoll.regroup()
    _finish(alcoll.allreduce(x)[0], alcoll.size(), folder, alcoll.barrier)


def _restarting_rank(victim: int, folder: Path) -> None:
    import torch
    import torch.distributed as dist
    from torch._C._distributed_c10d import PrefixStore
    from torch.distributed.rendezvous import rendezvous

    def allreduce() -> float:
        x = torch.ones(_ELEMENTS)
        dist.all_reduce(x)
        return float(x[0])

    # Or a restarted rank may find the addresses of the first attempt in the agent's store.
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    store, rank, size = next(rendezvous("env://"))
    store = PrefixStore(attempt, store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    if attempt == "0":
        _train(allreduce, rank == victim, folder)
    _finish(allreduce(), size, folder, dist.barrier)


def _launcher(contender: str, size: int) -> list[str]:
    if contender == "torchrun":
        options = ["--standalone", f"--nproc-per-node={size}", "--max-restarts=1"]
        return [sys.executable, "-m", "torch.distributed.run", *options]
    return [sys.executable, "-m", "alcoll", "run", f"-n{size}", "--min-ranks=1", sys.executable]


def _trial(contender: str, size: int, victim: int) -> float:
    """Until the last rank has its result."""
    with tempfile.TemporaryDirectory(prefix="alcoll-") as name:
        command = [*_launcher(contender, size), __file__, "--rank-of", contender, str(victim), name]
        env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        env |= {} if contender == "torchrun" else {"ALCOLL_BACKEND": contender}
        with subprocess.Popen(
            command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as job:
            try:
                output = job.communicate(timeout=_LIMIT)[0]
            finally:
                job.terminate()
        ends = [float(path.read_text()) for path in Path(name).glob("finished-*")]
        if job.returncode or len(ends) != size - (contender != "torchrun"):
            sys.exit(f"{contender} on {size} ranks failed:\n{output[-4000:]}")
        return max(ends) - float((Path(name) / "killed").read_text())


def _numbers(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=_numbers, default="4,16,64")
    parser.add_argument("--trials", type=int, default=9)
    parser.add_argument("--restarts", type=int, default=3, help="the trials of torchrun")
    parser.add_argument("--rank-of", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_of:
        contender, victim, folder = args.rank_of
        rank = _restarting_rank if contender == "torchrun" else _regrouping_rank
        return rank(int(victim), Path(folder))

    trials = {"shm": args.trials, "tcp": args.trials, "torchrun": args.restarts}
    print("Seconds from the kill to the first allreduce: the median, and the worst.\n")
    print("| ranks | regroup on `shm` | regroup on `tcp` | `torchrun --max-restarts`, gloo |")
    print("| --: | --: | --: | --: |")
    for size in args.ranks:
        cells = []
        for contender, count in trials.items():
            times = [_trial(contender, size, trial * size // count) for trial in range(count)]
            cells.append(f"{statistics.median(times):.3f} ({max(times):.3f})" if times else "")
        print(f"| {size} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
