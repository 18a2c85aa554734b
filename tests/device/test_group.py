"""One process with many GPUs."""

import itertools

import numpy as np
import pytest
from device.rig import holds, ones, stream_of
from doubles.cuda import array, control
from faults.rank import until
from harness.cases import is_reduced_by_nccl
from harness.checks import equal, raises, same
from harness.data import DTYPES, OPS, sample
from harness.reference import result

import alcoll

pytestmark = pytest.mark.slow


def test_devices_are_listed_without_touching_them(ranks):
    def main(rank):
        buses = ["0000:0A:00.0", "0000:0B:00.0"]
        found = alcoll.devices()
        equal([(each.index, each.pci_bus_id) for each in found], list(enumerate(buses)), "places")
        rest = {(each.name, each.memory_bytes, each.kind) for each in found}
        equal(rest, {("Test double of a GPU", 16 << 30, "cuda")}, "the other fields")
        equal(control.devices_with_context(), [], "contexts")
        with alcoll.DeviceGroup() as group:
            holds(group.allreduce([ones(0), ones(1)])[1], 2, "all devices")

    ranks.run(1, main, {"DOUBLE_DEVICES": "2", "DOUBLE_FIRST_BUS": "10"})


def test_no_devices(ranks):
    def main(rank):
        equal(alcoll.devices(), [], "devices")
        with raises((alcoll.BackendError, ValueError), "a group", "device"):
            alcoll.DeviceGroup()

    ranks.run(1, main, {"DOUBLE_DEVICES": "0"})


def check_call(group, devices, name, dtype, shape, strided=False, **options):
    exact = is_reduced_by_nccl(dtype, options.get("op"))
    inputs = [sample(dtype, shape, name, device, exact=exact) for device in devices]
    xs = [array.empty(shape[::-1], dtype=dtype, device=device).T for device in devices]
    if not strided:
        xs = [array.empty(shape, dtype=dtype, device=device) for device in devices]
    case = f"{name} of {dtype}{shape} with {options} on {devices}"
    with stream_of(xs[-1]).held():
        for x, values in zip(xs, inputs, strict=True):
            x.set(values)
        results = getattr(group, name)(xs, **options)
    if name == "reduce":
        results = [results if rank == options["root"] else None for rank in range(len(xs))]
    for rank, (x, actual) in enumerate(zip(xs, results, strict=True)):
        if (expected := result(name, inputs, rank, **options)) is not None:
            equal((actual.device, actual is x), (x.device, name.endswith("_")), case)
            # Exact complex products still differ by order in the sign of a zero, which this drops.
            pair = (each + 0 if exact else each for each in (actual.get(), expected))
            same(*pair, f"{case}, on rank {rank}")
        if not name.endswith("_"):
            same(x.get(), inputs[rank], f"{case}: input")


@pytest.mark.parametrize(
    ("devices", "peers"), [([2], 1), ([1, 2], 1), ([3, 1, 2], 1), ([3, 1, 2], 0)], ids=str
)
def test_every_call_of_a_group(ranks, devices, peers):
    def main(rank):
        root = len(devices) - 1
        control.Stream(devices[0]).__enter__()
        reductions = {"allreduce": {}, "allreduce_": {}, "reduce": {"root": root}}
        reductions["reduce_scatter"] = {}
        movements = {"broadcast": {"root": root}, "broadcast_": {"root": root}, "allgather": {}}
        forms = itertools.cycle(reductions.items())
        with alcoll.DeviceGroup(devices) as group:
            for dtype in DTYPES:
                for op, (name, options) in zip(OPS[dtype], forms, strict=False):
                    check_call(group, devices, name, dtype, (11, 3), op=op, **options)
            for shape, strided in [((0, 2), False), ((7, 5), True), ((100_003,), False)]:
                for (name, options), dtype in itertools.product(
                    (reductions | movements).items(), ["int32", "int16"]
                ):
                    check_call(group, devices, name, dtype, shape, strided, **options)
        equal(control.driver.double_context_depth(), 0, "contexts left current")
        equal(control.devices_with_context(), sorted(devices), "devices that were touched")
        until(lambda: control.nccl.double_nccl_live() == control.driver.producer_blocks_held() == 0)

    # A world of two would wait for its other rank, if the group joined the job.
    job = ranks.job(2, main, {"DOUBLE_PEER_ACCESS": str(peers)})
    job.start(0)
    job.finish(timeout=60)


def test_a_group_refuses_what_would_hang_nccl(ranks):
    def main(rank):
        for devices in ([], [0, 0], [0, 12], [-1]):
            with raises(ValueError, devices):
                alcoll.DeviceGroup(devices)
        group = alcoll.DeviceGroup([0, 1])
        bad = {
            "too few": [ones(0)],
            "too many": [ones(0), ones(1), ones(2)],
            "swapped": [ones(1), ones(0)],
            "host": [ones(0), np.ones(5, np.float32)],
            "shapes": [ones(0), ones(1, 6)],
            "dtypes": [ones(0), ones(1, 5, "int32")],
        }
        for label, xs in bad.items():
            with raises((TypeError, ValueError, alcoll.MismatchError), label):
                group.allreduce(xs)
        xs = [ones(0), ones(1)]
        with raises(ValueError, "a root"):
            group.broadcast(xs, root=2)
        with raises(TypeError, "an op"):
            group.allreduce(xs, op="bxor")
        same(group.allgather([ones(0, 0), ones(1, 3)])[0].get(), np.ones(3, np.float32), "rows")
        holds(group.allreduce_(xs)[1], 2, "afterwards")
        group.close()
        group.close()
        with raises(alcoll.Error, "after close", "closed"):
            group.allreduce(xs)

    ranks.run(1, main)
