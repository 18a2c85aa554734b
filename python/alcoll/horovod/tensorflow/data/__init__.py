"""Horovod's service for tf.data is left out."""

raise ImportError(
    "horovod.tensorflow.data is not part of alcoll's Horovod layer: its compute service is not "
    "supported\nRun the servers of tf.data.experimental.service yourself, or give each rank a "
    "Dataset.shard.",
    name="horovod.tensorflow.data",
)
