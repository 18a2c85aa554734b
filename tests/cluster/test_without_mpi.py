"""Host tensors in jobs that start through torchrun's store or alcoll's own listener."""

import os
import time

import numpy as np
import pytest
from cluster.rank import LARGE, check_calls, check_place, check_splits, check_traffic
from cluster.spread import as_srun, by_hand
from faults.rank import read, until
from harness.installed import Copy, need_plugins
from harness.marks import needs
from launch.steps import post, wait_for
from oneccl.rank import received

import alcoll

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("launcher", "layout", "backend"),
    [
        pytest.param("torchrun", "001", "auto", marks=needs("torch")),
        (by_hand, "10201", "auto"),
        (as_srun, "0100", "auto"),
        (by_hand, "0100", "oneccl"),
    ],
)
def test_host_tensors_cross_hosts(cluster, launcher, layout, backend):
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
        assert ("libccl" in read("/proc/self/maps")) == (backend == "oneccl")

    if backend == "oneccl":
        need_plugins("oneccl")
    output = cluster.run(launcher, layout, main, {"ALCOLL_BACKEND": backend})
    assert f"{backend.replace('auto', 'tcp')} between" in output


@needs("torch")
def test_a_build_with_no_plugin_serves_torch_distributed(cluster, tmp_path):
    def main(rank):
        import torch
        import torch.distributed as dist

        dist.init_process_group("alcoll")
        objects, metric = [{"from": rank}], torch.tensor([rank + 1.0])
        dist.broadcast_object_list(objects, src=1)
        dist.all_reduce(metric)
        assert (objects, metric.item()) == ([{"from": 1}], 3)
        assert alcoll.allgather_object(rank) == [0, 1] and alcoll.allreduce(0.5) == 1
        assert alcoll.build_info()["plugins"] == []
        dist.destroy_process_group()

    copy = Copy(tmp_path / "copy")
    cluster.jobs.env["PYTHONPATH"] = os.fspath(copy.folder)
    cluster.run("torchrun", "01", main)


@pytest.mark.parametrize("backend", ["tcp", "oneccl"])
def test_a_rank_that_only_sends_cannot_run_far_ahead(cluster, backend):
    def main(rank):
        alcoll.barrier()
        # The one row goes to rank 0, which reads all that rank 1 sends while it waits for rank 2.
        row = np.ones((1, 1 << 20), np.int8)
        before = received()
        if rank == 0:
            first = alcoll.reduce_scatter(row, async_op=True)
            until(lambda: received() - before > 1 << 20)
            time.sleep(0.5)
            assert received() - before < 20 << 20
            post("measured")
            first.wait()
        elif rank == 2:
            wait_for("measured")
        for _ in range(rank == 0, 64):
            assert (alcoll.reduce_scatter(row) == 3).all()

    if backend == "oneccl":
        need_plugins("oneccl")
    cluster.run(by_hand, "012", main, {"ALCOLL_CHECK": "off", "ALCOLL_BACKEND": backend})
