"""`hvd.elastic` for Keras."""

from typing import Any

import keras

from alcoll.horovod.tensorflow.elastic import ObjectState, State, TensorFlowKerasState, run

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "ObjectState",
    "State",
    "TensorFlowKerasState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]


class KerasState(TensorFlowKerasState):
    """Keeps a model, an optimizer and each keyword argument as attributes."""

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(model, optimizer, keras.backend, **kwargs)


class CommitStateCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Commits after every so many batches, and after each epoch."""

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__()
        self.state, self.batches_per_commit = state, batches_per_commit
        self.batches_remaining = batches_per_commit

    def on_train_begin(self, logs: Any = None) -> None:
        # Newcomers count from here, so all ranks must.
        self.batches_remaining = self.batches_per_commit

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        self.batches_remaining -= 1
        if self.batches_remaining == 0:
            self.batches_remaining = self.batches_per_commit
            self.commit()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.commit()

    def commit(self) -> None:
        self.state.commit()


class _EndOfEpoch:
    """As `stop_training`, which `fit` reads after a batch and again after the epoch."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __bool__(self) -> bool:
        self._model.stop_training = False
        return True


class UpdateBatchStateCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Keeps the batch's number in `state.batch`, and shortens a resumed epoch by that."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state
        self.steps_per_epoch: int | None = None
        self._skipped = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self.steps_per_epoch = self.params.get("steps")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._skipped = 0
        if self.steps_per_epoch:
            # A larger world may have fewer steps than were done.
            self._skipped = min(self.state.batch, self.steps_per_epoch - 1)
            self.params["steps"] = self.steps_per_epoch - self._skipped

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        self.state.batch = self._skipped + batch
        if self._skipped and batch + 1 >= self.params["steps"] and not self.model.stop_training:
            self.model.stop_training = _EndOfEpoch(self.model)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Counts the finished epochs in `state.epoch`, over all calls of `fit`."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.epoch += 1
