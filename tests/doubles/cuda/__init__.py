"""A strict double of CUDA and NCCL, on which the real plugins run without a GPU.

`build.environment()` gives the variables that put a process on it. In that process, `control`
steers the double and `array` makes device tensors. Set these before its first CUDA call:

    DOUBLE_DEVICES        how many devices there are (12, at most 128)
    DOUBLE_FIRST_BUS      the PCI bus of device 0; the others follow it (1)
    DOUBLE_PEER_ACCESS    0 if no device can reach another's memory
    DOUBLE_POOLS          0 if devices have no stream-ordered allocator
    DOUBLE_DELAY_US       how late an idle stream starts (100)
    DOUBLE_NCCL_DELAY_US  how late NCCL puts a call on its stream (0)
    DOUBLE_NCCL_VERSION   what ncclGetVersion gives (that of the header)

A communicator has at most 64 ranks. Launches with a collective run one at a time on a device, and
under CUDA_DEVICE_MAX_CONNECTIONS=1 so do those of messages.

With `environment(torch=True)`, the installed torch has CUDA on the double too. Its aten ops run in
their streams' order and are checked for races. cuDNN, fused attention and Triton are left out.
"""
