"""Horovod 0.28.1's API on alcoll. The distribution alcoll-horovod names this package `horovod`."""

from alcoll.horovod import _conflict
from alcoll.horovod._version import __version__
from alcoll.horovod.runner import run

__all__ = ["__version__", "run"]

_conflict.refuse_real_horovod()
