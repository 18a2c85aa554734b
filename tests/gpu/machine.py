"""The real GPUs of this machine, by the driver's word, and where a rank goes on them."""

import ctypes
import functools
import os


@functools.cache
def gpu_count():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    found = driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0
    return count.value if found else 0


def ranks_share():
    return gpu_count() < int(os.environ["WORLD_SIZE"])


def own_device():
    """A GPU for each rank if there are enough, else the first for all."""
    return 0 if ranks_share() else int(os.environ["RANK"])


def let_nccl_share():
    """NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts."""
    if ranks_share():
        os.environ |= {"NCCL_HOSTID": f"rank{os.environ['RANK']}", "NCCL_NET": "Socket"}
        os.environ |= {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
