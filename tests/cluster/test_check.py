"""`alcoll check` on hosts of which some cannot connect, though all reach rank 0."""

import re
import sys

import pytest
from cluster.spread import by_hand, network_for, under_mpiexec
from harness.installed import need_plugins
from harness.namespaces import need_namespaces
from harness.toolchains import need

pytestmark = pytest.mark.slow

CHECK = [sys.executable, "-m", "alcoll", "check"]
# The same up to the cases, which other tests run.
NO_CASES = """
import sys, alcoll._cli.suite as suite
suite.groups = lambda gpu: []
sys.exit(sys.modules["alcoll._cli"].main(["check"]))
"""
ENV = {"ALCOLL_SECRET": "of this test", "ALCOLL_LINK_TIMEOUT": "3"}
PAIR = "node1 (192.0.2.2 on eth0) cannot connect to node2 (192.0.2.3 on eth0)"


@pytest.fixture(autouse=True)
def namespaces():
    need_namespaces()


def separate(a, b):
    """What either sends to the other vanishes, as in a firewall."""
    for host, peer in [(a, b), (b, a)]:
        host.shell(f"ip neighbour replace {peer.address} lladdr 02:00:00:00:00:01 dev eth0")


def check(jobs, network, layout, command=CHECK, variables=by_hand):
    ranks = [
        jobs.popen(
            [*network.hosts[int(host)].enter, *command], ENV | variables(layout, rank), text=True
        )
        for rank, host in enumerate(layout)
    ]
    results = [jobs.finish(rank, timeout=60) for rank in ranks]
    output = "".join(result.stdout + result.stderr for result in results)
    return {result.returncode for result in results}, output


def without_local(layout, rank):
    return {name: value for name, value in by_hand(layout, rank).items() if "LOCAL" not in name}


def test_the_pair_is_named(jobs):
    with network_for("012") as network:
        separate(*network.hosts[1:])
        statuses, output = check(jobs, network, "01212", variables=without_local)
    assert statuses == {1}, output
    assert "1 of 3 pairs of hosts cannot connect" in output
    assert output.count("cannot connect to") == 1
    assert re.search(rf"{re.escape(PAIR)}: rank 2 .* 192\.0\.2\.3:\d+", output), output


def test_a_link_that_the_meeting_needs_is_named_too(jobs):
    # Rank 5 fetches the addresses from rank 1.
    with network_for("012") as network:
        network.hosts[2].shell("ip route add unreachable 192.0.2.2")
        statuses, output = check(jobs, network, "010002")
    assert statuses == {1}, output
    assert "node2 (no route) cannot connect to node1 (192.0.2.2)" in output


def test_under_mpiexec_the_pair_is_named_before_mpi_would_hang(jobs):
    need("mpich")
    need_plugins("mpi-mpich")
    # What `alcoll run` adds.
    env = jobs.env | ENV | {"MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
    with network_for("012") as network:
        separate(*network.hosts[1:])
        command, env = under_mpiexec(network, "mpich", "012", CHECK, env)
        result = jobs.finish(jobs.popen(command, env, text=True), timeout=60)
    assert result.returncode != 0
    assert PAIR in result.stdout, result


@pytest.mark.parametrize(
    ("layout", "lines"), [("0120", ["All 3 hosts connect to each other over eth0."]), ("000", [])]
)
def test_the_job_starts_if_all_connect(jobs, layout, lines):
    with network_for(layout) as network:
        command = [sys.executable, "-c", NO_CASES]
        statuses, output = check(jobs, network, layout, command, without_local)
    assert statuses == {0}, output
    assert re.findall(".*hosts.*", output) == lines
    assert f"{len(layout)} ranks" in output
