"""`horovod.torch`."""

from alcoll.horovod.torch import elastic as elastic
from alcoll.horovod.torch.compression import Compression as Compression
from alcoll.horovod.torch.functions import *  # noqa: F403
from alcoll.horovod.torch.mpi_ops import *  # noqa: F403
from alcoll.horovod.torch.optimizer import DistributedOptimizer as DistributedOptimizer
from alcoll.horovod.torch.sync_batch_norm import SyncBatchNorm as SyncBatchNorm
