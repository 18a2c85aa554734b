"""oneCCL starts under every launcher with none of Intel's variables, and disturbs nothing."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from faults.rank import raises, read, until
from faults.script import script
from harness.installed import Copy
from harness.marks import needs
from harness.toolchains import ENVS, ROOT, on_sycl
from mpi.mpiexec import mpiexec  # noqa: F401
from oneccl.rank import addresses, check_oneccl, tensor

import alcoll

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]


def handled_signals():
    [line] = [line for line in read("/proc/self/status").splitlines() if "SigCgt" in line]
    # glibc takes some real-time signals with the first thread.
    return int(line.split()[1], 16) % 2**31


def train(_):
    before, inherited = (os.sched_getaffinity(0), handled_signals()), addresses()
    check_oneccl()
    rank = alcoll.rank()
    arrived = alcoll.sendrecv(np.full(9, rank), 1 - rank, np.empty(9, int), 1 - rank)
    assert (arrived == 1 - rank).all(), arrived
    assert {host for host, port in addresses() - inherited if port} == {"127.0.0.1"}, addresses()
    assert (os.sched_getaffinity(0), handled_signals()) == before
    maps = read("/proc/self/maps")
    assert "libmpi" not in maps and "/dev/shm" not in maps
    alcoll.shutdown()
    check_oneccl()
    Path(f"finished{rank}").touch()


def launch(jobs, launcher, prelude="", **env):
    """Gives what two ranks print."""
    text = prelude + script(train).replace('int(os.environ["RANK"])', "None")
    (jobs.folder / "train.py").write_text(text)
    process = jobs.popen([*launcher, "train.py"], {"PYTHONPATH": str(ROOT / "tests"), **env})
    result = jobs.finish(process, timeout=90)
    assert result.returncode == 0, result.stderr.decode()
    assert len(list(jobs.folder.glob("finished*"))) == 2
    jobs.until(lambda: not jobs.alive())
    return result.stdout + result.stderr


def test_alcoll_run_and_nothing_is_printed(jobs):
    assert launch(jobs, jobs.command(2, [sys.executable])) == b""


@needs("torch")
def test_torchrun_after_import_torch(jobs):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    assert b"CCL" not in launch(jobs, torchrun + loopback, "import torch\n")


def test_intels_mpiexec(jobs):
    tools = ENVS / "oneccl/bin"
    hydra = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-n", "2"]
    path = f"{tools}{os.pathsep}{os.environ['PATH']}"
    assert launch(jobs, [tools / "mpiexec", *hydra, sys.executable], PATH=path) == b""


# Open MPI's wheel must come first: it cannot work with Intel's libfabric, which has the same name.
@pytest.mark.parametrize(("mpi", "first"), [("openmpi", "mpi4py.MPI"), ("impi", "alcoll")])
def test_beside_mpi4py(mpiexec, mpi, first):  # noqa: F811
    code = f"""
        import {first}
        import alcoll, numpy as np
        assert alcoll.allreduce(np.ones(5)).tolist() == [2] * 5
        assert "libccl" in Path("/proc/self/maps").read_text()
        from mpi4py import MPI
        assert MPI.COMM_WORLD.allreduce(rank + 1) == 3
        assert alcoll.allreduce(np.ones(5)).tolist() == [2] * 5
    """
    mpiexec.check(mpi, code, ALCOLL_BACKEND="oneccl")


def test_a_build_without_icpx_serves_host_memory(ranks, tmp_path):
    copy = Copy(tmp_path / "copy", "oneccl", "sycl")
    [plan] = [entry for entry in copy.plan["plugins"] if entry["name"] == "oneccl"]
    native, home = ROOT / "rust/plugin", ENVS / "oneccl"
    command = ["c++", "-std=c++17", "-shared", "-fPIC", native / "plugins/oneccl/plugin.cpp"]
    command += [f"-I{native / 'include'}", f"-idirafter{home / 'include'}", *plan["libraries"]]
    command += [f"-Wl,--disable-new-dtags,-rpath,{home / 'lib'}", "-o", copy.plugins / plan["file"]]
    subprocess.run(command, check=True)

    def main(rank):
        check_oneccl()
        check_oneccl(alcoll.world().split(0, key=-rank))
        os.environ["MEMORY"] = "usm"
        with raises(alcoll.BackendError, "host memory only"):
            alcoll.allreduce(tensor(np.ones(5, np.float32)))

    env = on_sycl()
    env["PYTHONPATH"] = f"{copy.folder}{os.pathsep}{env['PYTHONPATH']}"
    ranks.run(2, main, env, timeout=60)


def test_an_interface_that_does_not_exist_is_an_error(ranks):
    def main(rank):
        with raises(alcoll.Error, "CCL_KVS_IFACE"):
            alcoll.init()

    ranks.run(2, main, {"CCL_KVS_IFACE": "no-such-interface"})


def test_a_forked_child_that_exits_leaves_it_working(ranks):
    def main(rank):
        check_oneccl()
        if (child := os.fork()) == 0:
            signal.alarm(10)
            sys.exit(3)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
        check_oneccl()
        check_oneccl(alcoll.world().dup())

    assert ranks.run(2, main) == ["", ""]


def test_closed_communicators_give_back_their_sockets_and_threads(ranks):
    def main(rank):
        def used():
            return len(os.listdir("/proc/self/fd")) + len(os.listdir("/proc/self/task"))

        check_oneccl()
        before = used()
        for _ in range(8):
            with alcoll.world().dup() as comm:
                check_oneccl(comm)
        until(lambda: used() < before + 6)

    ranks.run(2, main)


def test_the_benchmark_runs(jobs):
    options = ["--sizes=64Ki", "--rounds=1", "--unbound", "--json=out.json"]
    process = jobs.popen([sys.executable, ROOT / "benchmarks/compare_oneccl.py", *options])
    result = jobs.finish(process, timeout=90)
    assert result.returncode == 0, result.stderr.decode()
    saved = json.loads((jobs.folder / "out.json").read_text())
    assert saved["settings"]["CCL_ATL_TRANSPORT"] == "ofi"
    [row] = saved["cases"][0]["rows"]
    assert len(row["median_us"]) == 3 and row["ratio"] > 0
