"""Horovod's tape, Keras optimizers, callbacks and SyncBatchNormalization."""

import warnings

import numpy as np
import pytest
from harness import Framework, equal, raises
from training.tensorflow.horovod_rig import hvd, hvd_keras, start
from training.tensorflow.rig import (
    MARKS,
    SIZE,
    close,
    derivative,
    graph,
    has_xla,
    identical_everywhere,
    keras,
    modes,
    on_three_ranks,
    tf,
    values,
)

import alcoll

pytestmark = MARKS
RANKS = range(SIZE)


def line(rank, optimizer=None, **options):
    """Two layers of one weight each, which start different on each rank."""
    start_at = keras.initializers.Constant(rank + 1.0)
    layers = [keras.layers.Dense(1, use_bias=False, kernel_initializer=start_at) for _ in range(2)]
    model = keras.Sequential([keras.Input([1]), *layers])
    if optimizer:
        model.compile(optimizer(model), "mse", **options)
    return model


def fit(model, rank, *callbacks, steps=2, epochs=1):
    x = np.full([steps, 1], (rank + 1) / 4, np.float32)
    options = {"epochs": epochs, "verbose": 0, "shuffle": False, "callbacks": list(callbacks)}
    return model.fit(x, -x, batch_size=1, **options).history


@on_three_ranks
def test_the_tape(comm):
    pair, rank = start(), comm.rank()
    dense, table, local, unused = map(tf.Variable, (1.0, np.ones([3, 1], "f"), float(rank), 0.0))
    sources = (dense, table, local, unused)

    def gradients(**options):
        with tf.GradientTape() as tape:
            loss = (rank + 1) * (dense + local + tf.gather(table, [rank])[0, 0])
        tape = hvd.DistributedGradientTape(tape, **options)
        assert isinstance(tape, tf.GradientTape), "class"
        tape.register_local_source(local)
        found = tape.gradient(loss, sources)
        equal((type(found), found[3]), (list, None), options)
        equal(isinstance(found[1], tf.IndexedSlices), "sparse_as_dense" not in options, options)
        return list(map(tf.convert_to_tensor, found[:3]))

    rows = np.array([[1], [2], [3]])
    mean = [2, rows / 3, (rank + 1) / 3]
    in_pair = [2.5, rows * [[0], [0.5], [0.5]]] if rank else [1, rows * [[1], [0], [0]]]
    cases = [
        ({"gradient_predivide_factor": 4.0, "groups": 2}, mean),
        ({"sparse_as_dense": True, "compression": hvd.Compression.fp16}, mean),
        ({"op": hvd.Sum, "scale_local_gradients": False}, [6, rows, rank + 1]),
        ({"process_set": pair}, [*in_pair, (rank + 1) / 2]),
    ]
    for name, mode in modes().items():
        for options, expected in cases[: 1 if name == "compiled" else None]:
            close(mode(lambda: gradients(**options))(), expected, (name, options), 1e-3)  # noqa: B023
    for options in ({"groups": -1}, {"op": hvd.Sum, "gradient_predivide_factor": 2}):
        with raises(ValueError, options):
            hvd.DistributedGradientTape(tf.GradientTape(), **options)


def stepper(model, optimizer, rank, **options):
    def step(is_first):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(tf.fill([1, 1], rank + 1.0)) ** 2)
        tape = hvd.PartialDistributedGradientTape(tape, **options)
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        if is_first:
            hvd.broadcast_variables(model.variables, root_rank=0)
            hvd.broadcast_variables(optimizer.variables, root_rank=0)

    return step


@on_three_ranks
def test_the_usual_loop_broadcasts_after_its_first_step(comm):
    start()
    model = line(comm.rank())
    step = graph(stepper(model, keras.optimizers.Adam(0.1), comm.rank()))
    for at in range(3):
        step(at == 0)
    identical_everywhere(comm, model.weights, "weights")

    step = stepper(line(comm.rank()), keras.optimizers.SGD(0.001), comm.rank())
    step(False)
    with raises(alcoll.MismatchError, "no broadcast", "differ by rank"):
        step(False)


@on_three_ranks
def test_an_optimizer_does_not_reduce_what_the_tape_has(comm):
    start()
    weight = keras.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
    with hvd.DistributedGradientTape(tf.GradientTape(), op=hvd.Sum) as tape:
        loss = weight * 1.0
    optimizer.apply_gradients(zip(tape.gradient(loss, [weight]), [weight], strict=True))
    close(weight, -SIZE, "once")
    optimizer.apply_gradients([(tf.ones(()), weight)])
    close(weight, -2 * SIZE, "a plain gradient")


