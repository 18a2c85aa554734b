"""Jobs under each real mpiexec, with TCP between the hosts."""

import contextlib
import os
import signal

import ml_dtypes
import numpy as np
import pytest
from cluster.rank import LARGE, check_calls, check_place, check_splits, check_traffic
from cluster.spread import YIELDING
from harness.checks import same
from harness.installed import need_plugins
from harness.namespaces import Network, mpi_settings, need_namespaces
from harness.toolchains import ENVS, need

import alcoll

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("mpi", "layout"), [("openmpi", "01201"), ("mpich", "0011"), ("impi", "0100")]
)
def test_calls_splits_and_a_second_start(cluster, mpi, layout):
    def main(rank):
        alcoll.init()
        check_place(layout, rank)
        check_calls(alcoll.world(), [5, LARGE])
        check_splits(layout)
        if "2" not in layout:
            check_traffic()
        alcoll.shutdown()
        alcoll.init()
        check_calls(alcoll.world())

    assert "hierarchical" in cluster.run(mpi, layout, main)


def test_partial_results_keep_their_range_and_precision(cluster):
    """A host's sum overflows or rounds if it is stored in the tensor's dtype on its way."""

    def check(dtype, op, columns, expected, tolerance=0):
        ours = np.array([column[alcoll.rank()] for column in columns], dtype)
        x = np.tile(ours, (3 << 20) // ours.nbytes + 1)
        expected, case = np.array(expected, dtype).astype(object), f"{op} of {dtype}"
        results = [alcoll.allreduce(x, op), alcoll.reduce(x, 3, op)]
        for result in results if alcoll.rank() == 3 else results[:1]:
            first = result[: len(ours)]
            same(result, np.tile(first, len(x) // len(ours)), case)
            for got, wanted in zip(first.astype(object), expected, strict=True):
                assert abs(got - wanted) <= tolerance * abs(wanted), f"{case}: {got}, not {wanted}"

    def main(rank):
        alcoll.init()
        for dtype in ("float16", "bfloat16", "float32", "float64"):
            info = ml_dtypes.finfo(dtype)
            top, tiny = float(info.max), float(info.smallest_subnormal)
            columns = [[top] * 4, [-top] * 4, [tiny] * 4, [top, -top, top, top], [1, 2, 3, 6]]
            check(dtype, "avg", columns, [top, -top, tiny, top / 2, 3], 2 * float(info.eps))
        for dtype, big in [("float16", 2048), ("bfloat16", 256)]:
            # In 16 bits, big + 1 is big.
            columns = [np.roll([big, 1, 1, 0], shift) for shift in range(4)]
            check(dtype, "sum", [*columns, [big, -big, 1, 0]], [big + 2] * 4 + [1])
        check("float16", "sum", [[60_000, -60_000, 60_000, -60_000], [1] * 4, [2] * 4], [0, 4, 8])
        for dtype in ("int8", "int64"):
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            check(dtype, "avg", [[high] * 4, [low] * 4, [1, 2, 0, 1]], [high, low, 1])

    assert "hierarchical" in cluster.run("openmpi", "0101", main)


def under_alcoll_run(jobs, network, mpi, options, rank):
    need(mpi)
    need_plugins("mpi-openmpi" if mpi == "openmpi" else "mpi-mpich")
    command = [*jobs.alcoll, "run", *options.split(), *jobs.python(rank, packages=True)]
    env = mpi_settings(ENVS / mpi) | YIELDING | {"ALCOLL_LINK_TIMEOUT": "3"}
    return jobs.popen([*network.hosts[0].enter, *command], env, text=True)


@pytest.fixture
def network():
    need_namespaces()
    with Network(3) as network:
        yield network


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
@pytest.mark.parametrize("options", ["-n 1", "-H node1 --launcher ssh", "-H node1"])
def test_ucx_does_not_take_the_hangup(jobs, network, mpi, options):
    rank = """
        import alcoll
        alcoll.init(backend="mpi")
        assert "libucs" in open("/proc/self/maps").read()
        ready()
        idle()
    """
    launcher = under_alcoll_run(jobs, network, mpi, options, rank)
    [pid] = jobs.ready(1)
    if options == "-H node1":
        # What mpiexec does with a hangup of its own is its business.
        os.kill(pid, signal.SIGHUP)
        assert jobs.finish(launcher).returncode != 0
    else:
        launcher.send_signal(signal.SIGHUP)
        assert jobs.finish(launcher).stderr.endswith("rank 0 failed first: killed by SIGHUP\n")
    jobs.until(lambda: not jobs.alive())


@pytest.mark.parametrize(("mpi", "hosts"), [("openmpi", "node0,node2"), ("impi", "node1,node2")])
def test_mpiexec_does_not_wait_for_a_host_that_is_cut_off(jobs, network, mpi, hosts):
    rank = """
        import alcoll
        alcoll.barrier()
        ready()
        if rank == 0:
            wait_for("cut")
            raise RuntimeError
        idle()
    """
    launcher = under_alcoll_run(jobs, network, mpi, f"-H {hosts}", rank)
    jobs.ready(2)
    network.cut(network.hosts[2])
    jobs.post("cut")
    result = jobs.finish(launcher, timeout=40)
    assert result.returncode != 0
    assert "alcoll run: lost host 192.0.2.3: no answer to mpiexec" in result.stderr
    assert os.listdir(f"/proc/{network.hosts[0].pid}/root/dev/shm") == []

    def is_on(host, pid):
        with contextlib.suppress(OSError):
            return os.path.samefile(f"/proc/{pid}/ns/net", f"/proc/{host.pid}/ns/net")

    jobs.until(lambda: not any(is_on(network.hosts[0], pid) for pid in jobs.alive()))


def test_a_ranks_own_dead_connection_does_not_end_mpiexec(jobs, network):
    listen = "s = socket.create_server(('', 5000)); post('listening'); held = s.accept(); idle()"
    server = [*network.hosts[2].enter, *jobs.python(f"import socket; {listen}")]
    jobs.popen(server, {"RANK": "0"})
    jobs.posted("listening")
    rank = """
        import socket
        if rank == 0:
            connection = socket.create_connection(("node2", 5000))
            ready()
            wait_for("cut")
            connection.send(b"lost")
            time.sleep(6)  # longer than a connection of mpiexec's may be silent
    """
    launcher = under_alcoll_run(jobs, network, "openmpi", "-H node0,node1", rank)
    jobs.ready(1)
    network.cut(network.hosts[2])
    jobs.post("cut")
    result = jobs.finish(launcher, timeout=40)
    assert result.returncode == 0, result.stderr
