"""What an adapter tells the extension."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Protocol

from alcoll._native import BackendError

Shape = tuple[int, ...]
Capsule = Any
# Builds a result from a buffer that holds its values in row-major order, aligned to 64 bytes.
# For a capsule or memoryview it also gets the keyword `dtype`, a name. It must pickle, since a
# scatter's root sends it to ranks that pass nothing.
Maker = Callable[..., Any]
# Memory for a result, and a function that gives the object to return once it has been filled.
Allocation = tuple[Capsule, Callable[[], Any]]

# DLPack's device types for CUDA: device memory and managed memory.
CUDA_TYPES = (2, 13)
ROCM_TYPE = 10


class Producer(Protocol):
    """How to order work with a device tensor's producer, and get more memory from it."""

    # The producer cannot be made to wait on a stream. So the host waits until the work is done
    # before it returns a result or commits.
    blocks: bool

    def stream(self) -> int:
        """The stream that the producer's work is ordered on now. The capsules are ready on it.

        For SYCL it is the address of a `sycl::queue`, which lasts as long as this object.
        """

    def empty(self, shape: Shape) -> Allocation:
        """A new dense tensor of the same dtype and device, usable on `stream()`.

        Its function is called after `stream()` has been made to wait for the result.
        """


class Adapted(NamedTuple):
    """`source` and `target` are each a NumPy array, torch tensor, DLPack capsule or memoryview.

    For a device tensor they are capsules or what `UsmProducer.describe` gives, and `maker` is a
    `Producer`.
    """

    source: Any
    target: Any
    maker: Maker | Producer | None
    # Runs once `target` holds the result, or on a device when an `Allocation`'s function would.
    commit: Callable[[], object] | None = None


class Divert(NamedTuple):
    """In place of an `Adapted`: the module whose `trace(comm, name, arguments)` makes the call."""

    module: str


class Refusal:
    """An argument that makes the extension raise `error`, so that the call takes its turn."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def assigned(
    source: Capsule, producer: Producer, shape: Shape, assign: Callable[[Any], object]
) -> Adapted:
    """A variable on a device, whose own buffer may be shared and so must not be written."""
    target, finish = producer.empty(shape)
    return Adapted(source, target, producer, lambda: assign(finish()))


def is_a(x: Any, module: str, name: str) -> bool:
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def is_keras_variable(x: Any) -> bool:
    # In early Keras 3, a layer's weights are only of the base class of `keras.Variable`.
    return is_a(x, "keras", "Variable") or is_a(x, "keras.src.backend", "Variable")


def immutable(kind: str) -> TypeError:
    return TypeError(
        f"cannot write to a {kind}: it is immutable. Use the form that returns a new tensor."
    )


def refuse_rocm(*_args: object, **_options: object) -> NoReturn:
    raise BackendError(
        "the tensor is in ROCm memory, and AMD GPUs are not supported. Move it to the CPU first."
    )


def unreachable(place: object) -> BackendError:
    return BackendError(
        f"the tensor is on {place}, which no backend reaches. Move it to the CPU or a CUDA device."
    )