@on_three_ranks
def test_uneven_steps_and_join(comm):
    start()
    rank = comm.rank()
    # One that only this rank has, as after load_model.
    idle = rank and hvd.DistributedOptimizer(keras.optimizers.SGD())
    for name in ("eager", "graph"):
        weight = keras.Variable(0.0)
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0, momentum=1e-9))
        step = modes()[name](lambda: optimizer.apply_gradients([(tf.constant(3.0), weight)]))  # noqa: B023
        for epoch in (1, 2):
            for _ in range([3, 1, 2][rank]):
                step()
            close(hvd.join(), 0, name)
            close([weight, optimizer.iterations], [-6 * epoch, 3 * epoch], name)
    step()
    weight.assign(rank)
    hvd.join()
    close(weight, rank, "as a barrier")
    weight.assign(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if idle:
            idle.apply_gradients([(tf.constant(3.0), weight)])
        hvd.join()
    assert any("stale weights" in str(each.message) for each in caught), "a rank took no step"


@on_three_ranks
def test_backward_passes_count_as_iterations(comm):
    start()
    for averages in (False, True):
        weight, local = keras.Variable(0.0), keras.Variable(0.0)
        optimizer = hvd_keras.DistributedOptimizer(
            keras.optimizers.SGD(1.0),
            backward_passes_per_step=2,
            average_aggregated_gradients=averages,
        )
        optimizer.register_local_var(local)
        gradient = tf.constant(comm.rank() + 1.0)
        for _ in range(5):
            optimizer.apply_gradients([(gradient, weight), (gradient, local)])
        passes = 2 if averages else 4
        close(
            [weight, local, optimizer.iterations],
            [-2 * passes, -gradient / 3 * passes, 5],
            averages,
        )


@on_three_ranks
def test_fit_with_a_local_layer(comm):
    start()
    rank = comm.rank()

    def optimizer(model):
        partial = Framework("alcoll.horovod.keras").PartialDistributedOptimizer
        return partial(keras.optimizers.Adam(0.01), local_layers=model.layers[1])

    model = line(rank, optimizer, jit_compile=has_xla())
    shared, local = model.weights
    broadcast = hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=local)
    history = fit(model, rank, broadcast, hvd_keras.callbacks.MetricAverageCallback(), epochs=2)
    identical_everywhere(comm, [shared, history["loss"]], "shared")
    # Adam's first steps are each about as long as the learning rate.
    close([shared, local], [np.full([1, 1], 0.96), np.full([1, 1], rank + 0.96)], "weights", 1e-3)


@on_three_ranks
def test_one_rank_resumes_through_load_model(comm, tmp_path):
    start()
    rank, callbacks = comm.rank(), hvd_keras.callbacks

    def optimizer(_):
        return hvd_keras.DistributedOptimizer(keras.optimizers.SGD(0.1, momentum=0.5))

    best = callbacks.BestModelCheckpoint("loss")
    best.filepath = tmp_path / "best.keras"
    first = line(rank, optimizer)
    fit(first, rank, callbacks.BroadcastGlobalVariablesCallback(0), *[best][: rank == 0])
    second = line(rank, optimizer) if rank else hvd_keras.load_model(best.filepath)
    fit(second, rank, callbacks.BroadcastGlobalVariablesCallback(0))
    fit(first, rank)
    close(second.weights, [each.numpy() for each in first.weights], "resumed")
    with raises(ValueError, "no path", "filepath"):
        callbacks.BestModelCheckpoint().on_train_begin()


@on_three_ranks
def test_warmup_and_schedule_correct_the_momentum(comm):
    start()
    model = line(0, lambda _: hvd_keras.DistributedOptimizer(keras.optimizers.SGD(9.0, 0.9)))
    warmup = hvd_keras.callbacks.LearningRateWarmupCallback(0.03, warmup_epochs=2)
    schedule = hvd_keras.callbacks.LearningRateScheduleCallback(0.03, 0.1, start_epoch=2)
    history = fit(model, comm.rank(), warmup, schedule, epochs=4)
    rates = [0.015, 0.02, 0.025, 0.03, 0.03, 0.03, 0.003, 0.003]
    close(history["lr"], rates[1::2], "rates")
    # With the correction, the velocity is one of gradients, and the current rate scales all of it.
    weight, velocity, square = 1.0, 0.0, np.mean((np.arange(1, 4) / 4) ** 2)
    for rate in rates:
        velocity = 0.9 * velocity + 2 * square * (weight**2 + 1) * weight
        weight -= rate * velocity
    close(model.weights, [np.full([1, 1], weight)] * 2, "weights")


@on_three_ranks
def test_the_helpers_of_keras(comm):
    start()
    rank, plain = comm.rank(), Framework("alcoll.horovod.keras")
    for module in (hvd_keras, plain):
        found = [module.allreduce(3.0 * rank), module.allreduce(rank, op=module.Sum)]
        found += [module.allgather([rank]), module.broadcast(rank, 2, name="epoch")]
        found += [module.reducescatter([3.0 * rank] * SIZE)]
        close(found, [3, 3, np.arange(SIZE), 2, np.array([3])], "helpers")


