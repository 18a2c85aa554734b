"""Horovod's ranks as the actors of a Ray cluster."""

from alcoll.ray import _require_ray

_require_ray()

# ruff: noqa: E402
from alcoll.horovod.ray.elastic import ElasticRayExecutor
from alcoll.horovod.ray.runner import RayExecutor
from alcoll.horovod.ray.worker import BaseHorovodWorker

__all__ = ["BaseHorovodWorker", "ElasticRayExecutor", "RayExecutor"]
