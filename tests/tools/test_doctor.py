"""`alcoll doctor`, on the real plugins and on doubles that fail in each way."""

import ctypes.util
import json
import os
import select
import shutil
import signal
import socket
import sys
from importlib import metadata

import pytest
from doubles.cuda import build as double
from harness.building import driver_double, run
from harness.installed import Copy
from harness.toolchains import ENVS, ROOT, need, nvidia

import alcoll

HEADER = f"-I{ROOT}/rust/plugin/include"
DOUBLE = """
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>
#include "alcoll_plugin.h"
static alcoll_status versions(alcoll_versions *out) {
    strcpy(out->text, "Double 1.0");
    return ALCOLL_OK;
}
static alcoll_status count(int32_t *out) { *out = 1; return ALCOLL_OK; }
static alcoll_status device(int32_t index, alcoll_device *out) {
    strcpy(out->name, "Abacus");
    out->memory_bytes = 3ull << 30;
    return ALCOLL_OK;
}
const alcoll_plugin *alcoll_plugin_entry(void) {
    static alcoll_plugin table = {.abi_version = ALCOLL_ABI_VERSION, .versions = versions,
                                  .device_count = count, .device = device};
    %s;
    return &table;
}
"""

no_driver = pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="there is a driver")


@pytest.fixture
def copy(tmp_path):
    return Copy(tmp_path)


def text(copy, *options, **env):
    done = copy.python("-m", "alcoll", "doctor", *options, **env)
    assert done.stderr == ""
    return done


def report(copy, *options, **env):
    done = text(copy, "--json", *options, **env)
    found = json.loads(done.stdout)
    assert done.returncode == (0 if found["ok"] else 1)
    return found


def about(found, subject):
    [finding] = [finding for finding in found["findings"] if finding["subject"] == subject]
    return finding


def test_the_installation_is_healthy(shell):
    done = shell.alcoll("doctor", "--json")
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    found = json.loads(done.stdout)
    assert found["build"] == alcoll.build_info()
    loaded = [name for name, plugin in found["plugins"].items() if plugin["loads"]]
    assert loaded == [plugin["name"] for plugin in found["build"]["plugins"]]
    tried = {"shm", "tcp"} | {name for name in loaded if name.startswith(("mpi", "oneccl"))}
    assert tried <= {name for name, outcome in found["backends"].items() if outcome["works"]}
    assert found["frameworks"]["numpy"] == metadata.version("numpy")


def test_it_imports_no_framework_and_other_commands_do_not_pay_for_it(shell):
    script = """import sys, alcoll._cli
assert not {"alcoll._cli.doctor.exam", "importlib.metadata"} & set(sys.modules)
alcoll._cli.main(["doctor"])
assert not {"numpy", "torch", "jax", "tensorflow", "mpi4py"} & set(sys.modules)
assert "libalcoll_" not in open("/proc/self/maps").read()"""
    done = shell.run(sys.executable, "-c", script)
    assert done.returncode == 0, done.stderr


def test_the_text_gives_reasons_and_devices_though_the_vendor_prints(copy):
    copy.plan["components"]["mpi"] |= {"enabled": False, "reason": "no mpi.h", "remedy": "Get it"}
    copy.add_double("double", DOUBLE % 'write(1, "banner", 6)', HEADER)
    done = text(copy)
    assert done.returncode == 0
    for words in ("off: no mpi.h", "loads: Double 1.0", "device 0: Abacus, 3.0 GiB"):
        assert words in done.stdout
    # Nothing here calls for MPI, and alcoll has no use for oneMKL.
    assert "Get it" not in done.stdout and "mkl" not in done.stdout.lower()
    assert done.stdout.endswith("Nothing is broken.\n")


@pytest.mark.slow
def test_the_mpiexec_on_the_path_is_the_one_that_is_tried(tmp_path):
    need("impi")
    found = report(Copy(tmp_path, "mpi-mpich"), PATH=f"{ENVS}/impi/bin:/usr/bin")
    trial = found["backends"]["mpi-mpich"]
    assert (trial["works"], trial["mpiexec"]) == (True, f"{ENVS}/impi/bin/mpiexec"), trial


def test_a_trial_leaves_the_users_job_alone(copy):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
        found = report(copy, **job, ALCOLL_TRACE=copy.folder / "trace.json")
        assert found["backends"]["tcp"]["works"] and not select.select([listener], [], [], 0)[0]
    assert not list(copy.folder.glob("trace*"))