@on_three_ranks
def test_sync_batch_normalization(comm):
    start()
    rank = comm.rank()
    for name, mode in modes().items():
        # XLA's shapes are no obstacle, since only the moments travel.
        parts = [values(each, 2 * each, 3) + 1000 for each in RANKS]
        weights = [values(each, 2 * each, 3, seed=1) for each in RANKS]
        ours, whole = (
            hvd.SyncBatchNormalization(momentum=0),
            keras.layers.BatchNormalization(momentum=0),
        )
        ours.build((None, 3))

        def gradient(layer, weights):
            return derivative(lambda x: tf.reduce_sum(layer(x, training=True) * weights))

        found = mode(gradient(ours, weights[rank]))(tf.constant(parts[rank]))
        expected = gradient(whole, np.concatenate(weights))(
            tf.constant(np.concatenate(parts) - 1000)
        )
        close(found, np.split(expected, [0, 2])[rank], name, 1e-2)
        close(ours.moving_mean - 1000, whole.moving_mean.numpy(), name, 1e-3)
        close(ours.moving_variance, whole.moving_variance.numpy(), name, 1e-2)
    copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(ours))
    equal(type(copy), hvd.SyncBatchNormalization, "saved")


@pytest.mark.parametrize("averages", [False, True])
@on_three_ranks
def test_load_model_restores_the_passes(comm, tmp_path, averages):
    start()
    rank, path = comm.rank(), tmp_path / "model.keras"

    def optimizer(_):
        options = {"backward_passes_per_step": 2, "average_aggregated_gradients": averages}
        return hvd_keras.DistributedOptimizer(keras.optimizers.SGD(0.1), **options)

    first = line(0, optimizer)
    fit(first, rank)
    if rank == 0:
        first.save(path)
    second = line(rank, optimizer) if rank else hvd_keras.load_model(path)
    fit(second, rank, hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0))
    fit(first, rank)
    close(second.weights, [each.numpy() for each in first.weights], "resumed")
    again = hvd_keras.DistributedOptimizer(second.optimizer)
    equal((again.gradient_accumulation_steps, "passes" in again.name), (None, False), "anew")


@on_three_ranks
def test_one_rank_resumes_from_a_checkpoint_into_a_new_optimizer(comm, tmp_path):
    start()
    rank, callback = comm.rank(), hvd_keras.callbacks.BroadcastGlobalVariablesCallback

    def optimizer(_):
        return hvd_keras.DistributedOptimizer(keras.optimizers.SGD(0.1, momentum=0.5))

    first, second = line(0, optimizer), line(rank, optimizer)
    fit(first, rank)
    if rank == 0:
        path = tf.train.Checkpoint(model=first, optimizer=first.optimizer).save(tmp_path / "c")
        tf.train.Checkpoint(model=second, optimizer=second.optimizer).restore(path)
    fit(second, rank, callback(0))
    fit(first, rank)
    close(second.weights, [each.numpy() for each in first.weights], "resumed")


@on_three_ranks
def test_a_broadcast_leaves_each_rank_its_dropout(comm):
    start()
    layer = keras.layers.Dropout(0.5, seed=comm.rank())
    assert layer.variables, "this Keras lists no seeds"
    hvd.broadcast_variables(layer.variables, 0)
    masks = hvd.allgather_object(tuple(layer(np.ones(64), training=True).numpy()))
    equal(len(set(masks)), SIZE, "the number of different masks")


@on_three_ranks
def test_a_tapes_gradients_are_never_summed_or_scaled_twice(comm):
    start()

    def train(op, change, passes=1, is_local=False):
        weight, plain = keras.Variable(0.0), keras.optimizers.SGD(1.0)
        optimizer = hvd.DistributedOptimizer(plain, op=op, backward_passes_per_step=passes)
        for _ in range(passes):
            with tf.GradientTape() as tape:
                loss = weight * 1.0
            tape = hvd.DistributedGradientTape(tape, op=op)
            if is_local:
                tape.register_local_source(weight), optimizer.register_local_var(weight)
            optimizer.apply_gradients([(change(tape.gradient(loss, [weight])[0]), weight)])
        return float(weight)

    equal(train(hvd.Sum, lambda x: x), -SIZE, "straight from the tape")
    equal(train(hvd.Average, lambda x: x / 2, passes=2), -1, "a mean")
    for case in [(hvd.Sum, tf.abs), (hvd.Sum, lambda x: x, 2), (hvd.Average, tf.abs, 1, True)]:
        with raises(ValueError, case, "a second time"):
            train(*case)
