"""Tensors that are not plain NumPy arrays of numbers, and Python objects."""

import array
import ctypes
import itertools
import math
import sys
import threading
import types

import ml_dtypes
import numpy as np
from harness import (
    COLLECTIVES,
    DTYPES,
    MOVEMENTS,
    Case,
    equal,
    host_only,
    on_ranks,
    raises,
    same,
    sample,
)
from harness.layouts import Guarded
from harness.reference import result

import alcoll

pytestmark = host_only("these kinds of tensor exist only in host memory")

BAD_ARGUMENT = (TypeError, ValueError)


@on_ranks()
def test_python_numbers(comm):
    rank, size = comm.rank(), comm.size()
    total = size * (size - 1) // 2
    same(comm.allreduce(rank), total, "int")
    same(comm.allreduce(-rank, "avg"), -(total // size), "int avg truncates")
    same(comm.allreduce(rank + 0.5, "max"), size - 0.5, "float")
    same(comm.allreduce(complex(rank, 1)), complex(total, size), "complex")
    same(comm.allreduce(rank == 0, "band"), size == 1, "bool")
    same(comm.allreduce(1 << rank, "bor"), (1 << size) - 1, "int bor")
    same(comm.reduce(rank, root=size - 1), total if rank == size - 1 else None, "reduce")
    same(comm.allreduce({"loss": 0.5, "n": [2]}), {"loss": size / 2, "n": [2 * size]}, "dict")
    for kind in (bool, int, float, complex):
        values = [kind(each) for each in range(size)]
        same(comm.broadcast(kind(rank), size - 1), values[-1], f"broadcast of {kind}")
        same(comm.allgather(kind(rank)), values, f"allgather of {kind}")
        same(comm.gather(kind(rank)), None if rank else values, f"gather of {kind}")
    with raises(BAD_ARGUMENT, "in place"):
        comm.allreduce_(1.0)


@on_ranks(2, 3)
def test_python_ints_do_not_wrap(comm):
    rank, size = comm.rank(), comm.size()
    values = [2**64 - 1, -(2**63), 2**63][:size]
    for op, function in [("sum", sum), ("min", min), ("max", max)]:
        same(comm.allreduce(values[rank], op), function(values), op)
    same(comm.allgather(values[rank]), values, "allgather")
    same(comm.allreduce(2**64 - 1), size * (2**64 - 1), "a sum above 64 bits")
    same(comm.allreduce(-(2**40), "prod"), math.prod([-(2**40)] * size), "a wide product")
    with raises(OverflowError, "a product above 127 bits"):
        comm.allreduce(2**64 - 1, "prod")
    for value in (2**64, -(2**63) - 1):
        with raises(BAD_ARGUMENT, value):
            comm.allreduce(value)
    with raises(alcoll.MismatchError, "int against int64"):
        comm.allreduce(np.int64(1) if rank else 1)


@on_ranks(2)
def test_numpy_scalars(comm):
    for dtype, name in itertools.product(DTYPES, ["allreduce", "broadcast", "allgather"]):
        case = Case(name, dtype, ())
        same(case.call(comm, case.input(comm)[()]), case.expected(comm)[()], case)
    with raises(BAD_ARGUMENT, "in place"):
        comm.allreduce_(np.float32(1))


@on_ranks(2)
def test_buffers(comm):
    kinds = [("uint8", bytes), ("uint8", bytearray)]
    kinds += [(code, lambda data, code=code: array.array(code, data)) for code in "bBhHiIlLqQfd"]
    for name, (dtype, make) in itertools.product(COLLECTIVES, kinds):
        case = Case(name, dtype, (9,))
        if not (case.in_place and make is bytes):
            expected = case.expected(comm)
            actual = case.call(comm, make(case.input(comm).tobytes()))
            same(actual, None if expected is None else make(expected.tobytes()), case)
    with raises(BAD_ARGUMENT, "bytes in place"):
        comm.allreduce_(b"abc")
    same(comm.allgather(b"ab" * comm.rank()), b"ab", "empty bytes")
    same(comm.scatter(None if comm.rank() else b"abc"), [b"ab", b"c"][comm.rank()], "scatter")


@on_ranks(2)
def test_other_buffers_come_back_as_memoryviews(comm):
    for name, layout in itertools.product(
        COLLECTIVES, ["contiguous", "transposed", "all reversed"]
    ):
        case = Case(name, "int32")
        x = Guarded(layout, case.input(comm))
        actual = case.call(comm, memoryview(x.view))
        if actual is not None:
            equal(type(actual), memoryview, case)
        case.verify(comm, None if actual is None else np.asarray(actual), layout)
        x.check_guard(case)
    x = (ctypes.c_double * 3)(1, 2, comm.rank())
    equal(list(comm.allreduce_(x)), [2, 4, 1], "ctypes")
    with raises(BAD_ARGUMENT, "a read-only memoryview in place"):
        comm.allreduce_(memoryview(b"abc"))


class Producer:
    """Speaks DLPack and nothing else."""

    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


class OldProducer(Producer):
    """From before DLPack 1.0, whose keywords it does not know."""

    def __dlpack__(self, stream=None):
        return self.values.__dlpack__(stream=stream)


class ProducerWithNamespace(Producer):
    def __array_namespace__(self, api_version=None):
        return types.SimpleNamespace(from_dlpack=lambda x: type(self)(np.from_dlpack(x)))


@on_ranks(2)
def test_dlpack_producers(comm):
    kinds, layouts = [Producer, OldProducer, ProducerWithNamespace], ["contiguous", "transposed"]
    for name, kind, layout in itertools.product(COLLECTIVES, kinds, layouts):
        case, note = Case(name), f"{kind.__name__}, {layout}"
        x = Guarded(layout, case.input(comm))
        references = sys.getrefcount(x.view)
        actual = case.call(comm, kind(x.view))
        if actual is not None and (case.in_place or kind is ProducerWithNamespace):
            equal(type(actual), kind, f"{case} {note}")
            actual = actual.values
        case.verify(comm, actual, note)
        x.check_guard(case)
        del actual
        equal(sys.getrefcount(x.view), references, f"{case} {note}: references to the memory")
    for case in [Case("allreduce", dtype) for dtype in DTYPES if dtype != "bfloat16"]:
        case.verify(comm, comm.allreduce(Producer(case.input(comm))))


@on_ranks(2)
def test_a_read_only_dlpack_tensor_is_not_written(comm):
    x = np.ones(3)
    x.flags.writeable = False
    same(comm.allreduce(Producer(x)), 2 * x, "read")
    with raises(BAD_ARGUMENT, "in place"):
        comm.allreduce_(Producer(x))


class RocmProducer(Producer):
    """What torch and CuPy export on an AMD GPU. torch's own name for that device is "cuda"."""

    def __dlpack__(self, **options):
        capsule = self.values.__dlpack__()
        read = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = read(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_int32.from_address(tensor + 8).value = 10
        return capsule

    def __dlpack_device__(self):
        return 10, 0


@on_ranks(2)
def test_a_rocm_tensor_is_refused(comm):
    with raises(alcoll.BackendError, "AMD GPUs are not supported"):
        comm.allreduce(RocmProducer(np.ones(3)))


OPAQUE = [
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
    ml_dtypes.int4,
    "S5",
    "U3",
    "V7",
    "datetime64[ns]",
    "timedelta64[s]",
    [("id", "<i2"), ("position", "<f4", (3,)), ("flag", "u1")],
    [("big", ">i4"), ("little", "<i4")],
]


@on_ranks(1, 3)
def test_any_fixed_size_dtype_moves(comm):
    for name, dtype in itertools.product(MOVEMENTS, map(np.dtype, OPAQUE)):
        raw = [sample("uint8", (7, 2 * dtype.itemsize), name, rank) for rank in range(comm.size())]
        expected = result(name, raw, comm.rank())
        x = None if name == "scatter" and comm.rank() else raw[comm.rank()].copy().view(dtype)
        same(
            getattr(comm, name)(x),
            expected if expected is None else expected.view(dtype),
            f"{name} of {dtype}",
        )


@on_ranks(2)
def test_opaque_dtypes_of_one_size_are_told_apart(comm):
    pairs = [OPAQUE[:2], ["datetime64[s]", "datetime64[ms]"], ["S4", "U1"], ["int64", "m8[s]"]]
    pairs.append([[("a", "i4")], [("a", "f4")]])
    for pair in pairs:
        with raises(alcoll.MismatchError, pair):
            comm.broadcast(np.zeros(3, pair[comm.rank()]))


@on_ranks(2)
def test_big_endian_numbers_keep_their_values_and_byte_order(comm):
    dtypes, layouts = ["int16", "uint64", "float32", "complex128"], ["contiguous", "transposed"]
    for name, dtype, layout in itertools.product(COLLECTIVES, dtypes, layouts):
        case = Case(name, dtype)
        # With the other rank native, a missing swap cannot cancel out.
        ours = np.dtype(dtype).newbyteorder("><"[comm.rank()])
        x = Guarded(layout, case.input(comm).astype(ours))
        actual, expected = case.call(comm, x.view), case.expected(comm)
        same(actual, None if expected is None else expected.astype(ours), f"{case} {layout}")
        x.check_guard(case)


@on_ranks(1, 2)
def test_what_is_no_tensor_is_refused(comm):
    things = [None, "text", object(), {1, 2}, [1.0, None], np.array([None]), np.ma.array([1.0])]
    things += [np.zeros(2, [("a", "O")]), np.array(["a"], np.dtypes.StringDType())]
    for name, x in itertools.product(["allreduce", "broadcast", "allgather"], things):
        with raises(TypeError, f"{name} of {x!r}"):
            getattr(comm, name)(x)
    for dtype in OPAQUE:
        with raises(TypeError, f"allreduce of {dtype}"):
            comm.allreduce(np.zeros(2, dtype))
    Case("allreduce").check(comm)


@on_ranks(bulk=True)
def test_objects(comm):
    def thing(rank, length):
        return {"rank": rank, "set": {rank, "a"}, "data": sample("uint8", (length,), rank)}

    rank, ranks = comm.rank(), range(comm.size())
    for root, length in itertools.product(ranks, [0, 1_100_000]):
        given = [thing(rank, length)] if rank == root else []
        same(comm.broadcast_object(*given, root=root), thing(root, length), f"root {root}")
    for length in (0, 200_000):
        expected = [thing(each, each * length) for each in ranks]
        same(comm.allgather_object(expected[rank]), expected, f"{length} bytes more on each rank")
    same(alcoll.broadcast_object(None), None, "None")
    same(alcoll.allgather_object(None), [None for _ in ranks], "None from each")


@on_ranks(3)
def test_an_object_that_cannot_be_pickled(comm):
    for call in (comm.broadcast_object, comm.allgather_object):
        with raises(alcoll.MismatchError if comm.rank() else TypeError, call, "pickle"):
            call(1 if comm.rank() else threading.Lock())
    same(comm.broadcast_object(threading.Lock() if comm.rank() else 5), 5, "off the root")
