"""`hvd.elastic` for Keras, which is one package with `tf.keras`."""

from alcoll.horovod.tensorflow.keras.elastic import *  # noqa: F403
from alcoll.horovod.tensorflow.keras.elastic import __all__ as __all__
