"""The listener at MASTER_ADDR, and ranks that cannot get to it. All stays in the made-up hosts."""

import contextlib
import os
import random
import re
import signal
import socket
import time

import pytest
from cluster.spread import as_srun, by_hand
from faults.rank import blocked, entering, raises, read, until
from harness.namespaces import VACANT_ADDRESS
from launch.steps import idle, post, wait_for

import alcoll

pytestmark = pytest.mark.slow


def peak_memory(pid):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", read(f"/proc/{pid}/status"))[1])


def test_stray_connections_do_not_keep_the_job_from_starting(cluster):
    def connect():
        return socket.create_connection(("node0", int(os.environ["MASTER_PORT"])), timeout=2)

    def is_listening():
        with contextlib.suppress(ConnectionRefusedError), connect():
            return True

    def stray():
        until(is_listening)
        listener = read("entering-0")
        before = peak_memory(listener)
        held = [connect() for _ in range(200)]
        noise = random.Random(0).randbytes(4096)
        endless = [bytes([byte]) * (64 << 20) for byte in (0x00, 0x7F, 0xFF)]
        for data in (b"x", b"GET / HTTP/1.1\r\nHost: node0\r\n\r\n", noise, *endless):
            held.append(connect())
            with contextlib.suppress(OSError):
                held[-1].sendall(data)
        assert peak_memory(listener) - before < 16 << 20
        return held

    def main(rank):
        # The strays stay connected throughout.
        held = stray() if rank == 1 else []
        if rank == 2:
            wait_for("entering-1")
        entering(rank)
        began = time.monotonic()
        alcoll.barrier()
        assert rank == 0 or time.monotonic() - began < 10
        for connection in held:
            connection.close()

    cluster.run(by_hand, "011", main)


@pytest.mark.parametrize(
    ("variables", "other"),
    [(as_srun, {"SLURM_JOB_ID": "8"}), (by_hand, {"WORLD_SIZE": "3"})],
    ids=["another id", "another size"],
)
def test_a_rank_of_another_job_is_not_admitted(cluster, variables, other):
    def main(rank):
        if "IS_STRANGER" in os.environ:
            wait_for("entering-0")
            with raises(alcoll.Error, "node0", "job"):
                alcoll.init()
            return post("turned-away")
        if rank == 1:
            wait_for("turned-away")
        entering(rank)
        alcoll.barrier()

    job = cluster.job("01", main)
    job.start(0, variables)
    job.start(1, variables)
    job.start(1, variables, IS_STRANGER="1", **other)
    job.finish()


def test_an_address_out_of_reach_fails_quickly_and_is_named(cluster):
    def main(rank):
        began = time.monotonic()
        with raises(alcoll.Error, os.environ["MASTER_ADDR"]):
            alcoll.init()
        assert time.monotonic() - began < 20

    job = cluster.job("01", main)
    # Not a name, no such host, and no route. RFC 5737 sets the last aside too.
    for address in ("node0:29500", VACANT_ADDRESS, "198.51.100.1"):
        job.start(1, MASTER_ADDR=address)
    job.finish()


def test_a_rank_may_come_before_the_listener(cluster):
    def main(rank):
        if rank == 0:
            blocked(1)
            time.sleep(0.5)
        entering(rank)
        alcoll.barrier()

    cluster.run(by_hand, "01", main)


def test_a_timeout_at_start_up_names_the_missing_rank(cluster):
    def main(rank):
        post(f"up{rank}")
        wait_for("up0", "up1")
        with raises(alcoll.CollectiveTimeout, "rank 2", "start-up"):
            alcoll.init(timeout=1 + 30 * rank)

    job = cluster.job("012", main)
    job.start(0)
    job.start(1)
    job.finish()


@pytest.mark.parametrize("alone", [0, 1], ids=["listening", "connecting"])
def test_ctrl_c_at_start_up(cluster, alone):
    def main(rank):
        entering(rank)
        alcoll.init()
        idle()

    job = cluster.job("01", main)
    process = job.start(alone)
    job.posted(f"entering-{alone}")
    blocked(alone)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in job.finish({0: -signal.SIGINT}, timeout=5)[0]


def test_a_job_larger_than_the_limit_on_descriptors_is_refused_at_once(cluster):
    def main(rank):
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 256))
        with raises(alcoll.BackendError, "2000 ranks", "256 files"):
            alcoll.init(rank=0, size=2000, address="node0:7000")
        with raises(alcoll.CollectiveTimeout, "ranks 1-99", "node0:7000"):
            alcoll.init(rank=0, size=100, address="node0:7000", timeout=0.1)
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (200, 256)

    cluster.run(by_hand, "0", main)


def test_a_host_that_is_lost_at_start_up_is_named(cluster):
    def main(rank):
        with raises(alcoll.PeerError, f"rank {1 - rank} went away at start-up"):
            alcoll.init()

    job = cluster.job("011", main, {"ALCOLL_LINK_TIMEOUT": "3"})
    job.start(0)
    rank = job.start(1)
    # It opens its own listener once it has been admitted.
    until(lambda: " 0A " in read(f"/proc/{rank.pid}/net/tcp6"))
    time.sleep(0.3)
    cluster.network.cut(job.hosts[1])
    job.finish(timeout=20)
