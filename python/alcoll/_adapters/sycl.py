"""SYCL memory: producers of `__sycl_usm_array_interface__`, such as dpctl and dpnp, and producers
of DLPack's oneAPI device type.

dpctl is imported only for a producer that names no queue, in order to make one.
"""

import ctypes
import functools
import importlib
import re
import sys
from typing import Any

from alcoll import _native
from alcoll._adapters.dlpack import export, make_empty
from alcoll._adapters.protocol import Adapted, Allocation, Shape, is_a
from alcoll._native import BackendError

_DLPACK_ONEAPI = 14
_QUEUE, _CONTEXT = b"SyclQueueRef", b"SyclContextRef"
_KINDS = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}
_TYPESTR = re.compile(rf"[|={'<' if sys.byteorder == 'little' else '>'}]?([biufc])([1-9]\d*)")

# Prototypes of our own, since those in `ctypes.pythonapi` are shared with every other library.
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


def adapt_sycl(x: Any, writes: bool) -> Adapted | None:
    producer: UsmProducer | OneApiProducer
    if (interface := _interface_of(x)) is not None:
        producer = UsmProducer(x, interface)
        view = producer.describe(x, interface)
    elif hasattr(type(x), "__dlpack_device__") and x.__dlpack_device__()[0] == _DLPACK_ONEAPI:
        producer = OneApiProducer(x)
        view = producer.export(x)
    else:
        return None
    return Adapted(view, view, producer)


def _interface_of(x: Any) -> Any:
    """dpctl's and dpnp's arrays wait for their queue before they give theirs, so it is rebuilt."""
    array = getattr(x, "__usm_ndarray__", x)
    if type(array).__name__ != "usm_ndarray" or not hasattr(array, "_pointer"):
        return getattr(x, "__sycl_usm_array_interface__", None)
    return {
        "version": 1,
        "data": (array._pointer, not array.flags.writable),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": array.dtype.str,
        "syclobj": array.sycl_queue,
    }


def _dpctl(module: str = "dpctl") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        remedy = f"Install it:\n  pip install dpctl 'intel-sycl-rt=={_runtime_release()}'"
        raise BackendError(
            f"the tensor names no SYCL queue, and making one needs dpctl: {error}. "
            + _native.localize_remedy(remedy)
        ) from error


def _runtime_release() -> str:
    """The newest dpctl would replace the SYCL runtime that the framework and the plugin use."""
    from importlib import metadata

    try:
        return metadata.version("intel-sycl-rt")
    except metadata.PackageNotFoundError:
        is_2025 = "libsycl.so.8" in _native.inspect_plugin("sycl")["version"]
        return "2025.*" if is_2025 else "2026.*"


def _refused(x: Any, problem: str) -> TypeError:
    return TypeError(f"the __sycl_usm_array_interface__ of {type(x).__name__} has {problem}")


def _is_block(x: Any) -> bool:
    """Whether `x` is one of dpctl's plain allocations, which have bytes and no array API."""
    return is_a(x, "dpctl.memory._memory", "_Memory")


def _queue_in(context: Any, address: int) -> Any:
    """dpctl's usual queue for the device that the memory at `address` belongs to."""
    dpctl = _dpctl()
    device = context.get_devices()[0]
    if address and context.device_count > 1:

        class Byte:
            __sycl_usm_array_interface__ = {  # noqa: RUF012
                "data": (address, True),
                "shape": (1,),
                "typestr": "|u1",
                "syclobj": context,
                "version": 1,
            }

        device = _dpctl("dpctl.memory").as_usm_memory(Byte()).sycl_device
    return dpctl.get_device_cached_queue((context, device))


