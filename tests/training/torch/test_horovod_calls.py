"""The collectives of `horovod.torch`."""

import math
import os
import time
import warnings

from harness import Framework, equal, on_ranks, raises
from harness.frameworks import torch
from training.torch.common import close, needs_torch, noise, on_three_ranks

import alcoll

pytestmark = needs_torch
hvd = Framework("horovod.torch")


def start(**options):
    hvd.shutdown()
    hvd.init(**options)
    return hvd.rank()


def tensor(*values, **options):
    return torch.tensor(values, **options)


def forms(name, x, /, *arguments, **options):
    """The result of each form that the collective has."""
    for grouped in ("", "grouped_"):
        for suffix in ("", "_", "_async", "_async_"):
            if not hasattr(hvd, full := grouped + name + suffix):
                continue
            given = x.clone()
            result = getattr(hvd, full)([given] if grouped else given, *arguments, **options)
            result = hvd.synchronize(result) if "async" in suffix else result
            (result,) = result if grouped else [result]
            equal(result is given, suffix.endswith("_"), f"whether {full} is in place")
            assert suffix.endswith("_") or torch.equal(given, x), f"{full} changed its input"
            yield full, result


def check(expected, name, x, /, *arguments, **options):
    for form, result in forms(name, x, *arguments, **options):
        close(result, expected, f"{form} {options}", 1e-6)


@on_three_ranks
def test_every_form(comm):
    rank = start()
    xs = [noise(4, 2, seed=each) for each in range(3)]
    x, stack = xs[rank], torch.stack(xs)
    check(stack.mean(0), "allreduce", x)
    check(stack.mean(0), "allreduce", x.t().contiguous().t(), name="a view")
    for op, reduce in [(hvd.Sum, torch.sum), (hvd.Min, torch.amin), (hvd.Max, torch.amax)]:
        check(reduce(stack, 0), "allreduce", x, op=op)
    scales = {"prescale_factor": 2, "postscale_factor": 0.25}
    check((2 * stack).prod(0) / 4, "allreduce", x, op=hvd.Product, **scales)
    check(stack.mean(0).tensor_split(3)[rank], "reducescatter", x)
    check(stack.sum(0).tensor_split(3)[rank] / 2, "reducescatter", x, op=hvd.Sum, **scales)
    check(xs[1], "broadcast", x, 1, "named")
    check(torch.cat([xs[each][:each] for each in range(3)]), "allgather", x[:rank])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        close(hvd.allreduce(x, False), stack.sum(0), "average=False")
    equal([(each.category, each.filename) for each in caught], [(DeprecationWarning, __file__)], "")
    half = hvd.allreduce(x, compression=hvd.Compression.fp16)
    close(half, stack.half().double().mean(0).half().double(), "compression")


