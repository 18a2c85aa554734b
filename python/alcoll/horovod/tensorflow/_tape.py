"""Tapes that combine their gradients."""

from typing import Any

import tensorflow as tf

from alcoll.horovod.common.basics import Average
from alcoll.horovod.common.process_sets import ProcessSet, global_process_set
from alcoll.horovod.tensorflow import _sessions
from alcoll.horovod.tensorflow._reducer import SetReducer, check_groups, weights_of
from alcoll.horovod.tensorflow.compression import Compression
from alcoll.horovod.tensorflow.util import entry
from alcoll.tensorflow._training import Tape


class _DistributedTape(Tape):
    _reducer: SetReducer

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # For isinstance: Horovod's is of the class of the tape that it wraps.
        return type(self._tape)

    @entry
    def register_local_source(self, source: Any) -> None:
        """Leaves its gradient out of the exchange, and its values out of the check of replicas."""
        self._reducer.local.add(source)

    @entry
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> Any:
        """The gradients, reduced over the process set. They pair by position, not by name."""
        gradients = self._combine(self._tape.gradient(target, sources, output_gradients), sources)
        self._reducer.mark(tf.nest.flatten(gradients), tf.nest.flatten(sources))
        return list(gradients) if type(gradients) is tuple else gradients

    @entry
    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[list[tuple[Any, Any]], list[tuple[Any, Any]]]:
        """Pairs of a source and its gradient: those of the local sources, and the others."""
        pairs = list(zip(sources, self.gradient(target, sources, output_gradients), strict=True))
        local = [pair for pair in pairs if self._reducer.is_local(pair[0])]
        return local, [pair for pair in pairs if not self._reducer.is_local(pair[0])]

    def _check_replicas(self, weights: list[Any]) -> None:
        if not _sessions.is_building():
            Tape._check_replicas(self, weights)


@entry
def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> _DistributedTape:
    """Wraps a `tf.GradientTape`, so that `gradient` gives the mean of the ranks' gradients."""
    check_groups(groups, num_groups)
    reducer = SetReducer(
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        op=op,
        predivide=gradient_predivide_factor,
        process_set=process_set,
        scales_local=scale_local_gradients,
        devices=(device_dense, device_sparse),
    )
    return _DistributedTape(gradtape, reducer)


@entry
def PartialDistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> _DistributedTape:
    """`DistributedGradientTape`, with the weights of `local_layers` as local sources."""
    how = device_dense, device_sparse, compression, sparse_as_dense, op, gradient_predivide_factor
    tape = DistributedGradientTape(
        gradtape, *how, num_groups, groups, process_set, scale_local_gradients
    )
    for weight in weights_of(local_layers):
        tape.register_local_source(weight)
    return tape
