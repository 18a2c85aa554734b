"""Each public function starts jobs and checks their results. Only ranks start TensorFlow."""

import keras
import numpy as np
import tensorflow as tf
from elastic.forks import agreed, die, job, meet
from elastic.hazards import Churn
from faults.rank import raises

import alcoll
import alcoll.tensorflow as hvd

X, Y = np.split(np.random.default_rng(0).normal(size=(12, 4)).astype(np.float32), [3], 1)
STEPS = 4


def network(seed):
    layers = [
        keras.layers.Dense(width, "tanh", kernel_initializer=keras.initializers.HeNormal(seed))
        for width in (4, 1)
    ]
    return keras.Sequential(layers)


def values(model):
    return np.concatenate([x.numpy().ravel() for x in model.weights]).tolist()


def update(model, optimizer, wrap=lambda tape: tape, rows=slice(None)):
    with wrap(tf.GradientTape()) as tape:
        loss = tf.reduce_mean((model(X[rows]) - Y[rows]) ** 2)
        scaled = optimizer.scale_loss(loss)
    optimizer.apply(tape.gradient(scaled, model.trainable_weights), model.trainable_weights)


def mine():
    return slice(alcoll.rank(), None, alcoll.size())


def _sync_and_restore(rank):
    def make(seed):
        return network(seed), keras.optimizers.LossScaleOptimizer(keras.optimizers.Adagrad(0.1))

    (model, optimizer), twin = make(rank), make(0)
    counter, mean = tf.Variable(rank), keras.metrics.Mean()
    state = alcoll.elastic.State(optimizer=optimizer, model=model, counter=counter, mean=mean)
    # Neither is built at this commit.
    update(model, optimizer) if rank == 0 else None
    state.restore()
    for _ in range(2):
        update(*twin)
        update(model, optimizer) if rank == 0 else None
    if rank == 0:
        state.later = [tf.Variable([1.0]), tf.constant("text")]
    state.sync()
    for _ in range(2):
        update(model, optimizer)
        counter.assign_add(1)
        mean.update_state(5.0)
        state.later[0].assign_add([1.0])
        state.restore()
        update(model, optimizer)
        update(*twin)
        assert values(model) == values(twin[0]) and state.counter is counter
        assert float(mean.result()) == 0
        assert [each.numpy() for each in (counter, *state.later)] == [0, 1, b"text"]
        state.commit()
    with raises(TypeError, "cannot be traced"):
        tf.function(state.commit, autograph=False)()


class _Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.first, self.norm = keras.layers.Dense(1), keras.layers.BatchNormalization()

    def call(self, x):
        return self.norm(self.first(x))


def _built_by_sync(rank):
    model = _Subclassed()
    model.compile(keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.1, 9)), "mse")
    generator = tf.random.Generator.from_seed(rank)
    state = alcoll.elastic.State(model=model, generator=generator)
    rank or update(model, model.optimizer)
    state.sync()
    slots = [each.numpy().tolist() for each in model.optimizer.variables]
    return values(model), slots, float(generator.normal(()))


def sync_and_restore():
    job(2, _sync_and_restore)
    assert len(agreed(job(2, _built_by_sync), [])[0]) == 8


def _graphs(rank):
    def graph(function, **options):
        return tf.function(function, autograph=False, **options)

    old, x = alcoll.world().dup(), tf.constant([float(rank)])
    gather = graph(lambda x: alcoll.allgather(x) / alcoll.size())
    compiled = graph(lambda x: gather(x), jit_compile=True)
    place = graph(lambda: tf.constant([alcoll.rank(), alcoll.size()]))
    on_old = graph(lambda x: old.allreduce(x))
    concrete = gather.get_concrete_function(x)
    on_old.get_concrete_function(x)
    assert len(compiled(x)) == 3 and place().numpy().tolist() == [rank, 3]
    state = alcoll.elastic.State()

    @alcoll.elastic.run
    def survive(state):
        rank or die()
        return compiled(x).numpy().tolist()

    assert survive(state) == gather(x).numpy().tolist() == [0.5, 1]
    assert place().numpy().tolist() == [rank - 1, 2]
    with raises(tf.errors.OpError, "traced as rank"):
        concrete(x)
    with raises(alcoll.PeerError, "before a regroup"):
        on_old(x)
    meet("first")
    alcoll.regroup()
    old = alcoll.world().dup()
    concrete_on_old = on_old.get_concrete_function(x)
    assert concrete_on_old(x).numpy() == 3
    meet("second")
    alcoll.regroup()
    namesake = alcoll.world().dup()
    assert repr(namesake).split('"')[1] == repr(old).split('"')[1]
    with raises(tf.errors.OpError, "before a regroup"):
        concrete_on_old(x)


def graphs():
    agreed(job(3, _graphs), [0])


def one_process(_=0):
    model, optimizer = network(0), keras.optimizers.Adam(0.05)
    for _ in range(STEPS):
        update(model, optimizer)
    return values(model)


def _tape(rank):
    model, optimizer = network(rank), keras.optimizers.Adam(0.05)
    model.build(X.shape)
    hvd.broadcast_variables(model.weights)
    state = alcoll.elastic.State(model=model, optimizer=optimizer, step=0)
    step = tf.function(
        lambda: update(model, optimizer, hvd.DistributedGradientTape, mine()), autograph=False
    )

    @alcoll.elastic.run
    def train(state):
        while state.step < STEPS:
            (rank, state.step) == (2, 2) and die()
            step()
            state.step += 1
            # The other optimizers were built by a step that does not count.
            (rank, state.step) == (0, 1) and die()
            state.commit()

    train(state)
    return values(model)


def tape():
    np.testing.assert_allclose(agreed(job(4, _tape), [0, 2]), job(1, one_process)[0], atol=1e-5)


def with_churn(rank):
    """A newcomer's model and optimizer are not built."""
    model = network(rank)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(0.05))
    if not alcoll._native.is_newcomer():
        model.build(X.shape)
    hvd.broadcast_variables([*model.weights, *optimizer.variables])
    hazard = Churn(0, 3, ["step"], kills=[1], waits=[3])
    step = tf.function(lambda: update(model, optimizer, rows=mine()), autograph=False)

    @alcoll.elastic.run
    def train(state):
        while state.step < STEPS:
            hazard("step", state)
            step()
            state.step += 1
            hazard("commit", state)
            state.commit()

    train(alcoll.elastic.State(model=model, optimizer=optimizer, step=0))
    return values(model)


def _fit(rank):
    model = network(rank)
    model.build(X.shape)
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.05)), "mse")
    state = alcoll.elastic.State(model=model, epoch=0)

    def commit(epoch, logs):
        state.epoch = epoch + 1
        state.commit()
        (rank, epoch) == (0, 1) and die()

    @alcoll.elastic.run
    def train(state):
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=commit)]
        options = {"initial_epoch": state.epoch, "epochs": STEPS, "verbose": 0}
        model.fit(X[mine()], Y[mine()], callbacks=callbacks, **options)

    train(state)
    return values(model)


def fit():
    np.testing.assert_allclose(agreed(job(3, _fit), [0]), job(1, one_process)[0], atol=1e-5)
