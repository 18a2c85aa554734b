"""Callbacks for `model.fit`."""

from alcoll.horovod._keras.callbacks import *  # noqa: F403
from alcoll.horovod._keras.callbacks import __all__ as __all__
