"""`SyncBatchNorm`, over Horovod's ranks."""

from typing import Any

import alcoll.torch
from alcoll._uneven import Joinable
from alcoll.horovod import _job
from alcoll.horovod.torch._framework import TORCH


class _Calls(Joinable):
    def _make(self, method: str, x: Any, *arguments: str) -> Any:
        with _job.internal_errors():
            return super()._make(method, x, *arguments)


class SyncBatchNorm(alcoll.torch.SyncBatchNorm):
    """Batch normalization by the statistics of all ranks' samples, on any device."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _calls(self) -> Joinable:
        with _job.internal_errors():
            return _Calls(_job.member(0).comm, TORCH)
