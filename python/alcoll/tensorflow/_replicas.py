"""Checks that the ranks train the same model.

The ranks compare their variables before the first update. Replicas that differ then may still be
broadcast after that step, as Horovod's programs do, so they fail only if they differ after it too.
Replicas that were once the same are then compared now and then, by samples and with a tolerance: a
GPU may round an update differently on each rank.
"""

import gc
import itertools
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import tensorflow as tf

import alcoll
from alcoll import _regroup
from alcoll.tensorflow import _order
from alcoll.tensorflow._checksum import checksum
from alcoll.tensorflow._failure import fail_if
from alcoll.tensorflow._peers import Peers

_SAME, _UNSEEN, _DIFFERENT = range(3)
_SAMPLES = 16
# The first so many updates are sampled, and then one in so many.
_PERIOD = 16
_TOLERANCE = 1e-3

PROBLEM = (
    "the weights or the optimizer state differ by rank, so each rank would train another model.\n"
    "Call broadcast_variables([*model.weights, *optimizer.variables]) before the first update "
    "or right after it, and whenever one rank has changed them. In fit, pass "
    "callbacks.BroadcastGlobalVariablesCallback(0), after any callback that restores a checkpoint."
)

# In the order of their making, which all ranks share.
_all: "weakref.WeakValueDictionary[int, Replicas]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def compare(peers: Peers, digest: Any, flag: Any) -> tuple[Any, Any]:
    """Whether the ranks' digests differ, and whether any rank's flag is set."""
    found = peers.maximum("replicas", tf.stack([digest, -1 - digest, tf.cast(flag, tf.int64)]))
    return tf.not_equal(found[0], -1 - found[1]), found[2] > 0


class Replicas:
    """One set of weights on all ranks."""

    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        # The stage; and the weights' checksum at the first look or, once they are the same, the
        # updates since. A graph must be able to set them.
        self._state = _order.hidden_variable([_UNSEEN, 0], "alcoll_replicas")
        self._weights: list[weakref.ref[Any]] = []
        self._others: list[weakref.ref[Any]] = []
        self._local: list[weakref.ref[Any]] = []
        _all[next(_numbers)] = self

    def check(
        self, weights: Sequence[Any], others: Sequence[Any] = (), local: Sequence[Any] = ()
    ) -> None:
        """Call this before each update of `weights`. The `others` must be the same too.

        The `local` weights, which the update also changes, are each rank's own.
        """
        self._local = [*map(weakref.ref, local)]
        self._weights, self._others = [*map(weakref.ref, weights)], [*map(weakref.ref, others)]
        if self.peers.size() > 1:
            tf.cond(tf.not_equal(self._read()[0], _SAME), self._compare, self._count)

    def insist(self) -> None:
        """The time for a broadcast is over."""
        if self._stage() == _DIFFERENT:
            self._compare(is_final=True)

    def reopen(self) -> None:
        self._state.assign([_UNSEEN, 0])

    @property
    def local(self) -> list[Any]:
        return _alive(self._local)

    @property
    def weights(self) -> list[Any]:
        return _alive(self._weights)

    @property
    def is_in_use(self) -> bool:
        return self.peers.size() == 1 or self._stage() != _UNSEEN

    def _read(self) -> Any:
        return tf.raw_ops.ReadVariableOp(resource=self._state.handle, dtype=tf.int64)

    def _stage(self) -> int:
        return int(self._read().numpy()[0])

    def _compare(self, is_final: bool = False) -> None:
        stage, first = tf.unstack(self._read(), 2)
        was_different, current = tf.equal(stage, _DIFFERENT), checksum(self.weights)
        # Several gradients may go into the first update.
        has_stepped = was_different & tf.not_equal(current, first)
        digest = 3 * current + checksum(_alive(self._others))
        differ, is_late = compare(self.peers, digest, has_stepped | is_final)
        fail_if(differ & is_late, alcoll.MismatchError(PROBLEM))
        stage = tf.cast(tf.where(differ, _DIFFERENT, _SAME), tf.int64)
        self._write(stage, tf.cast(differ, tf.int64) * tf.where(was_different, first, current))

    def _write(self, stage: Any, number: Any) -> None:
        tf.raw_ops.AssignVariableOp(resource=self._state.handle, value=tf.stack([stage, number]))

    def _count(self) -> None:
        stage, count = tf.unstack(self._read(), 2)
        self._write(stage, count + 1)
        tf.cond(is_sampled(count), self._sample, lambda: None)

    def _sample(self) -> None:
        weights = [each for each in self.weights if tf.as_dtype(each.dtype).is_floating]
        if not weights:
            return
        ours = samples_of(weights)
        found = self.peers.maximum("samples of the replicas", tf.stack([ours, -ours]))
        fail_if(have_drifted(found, weights), alcoll.MismatchError(PROBLEM))


def is_sampled(updates: Any) -> Any:
    return (updates < _PERIOD) | (updates % _PERIOD < 1)


def samples_of(weights: Sequence[Any]) -> Any:
    return tf.concat([_samples_of(weight) for weight in weights], 0)


def have_drifted(found: Any, weights: Sequence[Any]) -> Any:
    """`found` has the ranks' maximum of the samples, and that of their negatives."""
    is_coarse = any(tf.as_dtype(weight.dtype).size < 4 for weight in weights)
    limit = _TOLERANCE * (8 if is_coarse else 1) * tf.reduce_sum(tf.abs(found[0]))
    return tf.reduce_sum(found[0] + found[1]) > limit


def _samples_of(weight: Any) -> Any:
    values = tf.reshape(tf.convert_to_tensor(weight), [-1])
    length = tf.TensorShape(weight.shape).num_elements() or 0
    return tf.cast(values[: length : 1 + length // _SAMPLES], tf.float32)


def _alive(references: list[weakref.ref[Any]]) -> list[Any]:
    return [each for reference in references if (each := reference()) is not None]


def of_model(weights: Iterable[Any]) -> list[Replicas]:
    """Those that have been asked to check any of `weights`."""
    ours = set(map(id, weights))
    every = list(_all.values())
    return [each for each in every if not ours.isdisjoint(map(id, each.weights + each.local))]


def variables_of(key: Hashable) -> list[Any]:
    """All that the peers with this key keep the same, and have updated since the last reopening."""
    # Or a model that the program has dropped would count on only some ranks.
    gc.collect()
    every = [each for each in list(_all.values()) if each.peers.key == key and each.is_in_use]
    return [variable for each in every for variable in each.weights + _alive(each._others)]


def reopen_all() -> None:
    """For all ranks to call when they may have made different numbers of updates."""
    with tf.init_scope():
        for replicas in list(_all.values()):
            replicas.reopen()


def _follow_regroup() -> None:
    """A loss may have let only some ranks finish their step, and a newcomer has counted none."""
    reopen_all()
    for key in [key for key, each in list(_of_tapes.items()) if not each.peers.follows_regroup]:
        _of_tapes.pop(key, None)


_regroup.after_each(_follow_regroup)

_of_tapes: dict[tuple[object, ...], Replicas] = {}


def of_tape(peers: Peers, weights: Sequence[Any]) -> Replicas:
    """A tape lasts for one step, so these last as long as the weights do."""
    key = (peers.key, *map(id, weights))
    if key not in _of_tapes:
        _of_tapes[key] = Replicas(peers)
        for weight in weights:
            weakref.finalize(weight, _of_tapes.pop, key, None)
    return _of_tapes[key]
