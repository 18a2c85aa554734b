"""Fixed programs: the names and their signatures, mismatches and bad arguments."""

import importlib
import inspect

import departures
import habits
import torch
from program import align
from torch import ones

import horovod.torch as hvd

MODULES = [
    *["torch", "torch.mpi_ops", "torch.functions", "torch.optimizer", "torch.compression"],
    *["torch.sync_batch_norm", "torch.elastic", "torch.elastic.state", "torch.elastic.sampler"],
    *["common.elastic", "common.exceptions", "common.process_sets", "data"],
]
# Horovod's autograd functions and helpers have no underscore, but are in none of its docs.
INTERNAL = """
    HorovodAllreduce HorovodGroupedAllreduce HorovodAllgather HorovodGroupedAllgather
    HorovodBroadcast HorovodAlltoall HorovodReducescatter HorovodGroupedReducescatter MPI
    HorovodVersionMismatchError get_version_mismatch_message check_installed_version run_fn
    check_extension gpu_available num_rank_is_power_2 handle_average_backwards_compatibility
    get_average_backwards_compatibility_fun
"""


def _signature(function):
    def show(x):
        if x is hvd.global_process_set:
            return "global_process_set"
        return "Compression.none" if x is hvd.Compression.none else repr(x)

    # Horovod's module passes all arguments on to these.
    if function.__name__ in ("init", "shutdown") and hasattr(hvd.mpi_ops, "_basics"):
        function = getattr(hvd.mpi_ops._basics, function.__name__)
    # The names of these two make no difference to a caller.
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [
        stars.get(x.kind) or f"{x.name}{'' if x.default is x.empty else '=' + show(x.default)}"
        for x in inspect.signature(function).parameters.values()
    ]


def _is_horovods(x):
    return "horovod" in (getattr(x, "__module__", None) or "")


def _public(name, module):
    for key, x in vars(module).items():
        is_own = name == "torch" or getattr(x, "__module__", None) == module.__name__
        is_offered = key in getattr(module, "__all__", ()) or name in ("data", "torch.mpi_ops")
        is_public = key[0] != "_" and key not in INTERNAL.split() and (is_own or is_offered)
        if is_public and callable(x) and _is_horovods(x):
            yield key, x


def signatures(p):
    """Ours may have more names, which the test passes over."""
    for name in MODULES:
        try:
            module = importlib.import_module(f"horovod.{name}")
        except ImportError:
            continue
        for key, x in _public(name, module):
            if not inspect.isclass(x):
                p.record(f"{name}.{key}", lambda x=x: _signature(x))
                continue
            for member, f in inspect.getmembers(x, inspect.isfunction):
                is_public = member[0] != "_" or member == "__init__"
                if is_public and (_is_horovods(f) or member == "forward"):
                    p.record(f"{name}.{key}.{member}", lambda f=f: _signature(f))


def basics(p):
    names = "rank size local_rank local_size cross_rank cross_size is_initialized"
    for name in names.split():
        p.record(name, getattr(hvd, name))
    p.record("is_homogeneous", hvd.mpi_ops.is_homogeneous)
    p.record("ops", lambda: [hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product])
    for each in [hvd.global_process_set, *p.sets]:
        p.record(f"{each.ranks}", lambda s=each: [str(s), s.size(), s.included()])
        p.record(f"the rank in {each.ranks}", each.rank)
    loose = hvd.ProcessSet([1, 0])
    p.record("a set that was never added", lambda: [str(loose), loose.size(), loose.included()])
    p.record("barrier", hvd.barrier)
    if p.sets[-1].included():
        p.record("barrier in a set", lambda: hvd.barrier(p.sets[-1]))
    align()
    handle = hvd.allreduce_async(ones(1))
    p.record("a handle", lambda: [isinstance(handle, int), hvd.synchronize(handle)])
    p.record("a handle that was used", lambda: hvd.synchronize(handle))
    p.record("init again", lambda: [hvd.init(), hvd.allreduce(ones(1), op=hvd.Sum)])


