"""`horovod.tensorflow.keras`."""

from alcoll.horovod._keras import *  # noqa: F403
from alcoll.horovod.tensorflow._basics import *  # noqa: F403
from alcoll.horovod.tensorflow.keras import callbacks as callbacks
from alcoll.horovod.tensorflow.keras import elastic as elastic
