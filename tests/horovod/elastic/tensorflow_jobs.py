"""Jobs that use `hvd.elastic` for TensorFlow and Keras as Horovod's docs teach."""

import time

import keras
import numpy as np
import tensorflow as tf
from elastic.forks import die
from elastic.hazards import once
from faults.rank import raises

import horovod.keras
import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
from horovod.common.exceptions import HorovodInternalError

# It divides among 1, 2 and 3 ranks, so their number does not change the result.
BATCH, STEPS = 6, 10
X = np.random.default_rng(0).normal(size=(STEPS, BATCH, 4)).astype("float32")
Y = X.sum(2, keepdims=True)


def hazard(step, state):
    if {2: 0, 7: 1}.get(step) == hvd.rank() and once(f"killed in step {step}"):
        die()
    while step in (5, 9) and hvd.size() < 3:
        state.check_host_updates()
        time.sleep(0.05)


def network(seed):
    keras.utils.set_random_seed(seed)
    layers = [keras.Input([4]), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)]
    return keras.Sequential(layers)


def values(model):
    return np.concatenate([each.ravel() for each in model.get_weights()]).tolist()


def share(step):
    return X[step, hvd.rank() :: hvd.size()], Y[step, hvd.rank() :: hvd.size()]


def stepper(model, optimizer):
    @tf.function(autograph=False)
    def step(x, y, reduces=True):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        tape = hvd.DistributedGradientTape(tape) if reduces else tape
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    return step


def with_a_tape():
    hvd.init()
    model, optimizer = network(hvd.rank()), keras.optimizers.Adam(0.05)
    step, sizes = stepper(model, optimizer), []
    step(X[0], Y[0], reduces=False)

    @hvd.elastic.run
    def train(state):
        for state.batch in range(state.batch, STEPS):  # noqa: B020
            state.batch % 2 or state.commit()
            hazard(state.batch, state)
            step(*share(state.batch))

    state = hvd.elastic.TensorFlowKerasState(model, optimizer, batch=0)
    state.register_reset_callbacks([lambda: sizes.append(hvd.size())])
    train(state)
    assert sizes[-1] == 3 == hvd.allreduce(tf.constant(1), op=hvd.Sum)

    alone = network(0)
    step = stepper(alone, keras.optimizers.Adam(0.05))
    for number in [0, *range(STEPS)]:
        step(X[number], Y[number], reduces=False)
    np.testing.assert_allclose(values(model), values(alone), atol=1e-5)
    return values(model)


def with_fit():
    hvd_keras.init()
    model = network(hvd.rank())
    model.compile(hvd_keras.DistributedOptimizer(keras.optimizers.Adam(0.01 * hvd.size())), "mse")
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).repeat()
    model.fit(dataset, steps_per_epoch=1, verbose=0)
    state = hvd_keras.elastic.KerasState(model, batch=0, epoch=0, done=[])

    def on_reset():
        model.optimizer.learning_rate.assign(0.01 * hvd.size())
        model.fit(dataset, steps_per_epoch=1, verbose=0)

    callbacks = [
        hvd_keras.elastic.UpdateEpochStateCallback(state),
        hvd_keras.elastic.UpdateBatchStateCallback(state),
        keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda *_, **__: hazard(len(state.done), state),
            on_train_batch_end=lambda *_, **__: state.done.append((state.epoch, state.batch)),
        ),
        hvd_keras.elastic.CommitStateCallback(state),
    ]

    @hvd_keras.elastic.run
    def train(state):
        model.fit(
            dataset, steps_per_epoch=6, epochs=3 - state.epoch, callbacks=callbacks, verbose=0
        )

    state.register_reset_callbacks([on_reset])
    train(state)
    assert (state.epoch, state.batch) == (3, 0)
    # A resumed epoch does its last batch again, and not all of them.
    assert sorted(state.done) == state.done
    assert set(state.done) == {(epoch, batch) for epoch in range(3) for batch in range(6)}
    np.testing.assert_allclose(model.optimizer.learning_rate.numpy(), 0.03, rtol=1e-6)
    return values(model)


