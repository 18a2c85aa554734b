"""Steers and inspects the double, in a process that runs on it."""

import contextlib
import ctypes
import functools
import threading
from ctypes import byref, c_size_t, c_void_p
from typing import NamedTuple

# Each byte of a result that NCCL would have got wrong.
GARBAGE = 0x5A
# The device memory of a communicator, and of each peer and direction that its messages connect.
COMMUNICATOR_BYTES, CONNECTION_BYTES = 256 << 20, 32 << 20


class Library:
    """Loads at first use, since pytest imports the tests of ranks but is not on the double."""

    def __init__(self, soname, kind=ctypes.CDLL, **results):
        self._soname, self._kind, self._results = soname, kind, results

    def __getattr__(self, name):
        if not name.startswith(("cu", "nccl", "double_", "producer_")):
            raise AttributeError(name)
        function = vars(self)[name] = getattr(self._kind(self._soname), name)
        function.restype = self._results.get(name, ctypes.c_int)
        return function


driver = Library(
    "libcuda.so.1",
    double_counter=ctypes.c_long,
    double_device_bytes=c_size_t,
    double_hold=c_void_p,
    double_peak_bytes=c_size_t,
    double_pinned_bytes=c_size_t,
    double_pool_bytes=c_size_t,
    producer_allocate=c_void_p,
)
cudart = Library("libcudart.so.13")
nccl = Library("libnccl.so.2")

_current = threading.local()


def made(function, *arguments):
    """The handle that a call writes through its first argument."""
    handle = c_void_p()
    assert function(byref(handle), *arguments) == 0, f"{function.__name__} failed"
    return handle


def current_device():
    device = ctypes.c_int()
    cudart.cudaGetDevice(byref(device))
    return device.value


def set_device(device):
    assert cudart.cudaSetDevice(device) == 0, f"there is no device {device}"


@functools.cache
def _context(device):
    return made(driver.cuDevicePrimaryCtxRetain, device)


@contextlib.contextmanager
def on_device(device):
    """Unlike `set_device`, this leaves the thread as it was, with or without a context."""
    driver.cuCtxPushCurrent_v2(_context(device))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent_v2(None)


def devices_with_context():
    return [device for device in range(128) if driver.double_has_context(device)]


def mutate(fault):
    """Brings in a fault, or with "" ends it.

    "no waits" makes cudaStreamWaitEvent do nothing. "early free" takes cudaFreeAsync out of its
    stream's order. "no memory" makes allocations fail.
    """
    driver.double_mutate(fault.encode())


def _counter(name):
    return driver.double_counter(name.encode())


def nccl_calls(name):
    """How often this process has called that function. Every kind of init is "ncclCommInit"."""
    return _counter(name)


def nccl_launches():
    """Groups put on a stream or in a graph so far: one for each communicator in a group."""
    return _counter("launches")


def nccl_groups():
    """Outermost groups that had work. A lone call is one."""
    return _counter("groups")


def nccl_threads():
    """Threads that NCCL would have started: one for each non-blocking init, group or finalize."""
    return _counter("threads")


def nccl_communicators():
    """Those that are neither destroyed nor aborted."""
    return nccl.double_nccl_live()


def nccl_connections():
    """The pairs of peer and direction that are now connected for messages."""
    return _counter("connections")


def kernel_launches():
    """Kernels other than NCCL's, so far. Copies are not kernels."""
    return _counter("kernel launches")


class Allocations(NamedTuple):
    malloc: int
    stream_ordered: int


def allocations():
    """The allocations of device memory through cudart so far. Those of `array` are not counted."""
    return Allocations(_counter("cudaMalloc"), _counter("cudaMallocAsync"))


def device_bytes():
    """In use on all devices, NCCL's included. Stream-ordered calls count when they have run."""
    return driver.double_device_bytes()


def peak_device_bytes(reset=False):
    """The most that `device_bytes` has been. `reset` then starts again from its present value."""
    return driver.double_peak_bytes(reset)


class Stream:
    """A new stream, or the one with the handle `ptr`. In a `with` block it is current."""

    def __init__(self, device=None, *, blocking=False, ptr=None):
        self.device = current_device() if device is None else device
        if ptr is None:
            with on_device(self.device):
                ptr = made(cudart.cudaStreamCreateWithFlags, not blocking).value
        self.ptr = ptr
        self._as_parameter_ = c_void_p(ptr)

    def __enter__(self):
        vars(_current).setdefault("streams", []).append(self)
        return self

    def __exit__(self, *_):
        _current.streams.pop()

    def call(self, function, *arguments):
        """Calls `function(stream, *arguments)` on the stream's device."""
        driver.cuCtxPushCurrent_v2(_context(self.device))
        try:
            return function(self, *arguments)
        finally:
            driver.cuCtxPopCurrent_v2(None)

    def synchronize(self):
        self.call(cudart.cudaStreamSynchronize)

    def is_idle(self):
        return self.call(cudart.cudaStreamQuery) == 0

    def sleep(self, seconds):
        self.call(driver.double_sleep, int(seconds * 1e6))

    @contextlib.contextmanager
    def held(self):
        """What is put on the stream in the block starts only after the block."""
        gate = c_void_p(self.call(driver.double_hold))
        try:
            yield self
        finally:
            driver.double_release(gate)

    @contextlib.contextmanager
    def capture(self):
        """Records the block's work on this stream, in the global mode that torch uses."""
        graph = Graph()
        self.call(cudart.cudaStreamBeginCapture, 0)
        try:
            with self:
                yield graph
        finally:
            recorded = c_void_p()
            self.call(cudart.cudaStreamEndCapture, byref(recorded))
            graph.ready = made(cudart.cudaGraphInstantiate, recorded, ctypes.c_ulonglong())
            cudart.cudaGraphDestroy(recorded)


class Graph:
    ready = None

    def replay(self):
        cudart.cudaGraphLaunch(self.ready, current_stream())

    def destroy(self):
        cudart.cudaGraphExecDestroy(self.ready)
        self.ready = None


def current_stream(device=None):
    """The innermost stream of that device in a `with` block of this thread, else the legacy one."""
    device = current_device() if device is None else device
    own = (each for each in reversed(vars(_current).get("streams", [])) if each.device == device)
    return next(own, None) or Stream(device, ptr=1)
