"""Horovod's collectives: eagerly, in a tf.function, compiled and in a session."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from harness import equal, raises, same
from training.tensorflow.horovod_rig import hvd, modes, start
from training.tensorflow.rig import (
    MARKS,
    SIZE,
    close,
    compiled,
    derivative,
    graph,
    has_xla,
    on_three_ranks,
    tf,
    total,
    values,
)

pytestmark = MARKS
RANKS = range(SIZE)


@on_three_ranks
def test_values(comm):
    start()
    rank, every = comm.rank(), np.stack([values(each, 6, 2) for each in RANKS])
    ints = every.astype(np.int32)

    def calls(x):
        n = tf.cast(x, tf.int32)
        return [
            hvd.allreduce(x),
            hvd.allreduce(x, op=hvd.Sum, prescale_factor=0.5, postscale_factor=3, name='a "b"/c'),
            [hvd.allreduce(x, op=op) for op in (hvd.Min, hvd.Max, hvd.Product)],
            hvd.allreduce(x * 5000, compression=hvd.Compression.fp16) / 5000,
            hvd.allreduce(n),
            hvd.allreduce(n, prescale_factor=1.5, postscale_factor=2.5),
            hvd.grouped_allreduce([x, n[0, 0]], op=hvd.Sum),
            tf.cast(hvd.allreduce(tf.cast(x, tf.bfloat16), op=hvd.Sum), tf.float32),
            hvd.broadcast(x > 0, 2),
            hvd.grouped_allgather([x, n[0]]),
            hvd.alltoall(x),
            hvd.reducescatter(x[:4]),
            hvd.grouped_reducescatter([x], op=hvd.Sum, postscale_factor=2),
            [hvd.rank_op(), hvd.size_op(), hvd.local_rank_op(), hvd.local_size_op()],
        ]

    own = slice(2 * rank, 2 * rank + 2)
    expected = [
        every.mean(0),
        1.5 * every.sum(0),
        [every.min(0), every.max(0), every.prod(0)],
        every.mean(0),
        np.trunc(ints.sum(0) / SIZE),
        np.trunc(np.trunc(ints * 1.5).sum(0) * 2.5 / SIZE),
        [every.sum(0), ints.sum(0)[0, 0]],
        every.sum(0),
        every[2] > 0,
        [np.concatenate(every), np.concatenate(ints[:, 0])],
        np.concatenate(every[:, own]),
        np.array_split(every.mean(0)[:4], SIZE)[rank],
        [2 * every.sum(0)[own]],
        [rank, SIZE, rank, SIZE],
    ]
    for name, mode in modes().items():
        found = mode(calls)(every[rank])
        for at, pair in enumerate(zip(found, expected, strict=True)):
            close(*pair, (name, at), 5e-3 if at == 3 else 1e-5)
        equal([found[3].dtype, found[4].dtype, found[5].dtype], ["float32", "int32", "int32"], name)


@on_three_ranks
def test_rows_that_differ_by_rank(comm):
    start()
    rank = comm.rank()

    def calls(x, splits):
        slices = tf.IndexedSlices(x[: rank + 1], tf.range(rank + 1), tf.constant([5, 2]))
        mean, dense = hvd.grouped_allreduce([slices, x])
        return hvd.allgather(x[:rank]), hvd.alltoall(x, splits), tf.convert_to_tensor(mean), dense

    # Rank r sends r rows to each, and keeps the rest.
    sent = [values(each, 7, 2)[each * rank : each * (rank + 1)] for each in RANKS]
    sparse = sum(np.pad(values(each, 7, 2)[: each + 1], [(0, 4 - each), (0, 0)]) for each in RANKS)
    expected = (
        np.concatenate([values(each, 7, 2)[:each] for each in RANKS]),
        (np.concatenate(sent), np.arange(SIZE)),
        sparse / SIZE,
        total(7, 2) / SIZE,
    )
    for name, mode in modes(compiled=False).items():
        close(mode(calls)(values(rank, 7, 2), np.full(SIZE, rank, np.int32)), expected, name)


@on_three_ranks
def test_gradients(comm):
    start()
    rank = comm.rank()
    every = np.stack([values(each, 6) + 20 * each + 10 for each in RANKS])
    weights = np.stack([values(each, 18, seed=1) for each in RANKS])
    mean, own = weights.mean(0), slice(2 * rank, 2 * rank + 2)
    cases = [
        (lambda x: hvd.allreduce(x, prescale_factor=2), 2 * mean[:6]),
        (lambda x: hvd.grouped_allreduce([x, x], op=hvd.Sum)[1], SIZE * mean[:6]),
        (lambda x: hvd.allreduce(x, op=hvd.Max), SIZE * mean[:6] * (rank == 2)),
        (lambda x: hvd.broadcast(x, 1, name="b"), mean[:6] * (rank == 1)),
        (hvd.allgather, mean[6 * rank : 6 * rank + 6]),
        (hvd.reducescatter, weights[:, :2].ravel()),
        (lambda x: hvd.reducescatter(x, op=hvd.Sum), SIZE * weights[:, :2].ravel()),
        (hvd.alltoall, weights[:, own].ravel()),
    ]

    def gradient(call, x):
        def loss(x):
            y = call(x)
            return tf.reduce_sum(y * tf.constant(weights[rank])[: tf.size(y)])

        return derivative(loss)(x)

    for name, mode in modes().items():
        found = mode(lambda x: [gradient(call, x) for call, _ in cases])(every[rank])
        for at, (_, expected) in enumerate(cases):
            close(found[at], expected, (name, at))
    uneven = [
        (lambda x: hvd.allgather(x[: rank + 1]), mean[[0, 1, 3][rank] :][: rank + 1]),
        (lambda x: hvd.alltoall(x, [1, 1, 1])[0], weights[:, rank]),
    ]
    for name, mode in modes(compiled=False).items():
        found = mode(lambda x: [gradient(call, x) for call, _ in uneven])(every[rank])
        for at, (_, expected) in enumerate(uneven):
            close(found[at], np.pad(expected, (0, 6 - len(expected))), (name, at))


@on_three_ranks
def test_a_tape_around_a_function_and_a_second_derivative(comm):
    start()
    x = tf.constant(comm.rank() + 1.0)
    function = graph(lambda x: hvd.allreduce(x**3) + 10 * hvd.allreduce(x))
    close(derivative(function)(x), 3 * x**2 + 10, "first")
    close(
        derivative(derivative(lambda x: hvd.allreduce(x**3) * x))(x), second(comm.rank()), "second"
    )


def second(rank):
    """For mean(x^3) x, the ranks' first derivatives add up to 3 sum(x^2) mean(x) + sum(x^3)."""
    x = np.arange(1.0, SIZE + 1)
    return 6 * x[rank] * x.mean() + (x**2).sum() * 3 / SIZE + 3 * x[rank] ** 2


