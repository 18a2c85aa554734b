"""Cases for `RayExecutor`, which spawn/ray_driver.py runs on its two nodes of 2 CPUs and 2 GPUs."""

import os
import socket

import pytest
import ray
from launch.steps import post
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import alcoll
from horovod.common import basics as hvd
from horovod.ray import ElasticRayExecutor, RayExecutor, ray_logger


def executor_on_hosts():
    class Trainer:
        def __init__(self, start, *, step):
            post(f"pid-{os.getpid()}")
            hvd.init()
            self.total, self.step = start, step

        def train(self):
            self.total += alcoll.allreduce(self.step)
            return self.total

    def place():
        names = ["rank", "size", "local_rank", "local_size", "cross_rank", "cross_size"]
        found = [getattr(hvd, name)() for name in names]
        assert found == [int(os.environ[f"HOROVOD_{name.upper()}"]) for name in names]
        shown = ("CUDA_VISIBLE_DEVICES", "EXTRA", "ALCOLL_INTERFACE")
        return *found, socket.gethostname(), *map(os.getenv, shown)

    def report(count):
        for step in range(count * (hvd.rank() == 0)):
            ray_logger.log({"step": step})

    settings = RayExecutor.create_settings(timeout_s=30, nics={"eth0"})
    executor = RayExecutor(settings, num_hosts=2, num_workers_per_host=2, use_gpu=True)
    executor.start(Trainer, [100], {"step": 1}, extra_env_vars={"EXTRA": 7})
    assert executor.run(place) == [
        (rank, 4, rank % 2, 2, rank // 2, 2, f"node{rank // 2}", "3,5", "7", "eth0")
        for rank in range(4)
    ]
    assert executor.execute(lambda it: it.train()) == [104] * 4
    assert executor.execute(lambda it: it.train()) == [108] * 4
    assert executor.execute_single(lambda it: (hvd.rank(), it.total)) == (0, 108)
    later = executor.run_remote(lambda a, b: a * hvd.rank() + b, [10], {"b": 1})
    assert ray.get(later) == [1, 11, 21, 31]
    logged = []
    assert executor.run(report, [3], callbacks=[logged.append]) == [None] * 4
    assert logged == [{"step": step} for step in range(3)]
    executor.shutdown()
    with pytest.raises(RuntimeError, match="start"):
        executor.run(print)


def executor_that_fails():
    settings = RayExecutor.create_settings(placement_group_timeout_s=0.5)
    for options, kind, message in [
        ({"min_workers": 1}, NotImplementedError, "min_workers is not supported"),
        ({"num_workers": 2, "max_workers": 3}, ValueError, "needs min_workers"),
        ({"num_workers": 2, "gpus_per_worker": 1}, ValueError, "needs use_gpu"),
        ({"num_workers": 0}, ValueError, "at least 1"),
        ({}, ValueError, "either num_workers"),
    ]:
        with pytest.raises(kind, match=message):
            RayExecutor(settings, **options)
    with pytest.raises(NotImplementedError, match="ElasticRayExecutor is not supported"):
        ElasticRayExecutor.create_settings(min_num_proc=1)
    with pytest.raises(TimeoutError, match="did not place 3 hosts"):
        RayExecutor(settings, num_hosts=3).start()

    class Broken:
        def __init__(self):
            post(f"pid-{os.getpid()}")
            # Rank 0 waits for its peer.
            hvd.init() if os.environ["HOROVOD_RANK"] == "0" else {}["key"]

    with pytest.raises(KeyError):
        RayExecutor(RayExecutor.create_settings(), num_workers=2).start(Broken)


def executor_in_a_placement_group():
    """As in a trial of Ray Tune. The group has the whole cluster, and outlives the executor."""

    def trial():
        executor = RayExecutor(RayExecutor.create_settings(), num_workers=2, cpus_per_worker=2)
        executor.start()
        found = executor.run(lambda: hvd.init() or alcoll.allreduce(hvd.rank() + 1))
        executor.shutdown()
        return found

    group = placement_group([{"CPU": 2}, {"CPU": 2}])
    task = ray.remote(num_cpus=0, scheduling_strategy=PlacementGroupSchedulingStrategy(group))
    assert ray.get(task(trial).remote()) == [3, 3]
    assert ray.util.placement_group_table(group)["state"] == "CREATED"
    remove_placement_group(group)