@on_three_ranks
def test_means_are_truncated_and_do_not_overflow(comm):
    rank = start()
    check(tensor(1, -2), "allreduce", tensor(1, -3) + (rank > 0))
    check(tensor(5, -7), "allreduce", tensor(1, -3) + (rank > 0), postscale_factor=3)
    check(tensor(6), "allreduce", tensor(3), op=hvd.Sum, prescale_factor=0.7)
    for value, dtype in [(60_000, torch.float16), (120, torch.int8)]:
        x = tensor(value, dtype=dtype)
        check(x, "allreduce", x)
        check(x // 2, "allreduce", x, postscale_factor=0.5)


@on_three_ranks
def test_alltoall(comm):
    rank = start()
    close(hvd.alltoall(torch.arange(3) + 10 * rank), tensor(0, 10, 20) + rank, "even")
    splits, x = [rank] * 3, torch.full((7, 2), float(rank))
    expected = tensor(1.0, 2, 2)[:, None].expand(3, 2), tensor(0, 1, 2, dtype=torch.int32)
    close(hvd.alltoall(x, splits), expected, "a list")
    close(hvd.alltoall(x, tensor(*splits, dtype=torch.int32), "name"), expected, "a tensor")
    close(hvd.synchronize(hvd.alltoall_async(x, splits)), expected, "async")
    for bad in (None, [1, 1], [3, 3, 3], [-1, 1, 1], tensor(1.0, 1, 1)):
        with raises(ValueError, bad, "splits"):
            hvd.alltoall(x, bad)


@on_three_ranks
def test_gradients(comm):
    rank = start()

    def gradient(call, x):
        """Of a loss that weighs the results by this rank's number plus one."""
        x = x.double().requires_grad_()
        (call(x) * (rank + 1)).sum().backward()
        return x.grad.tolist()

    ones = torch.ones(3)
    close(gradient(hvd.allreduce, ones), [2.0] * 3, "mean")
    close(gradient(lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2), ones), [12.0] * 3, "")
    close(gradient(lambda x: hvd.broadcast(x, 1, "b"), ones), [2.0 * (rank == 1)] * 3, "broadcast")
    places = gradient(lambda x: hvd.allgather(x) * torch.arange(3), torch.ones(rank))
    close(places, [[], [0.0], [2.0, 4.0]][rank], "allgather")
    close(gradient(hvd.reducescatter, ones), [1.0, 2.0, 3.0], "reducescatter")
    close(gradient(lambda x: hvd.reducescatter(x, op=hvd.Sum), ones), [3.0, 6.0, 9.0], "its sum")
    close(gradient(lambda x: hvd.alltoall(x, [0, 1, 1])[0], ones), [2.0, 3.0, 0.0], "alltoall")
    close(gradient(lambda x: sum(hvd.grouped_allreduce([x, 2 * x])), ones), [6.0] * 3, "grouped")
    x = tensor(rank + 1.0)
    close(gradient(lambda x: hvd.allreduce(x, op=hvd.Max), x), [6.0 * (rank == 2)], "max")
    close(gradient(lambda x: hvd.allreduce(x, op=hvd.Product), x), [36 / (rank + 1)], "product")
    (first,) = torch.autograd.grad(hvd.allreduce(x.requires_grad_() ** 3), x, create_graph=True)
    close(torch.autograd.grad(first, x)[0].item(), 6.0 * (rank + 1), "a second derivative", 1e-6)


@on_three_ranks
def test_sparse_tensors_and_objects(comm):
    rank = start()
    x = torch.sparse_coo_tensor([[0, rank]], [3.0, 6.0], (3,), check_invariants=True)
    close(hvd.sparse_allreduce_async(x, "s", hvd.Average)().to_dense(), tensor(5.0, 2, 2), "mean")
    equal(hvd.broadcast_object((lambda: rank) if rank == 2 else None, 2)(), 2, "a function")
    equal(hvd.allgather_object({"r": "x" * rank}), [{"r": "x" * n} for n in range(3)], "objects")


@on_three_ranks
def test_handles(comm):
    rank = start()
    x = tensor(float(rank))
    if rank:
        alcoll.barrier()
    handle = hvd.allreduce_async_(x, name="late", prescale_factor=2)
    if rank == 0:
        assert not hvd.poll(handle), "done before the others have begun"
        with raises(ValueError, "a name in use", "same name"):
            hvd.allreduce_async(x, name="late")
        alcoll.barrier()
    while not hvd.poll(handle):
        pass
    equal(x.item(), 2, "the result after poll")
    assert hvd.synchronize(handle) is x and hvd.synchronize(handle) is None, "the handle's results"
    with raises(ValueError, "a used handle"):
        hvd.poll(handle)
    with torch.inference_mode():
        pair = [tensor(float(rank)), tensor(1.0)]
        handles = [hvd.allreduce_async_(pair[0], name="a"), hvd.allreduce_async(pair[1], name="b")]
    time.sleep(0.05)
    equal([hvd.synchronize(each).item() for each in handles], [1, 1], "inference mode")
    handle = hvd.allreduce_async(x)
    with torch.inference_mode():
        assert not hvd.synchronize(handle).is_inference(), "a waiter's mode marked a result"


