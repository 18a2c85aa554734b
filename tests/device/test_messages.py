"""send and recv on device tensors."""

import time

import numpy as np
from device.rig import ROUTES, holds, ones, stream_of, unproxied
from doubles.cuda import control
from harness import equal, on_ranks, raises

import alcoll


def send_in_vain(comm, x, *tags):
    with raises((alcoll.MismatchError, alcoll.PeerError), "the sender", "rank 1"):
        for tag in tags:
            comm.send(x, 1, tag)
        comm.barrier()


@on_ranks(2, backends=ROUTES)
def test_messages_are_in_stream_order(proxy):
    comm, wrap = unproxied(proxy)
    peer = 1 - comm.rank()
    x, out = wrap(np.zeros(100_003, np.int32)), wrap(np.zeros(100_003, np.int32))
    # The first message of a pair waits for the peer's host, to choose the route.
    comm.sendrecv(x, peer, out, peer)
    received = []
    with stream_of(x).held():
        for turn in range(1, 7):
            comm.send(x.set(turn), peer, tag=turn % 2)
            x.set(-1)
            received.append(comm.recv(out, peer, tag=turn % 2).copy())
    for turn, tensor in enumerate(received, 1):
        holds(tensor, turn, f"message {turn}")


@on_ranks(2, backends=["nccl"])
def test_nccl_reports_a_receive_out_of_order(proxy):
    world, _ = unproxied(proxy)
    x = ones(proxy.producer.device)
    with world.dup() as comm:
        if comm.rank() == 0:
            send_in_vain(comm, x, 7, 8)
        else:
            with raises(alcoll.MismatchError, "tag 8 first", "tag", "order"):
                comm.recv(x, 0, tag=8, async_op=True).wait(60)
        world.barrier()
    stream_of(x).synchronize()


@on_ranks(2, backends=ROUTES)
def test_a_message_that_does_not_fit_is_reported(proxy):
    world, wrap = unproxied(proxy)
    for out in [np.zeros(4, np.float32), np.zeros(6, np.float32), np.zeros(5, np.int32)]:
        x = ones(proxy.producer.device)
        with world.dup() as comm:
            if comm.rank() == 0:
                send_in_vain(comm, x, 0)
            else:
                sides = "float32[5]", f"{out.dtype}[{out.size}]"
                with raises(alcoll.MismatchError, sides, *sides):
                    comm.recv(wrap(out), 0, async_op=True).wait(60)
            world.barrier()
        stream_of(x).synchronize()


@on_ranks(2, backends=ROUTES)
def test_a_message_that_cannot_be_received_ends_the_communicator(proxy):
    world, _ = unproxied(proxy)
    x = ones(proxy.producer.device)
    frozen, host = x.view(x.dtype, x.shape, read_only=True), np.ones(5, np.float32)
    for out, error in [(frozen, (TypeError, ValueError)), (host, alcoll.MismatchError)]:
        with world.dup() as comm:
            if comm.rank() == 0:
                send_in_vain(comm, x, 0)
            else:
                with raises(error, repr(out)):
                    comm.recv(out, 0)
                with raises(alcoll.MismatchError, f"after {out!r}", "ends the communicator"):
                    comm.recv(x, 0, async_op=True).wait(60)
            world.barrier()
        stream_of(x).synchronize()


@on_ranks(2, backends=["nccl"])
def test_a_collective_does_not_overtake_a_send_that_was_left_to_a_helper(proxy):
    world, _ = unproxied(proxy)
    x = ones(proxy.producer.device)
    with world.dup() as comm:
        comm.allreduce_(x)
        for turn in range(20):
            before = control.nccl_launches()
            if comm.rank() == turn % 2:
                comm.send(x, 1 - comm.rank())
            else:
                time.sleep(0.005)
                comm.recv(x, 1 - comm.rank())
            comm.broadcast_(x)
            equal(control.nccl_launches() - before, 2, f"launches in turn {turn}")
        holds(x, 2, "the message")
