"""Horovod on Spark is left out."""

raise ImportError(
    "horovod.spark is not part of alcoll's Horovod layer: Spark is not supported\n"
    "Start the ranks with horovodrun, horovod.run or horovod.ray.RayExecutor.",
    name="horovod.spark",
)
