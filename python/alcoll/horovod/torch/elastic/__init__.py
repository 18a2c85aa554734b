"""`hvd.elastic` for torch."""

from alcoll.horovod.common.elastic import ObjectState, State, run
from alcoll.horovod.torch.elastic.sampler import ElasticSampler
from alcoll.horovod.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]
