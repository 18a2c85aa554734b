"""The release of Horovod that this layer stands for."""

__version__ = "0.28.1"
