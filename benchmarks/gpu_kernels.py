"""gpu.py's case "kernels": each against a copy on the device that moves as many bytes.

A size counts the bytes read and written. The tests check what the kernels compute.
"""

import functools
import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gpu_turns
import numpy as np

import alcoll

# The kernels have no public interface, and the tests have a way to drive them.
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
_driver = importlib.import_module("harness.plugin_stream")

# The bytes in a row of a strided view.
_ROW = 4096


def _kernels(stream: Any, x: int, y: int, moved: int) -> dict[str, Callable[[], None]]:
    def share(parts: int) -> int:
        return max(moved // parts // _ROW, 1) * _ROW

    def fold(dtype: str, item: int, op: str, sources: int) -> Callable[[], None]:
        each = share(sources + 1)
        return functools.partial(stream.fold, x, y, each, each // item, sources, dtype, op)

    def rows(unpack: bool) -> Callable[[], None]:
        axes = [(share(2) // _ROW, _ROW + 256)]
        return functools.partial(stream.rearrange, x, y, _ROW, axes, unpack=unpack)

    def scale(source: str, output: str, item: int) -> Callable[[], None]:
        return functools.partial(stream.scale, x, y, moved // item, 3, 1, source, output)

    return {
        "pack rows": rows(unpack=False),
        "unpack rows": rows(unpack=True),
        "scale float32": scale("float32", "float32", 4 + 4),
        "cast bfloat16 to float32": scale("bfloat16", "float32", 2 + 4),
        "reduce 2 x float32, avg": fold("float32", 4, "avg", 2),
        "reduce 8 x bfloat16, sum": fold("bfloat16", 2, "sum", 8),
        "reduce 2 x int16, bxor": fold("int16", 2, "bxor", 2),
    }


def _fill(stream: Any, x: int, nbytes: int) -> None:
    """With values near 1 as bfloat16 and as float32, since the time of a division varies."""
    block = np.random.default_rng(0).integers(0x3F00, 0x4080, min(nbytes // 2, 1 << 20), np.uint16)
    stream.upload(block, x)
    starts = range(block.nbytes, nbytes, block.nbytes)
    stream.copy([(x, x + start, min(block.nbytes, nbytes - start)) for start in starts])


def main(sizes: list[int], rounds: int, folder: str, **_unused: object) -> None:
    stream = _driver.PluginStream(_driver.installed_plugin("cuda"))
    nbytes = max(sizes) + 9 * _ROW
    x, y = stream.allocate(nbytes), stream.allocate(nbytes)
    _fill(stream, x, nbytes)
    rows = []
    for moved in sizes:
        # One large segment is a cudaMemcpyAsync.
        copy = functools.partial(stream.copy, [(x, y, moved // 2)])
        for name, kernel in _kernels(stream, x, y, moved).items():
            turns = [(stream.seconds(kernel), stream.seconds(copy)) for _ in range(rounds)]
            ours, theirs = map(list, zip(*turns, strict=True))
            costs = {"kernel": ours, "device copy": theirs}
            rows.append(gpu_turns.Row("kernels", name, moved, costs))
    gpu_turns.hand_in(folder, rows, [alcoll._native.inspect_plugin("cuda")["version"]])


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
