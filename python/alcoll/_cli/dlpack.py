"""A DLPack vector in ctypes, because the standard library has no arrays of every dtype."""

import ctypes
from ctypes import c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

INT, UINT, FLOAT, BFLOAT, COMPLEX, BOOL = 0, 1, 2, 4, 5, 6

_CPU = 1
_CAPSULE_NAME = b"dltensor_versioned"

_Deleter = ctypes.CFUNCTYPE(None, c_void_p)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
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


# What a consumer holds stays alive here, by address, until it calls the deleter.
_lent: dict[int, tuple[_Managed, "Vector"]] = {}
_deleter = _Deleter(_lent.pop)


class Vector:
    """`count` writable elements of a DLPack type code and width."""

    def __init__(self, code: int, itemsize: int, count: int) -> None:
        self._code, self._bits = code, 8 * itemsize
        self._shape, self._stride = c_int64(count), c_int64(1)
        self._data = (ctypes.c_char * (count * itemsize))()
        self.memory = memoryview(self._data).cast("B")

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU, 0

    def __dlpack__(self, **_: object) -> object:
        managed = _Managed(
            major=1,
            deleter=_deleter,
            data=ctypes.addressof(self._data),
            device_type=_CPU,
            ndim=1,
            code=self._code,
            bits=self._bits,
            lanes=1,
            shape=ctypes.addressof(self._shape),
            strides=ctypes.addressof(self._stride),
        )
        _lent[ctypes.addressof(managed)] = (managed, self)
        return _new_capsule(ctypes.addressof(managed), _CAPSULE_NAME, None)
