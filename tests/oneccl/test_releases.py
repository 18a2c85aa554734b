"""Each release of oneCCL serves alcoll, alone and beside another user in the process."""

import os
import sys

import numpy as np
import pytest
from faults.job import KILLED
from faults.rank import kill, loses, raises, read, side_by_side
from faults.script import script
from harness.toolchains import ENVS, need
from oneccl import c_api
from oneccl.rank import check_oneccl, in_a_transfer, sum_for_ever

import alcoll

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]


def test_every_kind_of_call_and_a_lost_rank_on_2022(ranks, of_2022):
    def main(rank):
        check_oneccl()
        assert "oneccl-2022/lib/libccl.so.1" in read("/proc/self/maps")
        peer, rows = 1 - rank, np.arange(1 << 18).reshape(4, -1)
        assert np.array_equal(alcoll.broadcast(rows + rank, root=1), rows + 1)
        assert np.array_equal(alcoll.allgather(rows + rank), np.vstack([rows, rows + 1]))
        assert np.array_equal(alcoll.reduce_scatter(rows), 2 * np.split(rows, 2)[rank])
        total = alcoll.reduce(rows, root=0)
        assert total is None if rank else np.array_equal(total, 2 * rows)
        arrived = alcoll.sendrecv(rows + rank, peer, np.empty_like(rows), peer)
        assert np.array_equal(arrived, rows + peer)
        with alcoll.world().split(0, key=peer) as comm:
            check_oneccl(comm)

        if rank == 0:
            in_a_transfer(kill)
        with loses(0, "died"):
            sum_for_ever(alcoll)

    ranks.run(2, main, of_2022.env, statuses={0: KILLED}, timeout=60)


def beside_the_c_api(_):
    rank, first = int(os.environ.get("PMI_RANK") or os.environ["RANK"]), os.environ["FIRST"]
    if first == "library":
        c_api.library()
    if first != "other":
        check_oneccl()
    theirs = c_api.Communicator("theirs", rank, 2)
    theirs.check()
    check_oneccl()
    side_by_side(lambda check: [check() for _ in range(20)], [theirs.check, check_oneccl])
    alcoll.shutdown()
    theirs.check()
    theirs.destroy()
    check_oneccl()

    assert c_api.variable("CCL_WORKER_OFFLOAD") is None
    if first != "alcoll":
        assert c_api.variable("CCL_ATL_TRANSPORT") is c_api.variable("CCL_LOG_LEVEL") is None
        assert "PMI_RANK" not in os.environ or "libmpi.so" in read("/proc/self/maps")


def for_the_other_user(release, first):
    """What vars.sh would set. Where it starts oneCCL itself, it must also keep to loopback."""
    env = release.env | {"FIRST": first, "LD_LIBRARY_PATH": str(release.lib)}
    # What the C API takes on a GPU. Without one it would fail to choose.
    env["CCL_PLUGIN"] = "ONECCL_LEGACY"
    loopback = {"CCL_KVS_IFACE": "lo", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    return env | (loopback | {"FI_PROVIDER_PATH": str(release.lib)} if first == "other" else {})


@pytest.mark.parametrize("first", ["alcoll", "other", "library"])
def test_beside_another_user(ranks, release, first):
    ranks.run(2, beside_the_c_api, for_the_other_user(release, first), timeout=90)


def test_under_intels_mpiexec_another_user_keeps_the_mpi_transport(jobs, release):
    text = script(beside_the_c_api).replace('int(os.environ["RANK"])', "None")
    (jobs.folder / "both.py").write_text(text)
    tools = release.lib.parent / "bin"
    hydra = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-n", "2"]
    env = {"PYTHONPATH": os.path.dirname(os.path.dirname(__file__)), "I_MPI_FABRICS": "ofi"}
    env |= for_the_other_user(release, "library")
    env["PATH"] = f"{tools}{os.pathsep}{os.environ['PATH']}"
    process = jobs.popen([tools / "mpiexec", *hydra, sys.executable, "both.py"], env)
    result = jobs.finish(process, timeout=90)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()


def test_a_library_of_another_year_than_the_plugins_is_refused(ranks, of_2022):
    def main(rank):
        c_api.library()
        with raises(alcoll.BackendError, "Build for the ", "pip install"):
            alcoll.init()

    need("oneccl")
    ranks.run(1, main, of_2022.env | {"LD_LIBRARY_PATH": str(ENVS / "oneccl/lib")})


def test_without_its_worker_thread_it_is_refused(ranks):
    def main(rank):
        with raises(alcoll.BackendError, "unset CCL_WORKER_OFFLOAD"):
            alcoll.init()

    ranks.run(2, main, {"CCL_WORKER_OFFLOAD": "0"})
