"""Every way to wait for all other ranks, each as `call(comm, x)`."""

# Elements of float32. The large size outgrows a communicator's shared memory.
SIZES = {"small": 6, "large": 3 << 20}

ALLREDUCES = ["recursive_doubling", "ring", "bidirectional_ring", "rabenseifner"]
BROADCASTS = ["binomial_tree", "scatter_allgather"]


def method(name, **options):
    return lambda comm, x: getattr(comm, name)(x, **options)


TENSOR_CALLS = {
    "allreduce": method("allreduce"),
    "allreduce_": lambda comm, x: comm.allreduce_(x.copy()),
    "strided": lambda comm, x: comm.allreduce(x[::2]),
    "fused": lambda comm, x: comm.allreduce([x[:2], x[2:]])[1],
    "async": lambda comm, x: comm.allreduce(x, async_op=True).wait(),
    "broadcast_from_0": method("broadcast", root=0),
    "broadcast_from_1": method("broadcast", root=1),
    "reduce": method("reduce", root=0),
    "reduce_scatter": method("reduce_scatter"),
    "allgather": method("allgather"),
    "gather": method("gather", root=0),
    "scatter": method("scatter", root=1),
    "alltoall": method("alltoall"),
    **{name: method("allreduce", algorithm=name) for name in ALLREDUCES},
    **{name: method("broadcast", root=1, algorithm=name) for name in BROADCASTS},
}

CALLS = {
    **TENSOR_CALLS,
    "barrier": lambda comm, x: comm.barrier(),
    "broadcast_object": lambda comm, x: comm.broadcast_object(len(x)),
    "allgather_object": lambda comm, x: comm.allgather_object(len(x)),
    "dup": lambda comm, x: comm.dup().size(),
    "split": lambda comm, x: comm.split(0).size(),
}
