"""The cases of test_ray.py. One driver runs them all, as it reads their names.

Each of its two nodes has 2 CPUs and, as far as Ray knows, 2 GPUs.
"""

import contextlib
import os
import runpy
import signal
import socket
import sys
import time
import traceback
from pathlib import Path

import pytest
import ray
from launch.steps import post, state
from ray.util import placement_group, placement_group_table, remove_placement_group

import alcoll


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def enter():
    """On a rank, so that the driver can see its process end."""
    post(f"pid-{os.getpid()}")


def two_nodes_with_gpus():
    def main(reference):
        enter()
        alcoll.barrier()
        secret = os.environ["ALCOLL_SECRET"]
        for command in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                assert secret.encode() not in command.read_bytes()
        gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        assert gpus[alcoll.local_rank()] == str(*ray.get_gpu_ids())
        assert os.environ["MASTER_PORT"] == "24001"
        place = (alcoll.rank(), socket.gethostname(), alcoll.local_rank(), alcoll.local_size())
        return (*place, gpus, alcoll.allreduce(ray.get(reference))), secret

    os.environ["ALCOLL_PORTS"] = "24000-24099"
    with socket.create_server(("", 24000)):
        results = alcoll.ray.run(main, 4, [ray.put(5)], use_gpu=True)
    del os.environ["ALCOLL_PORTS"]
    assert [place for place, _ in results] == [
        (rank, f"node{rank // 2}", rank % 2, 2, ["3", "5"], 20) for rank in range(4)
    ]
    [secret] = {secret for _, secret in results}

    def alone():
        enter()
        return alcoll.size(), os.getcwd(), os.environ["ALCOLL_SECRET"] != secret

    assert alcoll.ray.run(alone, 1) == [(1, os.getcwd(), True)]


def an_exception():
    class Diverged(Exception):
        pass

    def main():
        enter()
        alcoll.barrier()
        if alcoll.rank() == 1:
            alcoll.shutdown()
            time.sleep(0.5)
            raise Diverged("at step 7")
        alcoll.barrier()

    with pytest.raises(Diverged, match="at step 7") as caught:
        alcoll.ray.run(main, 2)
    text = str(caught.value.__cause__)
    assert 'raise Diverged("at step 7")' in text and "rank 0 raised PeerError" in text


def a_killed_rank():
    def main():
        enter()
        alcoll.barrier()
        if alcoll.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(1000)

    with pytest.raises(alcoll.Error, match="rank 1 died before it returned"):
        alcoll.ray.run(main, 2, num_cpus=2)


def ctrl_c():
    def main(driver):
        enter()
        os.kill(driver, signal.SIGINT)
        time.sleep(1000)

    with pytest.raises(KeyboardInterrupt):
        alcoll.ray.run(main, 1, [os.getpid()])


def too_much():
    with pytest.raises(alcoll.BackendError, match="room for 4 of 5 ranks with 1 CPU and 1 GPU"):
        alcoll.ray.run(print, 5, use_gpu=True)
    with pytest.raises(alcoll.BackendError, match="room for 0 of 1 rank with 3 CPU"):
        alcoll.ray.run(print, 1, num_cpus=3)
    other = placement_group([{"CPU": 2}])
    assert other.wait(30)
    with pytest.raises(alcoll.BackendError, match=r"did not place 3 ranks .* within 0.5 s"):
        alcoll.ray.run(print, 3, placement_timeout=0.5)
    remove_placement_group(other)


def check_that_nothing_is_left():
    assert {group["state"] for group in placement_group_table().values()} == {"REMOVED"}
    until(lambda: all(state(file.name[4:]) in "XZ" for file in Path().glob("pid-*")))
    until(lambda: ray.available_resources().get("CPU") == 4)


if __name__ == "__main__":
    ray.init("auto")
    until(lambda: ray.cluster_resources().get("CPU") == 4)
    cases = runpy.run_path(Path(__file__).parents[1] / "horovod/starting/ray_cases.py") | globals()
    for name in map(str.strip, sys.stdin):
        try:
            cases[name]()
            check_that_nothing_is_left()
        except BaseException:
            post(name, traceback.format_exc())
        else:
            post(name, "passed")
