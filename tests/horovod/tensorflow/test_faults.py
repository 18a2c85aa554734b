"""Ranks that wait for each other, or are lost. Each test spoils its job."""

import numpy as np
import pytest
from harness import on_ranks, raises
from training.tensorflow.horovod_rig import hvd, modes, start
from training.tensorflow.rig import MARKS, compiled, graph, has_xla, tf

import alcoll
from alcoll.elastic._errors import is_loss

pytestmark = MARKS
on_a_new_job = on_ranks(2, scope="function", backends=["shm"])


@on_a_new_job
def test_deadlocks_of_graphs_are_found(comm):
    start()
    with raises(tf.errors.FailedPreconditionError, "names", "DeadlockError", "'n0'", "'n1'"):
        graph(lambda x: hvd.allreduce(x, name=f"n{comm.rank()}"))(tf.ones(1))
    if has_xla():
        with raises(tf.errors.OpError, "only one rank compiles", "DeadlockError"):
            (compiled if comm.rank() else graph)(hvd.allreduce)(tf.ones(1))


@on_a_new_job
def test_a_lost_rank_is_known_as_one(comm):
    start()
    if comm.rank():
        alcoll.shutdown()
        return
    for name, mode in modes().items():
        kind = tf.errors.InternalError if name == "compiled" else tf.errors.UnknownError
        with pytest.raises(kind) as caught:
            mode(hvd.allreduce)(np.float32(1))
        assert is_loss(caught.value), (name, caught.value)
