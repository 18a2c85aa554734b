"""`TorchState`, and the handlers that keep its attributes by their types."""

from collections.abc import Callable
from typing import Any

import torch

from alcoll.elastic._snapshot import Snapshot
from alcoll.horovod import _backup
from alcoll.horovod.common.basics import rank
from alcoll.horovod.common.elastic import ObjectState, collectively
from alcoll.horovod.torch.elastic.sampler import ElasticSampler
from alcoll.horovod.torch.functions import broadcast_object


class StateHandler:
    """Keeps one attribute. A subclass has `save`, `restore` and `sync`, which act in place."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define save()")

    def restore(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define restore()")

    def sync(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define sync()")

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class _SnapshotHandler(StateHandler):
    def __init__(self, name: str, value: Any) -> None:
        super().__init__(value)
        self._name = name
        self._backup = _backup.Backup(Snapshot({name: value}))

    def save(self) -> None:
        self._backup.save(Snapshot({self._name: self.value}))

    def restore(self) -> None:
        self._backup.restore()

    def sync(self) -> None:
        with collectively():
            _backup.sync({self._name: self.value})


class ModelStateHandler(_SnapshotHandler):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__("model", model)


class OptimizerStateHandler(_SnapshotHandler):
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__("optimizer", optimizer)


class SamplerStateHandler(_SnapshotHandler):
    def __init__(self, sampler: ElasticSampler) -> None:
        super().__init__("sampler", sampler)


_Registry = list[tuple[type, Callable[[Any], StateHandler]]]

_registry: _Registry = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> _Registry:
    """Pairs of a type and its handler. The first that fits an attribute is taken."""
    return _registry


def set_handler_registry(registry: _Registry) -> None:
    global _registry
    _registry = registry


class TorchState(ObjectState):
    """Keeps a model, an optimizer and each keyword argument as attributes."""

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        things = {"model": model, "optimizer": optimizer, **kwargs}
        handlers = {}
        for name, thing in things.items():
            fitting = (handler for kind, handler in _registry if isinstance(thing, kind))
            if handler := next(fitting, None):
                handlers[name] = handler(thing)
                setattr(self, name, handlers[name].value)
        self._handlers = handlers
        others = {name: thing for name, thing in things.items() if name not in handlers}
        super().__init__(broadcast_object, rank, **others)

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        for handler in self._handlers.values():
            handler.sync()
        super().sync()

    def __setattr__(self, name: str, value: Any) -> None:
        if handler := vars(self).get("_handlers", {}).get(name):
            handler.set_value(value)
        super().__setattr__(name, value)