def prefix_with(folder, launcher, *libraries):
    """An MPI of one's launcher and of some of MPICH's libraries."""
    need(launcher)
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/mpiexec").write_text(f'#!/bin/sh\nexec {ENVS / launcher}/bin/mpiexec "$@"')
    (folder / "bin/mpiexec").chmod(0o755)
    (folder / "lib").mkdir()
    (folder / "lib/mpich").symlink_to(ENVS / "mpich/lib/mpich")
    for name in libraries:
        shutil.copy(ENVS / "mpich/lib" / name, folder / "lib")
    return folder


def test_another_familys_launcher_proves_nothing(tmp_path):
    copy = Copy(tmp_path, "mpi-mpich", "mpi-abi")
    home = prefix_with(tmp_path / "mpi", "openmpi", "libmpi.so.12", "libmpi_abi.so.1")
    done = text(copy, ALCOLL_MPI_HOME=home)
    assert done.stdout.endswith("No fault was found. Not tried: mpi-mpich, mpi-abi.\n")


@pytest.mark.slow
def test_the_library_beside_the_mpiexec_is_enough(tmp_path):
    copy = Copy(tmp_path, "mpi-abi")
    copy.plan["plugins"][0]["libraries"] = []
    copy.save()
    home = prefix_with(tmp_path / "mpi", "mpich", "libmpi_abi.so.1")
    found = report(copy, PATH=f"{home}/bin:/usr/bin")
    assert found["backends"]["mpi-abi"]["works"] and found["findings"] == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_child(copy, shell, number):
    started = copy.folder / "started"
    os.mkfifo(started)
    copy.add_double("bad", DOUBLE % f'close(creat("{started}", 0600)); pause()', HEADER)
    process = shell.start(sys.executable, "-m", "alcoll", "doctor", PYTHONPATH=str(copy.folder))
    started.read_text()
    process.send_signal(number)
    assert shell.finish(process).returncode == 128 + number
    assert shell.alive() == []


@no_driver
def test_an_nccl_wheel_that_is_too_new_for_the_driver_is_named(tmp_path):
    copy = Copy(tmp_path, "nccl")
    (tmp_path / "nvidia/nccl/lib").mkdir(parents=True)
    shutil.copy(nvidia("nccl") / "lib/libnccl.so.2", tmp_path / "nvidia/nccl/lib")
    (tmp_path / "nvidia_nccl_cu13-2.28.9.dist-info").mkdir()
    found = report(copy, LD_LIBRARY_PATH=driver_double(tmp_path / "driver", 12080))
    assert any("runs on nvidia-nccl-cu13" in each["message"] for each in found["findings"])


def test_a_backend_that_loads_but_cannot_run_is_an_error(tmp_path):
    found = report(Copy(tmp_path, "mpi-openmpi"), OMPI_MCA_pml="absent")
    assert found["plugins"]["mpi-openmpi"]["loads"] and found["backends"]["shm"]["works"]
    assert not found["ok"] and found["backends"]["mpi-openmpi"]["works"] is False
    assert "an allreduce on two ranks ended" in about(found, "mpi-openmpi")["message"]


@pytest.mark.parametrize(
    ("script", "words"), [("exit 0", "ended with status 0"), ("sleep 600", "did not finish")]
)
def test_a_launcher_that_starts_no_rank_proves_nothing(tmp_path, script, words):
    copy = Copy(tmp_path, "mpi-mpich")
    (tmp_path / "bin").mkdir()
    mpiexec = tmp_path / "bin/mpiexec"
    mpiexec.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo HYDRA && exit\n{script}\n')
    mpiexec.chmod(0o755)
    found = report(copy, "--timeout", "3", PATH=f"{mpiexec.parent}:/usr/bin")
    assert not found["ok"] and words in about(found, "mpi-mpich")["message"]


@pytest.mark.slow
@pytest.mark.parametrize(("gpus", "nccl"), [(1, None), (2, True)])
def test_cuda_backends_are_tried_without_a_framework(gpus, nccl):
    env = os.environ | double.environment() | {"DOUBLE_DEVICES": str(gpus)}
    command = [sys.executable, "-m", "alcoll", "doctor", "--json"]
    backends = json.loads(run(*command, env=env))["backends"]
    assert (backends["host-transfer"]["works"], backends["nccl"]["works"]) == (True, nccl)


