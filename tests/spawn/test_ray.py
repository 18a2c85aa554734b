"""`alcoll.ray.run` on a real Ray, whose two nodes are network namespaces with no way out."""

import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness.marks import needs
from harness.namespaces import Network, need_namespaces

ENV = {
    "PATH": os.environ["PATH"],
    # Each host's own, so Ray's files go with it.
    "HOME": "/dev/shm",
    "RAY_TMPDIR": "/dev/shm",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    # Idle workers cost a second each, and a busy machine is no reason to kill one.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "OPENBLAS_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "3,5",
    # Under it, a job of one is refused unless its launcher is known.
    "SKYPILOT_NUM_NODES": "2",
}


def start_node(host, index, *options):
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
    command += [f"--node-ip-address={host.address}", "--num-cpus=2", "--num-gpus=2"]
    command += ["--object-store-memory=80000000", *options]
    # As when srun starts the nodes, which its ranks must not take for their own launcher.
    step = {"STEP_ID": 0, "STEP_NUM_TASKS": 2, "STEP_TASKS_PER_NODE": "1(x2)"}
    step |= {"JOB_ID": 7 + index, "PROCID": index, "NODEID": index, "LOCALID": 0}
    env = ENV | {f"SLURM_{name}": str(value) for name, value in step.items()}
    subprocess.run([*host.enter, *command], env=env, check=True, timeout=120)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    need_namespaces()
    folder = tmp_path_factory.mktemp("ray")
    # Closing it ends Ray.
    with Network(2) as network:
        head, other = network.hosts
        start_node(head, 0, "--head", "--include-dashboard=false", "--no-monitor")
        start_node(other, 1, f"--address={head.address}:6379")
        with subprocess.Popen(
            [*head.enter, sys.executable, Path(__file__).with_name("ray_driver.py")],
            cwd=folder,
            env=ENV | {"PYTHONPATH": str(Path(__file__).parents[1])},
            stdin=subprocess.PIPE,
            bufsize=0,
        ) as process:
            yield process, folder
            process.kill()


@needs("ray")
@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        *["two_nodes_with_gpus", "an_exception", "a_killed_rank", "ctrl_c", "too_much"],
        # Horovod's RayExecutor, here so that one cluster serves all.
        *["executor_on_hosts", "executor_that_fails", "executor_in_a_placement_group"],
    ],
)
def test_on_a_cluster(driver, case):
    process, folder = driver
    process.stdin.write(f"{case}\n".encode())
    while not (folder / case).exists():
        assert process.poll() is None, "the driver has ended"
        time.sleep(0.02)
    report = (folder / case).read_text()
    assert report == "passed", report


@pytest.mark.parametrize(
    "use",
    [
        "import alcoll.ray; alcoll.ray.run(print, 1)",
        "import alcoll; alcoll.ray.run(print, 1)",
        "import alcoll.horovod.ray",
    ],
)
def test_without_ray_the_error_says_what_to_install(jobs, use):
    code = f"import sys; sys.modules['ray'] = None; {use}"
    result = jobs.finish(jobs.popen([sys.executable, "-c", code], text=True))
    assert result.stderr.splitlines()[-1].startswith("ModuleNotFoundError: alcoll.ray needs Ray")
    assert "pip install 'alcoll[ray]'" in result.stderr
