"""One of the two ranks of a trial. It needs no framework, on a GPU either."""

import array
import ctypes
import sys
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import alcoll
from alcoll._cli.dlpack import INT, Vector

# More than a call's check carries along, so that the backend itself moves it.
_COUNT = 1 << 16
_ON_GPUS = ("nccl", "host-transfer")
# Neither is a sum of the other's or of zeros.
_VALUES = (1000, 234)
PROOF = "alcoll: the sum is right"
BUSY = "a GPU is full, or takes only one process"
# CUDA_ERROR_OUT_OF_MEMORY and CUDA_ERROR_DEVICE_UNAVAILABLE.
_BUSY_CODES = (2, 46)


def main(backend: str, gpus: str, *libraries: str) -> None:
    for library in libraries:
        ctypes.CDLL(library)
    try:
        alcoll.init(backend=backend)
        own = _VALUES[alcoll.rank()]
        if backend in _ON_GPUS:
            total = _on_gpu(own, alcoll.rank() % int(gpus))
        else:
            total = array.array("i", [own]) * _COUNT
            alcoll.allreduce_(total)
        if set(total) != {sum(_VALUES)}:
            sys.exit(f"the sums of {_VALUES} are {sorted(set(total))[:4]}")
        alcoll.barrier()
    except alcoll.Error as error:
        sys.exit(str(error))
    # In one write, since a launcher may mix the ranks' output.
    sys.stdout.write(f"{PROOF}\n")


def _on_gpu(value: int, index: int) -> "array.array[int]":
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if code := getattr(driver, name)(*arguments):
            failure = f"{name} failed on GPU {index} with CUDA error {code}"
            sys.exit(BUSY if code in _BUSY_CODES else failure)

    device, context, address = c_int(), c_void_p(), c_uint64()
    total = array.array("i", [0]) * _COUNT
    size = c_size_t(_COUNT * total.itemsize)
    call("cuInit", 0)
    call("cuDeviceGet", byref(device), index)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", byref(address), size)
    call("cuMemsetD32_v2", address, value, c_size_t(_COUNT))
    call("cuCtxSynchronize")
    # It names no stream, so the call returns only when the GPU is done.
    alcoll.allreduce_(Vector(INT, total.itemsize, _COUNT, on_gpu=(index, address.value)))
    call("cuMemcpyDtoH_v2", c_void_p(total.buffer_info()[0]), address, size)
    return total
