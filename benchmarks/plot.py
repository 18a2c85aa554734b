"""Draw each collective in the JSON of compare.py, as each MPI's time over alcoll's."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from alcoll._cli.options import COLLECTIVES, show_size

_NAMES = {"openmpi": "Open MPI", "mpich": "MPICH", "impi": "Intel MPI"}


def _draw(axes: Axes, name: str, case: dict[str, Any]) -> None:
    times = [row["median_us"] for row in case["rows"]]
    sizes = [show_size(row["bytes"]) if row["bytes"] else "" for row in case["rows"]]
    axes.axhline(1, color="black", label="alcoll")
    # gloo is so far behind that the others would merge.
    for rival in (rival for rival in case["rivals"] if rival in _NAMES):
        ratios = [(row[rival] or float("nan")) / row["alcoll"] for row in times]
        axes.plot(sizes, ratios, marker=".", label=f"mpi4py on {_NAMES[rival]}")
    axes.set_title(f"{name}: {case['geometric_mean']:.2f}x", fontsize="medium")
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.tick_params("x", labelsize="x-small", labelrotation=60)
    axes.grid(axis="y", alpha=0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    cases: dict[str, Any] = {}
    for case in json.loads(args.results.read_text())["cases"]:
        name = case["title"].partition(", numpy, ")[0]
        # The crowded cases have such titles too, and come later.
        if name in COLLECTIVES:
            cases.setdefault(name, case)

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "alcoll"})
    figure = Figure(figsize=(10, 5), layout="constrained")
    grid = figure.subplots(2, -(-len(cases) // 2), sharey=True, squeeze=False)
    for axes, (name, case) in zip(grid.flat, cases.items(), strict=False):
        _draw(axes, name, case)
    figure.supylabel("time, in units of alcoll's", fontsize="medium")
    lines = grid[0, 0].get_legend_handles_labels()
    figure.legend(*lines, loc="outside lower center", ncols=4, frameon=False, fontsize="small")
    figure.savefig(args.picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
