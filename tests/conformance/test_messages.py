"""send, recv and sendrecv."""

import itertools

import numpy as np
from harness import (
    DTYPES,
    GROUPS,
    MODES,
    Case,
    equal,
    host_only,
    host_sweep,
    invoke,
    on_ranks,
    raises,
    receives_out_of_order,
    runs_ahead_of_peers,
    same,
    sample,
)

import alcoll

# Smaller and larger than what a backend holds between two ranks.
SHAPES = [(5,), (300_001,)]


def receive(comm, src, expected, case, tag=0, mode="blocking"):
    out = np.zeros_like(expected)
    assert invoke(comm, mode, "recv", out, src, tag) is out, f"{case}: did not return out"
    same(out, expected, case)


@on_ranks(bulk=True)
def test_every_pair_of_ranks(comm):
    pairs = itertools.product(range(comm.size()), repeat=2)
    for turn, ((src, dst), shape) in enumerate(itertools.product(pairs, SHAPES)):
        mode = MODES[turn // 2 % 4]
        if comm.rank() == src:
            equal(invoke(comm, mode, "send", sample("int32", shape, turn), dst), None, "send")
        if comm.rank() == dst:
            receive(comm, src, sample("int32", shape, turn), f"{shape} from {src}", mode=mode)


@on_ranks(2)
def test_every_dtype_and_shape(comm):
    for dtype, shape in itertools.product([*DTYPES, "S3"], [(), (0,), (4, 0), (2, 3, 4)]):
        x = sample(dtype, shape)
        if comm.rank() == 0:
            alcoll.send(x, dst=1)
        else:
            receive(alcoll, 0, x, f"{dtype}{shape}")


@receives_out_of_order
@on_ranks(2)
def test_tags_are_received_in_any_order_and_each_in_its_own(comm):
    tags = [0, 1, 1 << 32, 2**63 - 1]
    for shape in SHAPES:
        if comm.rank() == 0:
            for turn, tag in itertools.product(range(3), tags):
                comm.send(sample("int32", shape, tag, turn), 1, tag)
        else:
            for tag, turn in itertools.product(tags[::-1], range(3)):
                receive(comm, 0, sample("int32", shape, tag, turn), f"{shape} {tag=} {turn=}", tag)


@on_ranks(2)
def test_small_messages_do_not_overtake_large_ones(comm):
    messages = [sample("int32", SHAPES[turn % 3 == 0], turn) for turn in range(9)]
    outs = [np.zeros_like(x) for x in messages]
    call, tensors = (comm.recv, outs) if comm.rank() else (comm.send, messages)
    handles = [call(x, 1 - comm.rank(), async_op=True) for x in tensors[:-1]]
    call(tensors[-1], 1 - comm.rank())
    for handle in reversed(handles):
        handle.wait()
    same(tensors, messages, "messages")


@on_ranks(2)
def test_x_may_be_changed_once_send_returns(comm):
    for shape in SHAPES:
        x = sample("int32", shape)
        if comm.rank() == 0:
            comm.send(x, 1)
            x[...] = 0
        comm.barrier()
        if comm.rank() == 1:
            receive(comm, 0, x, shape)


@on_ranks(1, 2)
def test_a_rank_sends_to_itself(comm):
    for shape in [*SHAPES, (2_000_000,)]:
        x, out = sample("int32", shape), np.zeros(shape, np.int32)
        handle = comm.recv(out, comm.rank(), async_op=True)
        comm.send(x, comm.rank())
        same(handle.wait(), x, f"{shape}, recv first")
        comm.send(x, comm.rank())
        receive(comm, comm.rank(), x, f"{shape}, send first")


@on_ranks(bulk=True)
def test_sendrecv_in_place(comm):
    rank, size = comm.rank(), comm.size()
    for shape, mode in itertools.product(SHAPES, MODES):
        x = sample("int32", shape, mode, rank)
        result = invoke(comm, mode, "sendrecv", x, (rank + 1) % size, x, (rank - 1) % size, tag=4)
        assert result is x, f"{shape}, {mode}: did not return out"
        same(x, sample("int32", shape, mode, (rank - 1) % size), f"{shape}, {mode}")


@on_ranks(2)
def test_sendrecv_pairs_with_send_and_recv_of_other_shapes(comm):
    question, answer = sample("int8", (3,)), sample("float64", (100_000, 2))
    if comm.rank() == 0:
        same(alcoll.sendrecv(question, 1, np.zeros_like(answer), 1, 9), answer, "answer")
    else:
        receive(comm, 0, question, "question", 9)
        comm.send(answer, 0, 9)


@on_ranks(2, bulk=True)
def test_both_ranks_send_first(comm):
    peer = 1 - comm.rank()
    for count in (1, 1 << 20, 63 << 20):
        comm.send(np.full(count, comm.rank() + 1, np.uint8), peer)
        receive(comm, peer, np.full(count, peer + 1, np.uint8), f"{count} bytes")


@receives_out_of_order
@on_ranks(2, bulk=True)
def test_more_than_is_taken_in_unasked(comm):
    x, peer = np.full((64 << 20) + 1, comm.rank() + 1, np.uint8), 1 - comm.rank()
    out = np.zeros_like(x)
    handles = [comm.send(x, peer, 1, async_op=True), comm.send(x[:3], peer, 2, async_op=True)]
    receive(comm, peer, np.full(3, peer + 1, np.uint8), "the message behind the large one", 2)
    comm.recv(out, peer, 1)
    equal((out.min(), out.max()), (peer + 1, peer + 1), "the large message")
    for handle in handles:
        handle.wait()


@receives_out_of_order
@host_sweep
@on_ranks(2, 3)
def test_thousands_of_sends_before_the_receives(comm):
    rank, size = comm.rank(), comm.size()
    for turn in range(5000):
        comm.send(np.full(1 + turn % 40, turn), (rank + 1) % size, turn % 3)
    comm.barrier()
    for tag in (2, 0, 1):
        for turn in range(tag, 5000, 3):
            out = comm.recv(np.zeros(1 + turn % 40, int), (rank - 1) % size, tag)
            equal(out.tolist(), [turn] * len(out), f"message {turn}")


@runs_ahead_of_peers
@on_ranks(*GROUPS)
def test_messages_are_independent_of_collectives(comm):
    case = Case("allreduce")
    if comm.rank() == 0:
        handle = case.start(comm, case.input(comm))
        for src in reversed(range(1, comm.size())):
            receive(comm, src, sample("int32", SHAPES[1], src), f"from {src}")
            comm.send(np.ones(1), src)
        case.verify(comm, handle.wait())
    else:
        comm.send(sample("int32", SHAPES[1], comm.rank()), 0)
        receive(comm, 0, np.ones(1), "the reply")
        case.check(comm)


@host_only("a device call's mismatch ends its communicator: see tests/device")
@on_ranks(1, 2, bulk=True)
def test_a_message_that_does_not_fit_is_discarded(comm):
    dst = comm.size() - 1
    for rows, mode, early in itertools.product([4, 100_000], MODES[:2], [False, True]):
        x = sample("int32", (rows, 2))
        outs = [
            np.zeros(shape, np.int32) for shape in [(rows - 1, 2), (rows + 1, 2), (2, rows), (0, 2)]
        ]
        for out in [*outs, np.zeros((rows, 2), np.float32)]:
            case = f"int32[{rows}, 2] into {out.dtype}{out.shape}, {mode}, {early=}"
            if comm.rank() == 0:
                comm.send(x, dst)
                comm.send(x + 1, dst)
            if early:
                comm.barrier()
            if comm.rank() == dst:
                sides = f"int32[{rows}, 2]", f"{out.dtype}{list(out.shape)}"
                with raises(alcoll.MismatchError, case, *sides):
                    invoke(comm, mode, "recv", out, 0)
                assert not out.any(), f"{case}: out was written"
                receive(comm, 0, x + 1, f"the message after {case}")


@host_only("a device call's mismatch ends its communicator: see tests/device")
@on_ranks(2)
def test_a_refused_send_or_recv_takes_its_turn(comm):
    if comm.rank() == 0:
        with raises(TypeError, "send of text"):
            comm.send("text", 1, 5)
        for value in (1.0, 2.0, 3.0):
            comm.send(np.full(1, value), 1, 5)
    else:
        with raises(alcoll.MismatchError, "the recv of a refused send"):
            comm.recv(np.zeros(1), 0, 5)
        receive(comm, 0, np.full(1, 1.0), "after a refused send", 5)
        with raises(TypeError, "recv into text"):
            comm.recv("text", 0, 5)
        receive(comm, 0, np.full(1, 3.0), "after a refused recv", 5)


@on_ranks(2)
def test_bad_peers_and_tags(comm):
    x, peer = np.ones(1), 1 - comm.rank()
    bad = [(2, 0), (-1, 0), (peer, -1), (peer, 2**63), (None, 0), (1.0, 0), (peer, "tag")]
    # They take no turn, so one rank alone may make them.
    for name, arguments in itertools.product(["send", "recv"], bad if comm.rank() else []):
        error = ValueError if all(type(each) is int for each in arguments) else TypeError
        with raises(error, f"{name}{arguments}"):
            getattr(comm, name)(x, *arguments)
    same(comm.sendrecv(x, peer, np.zeros(1), peer), x, "afterwards")
    Case("allreduce").check(comm)
