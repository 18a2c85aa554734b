"""Horovod 0.28.1's API on alcoll. The distribution alcoll-horovod names this package `horovod`."""

from alcoll.horovod import _conflict

__all__ = ["__version__"]

__version__ = "0.28.1"

_conflict.refuse_real_horovod()