# Each is an expression, in which `r` is the rank and `n` the size.
MISMATCHES = """
hvd.allreduce(ones(2 + (r == 1)))
hvd.allreduce(ones(2, 3) if r else ones(3, 2))
hvd.allreduce(ones(2) if r else ones(2, 1))
hvd.allreduce(ones(2, dtype=torch.float32 if r else torch.int32))
hvd.allreduce(ones(2), prescale_factor=1.0 + r)
hvd.allreduce(ones(2), postscale_factor=1.0 + r)
hvd.allreduce(ones(2), op=hvd.Sum if r else hvd.Max)
hvd.allreduce_(ones(2 + r), name="in place")
hvd.synchronize(hvd.allreduce_async(ones(2 + r), name="async"))
hvd.allgather(ones(2, 2 + r))
hvd.allgather(ones(2, dtype=torch.float32 if r else torch.float64))
hvd.allgather(ones(2) if r else ones(2, 1))
hvd.broadcast(ones(2), r)
hvd.broadcast(ones(2 + r), 0)
hvd.broadcast(ones(2, dtype=torch.float32 if r else torch.int32), 0)
hvd.alltoall(ones(n, 2 + r))
hvd.alltoall(ones(n, dtype=torch.float32 if r else torch.int32))
hvd.reducescatter(ones(n + r))
hvd.reducescatter(ones(n, dtype=torch.float32 if r else torch.int32))
"""

BAD_ARGUMENTS = """
hvd.allreduce(ones(2), average=True, op=hvd.Sum)
hvd.allreduce_async(ones(2), average=False, op=hvd.Sum)
hvd.grouped_allreduce([ones(2)], average=True, op=hvd.Average)
hvd.grouped_allreduce([])
hvd.allreduce(ones(2), op=99)
hvd.alltoall(ones(n + 1))
hvd.alltoall(ones(n), [1] * (n + 1))
hvd.alltoall(ones(n), [2] * n)
hvd.alltoall(ones(n), ones(n))
hvd.allreduce(ones(2), process_set=sets[0]) if r else None
hvd.broadcast(ones(2), 1, process_set=sets[0]) if r == 0 else None
hvd.broadcast(ones(2), n)
hvd.broadcast(ones(2), -1)
hvd.ProcessSet(["0"])
hvd.add_process_set([0])
hvd.add_process_set(range(n))
hvd.remove_process_set(hvd.global_process_set)
hvd.poll(123456789)
hvd.synchronize(123456789)
hvd.broadcast_parameters(3, 0)
hvd.DistributedOptimizer(sgd(model), named_parameters=model.parameters())
hvd.DistributedOptimizer(sgd(model), [("a", x) for x in model.parameters()])
hvd.DistributedOptimizer(sgd(model), [("weight", model.weight)])
hvd.DistributedOptimizer(sgd(model), backward_passes_per_step=0)
hvd.DistributedOptimizer(sgd(model), op=hvd.Sum, gradient_predivide_factor=2.0)
hvd.DistributedOptimizer(sgd(model), groups=-1)
hvd.DistributedOptimizer(sgd(model), groups=[[1]])
hvd.DistributedOptimizer(sgd(model), groups=[[model.bias], [model.bias]])
twice("a name in flight")
hvd.reducescatter(ones(n), op=hvd.Max)
hvd.reducescatter(tensor(1.0))
hvd.allreduce(ones(2), op=hvd.Adasum, process_set=sets[0]) if r == 0 else None
hvd.allreduce(ones(2), op=hvd.Adasum)
after_rank_0_has_joined(lambda: hvd.allgather(ones(1), name="joined"))
after_rank_0_has_joined(lambda: hvd.broadcast(ones(1), 1, name="joined"))
after_rank_0_has_joined(lambda: hvd.alltoall(ones(n), name="joined"))
"""

