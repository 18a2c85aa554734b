"""Hosts are found by asking the ranks. All stays in the made-up hosts."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from cluster.rank import check_calls, check_place, check_splits
from cluster.spread import as_kubeflow, as_pmi, by_hand
from faults.rank import raises, until
from harness.installed import need_plugins
from harness.marks import needs
from harness.namespaces import DOCKER_ADDRESS, Network

import alcoll

pytestmark = pytest.mark.slow


def as_one_host(layout, rank):
    return by_hand(layout, rank) | {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(len(layout))}


def test_a_launcher_that_has_counted_right_keeps_its_numbers(cluster):
    def reversing(layout, rank):
        return by_hand(layout, rank) | {"LOCAL_RANK": str(1 - rank % 2)}

    def main(rank):
        assert (alcoll.local_rank(), alcoll.local_size()) == (1 - rank % 2, 2)
        alcoll.barrier()

    cluster.run(reversing, "0011", main)


def as_a_host_each(layout, rank):
    return by_hand(layout, rank) | {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}


@pytest.mark.parametrize(
    ("variables", "layout"),
    [(as_kubeflow, "1010110"), (as_pmi, "001"), (as_one_host, "01"), (as_a_host_each, "011")],
)
def test_ranks_find_their_hosts(cluster, variables, layout):
    def main(rank):
        # The very first question has the right answer, and so has one from a worker or afterwards.
        local = layout[:rank].count(layout[rank]), layout.count(layout[rank])
        assert alcoll.local_rank() == local[0]
        check_place(layout, rank)
        check_calls(alcoll.world(), [5])
        if rank == len(layout) - 1:
            ask = "import alcoll; print(alcoll.local_rank(), alcoll.local_size())"
            answer = subprocess.check_output([sys.executable, "-c", ask])
            assert tuple(map(int, answer.split())) == local
        alcoll.shutdown()
        check_place(layout, rank)
        alcoll.barrier()

    cluster.run(variables, layout, main)


@pytest.mark.parametrize("variables", [as_kubeflow, as_pmi, as_a_host_each])
def test_a_job_that_turns_out_to_be_on_one_host_gets_shm(cluster, variables):
    def main(rank):
        check_place("000", rank)
        alcoll.init(backend="shm")

    assert cluster.run(variables, "000", main).count("uses backend shm") == 3


def test_agents_of_torchrun_that_share_a_host_keep_their_own_numbers(cluster):
    def main(rank):
        assert (alcoll.local_rank(), alcoll.local_size()) == (0, 1)

    output = cluster.run(as_a_host_each, "00", main, {"TORCHELASTIC_RUN_ID": "none"})
    assert output.count("uses backend shm") == 2


def test_one_host_needs_no_port_name_or_home(cluster):
    def main(rank):
        with socket.socket() as taken:
            if rank == 0:
                taken.bind(("", 29500))
                taken.listen()
            for address in ("node0", "nowhere.invalid"):
                os.environ["MASTER_ADDR"] = address
                alcoll.barrier()
                alcoll.shutdown()

    cluster.run(as_kubeflow, "00", main, {"HOME": "/no/such/home"})


@pytest.mark.parametrize(("layout", "backend"), [("011", "mpi"), ("00", "shm")])
def test_a_launcher_that_gives_only_pmi(cluster, layout, backend):
    """The real Hydra, without the variables that PALS and Flux do not set."""

    def main(rank):
        del os.environ["MPI_LOCALRANKID"], os.environ["MPI_LOCALNRANKS"]
        check_place(layout, rank)
        check_calls(alcoll.world(), [5])

    output = cluster.run("mpich", layout, main)
    assert ("hierarchical" in output, "uses backend shm" in output) == (
        backend == "mpi",
        backend == "shm",
    )


@needs("torch")
def test_torch_may_have_the_port_and_gives_the_secret(cluster):
    def main(rank):
        import torch.distributed as dist

        dist.init_process_group("gloo")
        for _ in range(2):
            check_place("01", rank)
            alcoll.barrier()
            alcoll.shutdown()
        dist.barrier()

    cluster.run(as_kubeflow, "01", main, {"HOME": "/no/such/home"})


def test_a_name_that_resolves_late_is_waited_for(cluster):
    def main(rank):
        check_place("01", rank)

    job = cluster.job("01", main)
    for rank, name in [(0, "master-0"), (1, "master-0"), (1, "never-0")]:
        last = job.start(rank, as_kubeflow, MASTER_ADDR=name)
    for index in (1, 2):
        until(lambda index=index: "-0:29500 does not resolve" in job.log(index).read_text())
    last.send_signal(signal.SIGINT)
    last.wait(5)
    job.hosts[1].resolve("master-0", job.hosts[0].address)
    assert "KeyboardInterrupt" in job.finish({2: -signal.SIGINT})[2]


@pytest.mark.parametrize("variables", [as_kubeflow, by_hand])
def test_localhost_on_two_hosts_is_named(cluster, variables):
    def main(rank):
        os.environ["MASTER_ADDR"] = "localhost"
        with raises(alcoll.CollectiveTimeout, f"for rank {1 - rank}", "localhost is loopback"):
            alcoll.init(timeout=0.5)

    cluster.run(variables, "01", main)


@pytest.mark.parametrize("own", ["127.0.1.1", DOCKER_ADDRESS])
def test_no_link_goes_to_an_address_that_every_host_has(cluster, own):
    """Rank 0's host knows itself by such an address, and the other has it under that name too."""

    def main(rank):
        check_place("01001", rank)
        check_splits("01001", lambda part: check_calls(part, [5]))
        told = [os.environ[name] for name in ("CCL_KVS_IFACE", "NCCL_SOCKET_IFNAME")]
        assert told == ["eth0", "=eth0"] and os.environ["FI_TCP_IFACE"] == "mine"

    cluster.network = Network(2, docker=True)
    first, second = cluster.network.hosts
    first.resolve("node0", own)
    second.resolve("node0", DOCKER_ADDRESS, first.address)
    cluster.run(as_kubeflow, "01001", main, {"FI_TCP_IFACE": "mine"})


