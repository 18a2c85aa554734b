"""The adapters for device tensors, as far as they run without a device.

JAX and TensorFlow run the same code on their CPU devices. The test plays the extension's part.
"""

import contextlib
import ctypes
import math
import sys
import types

import numpy as np
import pytest
from harness import DTYPES, needs, same
from harness.frameworks import Jax, TensorFlow, jax, tf

from alcoll import _adapters, _native
from alcoll._adapters import jax as jax_adapter
from alcoll._adapters import tensorflow as tensorflow_adapter

SIDE, FOREIGN = 0x51DE, 0xF0E1
SHAPES = [(), (0, 3), (1,), (5, 3)]


@pytest.fixture
def orders(monkeypatch):
    """The calls of `order_streams`."""
    calls = []
    monkeypatch.setattr(_native, "side_stream", lambda device: SIDE + device, raising=False)
    monkeypatch.setattr(_native, "order_streams", lambda *call: calls.append(call), raising=False)
    return calls


def address(capsule):
    read = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = read(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return ctypes.c_void_p.from_address(tensor).value


def numbers(shape, dtype, start):
    return np.arange(start, start + math.prod(shape)).reshape(shape).astype(dtype)


def fill(capsule, values):
    if values.size:
        ctypes.memmove(address(capsule), values.tobytes(), values.nbytes)


def check_blanks(framework, home, dtype, shape):
    """Results that exist side by side hold what was written to each."""
    blanks = [home.empty(shape) for _ in range(3)]
    for start, (capsule, _) in enumerate(blanks):
        fill(capsule, numbers(shape, dtype, start))
    results = [finish() for _, finish in blanks]
    for start, result in enumerate(results):
        same(framework.unwrap(result), numbers(shape, dtype, start), (dtype, shape, start))


class ProducerDouble:
    """Says that it is on CUDA device 3, and records the streams that it is exported on."""

    dtype, device = "float32", "three"

    def __init__(self, stream):
        self.stream, self.exports = stream, []

    @property
    def __cuda_array_interface__(self):
        return {"stream": self.stream}

    def __dlpack_device__(self):
        return 2, 3

    def __dlpack__(self, *, stream):
        self.exports.append(stream)
        return object()


class AllocatingDouble(ProducerDouble):
    def __array_namespace__(self):
        def empty(shape, *, dtype, device):
            assert (shape, dtype, device) == ((2,), self.dtype, self.device)
            return AllocatingDouble(FOREIGN)

        return types.SimpleNamespace(empty=empty)


def test_a_producers_named_stream_is_followed(orders):
    x = AllocatingDouble(7)
    source, target, home, _ = _adapters.adapt(x, True)
    assert (source is target, home.blocks, x.exports) == (True, False, [7])
    _, finish = home.empty((2,))
    x.stream = 9
    assert finish().exports == [7]
    assert orders == [(3, 9, FOREIGN)]
    x.stream = None
    assert home.stream() == 9


def test_a_producer_without_a_stream_blocks(orders):
    x = AllocatingDouble(None)
    home = _adapters.adapt(x, False).maker
    assert (home.blocks, home.stream(), x.exports) == (True, SIDE + 3, [SIDE + 3])
    assert home.empty((2,))[1]().exports == [SIDE + 3]
    assert orders == []


def test_a_producer_that_cannot_allocate_is_told_to_pass_out(orders):
    with pytest.raises(TypeError, match=r"new ProducerDouble.*Pass out="):
        _adapters.adapt(ProducerDouble(7), False).maker.empty((2,))


@pytest.fixture
def jax_streams(monkeypatch, orders):
    """JAX's CPU devices take no streams. This records those it is given, and names one to wait."""
    exports, array = [], type(jax.numpy.ones(1))
    export, hand_over = array.__dlpack__, jax_adapter._Filled.__dlpack__

    def export_ready(x, *, stream):
        exports.append(stream)
        return export(x)

    monkeypatch.setattr(array, "__dlpack__", export_ready)
    monkeypatch.setattr(
        jax_adapter._Filled, "__dlpack__", lambda x, stream: hand_over(x, stream=FOREIGN)
    )
    return exports


@pytest.mark.slow
@needs("jax")
def test_jax_results_are_fresh_and_ordered(jax_streams, orders):
    for dtype in ("bool", "bfloat16", "complex64"):
        home = jax_adapter.JaxProducer(jax.numpy.ones(1, dtype))
        for shape in SHAPES:
            check_blanks(Jax(), home, dtype, shape)
    del jax_streams[:], orders[:]
    home.empty((1,))[1]()
    assert (jax_streams, orders) == ([SIDE, FOREIGN], [(0, SIDE, FOREIGN)])


@pytest.mark.slow
@needs("jax")
def test_jax_never_shares_a_buffer_that_the_user_may_donate(jax_streams):
    x = jax.numpy.arange(100_000.0)
    home = jax_adapter.JaxProducer(x)

    def check(unused):
        source = home.export_copy(x)
        assert address(source) != x.unsafe_buffer_pointer()
        assert ctypes.string_at(address(source), x.nbytes) == x.tobytes()
        target, finish = home.empty(x.shape)
        assert address(target) != finish().unsafe_buffer_pointer()

    check(None)
    jax.jit(check)(0)


@pytest.mark.slow
@needs("jax")
def test_jax_on_an_amd_gpu_is_refused():
    import alcoll.jax

    gpu = types.SimpleNamespace(platform="gpu")
    x = types.SimpleNamespace(devices=lambda: [gpu], __dlpack_device__=lambda: (10, 0))
    with pytest.raises(alcoll.BackendError, match="AMD GPUs are not supported"):
        jax_adapter._producer(x)
    traced = jax.jit(alcoll.jax.allreduce).trace(np.ones(3, np.float32))
    with pytest.raises(alcoll.BackendError, match="AMD GPUs are not supported"):
        traced.lower(lowering_platforms=("rocm",))


@needs("jax")
def test_jax_must_not_narrow_a_result():
    with jax.enable_x64():
        x = jax.numpy.ones(1, "float64")
    with pytest.raises(TypeError, match="jax_enable_x64"):
        jax_adapter.JaxProducer(x)


@pytest.mark.slow
@needs("tensorflow")
def test_tensorflow_results_are_fresh(orders):
    for dtype in DTYPES:
        x = tf.constant(numbers((2,), dtype, 0))
        home = tensorflow_adapter.on_device(x, None).maker
        assert (home.blocks, home.stream()) == (True, SIDE)
        for shape in SHAPES:
            check_blanks(TensorFlow(), home, dtype, shape)
        assert not tf.zeros((), dtype).numpy()


@pytest.mark.slow
@needs("tensorflow")
def test_a_tensorflow_variable_is_assigned_a_new_buffer(orders):
    variable = tf.Variable([1.0, 2.0])
    snapshot = tf.convert_to_tensor(variable)
    _, target, _, commit = tensorflow_adapter.on_device(snapshot, variable.assign)
    fill(target, np.array([3, 4], np.float32))
    assert variable.numpy().tolist() == [1, 2]
    commit()
    assert (variable.numpy().tolist(), snapshot.numpy().tolist()) == ([3, 4], [1, 2])


@pytest.mark.slow
@needs("tensorflow")
def test_a_dtype_that_would_abort_tensorflow_is_refused():
    x = tf.cast(tf.ones(2), tf.dtypes.experimental.float8_e5m2)
    with pytest.raises(TypeError, match="cannot share a float8_e5m2"):
        tensorflow_adapter.on_device(x, None)


@pytest.mark.parametrize("current", [0, 3])
def test_cupy_works_on_the_arrays_device_and_stream(monkeypatch, current):
    devices, switches = [current], []

    class ArrayDouble(ProducerDouble):
        def __init__(self, *_shape_and_dtype):
            self.device, self.exports = types.SimpleNamespace(id=devices[-1]), []

        def __dlpack__(self, *, stream, max_version):
            self.exports.append((devices[-1], stream))

    @contextlib.contextmanager
    def select(index):
        switches.append(index)
        devices.append(index)
        yield
        devices.pop()

    streams = {3: types.SimpleNamespace(ptr=0)}
    runtime = types.SimpleNamespace(getDevice=lambda: devices[-1])
    cuda = types.SimpleNamespace(runtime=runtime, Device=select, get_current_stream=streams.get)
    cupy_double = types.SimpleNamespace(ndarray=ArrayDouble, empty=ArrayDouble, cuda=cuda)
    monkeypatch.setitem(sys.modules, "cupy", cupy_double)

    x = ArrayDouble()
    x.device.id = 3
    home = _adapters.adapt(x, True).maker
    streams[3].ptr = 7
    result = home.empty((2,))[1]()
    assert (x.exports, result.exports, result.device.id) == ([(3, 1)], [(3, 7)], 3)
    assert (devices, bool(switches), home.blocks) == ([current], current != 3, False)
