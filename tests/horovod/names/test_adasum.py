"""Adasum against its definition, on NumPy."""

import numpy as np
from harness import on_ranks

from alcoll.horovod import _adasum
from alcoll.horovod._requests import NUMPY, NumPy


def combined(vectors):
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [
            sum(x * (1 - (a * b).sum() / 2 / (x * x).sum()) for x in (a, b)) for a, b in pairs
        ]
    return vectors[0]


class OnDevice(NumPy):
    def device_of(self, x):
        return "cuda"


@on_ranks(4, backends=["shm"])
def test_each_tensor_is_a_vector_and_a_hosts_devices_are_averaged_first(comm):
    random = np.random.default_rng(0)
    stacks = [random.normal(1, 1, (4, *shape)) for shape in [(5, 3), (2,), (1,)]]
    ours = [stack[comm.rank()] for stack in stacks]
    for arrays, vectors in [
        (NUMPY, list),
        (OnDevice(), lambda x: [x[::2].mean(0), x[1::2].mean(0)]),
    ]:
        results = _adasum.adasum(comm, ours, arrays, [0, 1, 0, 1])
        for result, stack in zip(results, stacks, strict=True):
            np.testing.assert_allclose(result, combined(vectors(stack)), rtol=1e-12)
