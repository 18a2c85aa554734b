"""Each way in which a producer may describe SYCL memory."""

import os
import sys
import types
from unittest import mock

import numpy as np
import pytest
from harness import Framework, equal, on_ranks, raises, same

import alcoll

dpctl, usm, doubles = map(Framework, ["dpctl", "harness.usm", "doubles.sycl.arrays"])
memory = Framework("dpctl.memory")
on_two = on_ranks(2, backends=["usm-transfer"])

VALUES = np.arange(24, dtype=np.int32).reshape(4, 6)


@on_two
def test_results_keep_type_queue_and_kind(proxy):
    comm, queue = proxy.inner, dpctl.SyclQueue("cpu")
    for kind in ("device", "shared", "host"):
        x = usm.upload(VALUES, queue, kind)
        for result, expected in [
            (comm.allreduce(x), 2 * VALUES),
            (comm.allgather(x), np.concatenate([VALUES] * 2)),
        ]:
            found = type(result), result.sycl_queue, result.usm_type
            equal(found, (type(x), queue, kind), "the result")
            same(usm.download(result), expected, kind)


@on_two
def test_plain_allocations_are_writable_bytes(proxy):
    comm, values = proxy.inner, np.arange(7, dtype=np.uint8)
    for kind in (memory.MemoryUSMDevice, memory.MemoryUSMShared, memory.MemoryUSMHost):
        block = kind(7)
        block.copy_from_host(values)
        gathered = comm.allgather(comm.allreduce_(block))
        equal((type(gathered), gathered.sycl_queue), (kind, block.sycl_queue), "the result")
        same(gathered.copy_to_host(), np.tile(2 * values, 2), kind)


@on_two
def test_every_form_of_syclobj(proxy):
    device = dpctl.SyclDevice("cpu")
    for queue in (dpctl.SyclQueue(device), dpctl.SyclQueue(dpctl.SyclContext([device]), device)):
        context = queue.sycl_context
        forms = [queue, context, queue._get_capsule(), context._get_capsule()]
        forms += [types.SimpleNamespace(_get_capsule=each._get_capsule) for each in forms[:2]]
        if context == dpctl.SyclQueue("cpu").sycl_context:
            forms.append("opencl:cpu:0")
        with proxy.inner.dup() as comm:
            for form in forms:
                x = doubles.InterfaceDouble(usm.upload(VALUES, queue), syclobj=form)
                # Twice, since a capsule must not be used up.
                assert comm.allreduce_(comm.allreduce_(x)) is x, f"{form}: did not return x"
                same(usm.download(x.array), 4 * VALUES, form)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core cannot be divided")
@on_two
def test_a_context_of_several_devices(proxy):
    whole = dpctl.SyclDevice("cpu")
    parts = whole.create_sub_devices(partition=1)[:2]
    queue = dpctl.SyclQueue(dpctl.SyclContext(parts), parts[1])
    with proxy.inner.dup() as comm:
        x = usm.upload(VALUES, queue)
        comm.allreduce_(doubles.InterfaceDouble(comm.allreduce_(x), syclobj=queue.sycl_context))
        same(usm.download(x), 4 * VALUES, "the sums")


@on_two
def test_offsets_and_strides_count_elements(proxy):
    for changes, index in [
        ({"shape": (2, 3), "strides": (-12, 2), "offset": 19}, np.s_[::-2, 1::2]),
        ({"shape": (2, 6), "strides": ..., "offset": 6}, np.s_[1:3]),
        ({"shape": (6,), "strides": None, "offset": ..., "typestr": "<i4"}, np.s_[0]),
        ({"shape": (), "offset": 23}, np.s_[3, 5]),
        ({"shape": (0, 6), "data": (0, False), "offset": 5}, np.s_[:0]),
    ]:
        x, expected = usm.upload(VALUES), VALUES.copy()
        expected[index] *= 2
        proxy.inner.allreduce_(doubles.InterfaceDouble(x, **changes))
        same(usm.download(x), expected, changes)


@on_two
def test_read_only_memory_is_only_read(proxy):
    comm, x = proxy.inner, usm.upload(VALUES)
    x.flags.writable = False
    for shown in (x, doubles.DlpackDouble(x)):
        with raises(ValueError, type(shown), "read-only"):
            comm.allreduce_(shown)
    same(usm.download(comm.allreduce(x)), 2 * VALUES, "the sum")


@on_two
def test_a_type_without_the_array_api_needs_out(proxy):
    comm, x = proxy.inner, doubles.InterfaceDouble(usm.upload(VALUES))
    with raises(TypeError, "no out", "InterfaceDouble", "Pass out="):
        comm.allreduce(x)
    out = usm.upload(VALUES)
    same(usm.download(comm.allreduce(x, out=out)), 2 * VALUES, "the sum")


@on_two
def test_a_faulty_interface_is_refused(proxy):
    x = usm.upload(VALUES)
    for changes, kind, words in [
        ({"version": 2}, TypeError, "version 2"),
        ({"syclobj": ...}, TypeError, "no syclobj"),
        ({"syclobj": 7}, TypeError, "names no queue or context"),
        ({"syclobj": "no such device"}, TypeError, "no such device"),
        ({"typestr": ">i4"}, TypeError, "no native number"),
        ({"typestr": "|O8"}, TypeError, "no native number"),
        ({"typestr": "|i0"}, TypeError, "no native number"),
        ({"strides": (1,)}, ValueError, "a stride for each axis"),
        ({"data": (0, False), "offset": 3}, (TypeError, ValueError), "no memory"),
    ]:
        with raises(kind, changes, words):
            proxy.inner.allreduce_(doubles.InterfaceDouble(x, **changes))


@on_two
def test_only_a_producer_without_a_queue_needs_dpctl(proxy):
    comm, x = proxy.inner, usm.upload(VALUES)
    named = doubles.InterfaceDouble(x, syclobj=x.sycl_queue._get_capsule())
    nameless = doubles.InterfaceDouble(x, syclobj="cpu")
    with mock.patch.dict(sys.modules, dpctl=None):
        comm.allreduce_(named)
        with raises(alcoll.BackendError, "a filter string", " dpctl 'intel-sycl-rt==2025."):
            comm.allreduce_(nameless)
    same(usm.download(x), 2 * VALUES, "the sum")


@on_two
def test_devices_are_numbered_as_dpctl_does(_):
    listed = [(d.index, d.name, d.memory_bytes) for d in alcoll.devices() if d.kind == "sycl"]
    theirs = [(d.get_device_id(), d.name.strip(), d.global_mem_size) for d in dpctl.get_devices()]
    assert listed, "no device is listed"
    equal(listed, theirs, "the devices")
