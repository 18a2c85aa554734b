"""JAX's arrays, tracers and pytrees."""

import contextvars
import functools
import sys
from collections.abc import Callable
from typing import Any

from alcoll import _native
from alcoll._adapters.numpy import numpy_over
from alcoll._adapters.protocol import (
    CUDA_TYPES,
    ROCM_TYPE,
    Adapted,
    Allocation,
    Capsule,
    Divert,
    Shape,
    assigned,
    immutable,
    is_a,
    refuse_rocm,
    unreachable,
)
from alcoll._tracing.jax import CALLS, is_tracing

# Set while `CALLS` hands back a call which it cannot take, so that it is refused here.
handed_back = contextvars.ContextVar("handed_back", default=False)


def adapt_jax(x: Any, writes: bool) -> Adapted | Divert | None:
    if not is_a(x, "jax", "Array"):
        return None
    if _is_traced(x):
        return Divert(CALLS)
    check_is_plain(x)
    if writes:
        raise immutable("JAX array")
    if producer := _producer(x):
        return Adapted(producer.export_copy(x), None, producer)
    return _on_host(x)


def adapt_jax_variable(value: Any, assign: Callable[[Any], object]) -> Adapted | Divert:
    """For writing to a variable that holds the JAX array `value`."""
    if _is_traced(value):
        return Divert(CALLS)
    check_is_plain(value)
    if producer := _producer(value):
        return assigned(producer.export_copy(value), producer, value.shape, assign)
    adapted = _on_host(value)
    target = sys.modules["numpy"].empty_like(adapted.source)
    return adapted._replace(target=target, commit=lambda: assign(target))


def adapt_jax_node(x: Any, writes: bool) -> Divert | None:
    """Diverts None and registered nodes, which are nestings only to JAX."""
    trees = sys.modules.get("jax.tree_util")
    if trees is None or trees.all_leaves([x]):
        return None
    if not (writes or handed_back.get()):
        return Divert(CALLS)
    if x is not None:
        raise TypeError(
            f"{type(x).__name__} is a JAX pytree node, which cannot be written to or be part of a "
            "call with out= or async_op=True. Pass jax.tree.leaves(x)."
        )
    return None


def _is_traced(x: Any) -> bool:
    # A DeviceGroup's call comes here without having asked who is tracing.
    return isinstance(x, sys.modules["jax"].core.Tracer) or is_tracing()


def check_is_plain(x: Any) -> None:
    jax = sys.modules["jax"]
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        raise TypeError(f"JAX's dtype {x.dtype} is not plain data. Pass jax.random.key_data(x).")


def _on_host(x: Any) -> Adapted:
    values = sys.modules["numpy"].asarray(x)
    # An array that JAX is free to move must give a result that is free too.
    device = min(device.id for device in x.devices()) if x.committed else None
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


def _producer(x: Any) -> "JaxProducer | None":
    """None for an array on the CPU."""
    devices = x.devices()
    if all(device.platform == "cpu" for device in devices):
        return None
    if len(devices) > 1:
        raise TypeError(
            f"the JAX array is sharded or replicated over {len(devices)} devices. "
            "Pass one device's part, such as x.addressable_data(0)."
        )
    (device,) = devices
    kind = x.__dlpack_device__()[0] if device.platform == "gpu" else None
    if kind == ROCM_TYPE:
        refuse_rocm()
    if kind not in CUDA_TYPES:
        raise unreachable(f"{device} in memory of kind {x.sharding.memory_kind!r}")
    return JaxProducer(x)


@functools.cache
def _allocator(device: Any) -> Any:
    """Unlike `jax.numpy.empty`, a compiled function gives a buffer of its own for any shape."""
    jax = sys.modules["jax"]
    sharding = jax.sharding.SingleDeviceSharding(device)
    return jax.jit(
        lambda shape, dtype: jax.numpy.zeros(shape, dtype),
        static_argnums=(0, 1),
        out_shardings=sharding,
    )


class JaxProducer:
    """JAX shows no stream, but DLPack orders its work with ours both ways without blocking.

    The user's arrays are copies of those that we read and write, so that they can be donated.
    XLA refuses to donate an exported buffer, and aborts on an imported one.
    """

    blocks = False

    def __init__(self, x: Any) -> None:
        self._jax = sys.modules["jax"]
        if self._jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
            raise TypeError(
                f"JAX would narrow the {x.dtype} result. Set jax_enable_x64 on every rank."
            )
        (self._device,) = x.devices()
        self._dtype = x.dtype
        # With CUDA's number for the device. `Device.id` counts across processes.
        self.place: tuple[int, int] = x.__dlpack_device__()

    def stream(self) -> int:
        return _native.side_stream(self.place[1])

    def export_copy(self, x: Any) -> Capsule:
        # Or a surrounding trace would capture the copy.
        with self._jax.ensure_compile_time_eval(), self._jax.default_device(self._device):
            return self._export(self._jax.numpy.copy(x))

    def empty(self, shape: Shape) -> Allocation:
        with self._jax.ensure_compile_time_eval():
            blank = _allocator(self._device)(shape, self._dtype)
        return self._export(blank), lambda: self._finish(blank)

    def _export(self, x: Any) -> Capsule:
        return x.__dlpack__(stream=self.stream())

    def _finish(self, blank: Any) -> Any:
        jax = self._jax
        with jax.ensure_compile_time_eval():
            # JAX takes `blank` to be ready already. Only an import can make it wait for us.
            filled = jax.numpy.from_dlpack(_Filled(self, blank)) if blank.size else blank
            return jax.numpy.copy(filled)


class _Filled:
    """A producer of DLPack for a JAX buffer that is being written on `producer.stream()`."""

    def __init__(self, producer: JaxProducer, blank: Any) -> None:
        self._producer, self._blank = producer, blank

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._producer.place

    def __dlpack__(self, *, stream: int | None = None, **_options: object) -> Capsule:
        # JAX marks the import as ready at this point of `stream`. Without one it would not wait.
        if stream is None:
            raise _native.BackendError("this JAX cannot wait for a CUDA stream. Upgrade jaxlib.")
        _native.order_streams(self._producer.place[1], self._producer.stream(), stream)
        return self._blank.__dlpack__(stream=stream)