@on_three_ranks
def test_mismatches_raise_and_the_job_goes_on(comm):
    rank = start()
    x, odd = torch.ones(3), rank == 1
    for call, fragment in [
        (lambda: hvd.allreduce(torch.ones(2 + odd)), "rank 1: allreduce(float32[3], op=avg)"),
        (lambda: hvd.allreduce(x.double() if odd else x, name="n"), "allreduce 'n'"),
        (lambda: hvd.allreduce(x, op=hvd.Sum if odd else hvd.Average), "op=sum"),
        (lambda: hvd.allreduce(x, prescale_factor=1 + odd), "prescale_factor=2.0"),
        (lambda: hvd.broadcast(x, int(odd)), "root=1"),
        (lambda: hvd.allgather(x) if odd else hvd.allreduce(x), "allgather(float32[any])"),
        (lambda: hvd.broadcast_parameters({f"w{odd}": x}, 0), "names"),
    ]:
        with raises(hvd.HorovodInternalError, fragment, "Mismatched", fragment):
            call()
        close(hvd.allreduce(x), x, f"after {fragment}")
    for kind, call in [
        (ValueError, lambda: hvd.allreduce(x, True, op=hvd.Sum)),
        (ValueError, lambda: hvd.broadcast(x, 3)),
        (ValueError, lambda: hvd.reducescatter(x[0])),
        (ValueError, lambda: hvd.grouped_allreduce([])),
        (ValueError, lambda: hvd.allreduce(x.to_sparse())),
        (TypeError, lambda: hvd.allreduce(x.numpy())),
        (hvd.HorovodInternalError, lambda: hvd.allreduce(x, op=17)),
        (hvd.HorovodInternalError, lambda: hvd.reducescatter(x, op=hvd.Max)),
        (NotImplementedError, lambda: hvd.allreduce(x, op=hvd.Adasum)),
    ]:
        with raises(kind, f"line {call.__code__.co_firstlineno}"):
            call()
    close(hvd.allreduce(x), x, "at the end")


@on_three_ranks
def test_join(comm):
    rank = start()
    x = tensor(rank + 2.0, -rank - 2.0)
    if rank:
        check(tensor(7 / 3, -7 / 3), "allreduce", x)
        check(tensor(3.0, -4), "allreduce", x, op=hvd.Min, name="least")
        check(tensor(4, -3), "allreduce", x.long(), op=hvd.Max)
        check(tensor(12.0, 12), "allreduce", x, op=hvd.Product)
        hvd.barrier()
        for call in (hvd.allgather, hvd.reducescatter, lambda x: hvd.broadcast(x, 1)):
            with raises(hvd.HorovodInternalError, "after a join", "is not supported with Join"):
                call(x)
    if rank == 1:
        close(hvd.allreduce(x, op=hvd.Sum), x, "the last rank's own")
    equal(hvd.join(), 1, "the last rank")
    close(hvd.allreduce(x), tensor(3.0, -3), "an unnamed call afterwards")