def _queue_of(x: Any, interface: dict[str, Any]) -> Any:
    """A dpctl queue or a queue's capsule, for any form of `syclobj`."""
    named = interface["syclobj"]
    if is_a(named, "dpctl", "SyclQueue"):
        return named
    if isinstance(named, str):
        dpctl = _dpctl()
        try:
            named = dpctl.get_device_cached_queue(named).sycl_context
        except (dpctl.SyclQueueCreationError, dpctl.SyclDeviceCreationError):
            raise _refused(x, f"the syclobj {named!r}, which selects no device") from None
    if not is_a(named, "dpctl", "SyclContext"):
        capsule = named._get_capsule() if hasattr(named, "_get_capsule") else named
        if _is_capsule(capsule, _QUEUE):
            return capsule
        if not _is_capsule(capsule, _CONTEXT):
            raise _refused(x, f"a syclobj that names no queue or context: {named!r}")
        # dpctl uses up the capsule that it is given, and the producer may show this one again.
        named = _dpctl().SyclContext(_new_capsule(_pointer_in(capsule, _CONTEXT), _CONTEXT, None))
    return _queue_in(named, interface["data"][0])


class UsmProducer:
    def __init__(self, x: Any, interface: dict[str, Any]) -> None:
        if interface.get("version") != 1:
            raise _refused(x, f"version {interface.get('version')}, and only 1 is known")
        if missing := {"data", "shape", "typestr", "syclobj"} - interface.keys():
            raise _refused(x, f"no {' or '.join(sorted(missing))}")
        self._x, self._named = x, interface["syclobj"]
        self._queue = queue = _queue_of(x, interface)
        is_dpctl = is_a(queue, "dpctl", "SyclQueue")
        self._address: int = queue.addressof_ref() if is_dpctl else _pointer_in(queue, _QUEUE)
        self._device = _native.sycl_device(self._address)
        # The host reads other kinds of memory without a queue, and dpctl orders the work on an
        # out-of-order queue by events, of which ours are not part.
        self.blocks = not (
            is_dpctl
            and queue is self._named
            and queue.is_in_order
            and getattr(x, "usm_type", None) == "device"
        )

    def stream(self) -> int:
        return self._address

    def describe(self, x: Any, interface: dict[str, Any]) -> tuple[Any, ...]:
        if not (parts := _TYPESTR.fullmatch(interface["typestr"])):
            raise _refused(x, f"typestr {interface['typestr']!r}, which is no native number")
        kind, size = _KINDS[parts[1]], int(parts[2])
        dtype = kind if (kind, size) == ("bool", 1) else f"{kind}{8 * size}"
        base, read_only = interface["data"]
        strides = interface.get("strides")
        return (
            base and base + (interface.get("offset") or 0) * size,
            dtype,
            size,
            tuple(interface["shape"]),
            None if strides is None else tuple(stride * size for stride in strides),
            # dpctl's allocations have this flag the wrong way round, and are always writable.
            not read_only or _is_block(x),
            self._device,
            x,
        )

    def empty(self, shape: Shape) -> Allocation:
        x = self._x
        if _is_block(x) and len(shape) == 1 and shape[0]:
            result = type(x)(shape[0], queue=self._queue)
        else:
            result = make_empty(x, shape, *["usm_type"] * hasattr(x, "usm_type"))
        return self.describe(result, _interface_of(result)), lambda: result


@functools.cache
def _default_queue(index: int) -> Any:
    dpctl = _dpctl()
    devices = dpctl.get_devices()
    if not 0 <= index < len(devices):
        raise BackendError(f"there is no SYCL device {index}: this process sees {len(devices)}")
    return dpctl.get_device_cached_queue(devices[index])


class OneApiProducer:
    """DLPack's oneAPI memory is in its device's default context, and comes with no queue."""

    blocks = True

    def __init__(self, x: Any) -> None:
        self._x, self._queue = x, _default_queue(x.__dlpack_device__()[1])

    def stream(self) -> int:
        return int(self._queue.addressof_ref())

    def export(self, x: Any) -> Any:
        try:
            return export(x, stream=self._queue)
        except (TypeError, ValueError):
            # The array API leaves the type of a SYCL stream open.
            return export(x)

    def empty(self, shape: Shape) -> Allocation:
        result = make_empty(self._x, shape)
        return self.export(result), lambda: result