@on_three_ranks
def test_losses_that_depend_on_different_calls(comm):
    start()

    def loss(x):
        return [hvd.allreduce(x), hvd.allreduce(2 * x)][comm.rank() > 0]

    with raises(tf.errors.FailedPreconditionError, "backward", "MismatchError"):
        derivative(loss)(tf.constant(1.0))


@on_three_ranks
def test_a_process_set(comm):
    pair, rank = start(), comm.rank()
    number = pair.process_set_id

    def calls(x):
        def inside():
            return hvd.allreduce(x, process_set=pair) + derivative(
                lambda x: hvd.broadcast(x, 2, process_set=pair) * rank
            )(x)

        return tf.cond(hvd.process_set_included_op(number) > 0, inside, lambda: -x)

    for name, mode in modes(compiled=False).items():
        close(mode(calls)(np.float32(rank + 1)), [-1, 2.5, 4][rank], name)
    close([hvd.size_op(number), hvd.process_set_included_op(9)], [2, -3], "ops")
    if rank:
        equal(hvd.allgather_object(rank, process_set=pair), [1, 2], "objects")
        equal(hvd.broadcast_object(rank, 2, process_set=pair), 2, "object")
    for name, mode in modes().items():
        with raises(tf.errors.InvalidArgumentError, name, "root rank" if rank else "not a member"):
            mode(lambda x: hvd.broadcast(x, 0, process_set=pair))(1.0)


