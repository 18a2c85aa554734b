"""TensorFlow 1's sessions, which run independent ops in any order, and its optimizers."""

import numpy as np
import pytest
from harness import equal, on_ranks, raises
from training.tensorflow.horovod_rig import hvd, session, start
from training.tensorflow.rig import MARKS, close, on_three_ranks, tf

pytestmark = MARKS


@pytest.mark.parametrize("threads", [1, 2])
@on_three_ranks
def test_many_independent_ops_on_few_threads(comm, threads):
    start()
    rank = comm.rank()
    order = np.random.default_rng(rank).permutation(30).tolist()
    with tf.Graph().as_default(), session(threads) as running:
        x = tf.compat.v1.placeholder(tf.float32, [])
        ops = {}
        for n in order:
            with tf.name_scope(f"rank{rank}"):
                ops[n] = hvd.allreduce(x + n, name=f"n{n}", ignore_name_scope=True)
        for fetched in (order, order, [n for n in order if n % 7 == 0]):
            found = running.run([ops[n] for n in fetched], {x: rank})
            equal(found, [n + 1 for n in fetched], threads)


def train(rank, steps, make, use_resource=True):
    """The weights after each step, for a loss whose gradient is (rank + 1) * [1, 2]."""
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        shared = v1.Variable(np.full(2, rank, np.float32), use_resource=use_resource)
        table = v1.Variable(np.full([3, 1], rank, np.float32))
        local = v1.Variable(0.0, collections=[v1.GraphKeys.LOCAL_VARIABLES])
        loss = (rank + 1) * (shared[0] + 2 * shared[1] + local + tf.gather(table, [rank])[0, 0])
        optimizer = make(v1.train.MomentumOptimizer(1.0, 0.0))
        optimizer.register_local_var(local)
        step = v1.train.get_or_create_global_step()
        update = optimizer.minimize(loss, step, [shared, table, local])
        hooks = [hvd.BroadcastGlobalVariablesHook(0)]
        with v1.train.MonitoredTrainingSession(hooks=hooks) as running:
            found = []
            for _ in range(steps):
                running.run(update)
                found.append(running.run([shared, table, local]))
            equal(running.run(step), steps, "global step")
            return found


@on_three_ranks
def test_the_optimizer_and_the_hook(comm):
    start()
    rank = comm.rank()
    step = [-np.array([2, 4]), -np.array([[1], [2], [3]]) / 3, -(rank + 1) / 3]

    def after(*counts):
        return [[each * count for each in step] for count in counts]

    close(train(rank, 2, hvd.DistributedOptimizer, use_resource=False), after(1, 2), "plain")
    for averages, counts in ((False, (0, 2, 2, 4)), (True, (0, 1, 1, 2))):
        options = {"backward_passes_per_step": 2, "average_aggregated_gradients": averages}
        found = train(rank, 4, lambda each: hvd.DistributedOptimizer(each, **options))  # noqa: B023
        close(found, after(*counts), averages)


@on_three_ranks
def test_replicas_that_differ(comm):
    start()
    v1 = tf.compat.v1
    with tf.Graph().as_default(), session() as running:
        weight = v1.Variable(float(comm.rank()))
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))
        pairs = optimizer.compute_gradients(weight * 1.0)
        update = optimizer.apply_gradients(pairs)
        running.run(v1.global_variables_initializer())
        for harmless in (pairs, pairs, update):
            running.run(harmless)
        with raises(tf.errors.FailedPreconditionError, "second update", "differ by rank"):
            running.run(update)
        equal(running.run(weight), comm.rank() - 1, "unchanged")
        running.run(hvd.broadcast_global_variables(2))
        running.run(update)
        equal(running.run(weight), 0, "after a broadcast")


@on_ranks(2, scope="module", backends=["shm"])
def test_adasum(comm):
    """It averages changes that are parallel, and adds those that are orthogonal."""
    start()
    rank = comm.rank()
    for passes in (1, 2):
        options = {"op": hvd.Adasum, "backward_passes_per_step": passes}
        found = train(rank, 4, lambda each: hvd.DistributedOptimizer(each, **options))  # noqa: B023
        close(
            found[-1], [-6 * np.array([1, 2]), np.array([[-4], [-8], [0]]), -4 * (rank + 1)], passes
        )
    weight = tf.Variable([1.0, 1.0])
    with hvd.DistributedGradientTape(tf.GradientTape(), op=hvd.Adasum) as tape:
        loss = weight[0] * (rank + 1) + weight[1]
    close(tape.gradient(loss, [weight]), [np.array([1.65, 0.95])], "tape")


@on_three_ranks
def test_a_state_restores_variables_that_share_their_initial_tensor(comm):
    start()
    with tf.Graph().as_default(), session(1) as running:
        zero = tf.zeros([])
        pair = [tf.compat.v1.Variable(zero) for _ in range(2)]
        running.run([pair[0].assign(1.0), pair[1].assign(2.0)])
        hvd.elastic.TensorFlowState(pair, running).restore()
        equal(running.run(pair), [1, 2], "the values")


@on_three_ranks
def test_an_optimizer_that_counts_passes_serves_one_loss(comm):
    start()
    with tf.Graph().as_default():
        weight, plain = tf.compat.v1.Variable(0.0), tf.compat.v1.train.GradientDescentOptimizer(1.0)
        optimizer = hvd.DistributedOptimizer(plain, backward_passes_per_step=2)
        optimizer.minimize(weight * 1)
        with raises(ValueError, "a second loss", "another optimizer"):
            optimizer.minimize(weight * 2)
