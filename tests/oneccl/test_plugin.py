"""What the plugin promises where oneCCL alone would deadlock, or mix up messages."""

import itertools
import os
import time

import numpy as np
import pytest
from faults.rank import raises, side_by_side, until
from harness import abi
from harness.installed import PACKAGE, need_plugins
from harness.toolchains import on_sycl
from launch.steps import post, wait_for
from oneccl.driver import VendorComm, plugin, wait

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]

PLUGIN = {"PLUGIN": str(PACKAGE / "plugins/libalcoll_oneccl.so")}


def noise(size, *seed):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def test_collectives_run_in_order_and_exchanges_have_any_layout(ranks):
    def main(rank):
        world = VendorComm("world", range(3)).ready()
        sums = [np.full(50_000, number) for number in range(10)]
        wait(*[world.begin(abi.ALLREDUCE, x, x) for x in sums])
        assert all((x == 3 * number).all() for number, x in enumerate(sums))
        with raises(AssertionError, "a message needs a stream"):
            world.begin(abi.SEND, sums[0], None, (rank + 1) % 3)

        for seed in range(30):
            table = np.random.default_rng(seed).choice([0, 0, 1, 100_000], (3, 3)) * (seed > 0)
            sent = [noise(table[rank, peer], rank, peer) for peer in range(3)]
            arrived = [np.empty(table[peer, rank], np.uint8) for peer in range(3)]
            if seed % 2:
                sent = np.split(np.concatenate(sent), table[rank].cumsum()[:-1])
                arrived = np.split(np.concatenate(arrived), table[:, rank].cumsum()[:-1])
            wait(world.exchange(sent, arrived))
            for peer in range(3):
                assert np.array_equal(arrived[peer], noise(table[peer, rank], peer, rank)), table

    ranks.run(3, main, PLUGIN, timeout=60)


def test_vendor_comms_that_overlap_join_at_once_and_are_freed_in_any_order(ranks):
    def main(rank):
        plugin()
        # These two have started oneCCL's transport when they meet the third.
        if rank < 2:
            VendorComm("early", [0, 1]).ready().check().free()
        pairs = [pair for pair in itertools.permutations(range(3), 2) if rank in pair]
        comms = {}

        def join(pair):
            comms[pair] = VendorComm(f"pair{pair}", pair).ready().check()

        side_by_side(join, pairs)
        # Each rank starts with those whose store it serves.
        for pair in sorted(pairs, key=lambda pair: pair.index(rank)):
            comms[pair].free()
        VendorComm("world", [2, 1, 0]).ready().check()

    ranks.run(3, main, PLUGIN, timeout=60)


def test_what_a_vendor_comm_leaves_undone_does_not_reach_later_ones(ranks):
    def main(rank):
        world = VendorComm("world", range(2)).ready()
        short_of_one = VendorComm("short", range(3))
        world.check()
        assert plugin().comm_state(short_of_one.handle) == abi.PENDING
        short_of_one.free(abort=True)

        given_up, x = VendorComm("given-up", range(2)).ready(), np.zeros(4, np.uint8)
        if rank == 1:
            request = given_up.begin(abi.BROADCAST, None, x)
            time.sleep(0.1)
            assert request.test() == abi.PENDING
        given_up.free(abort=rank == 1)
        post(f"freed{rank}")
        wait_for("freed0", "freed1")
        later, y = VendorComm("later", range(2)).ready(), np.full(4, 1 - rank, np.uint8)
        wait(later.begin(abi.BROADCAST, y, y))
        assert y.all() and not x.any()

    ranks.run(2, main, PLUGIN, timeout=60)


def test_a_device_message_that_nobody_received_does_not_reach_a_later_vendor_comm(ranks):
    def main(rank):
        import dpctl

        queue = dpctl.SyclQueue("cpu", property="in_order")
        world = VendorComm("world", range(2)).ready()
        for number in range(3):
            comm = VendorComm(f"comm{number}", range(2), abi.Stream(queue.addressof_ref(), 0))
            x = np.full(4 + number, 9 if rank else number, np.uint8)
            comm.ready()
            for _ in range(5 if rank == 0 else min(number, 1)):
                comm.pass_message(abi.RECEIVE if rank else abi.SEND, x, 1 - rank)
                assert (x == number).all(), x
            world.check()
            threads = len(os.listdir("/proc/self/task"))
            comm.free()
            # Only then does the next one get its tags.
            until(lambda threads=threads: len(os.listdir("/proc/self/task")) < threads)

    need_plugins("sycl")
    ranks.run(2, main, PLUGIN | on_sycl(), timeout=60)
