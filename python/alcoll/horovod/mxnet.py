"""Horovod for MXNet is left out."""

raise ImportError(
    "horovod.mxnet is not part of alcoll's Horovod layer: MXNet is not supported\n"
    "Use horovod.torch, horovod.tensorflow or horovod.keras.",
    name="horovod.mxnet",
)
