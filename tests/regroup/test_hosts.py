"""Ranks and links are lost in a job on several hosts."""

import contextlib
import os
import platform
import socket

import pytest
from cluster.spread import by_hand
from faults.job import KILLED
from faults.rank import raises
from launch.steps import post, wait_for
from regroup.firewall import reject_all_for
from regroup.rank import check_members, lose

import alcoll

pytestmark = pytest.mark.slow
QUICK = {"ALCOLL_LINK_TIMEOUT": "3"}


@pytest.mark.parametrize(
    ("layout", "victims"),
    [("00112", [0, 2]), ("0011", [0, 1]), ("0102", [1, 3])],
    ids=["the leaders of two hosts", "the first host", "all other hosts"],
)
def test_the_local_forms_describe_the_survivors(cluster, layout, victims):
    def main(rank):
        lose(rank, victims)
        assert alcoll.regroup().lost == victims
        members = [each for each in range(len(layout)) if each not in victims]
        check_members(rank, members)
        here = [each for each in members if layout[each] == layout[rank]]
        assert (alcoll.local_rank(), alcoll.local_size()) == (here.index(rank), len(here))
        alcoll.barrier()
        alcoll.shutdown()
        check_members(rank, members)

    cluster.run(by_hand, layout, main, statuses=dict.fromkeys(victims, KILLED))


@pytest.mark.parametrize(
    ("layout", "victims", "winners"),
    [("011", [], [1, 2]), ("1100", [], [0, 1]), ("00011", [0], [1, 2]), ("00011", [0, 1], [])],
    ids=["the larger side", "a tie", "the dead do not count", "no side knows enough"],
)
def test_after_a_partition_at_most_one_side_goes_on(cluster, layout, victims, winners):
    def main(rank):
        alcoll.barrier()
        post(f"started-{rank}")
        wait_for("cut")
        if rank in victims:
            os.kill(os.getpid(), 9)
        with raises(alcoll.PeerError):
            alcoll.barrier()
        if rank in winners:
            assert len(alcoll.regroup().lost) == len(layout) - len(winners)
            check_members(rank, winners)
        else:
            with raises(alcoll.RegroupError, "cannot go on without"):
                alcoll.regroup()

    job = cluster.start(by_hand, layout, main, QUICK)
    job.posted(*(f"started-{rank}" for rank in range(len(layout))))
    cluster.network.cut(job.hosts[1])
    post("cut")
    job.finish(dict.fromkeys(victims, KILLED))


@pytest.mark.parametrize("others", ["run on", "have ended"])
def test_a_rank_that_was_cut_off_does_not_go_on_alone_once_the_link_is_back(cluster, others):
    def main(rank):
        alcoll.barrier()
        post(f"started-{rank}")
        wait_for("cut" if rank else "mended")
        with raises(alcoll.PeerError):
            alcoll.barrier()
        if rank == 0:
            with raises(alcoll.RegroupError):
                alcoll.regroup()
            return post("raised")
        assert alcoll.regroup().lost == [0]
        post(f"regrouped-{rank}")
        if others == "run on":
            wait_for("raised")
        check_members(rank, [1, 2])

    job = cluster.start(by_hand, "011", main, QUICK)
    job.posted("started-0", "started-1", "started-2")
    cluster.network.cut(job.hosts[0])
    post("cut")
    job.posted("regrouped-1", "regrouped-2")
    if others == "have ended":
        [process.wait(30) for process in job.processes[1:]]
    cluster.network.mend(job.hosts[0])
    post("mended")
    job.finish()


def test_a_firewall_that_rejects_is_not_taken_for_a_death(cluster):
    def main(rank):
        alcoll.barrier()
        reject_all_for(f"192.0.2.{2 - rank}")
        post(f"rejects-{rank}")
        wait_for("rejects-0", "rejects-1")
        with raises(ConnectionRefusedError):
            socket.create_connection((f"node{1 - rank}", 29500), timeout=5)
        if rank == 0:
            assert alcoll.regroup().lost == [1]
        else:
            with raises(alcoll.RegroupError, "cannot go on without rank 0"):
                alcoll.regroup()

    if not os.path.exists("/dev/net/tun") or platform.release().split(".")[0] in ("3", "4"):
        pytest.skip("it takes /dev/net/tun and Linux 5.8")
    cluster.run(by_hand, "01", main, QUICK)


def test_ports_stay_in_their_range_and_strangers_disturb_nothing(cluster):
    def main(rank):
        alcoll.barrier()
        strangers = []
        for port in range(50000, 50005):
            for text in [b"", b"GET / HTTP/1.0\r\n\r\n", b"x" * 5000] * 100 * (rank == 0):
                with contextlib.suppress(OSError):
                    strangers.append(socket.create_connection(("node1", port)))
                    strangers[-1].send(text)
        assert len(strangers) == (1200 if rank == 0 else 0)
        lose(rank, [1])
        assert alcoll.regroup().lost == [1]
        check_members(rank, [0, 2])

    env = {"ALCOLL_PORTS": "50000-50003"}
    cluster.run(by_hand, "011", main, env, statuses={1: KILLED})


def test_a_job_with_too_few_ports_runs_and_says_why_it_cannot_regroup(cluster):
    def main(rank):
        check_members(rank, [0, 1])
        with raises(alcoll.RegroupError, "cannot regroup", "ALCOLL_PORTS", "two for each"):
            alcoll.regroup()
        check_members(rank, [0, 1])

    cluster.run(by_hand, "01", main, {"ALCOLL_PORTS": "50000"})


@pytest.mark.parametrize("layout", ["00", "01"])
def test_under_mpi_it_says_how_to_start_instead(cluster, layout):
    def main(rank):
        with raises(alcoll.RegroupError, "MPI", "alcoll run --min-ranks"):
            alcoll.regroup()
        check_members(rank, [0, 1])

    cluster.run("mpich", layout, main)
