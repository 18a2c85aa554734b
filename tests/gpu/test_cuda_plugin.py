"""The installed CUDA and NCCL plugins on a real GPU, held against the driver's own answers.

This file needs only pytest and the wheel, so that it can be copied to a machine with a GPU.
"""

import ctypes
import importlib.util
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, POINTER, byref, c_char, c_int32, c_size_t, c_void_p
from pathlib import Path

import pytest

OK, PENDING, FAILED = 0, 1, 2


class Versions(ctypes.Structure):
    _fields_ = (
        ("built", c_int32),
        ("running", c_int32),
        ("driver", c_int32),
        ("text", c_char * 244),
    )


class Device(ctypes.Structure):
    _fields_ = (("memory", ctypes.c_uint64), ("name", c_char * 256), ("bus", c_char * 32))


class Plugin(ctypes.Structure):
    """The start of `alcoll_plugin`."""

    _fields_ = (
        ("abi_version", ctypes.c_uint32),
        ("last_error", CFUNCTYPE(ctypes.c_char_p)),
        ("versions", CFUNCTYPE(c_int32, POINTER(Versions))),
        ("device_count", CFUNCTYPE(c_int32, POINTER(c_int32))),
        ("device", CFUNCTYPE(c_int32, c_int32, POINTER(Device))),
        ("stream_create", CFUNCTYPE(c_int32, c_int32, POINTER(c_void_p))),
        ("stream_destroy", CFUNCTYPE(c_int32, c_void_p)),
        ("stream_wait", CFUNCTYPE(c_int32, c_void_p, c_void_p)),
        ("event_record", CFUNCTYPE(c_int32, c_int32, c_void_p, POINTER(c_void_p))),
        ("event_query", CFUNCTYPE(c_int32, c_void_p)),
        ("event_destroy", CFUNCTYPE(c_int32, c_void_p)),
    )

    def give(self, function, kind, *arguments):
        result = kind()
        assert getattr(self, function)(*arguments, byref(result)) == OK, self.last_error()
        return result

    def finish(self, event):
        deadline = time.monotonic() + 20
        while (status := self.event_query(event)) == PENDING and time.monotonic() < deadline:
            time.sleep(0.001)
        assert status == OK, self.last_error()


def load(name):
    package = Path(importlib.util.find_spec("alcoll").origin).parent
    entry = ctypes.CDLL(str(package / "plugins" / f"libalcoll_{name}.so")).alcoll_plugin_entry
    entry.restype = POINTER(Plugin)
    return entry().contents


def ask(function, kind, *arguments):
    """Calls a function of the driver whose first argument receives the answer."""
    answer = kind()
    assert getattr(DRIVER, function)(byref(answer), *arguments) == 0, function
    return answer.value


try:
    DRIVER = ctypes.CDLL("libcuda.so.1")
    GPUS = ask("cuDeviceGetCount", c_int32) if DRIVER.cuInit(0) == 0 else 0
except OSError:
    GPUS = 0

pytestmark = pytest.mark.skipif(GPUS == 0, reason="no NVIDIA GPU")


@pytest.fixture
def cuda():
    return load("cuda")


@pytest.fixture(params=["cuda", "nccl"])
def name(request):
    if request.param == "nccl":
        try:
            load("nccl")
        except OSError as error:
            pytest.skip(f"the nccl plugin does not load: {error}")
    return request.param


def on_new_thread(body):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(body).result()


def test_versions_name_the_driver(name):
    versions = load(name).give("versions", Versions)
    assert versions.driver == ask("cuDriverGetVersion", c_int32)
    assert versions.built > 0 and versions.running > 0
    assert versions.text.startswith(name.upper().encode())


def test_devices_are_the_drivers(name):
    plugin = load(name)
    assert plugin.give("device_count", c_int32).value == GPUS
    for index in range(GPUS):
        device = plugin.give("device", Device, index)
        handle = ask("cuDeviceGet", c_int32, index)
        assert device.name == ask("cuDeviceGetName", c_char * 256, 256, handle)
        assert device.bus == ask("cuDeviceGetPCIBusId", c_char * 32, 32, handle)
        assert device.memory == ask("cuDeviceTotalMem_v2", c_size_t, handle)


@pytest.mark.parametrize("index", [-1, GPUS, 2**31 - 1])
def test_a_missing_device_is_an_error_that_does_not_stick(cuda, index):
    assert cuda.device(index, byref(Device())) == FAILED
    assert cuda.stream_create(index, byref(c_void_p())) == FAILED
    assert f"no CUDA device {index}".encode() in cuda.last_error()
    assert cuda.stream_destroy(cuda.give("stream_create", c_void_p, 0)) == OK


@pytest.mark.parametrize("index", range(GPUS))
def test_an_event_orders_one_stream_after_another(cuda, index):
    first, second, unrelated = (cuda.give("stream_create", c_void_p, index) for _ in range(3))
    gate = threading.Event()
    hold = CFUNCTYPE(None, c_void_p)(lambda _: gate.wait(30))
    context = ask("cuDevicePrimaryCtxRetain", c_void_p, index)
    assert DRIVER.cuCtxPushCurrent_v2(c_void_p(context)) == 0
    assert DRIVER.cuLaunchHostFunc(first, hold, None) == 0
    assert ask("cuCtxPopCurrent_v2", c_void_p) == context
    try:
        held = cuda.give("event_record", c_void_p, index, first)
        assert cuda.stream_wait(second, held) == OK
        after = cuda.give("event_record", c_void_p, index, second)
        free = cuda.give("event_record", c_void_p, index, unrelated)
        cuda.finish(free)
        time.sleep(0.05)
        assert [cuda.event_query(held), cuda.event_query(after)] == [PENDING, PENDING]
    finally:
        gate.set()
    cuda.finish(after)
    assert cuda.event_query(held) == OK
    assert [cuda.event_destroy(event) for event in (held, after, free)] == [OK] * 3
    assert [cuda.stream_destroy(stream) for stream in (first, second, unrelated)] == [OK] * 3


@pytest.mark.parametrize("has_context", [False, True])
def test_calls_leave_the_threads_context_as_it_was(cuda, has_context):
    def body():
        context = ask("cuDevicePrimaryCtxRetain", c_void_p, 0) if has_context else None
        assert DRIVER.cuCtxSetCurrent(c_void_p(context)) == 0
        stream = cuda.give("stream_create", c_void_p, GPUS - 1)
        event = cuda.give("event_record", c_void_p, GPUS - 1, None)
        assert cuda.stream_wait(stream, event) == OK
        cuda.finish(event)
        assert [cuda.event_destroy(event), cuda.stream_destroy(stream)] == [OK, OK]
        assert ask("cuCtxGetCurrent", c_void_p) == context

    on_new_thread(body)


def in_new_process(program, prelude=""):
    code = f"{prelude}\nimport runpy; globals().update(runpy.run_path({__file__!r}))\n{program}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_listing_devices_makes_no_context():
    program = """
load("cuda").give("versions", Versions)
load("cuda").give("device", Device, 0)
active = c_int32(-1)
DRIVER.cuDevicePrimaryCtxGetState(0, byref(ctypes.c_uint()), byref(active))
print(active.value)
"""
    assert in_new_process(program) == "0"


def test_hidden_gpus_are_no_error():
    hide = "import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''"
    assert in_new_process("print(load('cuda').give('device_count', c_int32).value)", hide) == "0"
