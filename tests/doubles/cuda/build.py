"""Builds the double and the real plugins for it. Each part is kept until its sources change."""

import fcntl
import functools
import hashlib
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from harness import building
from harness.toolchains import ROOT, need, nvidia

HERE = Path(__file__).parent
NATIVE = ROOT / "rust/native"
CACHE = ROOT / "target/doubles"

LIBRARIES = {
    "libcuda.so.1": ["driver", "streams", "memory", "counters", "producer"],
    "libcudart.so.13": ["runtime", "kernels", "bodies"],
    "libnccl.so.2": ["nccl", "groups", "rules", "connections", "transfers", "arithmetic"],
}
FLAGS = ["-std=c++20", "-O1", "-fPIC", "-Wall", "-fno-strict-aliasing", "-ffp-contract=off"]
# Turns each load and store into a call of kernels.cpp. No sanitizer's runtime is linked.
INSTRUMENTED = [
    "-fsanitize=kernel-address,alignment",
    "-fno-sanitize-recover=alignment",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-stack=0",
    "--param=asan-globals=0",
]


def _cached(name, inputs, make):
    """The folder that `make` fills. `inputs` are files, and other values that it depends on."""
    digest = hashlib.sha256()
    for each in [Path(__file__), nvidia("cu13") / "include/cuda.h", *inputs]:
        digest.update(each.read_bytes() if isinstance(each, Path) else repr(each).encode())
    folder = CACHE / f"{name}-{digest.hexdigest()[:16]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            (folder / ".ready").touch()
    return folder


def _files(*folders):
    return sorted(path for folder in folders for path in folder.rglob("*") if path.is_file())


def _object(name):
    source, inputs = HERE / f"{name}.cpp", sorted(HERE.glob("*.h"))
    folders = [nvidia("cu13") / "include", nvidia("nccl") / "include"]
    command = ["g++", *FLAGS, *(f"-isystem{folder}" for folder in folders)]
    if name == "bodies":
        command += [*INSTRUMENTED, f"-I{NATIVE}/include", f"-I{NATIVE}/plugins"]
        inputs += _files(NATIVE / "include", NATIVE / "plugins/kernels")

    def make(folder):
        building.run(*command, "-c", source, "-o", folder / "part.o")

    return _cached(name, [source, *inputs, command], make) / "part.o"


@functools.cache
def libraries():
    """A folder with the three libraries."""
    need("cuda")
    names = [name for parts in LIBRARIES.values() for name in parts]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as workers:
        objects = dict(zip(names, workers.map(_object, names), strict=True))

    def link(folder):
        for soname, parts in LIBRARIES.items():
            flags = [f"-Wl,-soname={soname},-z,defs,-rpath=$ORIGIN"]
            if soname != "libcuda.so.1":
                flags.append(folder / "libcuda.so.1")
            if soname == "libcudart.so.13":
                # Its symbols carry its name as their version.
                flags.append("-Wl,--default-symver")
            building.run("g++", "-shared", *map(objects.get, parts), *flags, "-o", folder / soname)

    return _cached("libraries", list(objects.values()), link)


@functools.cache
def plugins():
    """A build of the CUDA and NCCL plugins that takes cudart from outside, unlike the wheel's."""
    env = building.environment("cuda", "nccl", ALCOLL_CUDART_LINK="shared")

    def make(folder):
        built = building.build(folder, env)
        assert built.status == 0, built.printed

    sources = _files(NATIVE / "include", NATIVE / "plugins", ROOT / "build_support/src")
    return _cached("plugins", sources, make)


@functools.cache
def _installation(names):
    """Links to the installed package, but with these plugins, and the double in place of wheels."""
    package = Path(find_spec("alcoll").origin).parent
    plan = json.loads((package / "plugins/plan.json").read_text())
    ours = json.loads((plugins() / "plan.json").read_text())
    files = {
        entry["name"]: (entry, folder / entry["file"])
        for folder, each in [(package / "plugins", plan), (plugins(), ours)]
        for entry in each["plugins"]
        if entry["name"] in names or entry["name"].startswith("mpi")
    }
    plan["plugins"] = [entry for entry, _ in files.values()]
    plan["components"]["nccl"] |= {"enabled": False, "reason": "this test leaves it out"}
    plan["components"] |= {name: ours["components"][name] for name in names}
    links = {f"alcoll/{path.name}": path for path in sorted(package.iterdir())}
    del links["alcoll/plugins"]
    links |= {f"alcoll/plugins/{path.name}": path for _, path in files.values()}
    links["nvidia/double/lib"] = libraries()

    def make(folder):
        for name, target in links.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(target)
        (folder / "alcoll/plugins/plan.json").write_text(json.dumps(plan))

    return _cached("installation", [plan, links], make)


def environment(nccl=True):
    """The variables under which `import alcoll` runs on the double."""
    need("cuda")
    installation = _installation(("cuda", "nccl") if nccl else ("cuda",))
    return {
        "PYTHONPATH": os.pathsep.join([str(installation), str(ROOT / "tests")]),
        "LD_LIBRARY_PATH": str(libraries()),
    }