@on_three_ranks
def test_errors_have_horovods_types_and_leave_the_job_usable(comm):
    start()
    rank, errors = comm.rank(), tf.errors
    cases = [
        (
            lambda x: hvd.allreduce(x[: rank + 1], name="n"),
            errors.FailedPreconditionError,
            "Mismatch",
        ),
        (lambda x: hvd.broadcast(x, rank, name="n"), errors.FailedPreconditionError, "Mismatch"),
        (
            lambda x: hvd.allreduce(x, prescale_factor=rank + 2, name="n"),
            errors.FailedPreconditionError,
            "prescale",
        ),
        (lambda x: hvd.allgather(x[0]), (errors.FailedPreconditionError, ValueError), "one axis"),
        (lambda x: hvd.reducescatter(x[0]), errors.InvalidArgumentError, "one axis"),
        (hvd.alltoall, errors.InvalidArgumentError, "even multiple"),
        (lambda x: hvd.alltoall(x, [2, 2, 2]), errors.InvalidArgumentError, "at most"),
        (lambda x: hvd.allreduce(x > 0), errors.InvalidArgumentError, "not bool"),
        (lambda x: hvd.allreduce(x, True, op=hvd.Sum), ValueError, "supersedes"),
        (lambda x: hvd.allreduce(x, op=hvd.Adasum), NotImplementedError, "power of 2"),
        (
            lambda x: hvd.allreduce(tf.IndexedSlices(x, [0] * 4), op=hvd.Max),
            NotImplementedError,
            "dense",
        ),
    ]
    for name, mode in modes(compiled=False).items():
        for at, (call, kind, words) in enumerate(cases):
            with raises(kind, (name, at), words):
                mode(call)(values(rank, 4))
        close(mode(hvd.allreduce)(np.float32(rank)), 1, name)
    with raises(errors.InvalidArgumentError, "unknown rows", "even multiple"):
        graph(hvd.alltoall, tf.TensorSpec([None]))(tf.ones(4))


@on_three_ranks
def test_compiled_calls_with_different_names_do_not_pair(comm):
    start()
    if not has_xla():
        return
    with raises(tf.errors.OpError, "names", "MismatchError"):
        compiled(lambda x: hvd.allreduce(x, name=f"n{comm.rank()}"))(tf.ones(2))
    with raises(tf.errors.OpError, "splits", "jit_compile=False"):
        compiled(lambda x: hvd.alltoall(x, [1, 1, 1]))(tf.ones(3))
    traced = graph(hvd.allreduce)
    close(traced(tf.constant(3.0 * comm.rank())), 3, "traced")
    close(compiled(lambda x: traced(x))(tf.constant(3.0 * comm.rank())), 3, "compiled later")


@on_three_ranks
def test_names_pair_across_threads_and_between_eager_and_traced_ranks(comm):
    start()
    rank = comm.rank()
    order = np.random.default_rng(rank).permutation(8).tolist()
    with ThreadPoolExecutor(8) as threads:
        found = threads.map(lambda n: hvd.allreduce(tf.fill([2], n + rank), name=f"n{n}"), order)
        close(list(found), [np.full(2, n + 1) for n in order], "threads")
    call = graph(hvd.allreduce) if rank else hvd.allreduce
    close(call(tf.constant(3.0 * rank)), 3, "mixed")


@on_three_ranks
def test_objects_and_variables(comm):
    start()
    rank = comm.rank()
    equal(hvd.broadcast_object(lambda: rank, 1)(), 1, "function")
    equal(hvd.broadcast_object_fn(2)({"rank": rank}), {"rank": 2}, "fn")
    with tf.Graph().as_default():
        equal(hvd.allgather_object("x" * rank), ["", "x", "xx"], "in a graph, at once")
    for inplace, mode in ((False, graph), (True, lambda function: function)):
        variables = [tf.Variable(float(rank)), tf.Variable([rank, 7]), tf.Variable(rank == 1)]
        mode(lambda: hvd.broadcast_variables(variables, 1, inplace=inplace))()  # noqa: B023
        same([each.numpy().tolist() for each in variables], [1.0, [1, 7], True], inplace)
    close(hvd.broadcast_([tf.Variable(float(rank))], 2), [2], "broadcast_")
    with raises(RuntimeError, "global", "eager"):
        hvd.broadcast_global_variables(0)


@on_three_ranks
def test_join(comm):
    start()
    rank = comm.rank()
    for name, mode in modes(compiled=False).items():
        step = mode(lambda x: [hvd.allreduce(x, name="mean"), hvd.allreduce(x, op=hvd.Min)])
        found = [step(np.float32(6)) for _ in range(rank + 1)]
        close(found, [[6, 6], [4, 6], [2, 6]][: rank + 1], name)
        close(mode(lambda: hvd.join())(), 2, name)
    if rank:
        with raises(tf.errors.FailedPreconditionError, "allgather", "not supported with Join"):
            hvd.allgather([1])
        if has_xla():
            with raises(tf.errors.OpError, "compiled", "join()"):
                compiled(hvd.allreduce)(tf.ones(1))
    hvd.join()
