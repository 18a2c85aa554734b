"""ResNet-50's gradients as a workload."""

import math
from typing import Any

from alcoll._cli.workload import ITEM, Allocator, Workload


def shapes() -> list[tuple[int, ...]]:
    """The shapes of the 161 parameters, which hold 25,557,032 numbers."""

    def convolution(inputs: int, outputs: int, kernel: int) -> list[tuple[int, ...]]:
        # No bias, but the scale and shift of a batch norm.
        return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]

    found, channels = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            found += convolution(channels, width, 1)
            found += convolution(width, width, 3)
            found += convolution(width, 4 * width, 1)
            if block == 0:
                found += convolution(channels, 4 * width, 1)
            channels = 4 * width
    return [*found, (1000, channels), (1000,)]


NBYTES = ITEM * sum(map(math.prod, shapes()))


class Gradients:
    """A list of separately allocated tensors, for one allreduce in place."""

    def __init__(self, rank: int, size: int, allocate: Allocator) -> None:
        self._parts = [
            Workload("allreduce", ITEM * math.prod(shape), rank, size, allocate)
            for shape in shapes()
        ]
        self.x: Any = [
            part.x.reshape(shape) for part, shape in zip(self._parts, shapes(), strict=True)
        ]
        self.out: Any = self.x
        self.calls_per_reset = self._parts[0].calls_per_reset

    def reset(self) -> None:
        for part in self._parts:
            part.reset()

    def correct(self) -> bool:
        return all(part.correct() for part in self._parts)
