"""Tensors that the extension does not read itself, and the parts of NumPy and torch that are
simpler to reach from Python.

A framework is only ever imported here to build a result of its type.
"""

import array
import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from alcoll._native import BackendError

Shape = tuple[int, ...]
# Builds a result from a buffer that holds its values in row-major order, aligned to 64 bytes.
# For a capsule or memoryview it also gets the keyword `dtype`, a name. It must pickle, since a
# scatter's root sends it to ranks that pass nothing.
Maker = Callable[..., Any]

_STRUCT_CODES = {"bool": "?", "float16": "e", "float32": "f", "float64": "d"} | {
    f"{family}{bits}": code
    for family, codes in (("int", "bhiq"), ("uint", "BHIQ"))
    for bits, code in zip((8, 16, 32, 64), codes, strict=True)
}


class Adapted(NamedTuple):
    """`source` and `target` are each a NumPy array, torch tensor, DLPack capsule or memoryview."""

    source: Any
    target: Any
    maker: Maker | None
    # Runs once `target` holds the result.
    commit: Callable[[], object] | None = None


def adapt(x: Any, writes: bool) -> Adapted:
    """Say how to read `x` and, if `writes`, how to write it."""
    for adapter in (_tensorflow, _jax, _keras, _numpy_scalar, _dlpack, _buffer):
        if adapted := adapter(x, writes):
            return adapted
    if hasattr(x, "__next__"):
        remedy = "Wrap it in list()."
    elif hasattr(x, "__array__"):
        remedy = "Convert it with numpy.asarray."
    else:
        remedy = "For other objects, use broadcast_object or allgather_object."
    raise TypeError(
        f"expected a tensor, a number, or a list, tuple or dict of them, not {type(x).__name__}. "
        + remedy
    )


def with_dtype(maker: Maker, dtype: str) -> Maker:
    return functools.partial(maker, dtype=dtype)


def _is_a(x: Any, module: str, name: str) -> bool:
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def _immutable(kind: str) -> TypeError:
    return TypeError(
        f"cannot write to a {kind}: it is immutable. Use the form that returns a new tensor."
    )


def _off_host(device: object) -> BackendError:
    return BackendError(
        f"the tensor is on {device}, which backend shm cannot reach. Move it to the CPU first."
    )


def numpy_over(dtype: Any, memory: Any, shape: Shape) -> Any:
    import numpy

    return numpy.ndarray(shape, dtype, memory)


@functools.lru_cache(maxsize=64)
def numpy_dtype(name: Any) -> Any:
    import numpy

    return numpy.dtype(name)


def _numpy_scalar(x: Any, writes: bool) -> Adapted | None:
    if not _is_a(x, "numpy", "generic"):
        return None
    if writes:
        raise _immutable("NumPy scalar")
    values = sys.modules["numpy"].asarray(x)
    return Adapted(values, None, functools.partial(_make_numpy_scalar, values.dtype))


def _make_numpy_scalar(dtype: Any, memory: Any, shape: Shape) -> Any:
    return numpy_over(dtype, memory, shape)[()]


def torch_over(model: Any, memory: Any, shape: Shape) -> Any:
    torch = sys.modules["torch"]
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    return model.new_empty(0).set_(storage, 0, shape)


@functools.lru_cache(maxsize=64)
def torch_model(dtype: Any) -> Any:
    import torch

    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    return torch.empty(0, dtype=dtype, device="cpu")


def torch_version_bumper() -> Callable[[tuple[Any, ...]], object]:
    """The quickest way to tell autograd of a write to each tensor in a tuple."""
    torch = sys.modules["torch"]
    if torch.__version__ >= "2.6" and hasattr(torch._C, "_increment_version"):
        return torch._C._increment_version  # type: ignore[no-any-return]
    return lambda tensors: list(map(torch.autograd.graph.increment_version, tensors))


def check_torch_subclass(x: Any) -> None:
    """Refuse subclasses whose values are not, or not simply, what their memory holds."""
    if type(x).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__:
        raise TypeError(
            f"a {type(x).__name__} computes its values and has no plain memory. "
            "Pass an ordinary tensor, such as a DTensor's to_local()."
        )


def _tensorflow(x: Any, writes: bool) -> Adapted | None:
    is_variable = _is_a(x, "tensorflow", "Variable")
    if not is_variable and not _is_a(x, "tensorflow", "Tensor"):
        return None
    tf, numpy = sys.modules["tensorflow"], sys.modules["numpy"]
    if writes and not is_variable:
        raise _immutable("TensorFlow tensor")
    tensor = tf.convert_to_tensor(x) if is_variable else x
    if not hasattr(tensor, "backing_device"):
        raise TypeError(
            "a TensorFlow graph tensor has no values yet. Call alcoll outside tf.function."
        )
    if "CPU" not in tensor.backing_device:
        raise _off_host(tensor.backing_device)
    dtype = tensor.dtype
    if dtype in (tf.string, tf.resource, tf.variant) or dtype.is_quantized:
        raise TypeError(
            f"TensorFlow's dtype {dtype.name} is not plain data. "
            "Cast it, or use broadcast_object or allgather_object."
        )
    # This shares the tensor's memory. DLPack would too, but aborts on dtypes that it lacks.
    values = numpy.asarray(tensor if tensor.shape.rank else tensor.numpy())
    maker = functools.partial(_make_tensorflow, values.dtype)
    if not writes:
        return Adapted(values, None, maker)
    # A variable's buffer may be shared with tensors that were read from it.
    spare = numpy.empty(values.nbytes + 64, numpy.uint8)
    memory = spare[-spare.ctypes.data % 64 :][: values.nbytes]
    target = numpy_over(values.dtype, memory, values.shape)
    return Adapted(values, target, maker, lambda: x.assign(maker(memory, target.shape)))


