"""The CUDA handler on the CUDA double. The test plays XLA, and makes the call frames by hand."""

import ctypes
from ctypes import addressof

import numpy as np
from device.rig import ROUTES, check_sum, stream_of, unproxied
from doubles.cuda import control
from harness import equal, on_ranks, raises, same

import alcoll
from alcoll import _native

FUNCTION = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64))
EXECUTE, BUFFER, STRING, S32, TOKEN = 3, 1, 4, 4, 17


def cuda_handler():
    read = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer = read(("PyCapsule_GetPointer", ctypes.pythonapi))
    return FUNCTION(pointer(_native.xla_handler("cuda"), b"xla._CUSTOM_CALL_TARGET"))


class Xla:
    """Every field of XLA's structs takes one word, but for the two halves of a version."""

    def __init__(self, stream, *, names_device=True):
        self._kept, self._errors, self._stream = [], [], stream
        table = [0] * (18 if names_device else 5)
        table[0] = self._function(self._create_error)
        table[4] = self._function(lambda request: request.__setitem__(3, stream.ptr))
        if names_device:
            table[17] = self._function(lambda request: request.__setitem__(3, stream.device))
        self._api = self._words(8 * (6 + len(table)), 0, 24, 0, 3 << 32, 0, *table)

    def _create_error(self, request):
        self._errors.append(ctypes.string_at(request[2]).decode())
        return 1

    def _function(self, body):
        self._kept.append(FUNCTION(body))
        return ctypes.cast(self._kept[-1], ctypes.c_void_p).value

    def _words(self, *values):
        self._kept.append((ctypes.c_int64 * len(values))(*values))
        return addressof(self._kept[-1])

    def _span(self, text):
        self._kept.append(ctypes.create_string_buffer(text.encode()))
        return self._words(addressof(self._kept[-1]), len(text))

    def _buffers(self, x):
        """An int32 array and a token."""
        array = self._words(48, 0, S32, x.ptr, x.ndim, self._words(*x.shape))
        token = self._words(48, 0, TOKEN, 0, 0, 0)
        return 40, 0, 2, self._words(BUFFER | BUFFER << 32), self._words(array, token)

    def execute(self, call, x, y):
        """The error's text, if there is one."""
        names, values = self._words(self._span("call")), self._words(self._span(call))
        attributes = 48, 0, 1, self._words(STRING), names, values
        buffers = *self._buffers(x), *self._buffers(y)
        self._words(168, 0, self._api, 0, EXECUTE, *buffers, *attributes)
        with control.on_device(self._stream.device):
            return self._errors.pop() if cuda_handler()(self._kept[-1]) else None

    def metadata(self):
        """The major and minor version that the handler claims, and its traits."""
        self._words(24, 1, 0, self._words(40, 0, 0, -1, -1))
        answer, extension = self._kept[-2:]
        self._words(168, addressof(extension), self._api, *[0] * 18)
        assert not cuda_handler()(self._kept[-1]), "the handler failed"
        return np.frombuffer(answer, np.int32)[6:9].tolist()


@on_ranks(2, backends=ROUTES)
def test_calls_run_in_the_order_of_xlas_stream(proxy):
    comm, wrap = unproxied(proxy)
    values = np.arange(6, dtype=np.int32).reshape(2, 3)
    for names_device in (True, False):
        with control.Stream(proxy.producer.device) as stream:
            xla = Xla(stream, names_device=names_device)
            x, total, gathered = (wrap(np.zeros((rows, 3), np.int32)) for rows in (2, 2, 4))
            # A held stream runs nothing, so a handler that waited for it would never return.
            with stream.held():
                x.set(values * (comm.rank() + 1))
                equal(xla.execute(_native.describe(comm, "allreduce", ""), x, total), None, "sum")
                x.set(0)
            gather = _native.describe(comm, "allgather", "")
            equal(xla.execute(gather, total, gathered), None, "allgather")
            same(gathered.get(), np.vstack([3 * values] * 2), f"{names_device=}")


@on_ranks(2, backends=ROUTES)
def test_a_mismatch_fails_on_all_ranks_and_ends_the_communicator(proxy):
    world, wrap = unproxied(proxy)
    rows = world.rank() + 1
    for name, growth, text in [
        ("allgather", 2, "same number of rows"),
        ("allreduce", 1, "int32[2]"),
    ]:
        x, y = (wrap(np.zeros(count, np.int32)) for count in (rows, growth * rows))
        with world.dup() as comm:
            check_sum(comm, x.device)
            error = Xla(stream_of(x)).execute(_native.describe(comm, name, ""), x, y)
            assert error.startswith("alcoll.MismatchError") and text in error, error
            with raises(alcoll.MismatchError, "a later call", "ends the communicator"):
                check_sum(comm, x.device)
            world.barrier()


def test_the_handler_claims_xlas_version_and_no_command_buffers():
    assert Xla(stream=None).metadata() == [0, 3, 0]