@on_three_ranks
def test_process_sets(comm):
    pair, single = hvd.ProcessSet([2, 0]), hvd.ProcessSet([1])
    equal((pair.size(), pair.rank(), pair.process_set_id), (None,) * 3, "before init")
    rank = start(process_sets=[pair, single])
    x = tensor(float(rank))
    equal((pair.ranks, pair.size(), pair.included()), ([0, 2], 2, rank != 1), "the pair")
    equal(hvd.global_process_set.ranks, [0, 1, 2], "the global set")
    ours, other = (single, pair) if rank == 1 else (pair, single)
    equal(ours.rank(), rank // 2, "the rank in the set")
    check(tensor(1.0), "allreduce", x, process_set=ours)
    check(tensor(float(ours.ranks[-1])), "broadcast", x, ours.ranks[-1], process_set=ours)
    equal(hvd.broadcast_object(rank, ours.ranks[-1], process_set=ours), ours.ranks[-1], "object")
    for call in (other.rank, lambda: hvd.barrier(other), lambda: hvd.add_process_set([0, 1])):
        with raises(ValueError, "not allowed"):
            call()

    start(process_sets="dynamic")
    equal(pair.process_set_id, None, "a set of the last init")
    first, second = hvd.add_process_set([0, 1]), hvd.add_process_set(hvd.ProcessSet([1, 2]))
    for ranks in ([1, 0], [0, 1, 2], [3], [], [0, 0], [rank]):
        with raises(ValueError, ranks):
            hvd.add_process_set(ranks)
    # Rank 1 starts the two in the other order than it waits for them.
    handles = [hvd.allreduce_async(x, process_set=s) for s in (second, first) if s.included()]
    results = [hvd.synchronize(handle).item() for handle in reversed(handles)]
    equal(results, [[0.5], [0.5, 1.5], [1.5]][rank], "sets that overlap")
    removals = [hvd.remove_process_set(s) for s in (first, first, hvd.global_process_set)]
    equal(removals, [True, False, False], "removals")
    with raises(ValueError, "a removed set", "has not been registered"):
        hvd.allreduce(x, process_set=first)
    equal(hvd.add_process_set([0, 2]).process_set_id, 1, "the free id")
    del os.environ["HOROVOD_DYNAMIC_PROCESS_SETS"]


def adasum(vectors):
    if len(vectors) == 1:
        return vectors[0]
    a, b = adasum(vectors[: len(vectors) // 2]), adasum(vectors[len(vectors) // 2 :])
    product = (a * b).sum()
    return sum(x * (1 - product / 2 / x.square().sum()) for x in (a, b) if x.any()) + 0 * a


@on_three_ranks
def test_some_ranks_as_the_job(comm):
    hvd.shutdown()
    equal(hvd.is_initialized(), False, "after shutdown")
    for query in (hvd.rank, hvd.size, hvd.local_rank, hvd.cross_size):
        with raises(ValueError, query.__name__, "has not been initialized"):
            query()
    ranks = [1] if alcoll.rank() == 1 else [2, 0]
    hvd.init(ranks)
    place = ranks.index(alcoll.rank()), len(ranks)
    equal((hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()), place * 2, "the place")
    equal((hvd.cross_rank(), hvd.cross_size(), hvd.is_homogeneous()), (0, 1, True), "the host")
    equal((hvd.mpi_enabled(), hvd.gloo_enabled()), (False, True), "the controller")
    equal(hvd.allgather(tensor(alcoll.rank())).tolist(), ranks, "the order")
    hvd.shutdown()
    with raises(ValueError, "lists that differ", "same list"):
        hvd.init([0, 1] if alcoll.rank() else [0, 2])
    equal(hvd.is_initialized(), False, "after a failure")


@on_ranks(4, backends=["shm"], scope="function")
def test_adasum(comm):
    rank = start()
    for shape in [(5, 3), (2,), (), (0,)]:
        xs = [noise(*shape, seed=each) + 1 for each in range(4)]
        check(adasum(xs), "allreduce", xs[rank], op=hvd.Adasum)
    x = noise(6, seed=0)
    pair = hvd.grouped_allreduce([x, torch.eye(4)[rank]], op=hvd.Adasum)
    close(pair, [x, torch.ones(4)], "parallel and orthogonal vectors in one call")
    large = torch.full((100,), 30_000.0, dtype=torch.float16)
    close(hvd.allreduce(large, op=hvd.Adasum), large, "16 bits")
    assert hvd.allreduce(x * (math.nan if rank else 1), op=hvd.Adasum).isnan().all(), "NaN"
    if rank < 3:
        xs = [noise(7, seed=each) * (each < 3) for each in range(4)]
        close(hvd.allreduce(xs[rank], op=hvd.Adasum), adasum(xs), "with a joined rank")
    hvd.join()