def _make_tensorflow(dtype: Any, memory: Any, shape: Shape) -> Any:
    import tensorflow as tf

    values = numpy_over(dtype, memory, shape)
    is_bfloat16 = dtype.name == "bfloat16"
    with tf.device("CPU"):
        if values.nbytes < 4096 or not (dtype.isbuiltin == 1 or is_bfloat16):
            return tf.constant(values)
        # NumPy cannot export bfloat16.
        shared = values.view("uint16") if is_bfloat16 else values
        tensor = tf.experimental.dlpack.from_dlpack(shared.__dlpack__())
        return tf.bitcast(tensor, tf.bfloat16) if is_bfloat16 else tensor


def _keras(x: Any, writes: bool) -> Adapted | None:
    if not _is_a(x, "keras", "Variable"):
        return None
    value = x.value
    if _is_a(value, "torch", "Tensor"):
        return Adapted(value, value, None)
    if writes and (adapted := _jax(value, False)):
        target = sys.modules["numpy"].empty_like(adapted.source)
        return adapted._replace(target=target, commit=lambda: x.assign(target))
    return adapt(value, writes)


def _jax(x: Any, writes: bool) -> Adapted | None:
    if not _is_a(x, "jax", "Array"):
        return None
    jax, numpy = sys.modules["jax"], sys.modules["numpy"]
    if isinstance(x, jax.core.Tracer):
        raise TypeError("a JAX tracer has no values yet. Call alcoll outside jit, grad and vmap.")
    if writes:
        raise _immutable("JAX array")
    devices = x.devices()
    if any(device.platform != "cpu" for device in devices):
        raise _off_host(", ".join(map(str, devices)))
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        raise TypeError(f"JAX's dtype {x.dtype} is not plain data. Pass jax.random.key_data(x).")
    values = numpy.asarray(x)
    # An array that JAX is free to move must give a result that is free too.
    device = min(device.id for device in devices) if x.committed else None
    return Adapted(values, None, functools.partial(_make_jax, values.dtype, device))


def _make_jax(dtype: Any, device_id: int | None, memory: Any, shape: Shape) -> Any:
    import jax

    values = numpy_over(dtype, memory, shape)
    cpus = jax.local_devices(backend="cpu")
    device = next((cpu for cpu in cpus if cpu.id == device_id), cpus[0])
    with jax.default_device(device):
        result = jax.device_put(values, None if device_id is None else device)
    if result.dtype != dtype:
        raise TypeError(f"JAX would narrow the {dtype} result. Set jax_enable_x64 on every rank.")
    return result


def _dlpack(x: Any, writes: bool) -> Adapted | None:
    if not hasattr(type(x), "__dlpack__"):
        return None
    try:
        capsule = x.__dlpack__(max_version=(1, 0))
    except TypeError:
        capsule = x.__dlpack__()
    namespace = x.__array_namespace__() if hasattr(x, "__array_namespace__") else None
    convert = getattr(namespace, "from_dlpack", None)
    return Adapted(capsule, capsule, functools.partial(_make_dlpack, convert))


def _make_dlpack(
    convert: Callable[[Any], Any] | None, memory: Any, shape: Shape, *, dtype: str
) -> Any:
    try:
        if dtype.startswith(("bfloat", "float8")):
            importlib.import_module("ml_dtypes")
        values = numpy_over(numpy_dtype(dtype), memory, shape)
    except (ImportError, TypeError):
        return _make_buffer(None, "", memory, shape, dtype=dtype)
    return convert(values) if convert else values


def _buffer(x: Any, writes: bool) -> Adapted | None:
    try:
        view = memoryview(x)
    except TypeError:
        return None
    if writes and isinstance(x, bytes):
        raise _immutable("bytes object")
    kind = next((kind for kind in (bytes, bytearray, array.array) if isinstance(x, kind)), None)
    code = x.typecode if isinstance(x, array.array) else view.format
    return Adapted(view, view, functools.partial(_make_buffer, kind, code))


def _make_buffer(kind: type | None, code: str, memory: Any, shape: Shape, *, dtype: str) -> Any:
    flat = memoryview(memory)
    if kind is array.array:
        result = array.array(code)
        result.frombytes(flat)
        return result
    if kind is not None:
        return kind(flat)
    # A cast takes only simple formats and no empty shape. NumPy, if it is there, does the rest.
    for native in (code, _STRUCT_CODES.get(dtype, code)):
        with contextlib.suppress(TypeError, ValueError):
            return flat.cast(native, shape)  # type: ignore[call-overload]
    with contextlib.suppress(ImportError, TypeError, ValueError):
        return memoryview(numpy_over(numpy_dtype(dtype), memory, shape))
    return flat
