"""Prints what `import horovod` gives on two ranks, as JSON. It runs on Horovod and on alcoll.

Horovod's Python is 3.9, and its Keras is 2.
"""

import importlib
import inspect
import json
import sys

import numpy as np
import tensorflow as tf

import horovod.tensorflow as hvd

PACKAGES = ["tensorflow", "tensorflow.keras", "keras"]
MODULES = [*PACKAGES, "tensorflow.keras.callbacks", "keras.callbacks"]


def signatures():
    found = {}
    for path in MODULES:
        module = importlib.import_module(f"horovod.{path}")
        for name in {*dir(module), *(["SyncBatchNormalization"] if path == "tensorflow" else [])}:
            member = getattr(module, name)
            is_ours = "horovod" in str(getattr(member, "__module__", ""))
            if not name.startswith("_") and callable(member) and is_ours:
                target = member.__init__ if inspect.isclass(member) else member
                parameters = inspect.signature(target).parameters.values()
                found[f"{path}.{name}"] = [(each.name, default(each)) for each in parameters]
    return found


def default(parameter):
    value = parameter.default
    if value is hvd.global_process_set:
        return "global_process_set"
    return value.__name__ if inspect.isclass(value) else repr(value)


def plain(result):
    if isinstance(result, (list, tuple)):
        return [plain(each) for each in result]
    if isinstance(result, tf.IndexedSlices):
        return ["slices", plain(result.values), plain(result.indices)]
    if result is None:
        return None
    result = tf.convert_to_tensor(result)
    values = result.numpy().astype(float).ravel().tolist()
    return {"dtype": result.dtype.name, "shape": list(result.shape), "values": values}


def outcome(function, *arguments):
    try:
        return plain(function(*arguments))
    except Exception as error:
        return {"raises": type(error).__name__, "message": str(error)[-300:]}


def with_gradient(call, rank):
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.nest.flatten(call(x))[0]
            weights = tf.cast(tf.range(tf.size(y)) * (rank + 1) + rank, y.dtype)
            loss = tf.reduce_sum(tf.reshape(y, [-1]) * weights)
        return y, tape.gradient(loss, x)

    return run


def collectives(rank, alone):
    def n(x):
        return tf.cast(x * 9, tf.int32)

    def slices(x):
        return tf.IndexedSlices(x[: rank + 1], tf.range(rank + 1), tf.constant([4, 2]))

    scales = {"prescale_factor": 1.5, "postscale_factor": 2.5}
    differentiable = {
        "mean": hvd.allreduce,
        "average=False": lambda x: hvd.allreduce(x, False),
        "scaled sum": lambda x: hvd.allreduce(x, op=hvd.Sum, **scales),
        "fp16": lambda x: hvd.allreduce(x, compression=hvd.Compression.fp16),
        "float64": lambda x: hvd.allreduce(tf.cast(x, tf.float64), name="named"),
        "adasum": lambda x: hvd.allreduce(x, op=hvd.Adasum),
        "grouped": lambda x: hvd.grouped_allreduce([x * 2, x[0]], **scales),
        "allgather": lambda x: hvd.allgather(x[: rank + 1]),
        "grouped allgather": lambda x: hvd.grouped_allgather([x[rank:], x]),
        "broadcast": lambda x: hvd.broadcast(x, 1),
        "alltoall": hvd.alltoall,
        "splits": lambda x: hvd.alltoall(x, [rank, 4 - rank]),
        "reducescatter": lambda x: hvd.reducescatter(x[:3]),
        "scaled reducescatter": lambda x: hvd.reducescatter(x, op=hvd.Sum, **scales),
        "grouped reducescatter": lambda x: hvd.grouped_reducescatter([x, x[:3]], op=hvd.Sum),
    }
    return {name: with_gradient(call, rank) for name, call in differentiable.items()} | {
        "min": lambda x: hvd.allreduce(x, op=hvd.Min, **scales),
        "max": lambda x: hvd.allreduce(n(x), op=hvd.Max),
        "product": lambda x: hvd.allreduce(x, op=hvd.Product),
        "integer mean": lambda x: hvd.allreduce(n(x)),
        "scaled integers": lambda x: hvd.allreduce(n(x), **scales),
        "integer reducescatter": lambda x: hvd.reducescatter(n(x)),
        "slices": lambda x: hvd.allreduce(slices(x)),
        "sum of slices": lambda x: hvd.grouped_allreduce([slices(x), x], op=hvd.Sum),
        "received": lambda x: hvd.alltoall(x, [1, 2]),
        "bool": lambda x: hvd.broadcast(x > 0, 0),
        "set": lambda x: hvd.allreduce(x, process_set=alone),
        "queries": lambda x: [hvd.rank_op(), hvd.size_op(1), hvd.process_set_included_op(1)],
        "other shapes": lambda x: hvd.allreduce(x[rank:], name="shapes"),
        "other dtypes": lambda x: hvd.allreduce([x, n(x)][rank], name="dtypes"),
        "other roots": lambda x: hvd.broadcast(x, rank),
        "root outside": lambda x: hvd.broadcast(x, 0, process_set=alone),
        "scalar allgather": lambda x: hvd.allgather(x[0, 0]),
        "uneven rows": lambda x: hvd.alltoall(x[:3]),
        "large splits": lambda x: hvd.alltoall(x, [3, 3]),
        "three splits": lambda x: hvd.alltoall(x, [1, 1, 1]),
        "op and average": lambda x: hvd.allreduce(x, True, op=hvd.Sum),
        "max of slices": lambda x: hvd.allreduce(slices(x), op=hvd.Max),
        "scaled slices": lambda x: hvd.allreduce(slices(x), prescale_factor=2.0),
    }


