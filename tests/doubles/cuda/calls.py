"""Direct calls of the double's cudart and NCCL, for the tests of the double itself."""

import contextlib
import ctypes
import time
from ctypes import byref, c_int, c_size_t, c_void_p

from doubles.cuda.control import cudart, current_device, made, nccl, on_device

SUCCESS, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS = 0, 5, 6, 7
TYPES = {"uint8": 1, "int32": 2, "float16": 6, "float32": 7, "bfloat16": 9}
OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4}
HOST_IMMEDIATE = 1


def allocate(stream, nbytes=64):
    properties = (c_int * 32)(1, 0, 1, current_device())
    pool = made(cudart.cudaMemPoolCreate, properties)
    return made(cudart.cudaMallocFromPoolAsync, c_size_t(nbytes), pool, stream).value


def free(stream, address):
    cudart.cudaFreeAsync(c_void_p(address), stream)


def pinned(nbytes=64):
    return made(cudart.cudaHostAlloc, c_size_t(nbytes), 0).value


def copy(stream, to, source, nbytes=64, kind=4):
    cudart.cudaMemcpyAsync(c_void_p(to), c_void_p(source), c_size_t(nbytes), kind, stream)


def record(stream):
    event = made(cudart.cudaEventCreateWithFlags, 0)
    cudart.cudaEventRecord(event, stream)
    return event


def order(earlier, later):
    cudart.cudaStreamWaitEvent(later, record(earlier), 0)


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


def unique_id():
    token = UniqueId()
    nccl.ncclGetUniqueId(byref(token))
    return token


def join(size=1, rank=0, token=None):
    """A non-blocking communicator on the current device."""
    comm, config = c_void_p(), (ctypes.c_uint * 32)(0, 0, 0xCAFEBEEF, 0, 0)
    status = nccl.ncclCommInitRankConfig(byref(comm), size, token or unique_id(), rank, config)
    assert status == IN_PROGRESS, f"init gave {status}"
    return comm


def join_blocking(size=1, rank=0, token=None):
    return made(nccl.ncclCommInitRank, size, token or unique_id(), rank)


def join_all(size):
    """Every rank of a non-blocking communicator, each on the device of its number."""
    token, comms = unique_id(), []
    for rank in range(size):
        with on_device(rank):
            comms.append(join(size, rank, token))
    return list(map(settle, comms))


def init_all(count):
    comms = (c_void_p * count)()
    assert nccl.ncclCommInitAll(comms, count, None) == SUCCESS, "ncclCommInitAll failed"
    return list(map(c_void_p, comms))


def state(comm):
    status = c_int()
    nccl.ncclCommGetAsyncError(comm, byref(status))
    return status.value


def settle(comm):
    """Polls until the last call has ended, and gives the communicator."""
    while state(comm) == IN_PROGRESS:
        time.sleep(0.0002)
    return comm


@contextlib.contextmanager
def group():
    nccl.ncclGroupStart()
    yield
    nccl.ncclGroupEnd()


def premultiplied_sum(comm, scalar):
    """The operator for a NumPy scalar."""
    op, kind = c_int(), TYPES[scalar.dtype.name]
    nccl.ncclRedOpCreatePreMulSum(byref(op), scalar.tobytes(), kind, HOST_IMMEDIATE, comm)
    return op


def _reduction(function, comm, stream, source, to, count=16, dtype="float32", op="sum"):
    ends, op = (c_void_p(source), c_void_p(to)), OPS[op] if isinstance(op, str) else op
    return function(*ends, c_size_t(count), TYPES.get(dtype, 12), op, comm, stream)


def allreduce(*arguments, **options):
    return _reduction(nccl.ncclAllReduce, *arguments, **options)


def reduce_scatter(*arguments, **options):
    return _reduction(nccl.ncclReduceScatter, *arguments, **options)


def send(comm, stream, source, peer, count=64, dtype="uint8"):
    return nccl.ncclSend(c_void_p(source), c_size_t(count), TYPES[dtype], peer, comm, stream)


def receive(comm, stream, to, peer, count=64, dtype="uint8"):
    return nccl.ncclRecv(c_void_p(to), c_size_t(count), TYPES[dtype], peer, comm, stream)


def free_bytes():
    free, total = c_size_t(), c_size_t()
    cudart.cudaMemGetInfo(byref(free), byref(total))
    return free.value
