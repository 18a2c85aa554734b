"""`horovod.tensorflow`."""

import importlib
from typing import Any

from alcoll.horovod.tensorflow import elastic as elastic
from alcoll.horovod.tensorflow._basics import *  # noqa: F403
from alcoll.horovod.tensorflow._optimizer import DistributedOptimizer as DistributedOptimizer
from alcoll.horovod.tensorflow._tape import DistributedGradientTape as DistributedGradientTape
from alcoll.horovod.tensorflow._tape import (
    PartialDistributedGradientTape as PartialDistributedGradientTape,
)
from alcoll.horovod.tensorflow._v1 import (
    BroadcastGlobalVariablesHook as BroadcastGlobalVariablesHook,
)
from alcoll.horovod.tensorflow.functions import *  # noqa: F403
from alcoll.horovod.tensorflow.mpi_ops import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # It imports Keras, which may import other frameworks.
    if name == "SyncBatchNormalization":
        return importlib.import_module(f"{__name__}.sync_batch_norm").SyncBatchNormalization
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
