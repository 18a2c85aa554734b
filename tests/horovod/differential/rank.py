"""Runs the programs on whatever `import horovod` gives: rank.py FOLDER SEED [PROGRAM...]"""

import faulthandler
import json
import os
import sys
from pathlib import Path

import calls
import edges
import training
from program import Program, align

import horovod.torch as hvd

PATIENCE = int(os.environ.get("DIFFERENTIAL_PATIENCE", "120"))


def main(folder, seed, *selected):
    rank = int(os.environ.get("RANK") or os.environ["PMI_RANK"])
    size = int(os.environ.get("WORLD_SIZE") or os.environ["PMI_SIZE"])
    members = {(0,), tuple(range(0, size, 2)), tuple(range(1, size))}
    sets = [hvd.ProcessSet(ranks) for ranks in sorted(members)]

    def run(function, number):
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        p = Program(f"{function.__name__} {seed} {size} {number}", rank, size, sets)
        function(p)
        with Path(folder, f"{rank}.jsonl").open("a") as file:
            print(json.dumps([function.__name__, number, p.outcomes]), file=file)

    run(edges.with_no_job, 0)
    hvd.init(process_sets=sets)
    for function, count in {**calls.PROGRAMS, **training.PROGRAMS, **edges.PROGRAMS}.items():
        for number in range(count if not selected or function.__name__ in selected else 0):
            run(function, number)
            align()
            hvd.barrier()
    hvd.shutdown()
    run(edges.with_no_job, 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