def with_a_session():
    v1 = tf.compat.v1
    v1.disable_eager_execution()
    hvd.init()
    x, y = v1.placeholder("float32", [None, 4]), v1.placeholder("float32", [None, 1])
    weights = v1.Variable(np.full([4, 1], hvd.rank(), "float32"))
    optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(0.05))
    update = optimizer.minimize(tf.reduce_mean(tf.square(x @ weights - y)))

    @hvd.elastic.run
    def train(state, session):
        for state.batch in range(state.batch, STEPS):  # noqa: B020
            state.batch % 2 or state.commit()
            hazard(state.batch, state)
            session.run(update, dict(zip([x, y], share(state.batch), strict=True)))

    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        train(hvd.elastic.TensorFlowState(session=session, batch=0), session)
        result = session.run(weights)
    alone = np.zeros([4, 1])
    for inputs, targets in zip(X, Y, strict=True):
        alone -= 0.05 * 2 * inputs.T @ (inputs @ alone - targets) / BATCH
    np.testing.assert_allclose(result, alone, atol=1e-5)
    return result.tolist()


def variables():
    hvd.init()
    both = [tf.Variable(float(hvd.rank())), keras.Variable(np.float32(hvd.rank()))]
    state = hvd.elastic.TensorFlowState(both, count=hvd.rank())

    def add(number):
        for variable in both:
            variable.assign_add(number)
        state.count += number

    add(5)
    state.sync()
    add(1)
    state.restore()
    assert [*map(float, both), state.count] == [5, 5, 5]
    add(2)
    state.commit()
    add(1)
    state.restore()
    assert [*map(float, both), state.count] == [7, 7, 7]
    with raises(ValueError, "must be built"):
        horovod.keras.elastic.KerasState(keras.Sequential([keras.layers.Dense(1)]))


def accumulation():
    """A restore between two passes of a step leaves nothing of the first."""

    def trained(is_interrupted):
        model = network(hvd.rank())
        optimizer = keras.optimizers.Adam(0.05)
        optimizer = hvd_keras.DistributedOptimizer(optimizer, backward_passes_per_step=2)
        model.compile(optimizer, "mse")
        tries = []

        @hvd.elastic.run
        def train(state):
            tries.append(state.step)
            while state.step < 6:
                model.train_on_batch(*share(state.step))
                state.step += 1
                if is_interrupted and (len(tries), state.step) in [(1, 1), (2, 5)]:
                    hvd_keras.allreduce(0)
                    raise HorovodInternalError("again")
                state.step % 2 or state.commit()

        train(hvd_keras.elastic.KerasState(model, step=0))
        assert tries == ([0, 0, 4] if is_interrupted else [0])
        return values(model)

    assert trained(True) == trained(False) != values(network(0))


def callbacks():
    model = network(0)
    model.compile("sgd", "mse")
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).repeat()

    def fit(batch, *others, **options):
        state, seen, commits = hvd_keras.elastic.KerasState(model, batch=batch, epoch=1), [], []
        state.commit = lambda: commits.append(len(seen))
        callbacks = [
            *others,
            hvd_keras.elastic.UpdateBatchStateCallback(state),
            hvd_keras.elastic.UpdateEpochStateCallback(state),
            keras.callbacks.LambdaCallback(
                on_train_batch_end=lambda *_, **__: seen.append(state.batch)
            ),
            hvd_keras.elastic.CommitStateCallback(state, batches_per_commit=3),
        ]
        model.fit(dataset, steps_per_epoch=4, callbacks=callbacks, verbose=0, **options)
        return seen, commits, state.epoch

    assert fit(0, epochs=2) == ([0, 1, 2, 3] * 2, [3, 4, 6, 8], 3)
    assert fit(2, initial_epoch=1, epochs=3) == ([2, 3, 0, 1, 2, 3], [2, 3, 6, 6], 3)
    assert fit(100, epochs=1, validation_data=(X[0], Y[0])) == ([3], [1], 2)
    stop = keras.callbacks.Callback()
    stop.on_epoch_end = lambda *_: setattr(model, "stop_training", True)
    assert fit(2, stop, epochs=5) == ([2, 3], [2], 2)
