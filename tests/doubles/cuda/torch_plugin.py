"""What torch loads at its import on the double, through an entry point in `build_torch`."""

import ctypes
import os


def load():
    import torch

    ctypes.CDLL(os.environ["DOUBLE_ATEN"]).double_replace_kernels()
    # These choose ops that have no CPU form.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
