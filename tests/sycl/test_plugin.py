"""The SYCL plugin on the CPU device, through its ABI alone."""

import contextlib
import ctypes
import time

import numpy as np
from doubles.sycl import late
from harness import Framework, abi, kernel_checks, on_ranks
from harness.checks import equal, raises, same
from harness.data import sample
from harness.plugin_stream import PluginStream, installed_plugin

dpctl = Framework("dpctl")
on_a_rank = on_ranks(1, backends=["usm-alone"])

VALUES = sample("int32", (1024,))
SIZE = VALUES.nbytes


def new_stream():
    return PluginStream(installed_plugin("sycl"))


def on_queue(queue):
    stream = new_stream()
    stream.queue, stream.stream = queue, abi.Stream(queue.addressof_ref(), 0)
    return stream


def each_order():
    """A queue of the plugin's, and a producer's that is out of order."""
    return [new_stream(), on_queue(dpctl.SyclQueue("cpu"))]


def read(stream, address):
    return stream.download(address, SIZE).view(VALUES.dtype)


@contextlib.contextmanager
def filled_late(stream):
    """Gives memory that the stream fills with `VALUES` once the block ends."""
    source, target = stream.allocate(SIZE), stream.allocate(SIZE)
    stream.upload(VALUES, source)
    stream.upload(0 * VALUES, target)
    with late.copy_after(stream.stream.handle, target, source, SIZE):
        yield target


@on_a_rank
def test_kernels_give_the_hosts_bits(_):
    stream = new_stream()
    for check in kernel_checks.CHECKS:
        check.values[0](stream)


@on_a_rank
def test_work_keeps_its_order_and_no_call_waits(_):
    for each in each_order():
        with filled_late(each) as x:
            y = each.allocate(SIZE)
            each.copy([(x, y, 1024), (x + 1024, y + 1024, SIZE - 1024)])
            each.fold(y, y, 0, len(VALUES), 3, "int32", "sum")
            each.rearrange(y + SIZE - 4, x, 4, [(len(VALUES), -4)])
            each.free(y)
            done = each.mark()
            time.sleep(0.05)
            assert not done(), "a flag passed earlier work"
        same(read(each, x), VALUES[::-1] * 3, "the result")


@on_a_rank
def test_an_event_orders_one_queue_after_another(_):
    for first in each_order():
        for second in each_order():
            y = second.allocate(SIZE)
            with filled_late(first) as x:
                event = first.give("event_record")
                second.call("stream_wait", event)
                first.plugin.call("event_destroy", 0, event)
                second.copy([(x, y, SIZE)])
                done = second.mark()
                time.sleep(0.05)
                assert not done(), "the second queue did not wait"
            same(read(second, y), VALUES, "the copy")


@on_a_rank
def test_an_event_holds_for_a_running_kernel(_):
    """The driver keeps this order. Behind a host task, it is the runtime that does."""
    for first in each_order():
        for second in each_order():
            x, y = first.allocate(SIZE), second.allocate(SIZE)
            first.upload(VALUES, x)
            first.fold(x, x, 0, len(VALUES), 65535, "int32", "sum")
            second.call("stream_wait", first.give("event_record"))
            second.copy([(x, y, SIZE)])
            same(read(second, y), VALUES * 65535, "the copy")


@on_a_rank
def test_a_flag_does_not_wait_for_a_running_kernel(_):
    for each in each_order():
        x = each.allocate(SIZE)
        # On a busy machine, a kernel may end before this thread looks.
        for _ in range(5):
            each.fold(x, x, 0, len(VALUES), 65535, "int32", "sum")
            if not each.mark()():
                break
        else:
            raise AssertionError("flag_set returned only after the kernel")
        each.wait()


