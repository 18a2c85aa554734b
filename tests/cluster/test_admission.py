"""Only a job's own ranks get in. All stays in the made-up hosts."""

import os
import stat
import time
from pathlib import Path

import pytest
from cluster.rank import check_place, listening
from cluster.spread import as_kubeflow, by_hand
from faults.rank import entering, raises, until
from launch.steps import post, wait_for

import alcoll

pytestmark = pytest.mark.slow

SECRET = "correct horse battery staple"


def test_a_shared_home_gives_the_secret_and_nothing_shows_it(cluster):
    def main(rank):
        assert alcoll.allgather_object(rank) == [0, 1, 2, 3]

    env = {"ALCOLL_LOG": "debug", "ALCOLL_TRACE": "trace.json"}
    output = cluster.run(by_hand, "0101", main, env)
    [file] = cluster.jobs.folder.glob(".alcoll*")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert file.read_text().strip() not in output + Path("trace.json").read_text()


@pytest.mark.parametrize("home", ["/dev/shm", "/no/such/home"], ids=["own homes", "no homes"])
def test_hosts_that_share_no_secret_all_fail_with_the_remedy(cluster, home):
    def main(rank):
        with raises(alcoll.Error, "Set ALCOLL_SECRET to the same", home):
            alcoll.init()

    cluster.start(as_kubeflow, "001", main, {"HOME": home}).finish(timeout=40)


def test_a_secret_that_others_can_read_is_refused(cluster):
    def main(rank):
        with raises(alcoll.BackendError, ".alcoll-secret", "chmod", "ALCOLL_SECRET"):
            alcoll.init()
        os.environ["ALCOLL_SECRET"] = SECRET
        alcoll.barrier()

    file = cluster.jobs.folder / ".alcoll-secret"
    file.write_text("open")
    file.chmod(0o644)
    cluster.run(by_hand, "01", main)


def test_a_wrong_secret_is_refused_and_does_not_end_the_job(cluster):
    def main(rank):
        if os.environ["ALCOLL_SECRET"] != SECRET:
            with raises(alcoll.BackendError, "node0:29500", "ALCOLL_SECRET"):
                alcoll.init()
            return post("refused")
        if rank == 1:
            wait_for("refused")
            until(lambda: "does not share" in Path(os.environ["LOG_OF_0"]).read_text())
        alcoll.barrier()

    job = cluster.job("01", main, {"ALCOLL_SECRET": SECRET})
    job.start(0)
    job.start(1, LOG_OF_0=str(job.log(0)))
    job.start(1, ALCOLL_SECRET="a guess")
    output = "".join(job.finish())
    assert SECRET not in output and "a guess" not in output


@pytest.mark.parametrize("differing", ["SLURM_JOB_ID", "ALCOLL_SECRET"])
@pytest.mark.parametrize("address", ["127.0.0.1", "node0"])
def test_two_jobs_on_one_host_and_port_both_go_on(cluster, differing, address):
    def main(rank):
        name = os.environ[differing]
        if (name, rank) in [("1", 1), ("2", 0)]:
            wait_for("entering-10", "entering-21")
            time.sleep(0.3)
        entering(f"{name}{rank}")
        assert alcoll.allgather_object(name) == [name, name]

    job = cluster.job("00", main, {"ALCOLL_SECRET": SECRET})
    for name in "12":
        for rank in range(2):
            job.start(rank, as_kubeflow, MASTER_ADDR=address, **{differing: name})
    job.finish()


@pytest.mark.parametrize(("twice", "host"), [(1, 1), (1, 2), (0, 2)])
def test_a_rank_that_is_claimed_twice_fails_the_job(cluster, twice, host):
    def main(rank):
        with raises(alcoll.Error, f"two processes claim to be rank {twice}", "own RANK"):
            alcoll.init()

    job = cluster.job("012", main)
    for rank in {0, twice}:
        job.start(rank, as_kubeflow)
    job.launch([*job.hosts[host].enter, *job.command], as_kubeflow("012", twice))
    job.finish()


@pytest.mark.parametrize("address", ["127.0.0.1", "localhost", "::1"])
def test_a_loopback_address_is_the_only_one_listened_at(cluster, address):
    def main(rank):
        expected = {"::1" if address == "::1" else "127.0.0.1"}
        if rank == 1:
            until(listening)
            assert {ip for ip, _ in listening()} == expected
        alcoll.barrier()
        assert len(listening()) == 4 and {ip for ip, _ in listening()} == expected
        alcoll.barrier()

    job = cluster.job("00", main, {"ALCOLL_BACKEND": "tcp"})
    for rank in range(2):
        job.start(rank, MASTER_ADDR=address)
    job.finish()


def test_ports_stay_in_their_range(cluster):
    def main(rank):
        for _ in range(2):
            check_place("00111", rank)
            alcoll.barrier()
            ports = {port for _, port in listening()}
            assert len(ports) == alcoll.local_size() and ports < set(range(29500, 29504))
            alcoll.barrier()
            alcoll.shutdown()
            alcoll.init()

    cluster.run(by_hand, "00111", main, {"ALCOLL_PORTS": "29500-29503"})


def test_too_few_ports_are_named_on_every_rank(cluster):
    def main(rank):
        with raises(alcoll.Error, "ALCOLL_PORTS=29500-29500", "two for each"):
            alcoll.init()

    cluster.run(by_hand, "01", main, {"ALCOLL_PORTS": "29500-29500"})


def test_silent_clients_that_use_up_the_descriptors_keep_no_rank_out(cluster):
    def main(rank):
        import resource
        import socket

        if rank == 0:
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
            entering(0)
        else:
            wait_for("entering-0")
            until(lambda: socket.socket().connect_ex(("node0", 29500)) == 0)
            held = [socket.create_connection(("node0", 29500)) for _ in range(300)]
        alcoll.barrier()
        for connection in held if rank else ():
            connection.close()

    cluster.run(by_hand, "01", main)
