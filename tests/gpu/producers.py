"""Each framework's tensors on one GPU, as producers for `harness.proxy` and `harness.frameworks`.

The mutable ones have streams, and these methods too. None of them makes the host wait, unless its
name says so.

    full(count, value), fill(x, value), copy(x)    on the current stream, in int32
    new_stream()                                   a `with` block makes it current
    stall(seconds), is_idle(), synchronize()       of the current stream
    capture(work)                                  a graph, with `replay()` and `destroy()`
    current_device()
"""

import ctypes
import functools
import importlib.util
import os
import types

import numpy as np
from harness import frameworks
from harness.marks import Framework

torch, cupy, jax, tf = map(Framework, ["torch", "cupy", "jax", "tensorflow"])


def _is_aligned(dtype, strides, offset):
    return not any(each % dtype.itemsize for each in (*strides, offset))


class _WithStreams:
    mutable = True

    def stay_on_new_stream(self):
        self._kept = self.new_stream()
        self._kept.__enter__()

    def full(self, count, value):
        x = self.empty(count)
        self.fill(x, value)
        return x


class Torch(_WithStreams):
    def __init__(self, device):
        self.device, self._place = device, torch.device("cuda", device)

    @staticmethod
    def has_gpu():
        return torch.cuda.is_available()

    def select(self):
        torch.cuda.set_device(self.device)

    def wrap(self, values):
        return frameworks.Torch().wrap(values).to(self._place)

    def unwrap(self, tensor):
        assert tensor.device == self._place, f"got a tensor on {tensor.device}"
        return frameworks.Torch().unwrap(tensor.cpu())

    def view(self, memory, dtype, shape, strides, offset, read_only):
        if not _is_aligned(dtype, strides, offset) or min(strides, default=0) < 0:
            return None
        size = dtype.itemsize
        model = torch.empty(0, dtype=getattr(torch, dtype.name), device=self._place)
        steps = [stride // size for stride in strides]
        return model.set_(memory.untyped_storage(), offset // size, shape, steps)

    def empty(self, count):
        return torch.empty(count, dtype=torch.int32, device=self._place)

    def fill(self, x, value):
        x.fill_(value)

    def copy(self, x):
        return x.clone()

    def new_stream(self):
        return torch.cuda.stream(torch.cuda.Stream(self.device))

    def stall(self, seconds):
        # It counts clock cycles, and no GPU runs much faster than this.
        torch.cuda._sleep(int(seconds * 2e9))

    def is_idle(self):
        return torch.cuda.current_stream(self.device).query()

    def synchronize(self):
        torch.cuda.current_stream(self.device).synchronize()

    def capture(self, work):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return types.SimpleNamespace(replay=graph.replay, destroy=graph.reset)

    def current_device(self):
        return torch.cuda.current_device()


class CuPy(_WithStreams):
    def __init__(self, device):
        self.device = device

    @staticmethod
    def has_gpu():
        return cupy.cuda.is_available()

    def select(self):
        cupy.cuda.Device(self.device).use()

    def wrap(self, values):
        return cupy.array(values, order="C")

    def unwrap(self, tensor):
        assert type(tensor) is cupy.ndarray, f"got {type(tensor)}"
        assert tensor.device.id == self.device, f"got an array on {tensor.device}"
        return tensor.get()

    def view(self, memory, dtype, shape, strides, offset, read_only):
        if not _is_aligned(dtype, strides, offset):
            return None
        return cupy.ndarray(shape, dtype, memory.data + offset, strides)

    def empty(self, count):
        return cupy.empty(count, "int32")

    def fill(self, x, value):
        x.fill(value)

    def copy(self, x):
        return x.copy()

    def new_stream(self):
        return cupy.cuda.Stream(non_blocking=True)

    def stall(self, seconds):
        # A function of the C library, since one in Python would need the GIL.
        stream, micros = cupy.cuda.get_current_stream().ptr, int(seconds * 1e6)
        launch = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
        status = launch(ctypes.c_void_p(stream), ctypes.CDLL(None).usleep, ctypes.c_void_p(micros))
        assert status == 0, f"cuLaunchHostFunc gave {status}"

    def is_idle(self):
        return cupy.cuda.get_current_stream().done

    def synchronize(self):
        cupy.cuda.get_current_stream().synchronize()

    def capture(self, work):
        with self.new_stream() as stream:
            stream.begin_capture()
            try:
                work()
            finally:
                graphs = [stream.end_capture()]
        return types.SimpleNamespace(replay=lambda: graphs[0].launch(), destroy=graphs.clear)

    def current_device(self):
        return cupy.cuda.runtime.getDevice()


class Double(_WithStreams):
    """The CUDA double's arrays, on which these tests are themselves tested."""

    def __init__(self, device):
        from doubles.cuda import array, control, producer

        self.device, self._array, self._control = device, array, control
        plain = producer.Producer(device)
        self.wrap, self.unwrap = plain.wrap, plain.unwrap

    def select(self):
        """Its arrays and streams name their device."""

    def empty(self, count):
        return self._array.empty(count, dtype="int32", device=self.device)

    def fill(self, x, value):
        x.set(value)

    def copy(self, x):
        return x.copy()

    def new_stream(self):
        return self._control.Stream(self.device)

    def stall(self, seconds):
        self._control.current_stream(self.device).sleep(seconds)

    def is_idle(self):
        return self._control.current_stream(self.device).is_idle()

    def synchronize(self):
        self._control.current_stream(self.device).synchronize()

    def capture(self, work):
        with self.new_stream().capture() as graph:
            work()

        def replay():
            with self._control.on_device(self.device):
                graph.replay()

        return types.SimpleNamespace(replay=replay, destroy=graph.destroy)

    def current_device(self):
        return self._control.current_device()


class Jax(frameworks.Jax):
    def __init__(self, device):
        self._place = jax.local_devices()[device]

    @staticmethod
    def has_gpu():
        return jax.default_backend() == "gpu"

    def select(self):
        """Each array names its device."""

    def wrap(self, values):
        return jax.device_put(values, self._place)

    def unwrap(self, tensor):
        assert tensor.devices() == {self._place}, f"got an array on {tensor.devices()}"
        return super().unwrap(tensor)


class TensorFlow(frameworks.TensorFlow):
    def __init__(self, device):
        self.place = f"GPU:{device}"

    @staticmethod
    def has_gpu():
        return bool(tf.config.list_logical_devices("GPU"))

    def select(self):
        """Each tensor names its device."""

    def wrap(self, values):
        with tf.device(self.place):
            return tf.identity(super().wrap(values))

    def unwrap(self, tensor):
        on_gpu = tensor.dtype == tf.int32 or tensor.backing_device.endswith(self.place)
        assert on_gpu, f"got a tensor on {tensor.backing_device}"
        return np.asarray(tensor.numpy())


KINDS = {"torch": Torch, "cupy": CuPy, "jax": Jax, "tensorflow": TensorFlow}


@functools.cache
def make(name, device):
    """None if that framework is missing, or was built without CUDA."""
    if name == "double":
        return Double(device)
    if importlib.util.find_spec(name) is None or not KINDS[name].has_gpu():
        return None
    producer = KINDS[name](device)
    producer.select()
    return producer


def for_rank(name, device):
    """As `make`. Odd ranks then work on a stream that is not the default."""
    if (producer := make(name, device)) and int(os.environ["RANK"]) % 2:
        producer.stay_on_new_stream()
    return producer
