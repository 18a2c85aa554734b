"""A DLPack vector in ctypes, because the standard library has no arrays of every dtype."""

import collections
import ctypes
from ctypes import c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

INT, UINT, FLOAT, BFLOAT, COMPLEX, BOOL = 0, 1, 2, 4, 5, 6

_CPU, _CUDA = 1, 2
_CAPSULE_NAME = b"dltensor_versioned"

_Deleter = ctypes.CFUNCTYPE(None, c_void_p)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, _Deleter)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_capsule_is = ctypes.PYFUNCTYPE(ctypes.c_int, c_void_p, c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, c_void_p, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Managed(ctypes.Structure):
    """DLManagedTensorVersioned, with its nested structs written out."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", _Deleter),
        ("flags", c_uint64),
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", c_void_p),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
    )


# What a consumer holds stays alive here, by address, until it lets go.
_lent: dict[int, tuple[_Managed, "Vector"]] = {}
_deleter = _Deleter(_lent.pop)

# Memory of dead vectors, by capacity. The page faults of fresh memory would double a check's time.
_spare: dict[int, list[ctypes.Array[ctypes.c_char]]] = collections.defaultdict(list)


def _destroy(capsule: int) -> None:
    # A consumer that takes the tensor over renames the capsule, and calls the deleter itself.
    if _capsule_is(capsule, _CAPSULE_NAME):
        del _lent[_capsule_pointer(capsule, _CAPSULE_NAME)]


_destructor = _Deleter(_destroy)


class Vector:
    """`count` writable, uninitialised elements of a DLPack type code and width.

    With `on_gpu`, they are the caller's, on the CUDA device of that index at that address.
    """

    def __init__(
        self, code: int, itemsize: int, count: int, on_gpu: tuple[int, int] | None = None
    ) -> None:
        self._code, self._bits = code, 8 * itemsize
        self._shape, self._stride = c_int64(count), c_int64(1)
        capacity = 1 << (count * itemsize).bit_length()
        self._home = _spare[capacity]
        self._data = self._home.pop() if self._home else (ctypes.c_char * capacity)()
        self.memory = memoryview(self._data).cast("B")[: count * itemsize]
        self._device = (_CUDA, on_gpu[0]) if on_gpu else (_CPU, 0)
        self._address = on_gpu[1] if on_gpu else ctypes.addressof(self._data)

    def __del__(self) -> None:
        self._home.append(self._data)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(self, **_: object) -> object:
        managed = _Managed(
            major=1,
            deleter=_deleter,
            data=self._address,
            device_type=self._device[0],
            device_id=self._device[1],
            ndim=1,
            code=self._code,
            bits=self._bits,
            lanes=1,
            shape=ctypes.addressof(self._shape),
            strides=ctypes.addressof(self._stride),
        )
        _lent[ctypes.addressof(managed)] = (managed, self)
        return _new_capsule(ctypes.addressof(managed), _CAPSULE_NAME, _destructor)