def test_a_warning_shows_in_doctor_and_once_when_its_plugin_loads(copy):
    copy.add_double("quiet", DOUBLE % "", HEADER)
    copy.add_double("double", DOUBLE % "", HEADER, warnings=["Mind the gap."])
    done = text(copy)
    assert (done.returncode, done.stdout.count("Mind the gap.")) == (0, 1)
    load = "import sys, alcoll; [alcoll._native.inspect_plugin(name) for name in sys.argv[1:]]"
    assert copy.python("-c", load, "quiet").stderr == ""
    assert copy.python("-c", load, "double", "double").stderr.count("Mind the gap.") == 1


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("table.abi_version = 999", "has plugin ABI 999"),
        ("raise(SIGKILL)", "crashed (Killed)"),
        ('write(2, "no licence", 10); _exit(3)', "ended with status 3\n  no licence"),
        ("garbage", "cannot load"),
        ("missing", "cannot load"),
    ],
)
def test_a_broken_plugin_gets_a_remedy_and_spares_the_others(copy, fault, words):
    copy.add_double("good", DOUBLE % "", HEADER)
    path = copy.add_double("bad", DOUBLE % ("" if fault.isalpha() else fault), HEADER)
    if fault == "garbage":
        path.write_text("not a library")
    elif fault == "missing":
        path.unlink()
    found = report(copy)
    finding = about(found, "bad")
    assert not found["ok"] and found["plugins"]["good"]["loads"]
    assert words in finding["message"] and "reinstall alcoll" in finding["remedy"].lower()


def test_a_plugin_that_hangs_is_given_up(copy):
    copy.add_double("bad", DOUBLE % "pause()", HEADER)
    done = text(copy, "--timeout", "0.2")
    assert done.returncode == 1
    assert "bad: loading it did not finish" in done.stdout and "Remedy: " in done.stdout


def test_an_absent_vendor_library_is_a_note(copy):
    vendor = copy.compile("libvendor.so", "", "-Wl,-soname,libvendor.so")
    copy.add_double("double", DOUBLE % "", HEADER, "-Wl,--no-as-needed", vendor)
    vendor.unlink()
    found = report(copy)
    assert found["ok"] and "libvendor.so: cannot open" in about(found, "double")["message"]
    assert about(found, "double")["level"] == "note"


def test_a_damaged_plan_gets_a_remedy(copy):
    (copy.plugins / "plan.json").write_text("{")
    done = text(copy)
    assert done.returncode == 1 and "Remedy: Reinstall alcoll" in done.stdout


@no_driver
def test_no_gpu_is_a_note_and_an_old_driver_an_error(tmp_path):
    copy = Copy(tmp_path, "cuda")
    assert about(report(copy), "cuda")["level"] == "note"
    found = report(copy, LD_LIBRARY_PATH=driver_double(tmp_path / "driver", 12020))
    assert not found["ok"] and found["driver"]["cuda"] == "12.2"
    remedy = about(found, "cuda")["remedy"]
    for words in (tmp_path / "driver/libcuda.so.1", "libalcoll_cuda.so", "ALCOLL_CUDA_MAJOR=12"):
        assert str(words) in remedy


def test_it_says_which_backend_cuda_tensors_would_use(copy):
    def route(**env):
        return tuple(report(copy, **env)["cuda_tensors"].values())

    assert route() == (None, "alcoll was built without CUDA")
    copy.add_double("cuda", DOUBLE % "", HEADER)
    assert "CUDA tensors  host-transfer: alcoll was built without NCCL" in text(copy).stdout
    assert route(ALCOLL_BACKEND="nccl")[0] is None
    nccl = copy.add_double("nccl", DOUBLE % "", HEADER)
    assert route() == ("nccl", "Double 1.0 loads; ranks that share a GPU use host-transfer")
    assert route(ALCOLL_BACKEND="host-transfer") == ("host-transfer", "ALCOLL_BACKEND says so")
    nccl.write_text("not a library")
    assert route() == ("host-transfer", "plugin nccl does not load")


def test_the_launcher_is_read_without_joining_its_job(copy):
    job = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    job |= {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
    launcher = report(copy, **job)["launcher"]
    assert (launcher["rank"], launcher["size"]) == (1, 2)
    assert text(copy, **job).stdout.endswith("No fault was found. Not tried: shm, tcp.\n")
    found = report(copy, **job | {"RANK": "first"})
    assert not found["ok"] and "RANK" in about(found, "launcher")["message"]


@pytest.mark.parametrize(
    ("mpi", "plugin"), [("openmpi", "mpi-openmpi"), ("mpich", "mpi-mpich"), ("impi", "mpi-mpich")]
)
def test_an_mpiexec_without_its_plugin_is_a_warning(copy, mpi, plugin):
    need(mpi)
    found = report(copy, PATH=ENVS / mpi / "bin")
    assert (found["mpiexec"]["plugin"], found["mpiexec"]["built"]) == (plugin, False)
    assert found["ok"] and f" MPI_HOME={ENVS / mpi}" in about(found, "mpiexec")["remedy"]