CORNERS = """
hvd.allreduce(tensor(r + 1.0))
hvd.allreduce(ones(0, 3))
hvd.allreduce(tensor([-7, 7, -1, 1]) * (r == 0))
hvd.allreduce(tensor([float("inf"), 1.0]) * (r + 1), prescale_factor=2)
hvd.allreduce(tensor([2.0 if r else -1.0]), op=hvd.Min, prescale_factor=-1.0)
hvd.allreduce_(ones(2).requires_grad_(), op=hvd.Sum)
hvd.synchronize(hvd.allreduce_async(ones(2).requires_grad_() * 2))
hvd.broadcast_(torch.nn.Parameter(ones(2) * r), 1)
hvd.broadcast(tensor(r), tensor(1))
hvd.allgather(ones(0, 2))
hvd.grouped_allreduce((ones(1), ones(2, 2) * r))
hvd.grouped_allreduce([ones(1) * r, ones(2).double() * r], op=hvd.Sum)
hvd.alltoall(torch.arange(n + 1.0), [1] * n)
hvd.alltoall(torch.arange(n + 0.0), (1,) * n)
hvd.alltoall(ones(0), [0] * n)
hvd.reducescatter(ones(1, 2) * r)
hvd.broadcast_parameters({}, 0)
hvd.broadcast_parameters([], 0)
after_rank_0_has_joined(lambda: hvd.grouped_allreduce([ones(1), ones(2)], name="joined"))
stepping("backward step", backward_passes_per_step=3)
stepping("step", momentum=0.5)
stepping("backward step backward step")
stepping("backward synchronize backward step", backward_passes_per_step=2)
stepping("backward synchronize zero_grad backward step")
stepping("backward step", num_groups=2)
stepping("backward step", op=hvd.Max)
[type(wrapped()).__name__, isinstance(wrapped(), torch.optim.SGD)]
"horovod" in str(type(wrapped()))
wrapped(backward_passes_per_step=2).backward_passes_per_step
[wrapped(op=hvd.Sum).op, wrapped().process_set.ranks, wrapped().gradient_predivide_factor]
with_a_closure()
with_a_frozen_bias(thaws=False)
with_a_compressor_of_its_own()
with_sparse_adam()
with_sparse_adam(sparse_as_dense=True)
state("s.sync()", x=r)
state("s.x = 5; weight += 1; s.restore()", x=r)
state("s.sync(); s.x += 1; weight += 1; s.commit(); s.x = 9; weight += 1; s.restore()", x=r)
dealt(23, 0)
dealt(23, 2, seed=5)
dealt(23, 1, shuffle=False)
dealt(4, 3)
"""


def _scope(p):
    return {
        "tensor": torch.tensor,
        **{"r": p.rank, "n": p.size, "sets": p.sets, "model": torch.nn.Linear(2, 1)},
        **vars(habits),
    }


def evaluate(p, expressions):
    scope = _scope(p)
    for expression in expressions:
        # Tells which one has ended the job.
        print(f"rank {p.rank}: {expression}", flush=True)
        p.record(expression, lambda expression=expression: eval(expression, scope))
        align()
        # Which also shows that the job has outlived the error.
        hvd.barrier()


def mismatches(p):
    evaluate(p, MISMATCHES.strip().splitlines())


def bad_arguments(p):
    evaluate(p, BAD_ARGUMENTS.strip().splitlines())


def with_no_job(p):
    """Before init, and after shutdown."""
    names = "is_initialized rank size local_rank local_size cross_rank cross_size barrier join"
    for name in names.split():
        p.record(name, getattr(hvd, name))
    p.record("allreduce", lambda: hvd.allreduce(ones(1)))
    p.record("broadcast_object", lambda: hvd.broadcast_object(1))
    p.record("DistributedOptimizer", habits.wrapped)
    p.record("add_process_set", lambda: hvd.add_process_set([0]))
    p.record("ElasticSampler", lambda: hvd.elastic.ElasticSampler(range(3)))
    p.record("shutdown", hvd.shutdown)


def corners(p):
    evaluate(p, CORNERS.strip().splitlines())


def on_purpose(p):
    left_out = departures.STUCK if hasattr(hvd.mpi_ops, "mpi_lib") else []
    entries = [entry for entry in departures.on(p.size) if entry not in left_out]
    evaluate(p, [entry.expression for entry in entries])
    for expression, answer, *_ in entries:
        right = {"raises": answer} if answer.endswith("Error") else eval(answer, _scope(p))
        p.record(f"the answer to {expression}", lambda right=right: right)


PROGRAMS = dict.fromkeys([signatures, basics, mismatches, bad_arguments, corners, on_purpose], 1)