@on_a_rank
def test_a_producer_may_drop_its_queue_as_soon_as_a_flag_is_set(_):
    """Intel's CPU runtime hangs if that queue is out of order and has run the kernel itself."""
    stream = new_stream()
    for _ in range(10_000):
        queue = dpctl.SyclQueue("cpu")
        stream.stream = abi.Stream(queue.addressof_ref(), 0)
        done = stream.mark()
        # On waking, this thread may take the core of the one that has just set the flag.
        stream.wait(lambda done=done: time.sleep(1e-6) or done())
        del queue


@on_a_rank
def test_a_producers_queue_holds_up_no_other(_):
    first, second = (on_queue(dpctl.SyclQueue("cpu")) for _ in range(2))
    y = second.allocate(SIZE)
    with filled_late(first):
        done = first.mark()
        second.upload(VALUES, y)
        same(read(second, y), VALUES, "the other queue's copy")
        assert not done(), "a flag passed earlier work"
    first.wait(done)


@on_a_rank
def test_memory_is_aligned_and_reused(_):
    stream = new_stream()
    assert stream.allocate(0) is None
    equal([stream.allocate(size) % 256 for size in (1, 1, 257, 100_001)], [0] * 4, "alignment")
    addresses = set()
    for size in range(200_000, 200_050):
        addresses.add(address := stream.allocate(size))
        stream.free(address)
    equal(len(addresses), 1, "blocks")
    with raises(AssertionError, "a second free", "is not allocated"):
        stream.free(address)


@on_a_rank
def test_memory_in_use_goes_to_no_other_queue(_):
    stream = new_stream()
    for each in each_order():
        with filled_late(each) as x:
            each.free(x)
            assert x not in [stream.allocate(SIZE) for _ in range(20)], "it was given out early"
        each.wait()
        equal(stream.allocate(SIZE), x, "the block, once its use has ended")


@on_a_rank
def test_idle_memory_is_bounded(_):
    stream = new_stream()

    def address_space():
        with open("/proc/self/statm") as sizes:
            return int(sizes.read().split()[0]) * 4096

    before = address_space()
    for megabytes in range(64, 400, 16):
        stream.free(stream.allocate(megabytes << 20))
        stream.wait()
    grown = address_space() - before
    assert grown < 1 << 30, f"{grown >> 20} MiB are kept"


@on_a_rank
def test_running_out_of_memory_does_not_stick(_):
    stream = new_stream()
    for function in (stream.plugin.memory_allocate, stream.plugin.pinned_allocate):
        for size in (1 << 46, (1 << 64) - 1):
            equal(function(stream.stream, size, ctypes.c_void_p()), abi.NO_MEMORY, f"{size} bytes")
    stream.upload(VALUES, x := stream.allocate(SIZE))
    same(read(stream, x), VALUES, "a later copy")


@on_a_rank
def test_memory_stays_in_its_context(_):
    stream = new_stream()
    device = dpctl.SyclDevice("cpu")
    queue = dpctl.SyclQueue(dpctl.SyclContext([device]), device)
    stream.free(x := stream.allocate(SIZE))
    stream.wait()
    y = stream.plugin.give("memory_allocate", abi.Stream(queue.addressof_ref(), 0), SIZE)
    assert y != x, "a block went to another context"


@on_a_rank
def test_an_asynchronous_error_becomes_a_status(_):
    stream = new_stream()
    broken = new_stream()
    late.fail_on(broken.stream.handle)
    for call in (broken.mark, lambda: broken.give("event_record")):
        with raises(AssertionError, "after a failure", "FAILED", "the double's failure"):
            call()
    stream.upload(np.zeros(8), stream.allocate(64))


@on_a_rank
def test_a_missing_device_is_an_error(_):
    stream = new_stream()
    for index in (-1, stream.plugin.give("device_count")):
        with raises(AssertionError, f"device {index}", f"there is no SYCL device {index}"):
            stream.plugin.call("device_open", index)
        with raises(AssertionError, f"device {index}", f"there is no SYCL device {index}"):
            stream.plugin.give("stream_create", abi.Stream(None, index))
    stream.plugin.call("device_share", 0, 0)