@pytest.mark.parametrize(
    ("launcher", "backend"), [("openmpi", "mpi"), ("mpich", "oneccl"), (by_hand, "oneccl")]
)
def test_libraries_keep_off_docker0(cluster, launcher, backend):
    def main(rank):
        for name in ("OMPI_MCA_btl_tcp_if_include", "FI_TCP_IFACE", "UCX_NET_DEVICES"):
            os.environ.pop(name, None)
        check_calls(alcoll.world())
        check_splits("011", lambda part: check_calls(part, [5]))

    if backend == "oneccl":
        need_plugins("oneccl")
    cluster.network = Network(2, docker=True)
    cluster.run(launcher, "011", main, {"ALCOLL_BACKEND": backend})


def test_the_users_own_choice_for_open_mpi_stands(cluster):
    def main(rank):
        # Rank 0 keeps the variable. Each host has a home of its own.
        if rank == 1:
            choice = os.environ.pop("OMPI_MCA_btl_tcp_if_include")
            folder = Path(os.environ["HOME"], ".openmpi")
            folder.mkdir()
            (folder / "mca-params.conf").write_text(f"btl_tcp_if_include = {choice}\n")
        check_calls(alcoll.world(), [5])
        assert "OMPI_MCA_btl_tcp_if_exclude" not in os.environ

    cluster.network = Network(2, docker=True)
    cluster.run("openmpi", "01", main)


def test_links_use_the_interface_that_is_asked_for(cluster):
    def main(rank):
        os.environ["ALCOLL_INTERFACE"] = "eth9"
        with raises(ValueError, "eth9", "eth0, fast0"):
            alcoll.init()
        os.environ["ALCOLL_INTERFACE"] = "fast0"
        check_calls(alcoll.world(), [70_001])
        counters = Path("/proc/self/net/dev").read_text()
        received = [int(counters.split(f"{it}:")[1].split()[0]) for it in ("eth0", "fast0")]
        assert received[0] < 70_001 < received[1]
        assert os.environ["NCCL_SOCKET_IFNAME"] == "=fast0"

    cluster.network = Network(2)
    first, second = cluster.network.hosts
    first.shell(f"ip link add name fast0 type veth peer name fast0 netns {second.pid}")
    for number, host in enumerate((first, second), 1):
        host.shell(f"ip address add 198.51.100.{number}/24 dev fast0; ip link set fast0 up")
    cluster.run(by_hand, "01", main)


@pytest.mark.parametrize(
    ("layout", "address"), [("00", "localhost:7000"), ("101", "[2001:db8::2]:7000")]
)
def test_init_takes_the_place_of_all_variables(cluster, layout, address):
    def main(rank):
        os.environ.pop("RANK")
        place = {"rank": rank, "size": len(layout), "address": address}
        for arguments in (place, place, {}):
            alcoll.init(**arguments)
            alcoll.init(**place)
            check_place(layout, rank)
            check_calls(alcoll.world(), [5])
            with raises(alcoll.Error, "started already"):
                alcoll.init(**place | {"size": 9})
            alcoll.shutdown()

    job = cluster.job(layout, main)
    for number, host in enumerate(job.hosts, 1):
        host.shell(f"ip address add 2001:db8::{number}/64 dev eth0 nodad")
    for rank in range(len(layout)):
        job.start(rank, lambda _, rank: {"RANK": str(rank)})
    job.finish()


def test_bad_arguments_of_init_are_named(cluster):
    def main(rank):
        good = {"rank": 0, "size": 1, "address": "node0:7000"}
        for kind, change, expected in [
            (ValueError, {"address": None}, "lacks address"),
            (ValueError, {"rank": None, "size": None}, "lacks rank and size"),
            (ValueError, {"rank": 1}, "from 0 to 0, not 1"),
            (ValueError, {"rank": -1}, "not -1"),
            (ValueError, {"size": 2**70}, "size must be"),
            (ValueError, {"address": "node0"}, "host and a port"),
            (ValueError, {"address": "2001:db8::1:7000"}, "[2001:db8::1]:29500"),
            (ValueError, {"comm": 1}, "either comm"),
            (TypeError, {"rank": "0"}, "integer"),
            (TypeError, {"address": ("node0", 7000)}, "tuple"),
        ]:
            with raises(kind, expected):
                alcoll.init(**good | change)
        alcoll.init(**good)
        assert alcoll.allgather_object(3) == [3]

    cluster.run(by_hand, "0", main)
