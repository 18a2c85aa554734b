"""What the installed wheel loads, when, and from where."""

import json
import sys
from importlib import metadata
from pathlib import Path

import pytest
from harness.building import dynamic, run
from harness.installed import Copy, need_plugins
from harness.toolchains import nvidia

import alcoll

MAPPED = """
def mapped(*words):
    paths = {line.split()[-1] for line in open("/proc/self/maps")}
    return sorted(path for path in paths if any(f"/lib{word}" in path for word in words))
"""


def python(script):
    return run(sys.executable, "-c", MAPPED + script).splitlines()


def test_the_extension_needs_no_vendor_library():
    needed = {name.partition(".")[0] for name in dynamic(alcoll._native.__file__, "NEEDED")}
    assert "libc" in needed
    assert needed <= {
        *("libc", "libm", "libdl", "librt", "libpthread", "libutil", "libgcc_s"),
        *("ld-linux-x86-64", "ld-linux-aarch64"),
    }


def test_only_asking_for_a_plugin_loads_it():
    need_plugins("cuda")
    before, after = python("""
import alcoll
alcoll.build_info()
alcoll.barrier()
print(mapped("alcoll_", "cuda", "nccl", "mpi", "sycl", "ccl"))
alcoll._native.inspect_plugin("cuda")
print(*mapped("alcoll_"))""")
    assert (before, Path(after).name) == ("[]", "libalcoll_cuda.so")


def test_every_plugin_and_no_vendor_library_still_runs_shm(tmp_path):
    stranded = ("nccl", "mpi-mpich", "mpi-openmpi", "mpi-abi", "sycl", "oneccl")
    copy = Copy(tmp_path, "cuda", *stranded)
    for plugin in copy.plan["plugins"]:
        plugin["libraries"] = []
        # As on another machine, the folders of the build lead nowhere.
        file = copy.plugins / plugin["file"]
        image = file.read_bytes()
        for rpath in map(str.encode, dynamic(file, "RPATH", "RUNPATH")):
            image = image.replace(rpath, rpath.replace(b"/lib", b"/not"))
        file.write_bytes(image)
    copy.save()

    found = json.loads(copy.python("-m", "alcoll", "doctor", "--json").stdout)
    for name in ("nccl", "sycl", "oneccl"):
        assert not found["plugins"][name]["loads"]
    assert found["ok"] or found["driver"]["nvidia"], found["findings"]

    rank = "import alcoll; assert alcoll.allreduce(alcoll.rank() + 1, op='sum') == 3"
    done = copy.python("-m", "alcoll", "run", "-n", "2", sys.executable, "-S", "-c", rank)
    assert done.returncode == 0, done.stderr


def test_a_loaded_nccl_wins_over_a_wheels(tmp_path):
    copy = Copy(tmp_path, "nccl")
    # A library that cannot serve the plugin, so taking it would show.
    decoy = tmp_path / "nvidia/nccl/lib/libnccl.so.2"
    decoy.parent.mkdir(parents=True)
    copy.compile("decoy", "", "-Wl,-soname,libnccl.so.2").rename(decoy)
    real = nvidia("nccl") / "lib/libnccl.so.2"
    load = "import alcoll; print(*alcoll._native.inspect_plugin('nccl')['libraries'])\n"
    assert "undefined symbol: nccl" in copy.python("-c", load).stderr
    script = f"import ctypes; ctypes.CDLL({str(real)!r}); {load}print(*mapped('nccl.so'))"
    done = copy.python("-c", MAPPED + script)
    assert done.stdout.split() == [str(real.resolve())] * 2, done.stderr


@pytest.mark.slow
def test_the_plugin_takes_torchs_nccl_and_torch_still_imports():
    need_plugins("nccl")
    try:
        metadata.distribution("torch")
        wheel = metadata.distribution("nvidia-nccl-cu13")
    except metadata.PackageNotFoundError:
        pytest.skip("needs a CUDA build of torch")
    theirs = str(Path(wheel.locate_file("nvidia/nccl/lib/libnccl.so.2")).resolve())
    assert [theirs, theirs] == python("""
import alcoll
print(*alcoll._native.inspect_plugin("nccl")["libraries"])
import torch
assert torch.ones(2).sum() == 2
print(*mapped("nccl.so"))""")
