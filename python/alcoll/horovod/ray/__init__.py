"""Horovod's ranks as the actors of a Ray cluster."""

# For its error when Ray is missing.
import alcoll.ray  # noqa: F401
from alcoll.horovod.ray.elastic import ElasticRayExecutor
from alcoll.horovod.ray.runner import RayExecutor
from alcoll.horovod.ray.worker import BaseHorovodWorker

__all__ = ["BaseHorovodWorker", "ElasticRayExecutor", "RayExecutor"]
