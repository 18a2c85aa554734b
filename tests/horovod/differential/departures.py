"""Every place where the layer differs from Horovod on purpose.

An entry has an expression and its right answer, in which `r` is the rank and `n` the size. The
layer must give that answer. Horovod must not, or the entry is out of date.
"""

from collections import namedtuple

Departure = namedtuple("Departure", "expression answer reason sizes", defaults=[(2, 3, 4)])

# Horovod returns, with a result that is wrong.
WRONG = [
    Departure(
        "hvd.allreduce(tensor([60000.0]).half())",
        "tensor([60000.0]).half()",
        "It adds in 16 bits before it divides, and gets infinity.",
    ),
    Departure(
        "hvd.allreduce(tensor([60000.0]), compression=hvd.Compression.fp16)",
        "tensor([60000.0])",
        "The same, for a compressed gradient.",
    ),
    Departure(
        "hvd.allreduce(tensor([2**31 - 1], dtype=torch.int32))",
        "tensor([2**31 - 1], dtype=torch.int32)",
        "The sum wraps around before the division.",
    ),
    Departure(
        "hvd.allreduce(tensor([2**53 + 1]))",
        "tensor([2**53 + 1])",
        "It divides integers as doubles.",
    ),
    Departure(
        'stepping("backward step backward step", start=r)',
        "HorovodInternalError",
        "Replicas that start with different weights stay apart for ever.",
    ),
    Departure(
        "gradient(lambda x: hvd.allreduce(x, op=hvd.Product), tensor([2.0]))",
        "tensor([n * 2.0 ** (n - 1)])",
        "It reduces the gradient with the op itself, which is right only for sums and averages.",
    ),
    Departure(
        "gradient(lambda x: hvd.allreduce(x, op=hvd.Max), tensor([r + 0.0]))",
        "tensor([n * (r == n - 1) + 0.0])",
        "The same.",
    ),
    Departure(
        'after_rank_0_has_joined(lambda: hvd.allreduce(ones(1), name="least", op=hvd.Min))',
        "ones(1) if r else None",
        "A rank that has joined gives zeros, whatever the op.",
    ),
    Departure(
        "weights_after_a_join()",
        "1",
        "A rank that has joined misses the last steps, and trains on with other weights.",
    ),
    Departure(
        'stepping("backward synchronize step", op=hvd.Sum)',
        "1 - n * (n + 1) / 8",
        "It sums the gradients a second time, with a warning about speed.",
    ),
    Departure(
        'stepping("backward step backward step", op=hvd.Sum)',
        "RuntimeError",
        "With no zero_grad(), it counts the last step's sum once for each rank.",
    ),
    Departure(
        "with_a_frozen_bias(thaws=True)",
        "1 - (n + 1) / 8",
        "It never reduces a parameter that was frozen when the optimizer was wrapped.",
    ),
    Departure("states_after_wrapping()", "2", "It drops the state of the optimizer that it wraps."),
    Departure(
        "weight_after_broadcasting_a_new_optimizer()",
        "1.0",
        "It takes a step to make the optimizer's state, so weight decay changes the weights.",
    ),
    Departure(
        'state("s.x.append(1); s.restore()", x=[])[0]',
        "[]",
        "A commit holds the list itself, and not a copy.",
    ),
    Departure(
        'state("s.x = 5; weight += 1; s.sync()", x=0)',
        "[5, 1.0]",
        "A sync gives the present weights with the attributes of the last commit.",
    ),
    Departure(
        'state("s.sync(); s.restore()", x=0)',
        "[0, 0.0]",
        "Until the first commit, a restore brings back each rank's own initial weights.",
    ),
]

# Horovod's result is as good.
HARMLESS = [
    Departure(
        "is_sparse_after_a_step(sparse_as_dense=True)",
        "False",
        "It makes the gradient sparse again, which only SparseAdam needs. That gets it here too.",
    ),
]

# Horovod raises for a limit of its own.
REFUSED = [
    *[
        Departure(
            f"hvd.allreduce(torch.full([2], r + 1).to(torch.{dtype}), op=hvd.Sum)",
            f"torch.full([2], n * (n + 1) // 2).to(torch.{dtype})",
            "It reduces no such dtype.",
        )
        for dtype in ("uint8", "int8", "int16", "bfloat16", "complex64")
    ],
    Departure(
        "hvd.allreduce(ones(2).half(), op=hvd.Adasum)",
        "ones(2).half()",
        "Its Adasum takes no float16 on the CPU.",
        sizes=(2, 4),
    ),
    Departure(
        "hvd.broadcast(tensor([r == 0]), 0)",
        "tensor([True])",
        "It moves no booleans.",
    ),
    Departure(
        "hvd.allreduce(torch.arange(6.0).reshape(2, 3).T)",
        "torch.arange(6.0).reshape(2, 3).T",
        "It needs contiguous memory.",
    ),
    Departure(
        "hvd.broadcast_parameters(model.named_parameters(), 0)",
        "None",
        "It takes a list, but not the generator that its own docs name.",
    ),
    Departure(
        "hvd.broadcast_optimizer_state(torch.optim.LBFGS(model.parameters()), 0)",
        "None",
        "It cannot send the state of LBFGS.",
    ),
    Departure(
        'stepping("backward zero_grad backward step")',
        "1 - (n + 1) / 8",
        "Its reduction still runs when backward() returns, so it forbids zero_grad() then.",
    ),
    Departure(
        'stepping("backward backward step")',
        "1 - (n + 1) / 4",
        "For the same reason it forbids a further pass.",
    ),
    Departure(
        'stepping("backward step", groups=1, process_set=sets[-1]) if r else None',
        "1 - (n + 2) / 8 if r else None",
        "With groups it broadcasts from rank 0, even if that is not in the process set.",
    ),
    Departure(
        "hvd.SyncBatchNorm(1, eps=1e-12)(tensor([[1.0], [-1.0]]) * n).detach()",
        "tensor([[1.0], [-1.0]])",
        "Its SyncBatchNorm needs a GPU.",
    ),
    Departure("hvd.allreduce([1.0])", "TypeError", "It checks no type, and misses an attribute."),
    Departure(
        "hvd.allreduce(ones(2), process_set=hvd.ProcessSet([0, 1]))",
        "ValueError",
        "For a set that was never added, it has only its binding's TypeError.",
    ),
    Departure(
        "gradient(lambda x: hvd.allreduce(x).sum(), ones(2))",
        "ones(2)",
        "The gradient of a sum is an expanded view, which is not contiguous.",
    ),
]

# Horovod waits for ever or ends the process, so these run only on the layer.
STUCK = [
    Departure("hvd.add_process_set([n])", "ValueError", "Its background thread aborts."),
    Departure("hvd.add_process_set([0, 0])", "ValueError", "The same."),
    Departure("hvd.alltoall(ones(n), [-1] + [1] * (n - 1))", "ValueError", "MPI aborts."),
    Departure(
        'hvd.allreduce(ones(2), name="x") if r else hvd.allgather(ones(2), name="x")',
        "HorovodInternalError",
        "Different collectives never pair.",
    ),
    Departure(
        'hvd.allreduce(ones(2), name=f"rank {r}")',
        "HorovodInternalError",
        "All ranks wait, for different names.",
    ),
    Departure(
        "[r or hvd.allreduce(ones(1), process_set=sets[0]), hvd.allreduce(ones(1))][1]",
        "ones(1)",
        "It numbers unnamed calls across all process sets, so the ranks' numbers drift apart.",
    ),
]


def on(size):
    return [entry for entry in WRONG + HARMLESS + REFUSED + STUCK if size in entry.sizes]