def tape(rank, **options):
    variables = [tf.Variable(np.ones([3, 2], "float32")) for _ in range(4)]
    with tf.GradientTape() as inner:
        terms = [variables[0] ** 2, tf.gather(variables[1], [rank]), variables[2]]
        loss = (rank + 1) * tf.add_n([tf.reduce_sum(each) for each in terms])
    outer = hvd.DistributedGradientTape(inner, **options)
    outer.register_local_source(variables[2])
    return outer.gradient(loss, variables)


def fit(rank, optimizer, callbacks=(), **options):
    keras, hvd_keras = tf.keras, importlib.import_module("horovod.tensorflow.keras")
    ones = keras.layers.Dense(2, kernel_initializer="ones")
    model = keras.Sequential([keras.Input([2]), ones, hvd.SyncBatchNormalization(momentum=0.5)])
    model.compile(hvd_keras.DistributedOptimizer(optimizer, **options), "mse")
    x, y = np.random.default_rng(rank).normal(size=(2, 16, 2)).astype("float32")
    every = [hvd_keras.callbacks.MetricAverageCallback()]
    every += [getattr(hvd_keras.callbacks, name)(*arguments) for name, *arguments in callbacks]
    history = model.fit(x, y, 4, epochs=3, verbose=0, shuffle=False, callbacks=every).history
    # The bias before a normalization has a gradient of mere rounding.
    return [model.weights[0], *model.weights[2:4], np.float32(history.get("lr", []))]


def session(rank, **options):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as running:
        weight = v1.Variable([rank + 1.0, 2.0])
        optimizer = hvd.DistributedOptimizer(v1.train.AdamOptimizer(0.1), **options)
        step = v1.train.get_or_create_global_step()
        update = optimizer.minimize(tf.reduce_sum((weight - rank * 3) ** 2), step)
        running.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        running.run(hvd.broadcast_global_variables(1))
        for _ in range(5):
            running.run(update)
        return running.run([weight, step])


def main():
    alone = hvd.ProcessSet([1])
    hvd.init(process_sets=[alone])
    rank, found = hvd.rank(), {}
    x = tf.constant(np.random.default_rng(rank).normal(size=(4, 2)), tf.float32)
    for name, call in collectives(rank, alone).items():
        found[name] = outcome(call, x)
        # Horovod itself hangs in this one's graph.
        if name == "grouped allgather":
            continue
        found[f"{name}, traced"] = outcome(tf.function(call, autograph=False), x)
    # Those that Horovod's momentum correction works with.
    optimizers = tf.keras.optimizers if "alcoll" in sys.modules else tf.keras.optimizers.legacy
    schedules = [
        ("LearningRateWarmupCallback", 0.1, 2),
        ("LearningRateScheduleCallback", 0.1, 0.5, 1),
    ]
    training = {
        "tape": lambda: tape(rank),
        "tape, sum": lambda: tape(rank, op=hvd.Sum, scale_local_gradients=False, groups=2),
        "tape, dense": lambda: tape(rank, sparse_as_dense=True, gradient_predivide_factor=2.0),
        "tape, set": lambda: tape(rank, process_set=alone),
        "fit": lambda: fit(rank, optimizers.SGD(0.1), op=hvd.Sum),
        "fit, passes": lambda: fit(rank, optimizers.Adam(0.1), backward_passes_per_step=2),
        "fit, warmup": lambda: fit(rank, optimizers.SGD(0.1, 0.9), schedules[:1]),
        "fit, schedule": lambda: fit(
            rank, optimizers.RMSprop(0.1, momentum=0.5, epsilon=1e-12), schedules[1:]
        ),
        "session": lambda: session(rank),
        "session, passes": lambda: session(rank, backward_passes_per_step=2),
    }
    found |= {name: outcome(call) for name, call in training.items()}
    every = hvd.allgather_object(found)
    if rank == 0:
        with open(sys.argv[1], "w") as file:
            json.dump({"ranks": every, "signatures": signatures()}, file)


if __name__ == "__main__":
    main()
