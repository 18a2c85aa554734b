"""Every way to install alcoll, each in a fresh environment outside the checkout.

Too slow for every run, so pytest takes this file only by name: `make release installs`.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
from harness.building import UNOPTIMISED, build, describe, dynamic, environment, gpu_code, run
from harness.installing import (
    CHEAP,
    UV,
    installed_plugins,
    new_environment,
    run_job,
    unpacked_sdist,
)
from harness.toolchains import ENVS, ROOT, need

pytestmark = pytest.mark.timeout(1800)

NEWEST = ENVS / "newest-python/bin/python"
NOBODY = 65534
OF_THE_SDIST = "tests/tools/test_readme.py"
# No variable of the checkout or of a toolchain helps the installed package.
BARE = {"PATH": os.defpath, "HOME": str(Path.home())}

BESIDE_TORCH = """
import json, sys, alcoll
if sys.argv[1].startswith("torch"):
    import torch
cuda, nccl = map(alcoll._native.inspect_plugin, ["cuda", "nccl"])
import torch
assert alcoll.allreduce(torch.ones(2)).sum() == 2
mapped = {line.split()[-1] for line in open("/proc/self/maps") if "/libnccl.so" in line}
print(json.dumps({"torch": torch.version.cuda, "cuda": cuda["version"], "mapped": list(mapped)}))
"""

DOUBLE_ENVIRONMENT = """
import json
from doubles.cuda import build
print(json.dumps(build.environment(torch=True)))
"""

ON_CUDA_TENSORS = """
import os, sys, alcoll, torch, torch.distributed as dist
from doubles.cuda import control
for module in (alcoll._native, torch):
    assert os.path.realpath(module.__file__).startswith(os.path.realpath(sys.prefix)), module
torch.cuda.set_device(alcoll.rank())
def mine(): return torch.arange(2.0, device="cuda") + 10 * alcoll.rank()
def check(call, expected):
    before = control.nccl_launches()
    x = call(mine())
    assert x.is_cuda and x.tolist() == expected, (x, expected)
    assert control.nccl_launches() > before, "it went around NCCL"

check(alcoll.allreduce, [10, 12])
check(lambda x: alcoll.broadcast(x, root=1), [10, 11])
dist.init_process_group("alcoll")
check(lambda x: dist.all_reduce(x) or x, [10, 12])
check(lambda x: dist.broadcast(x, 1) or x, [10, 11])
dist.destroy_process_group()
print("right")
"""


def released(pattern, name="alcoll"):
    found = list(ROOT.glob(f"target/dist/{name}-{pattern}"))
    assert len(found) == 1, "Run `make release` first."
    return found[0]


def pip(prefix, *arguments, **options):
    run(prefix / "bin/pip", "install", *arguments, cwd=prefix, timeout=1700, **options)


def uv(prefix, *arguments, **options):
    command = [UV, "pip", "install", "--python", prefix / "bin/python"]
    run(*command, *arguments, cwd=prefix, timeout=1700, **options)


def train(prefix, *emulator):
    """The job of `make demo`, after one without NumPy."""
    python = [*emulator, prefix / "bin/python"]
    run_job(prefix, python=python, env=BARE)
    uv(prefix, "numpy")
    script = shutil.copy(ROOT / "examples/allreduce.py", prefix)
    output = run(prefix / "bin/alcoll", "run", "-n", "4", *python, script, cwd=prefix, env=BARE)
    assert "identical on 4 of 4 ranks" in output


@pytest.fixture
def prefix(tmp_path):
    return new_environment(tmp_path / "env")


@pytest.fixture(scope="module")
def cheap(tmp_path_factory):
    """A new target folder: cargo takes an sdist's old files for ones that it has compiled."""
    folder = tmp_path_factory.mktemp("cargo")
    yield CHEAP | {"CARGO_TARGET_DIR": folder / "tar get"}
    shutil.rmtree(folder)


def test_wheel_with_pip(prefix):
    pip(prefix, released("*.whl"))
    mpis = {"mpi-abi", "mpi-mpich", "mpi-openmpi"}
    assert installed_plugins(prefix)[1].keys() == {"cuda", "nccl", "sycl", "oneccl", *mpis}
    train(prefix)
    tool = prefix / "bin/alcoll"
    run(tool, "run", "-n", "3", tool, "check", cwd=prefix, env=BARE)
    # No vendor's library is installed, and that is no fault.
    assert json.loads(run(tool, "doctor", "--json", env=BARE))["ok"]


def test_wheel_with_uv_on_the_newest_python(tmp_path):
    run(UV, "venv", "--python", NEWEST, tmp_path)
    uv(tmp_path, released("*.whl"))
    train(tmp_path)


def test_wheel_on_glibc_2_28(tmp_path):
    # conda's Python and libstdc++ run on it, unlike the system's.
    run(UV, "venv", "--python", NEWEST, tmp_path)
    uv(tmp_path, released("*.whl"))
    [lib] = ENVS.glob("manylinux/*/sysroot/lib64")
    folders = f"{lib}:{NEWEST.parents[1]}/lib:{ENVS}/manylinux/lib"
    python = [lib / "ld-linux-x86-64.so.2", "--library-path", folders, tmp_path / "bin/python"]
    program = "import os, alcoll; alcoll._native.inspect_plugin('cuda')\n"
    program += "print(os.confstr('CS_GNU_LIBC_VERSION'))"
    assert run(*python, "-c", program, cwd=tmp_path, env=BARE).strip() == "glibc 2.28"
    run_job(tmp_path, python=python, env=BARE)


def test_a_shared_cudart_links_on_glibc_2_28(tmp_path: Path) -> None:
    """There, threads and dlopen are in libraries of their own."""
    gxx = ENVS / "manylinux/bin/x86_64-conda-linux-gnu-g++"
    env = environment("cuda", "nccl", ALCOLL_CUDART_LINK="shared", CUDAHOSTCXX=gxx, **UNOPTIMISED)
    built = build(tmp_path / "out", env)
    assert "libdl.so.2" in dynamic(built.plugin("cuda"), "NEEDED")
    assert "libpthread.so.0" in dynamic(built.plugin("nccl"), "NEEDED")


def test_wheel_for_a_user_who_is_not_root():
    user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
    # pytest's own folders are closed to other users.
    with tempfile.TemporaryDirectory() as home:
        wheel = shutil.copy(released("*.whl"), home)
        if user:
            os.chown(home, NOBODY, NOBODY)
        options = user | {"env": BARE | {"HOME": home}}
        prefix = new_environment(Path(home, "env"), NEWEST, cwd=home, **options)
        pip(prefix, "--no-index", "--no-deps", wheel, **options)
        assert (prefix / "bin/alcoll").stat().st_uid != 0
        run_job(prefix, **options)


def test_wheel_on_a_cpu_without_avx(prefix):
    qemu = shutil.which("qemu-x86_64")
    assert qemu, "Install qemu-user."
    emulator = [qemu, "-cpu", "Nehalem"]
    uv(prefix, released("*.whl"))
    train(prefix, *emulator)
    python = [*emulator, prefix / "bin/python"]
    lacks_avx = 'int main(void) { return __builtin_cpu_supports("avx") != 0; }'
    run("cc", "-xc", "-", "-o", prefix / "lacks_avx", input=lacks_avx)
    run(*emulator, prefix / "lacks_avx")
    launch = [prefix / "bin/alcoll", "run", "-n", "2"]
    run(*launch, *python, "-m", "alcoll", "check", cwd=prefix, env=BARE, timeout=900)


def libraries(prefix, plugin):
    program = f"import alcoll, json; print(json.dumps(alcoll._native.inspect_plugin({plugin!r})))"
    found = json.loads(run(prefix / "bin/python", "-c", program, cwd=prefix, env=BARE))
    return [Path(path) for path in found["libraries"]]


def test_wheel_finds_nccl_and_mpi_in_its_environment(prefix):
    uv(prefix, f"{released('*.whl')}[cuda,mpi]")
    for plugin in ("nccl", "mpi-mpich", "mpi-abi"):
        [library] = libraries(prefix, plugin)
        assert library.is_relative_to(prefix)
    env = BARE | {"ALCOLL_BACKEND": "mpi"}
    run_job(prefix, launcher=[prefix / "bin/mpiexec"], env=env)
    # An MPI from elsewhere is found by its launcher.
    env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    run_job(prefix, launcher=[ENVS / "openmpi/bin/mpiexec", "--oversubscribe"], env=env)
    shutil.rmtree(prefix)


def test_wheel_finds_oneapi_in_its_environment(prefix):
    uv(prefix, released("*.whl"), "--group", f"{ROOT}/pyproject.toml:oneccl")
    for plugin in ("sycl", "oneccl"):
        found = libraries(prefix, plugin)
        assert found and all(library.is_relative_to(prefix) for library in found)
    run_job(prefix, env=BARE | {"ALCOLL_BACKEND": "oneccl"})
    env = BARE | {"OCL_ICD_FILENAMES": str(prefix / "lib/libintelocl.so")}
    program = "import alcoll; print(alcoll.devices())"
    assert "sycl" in run(prefix / "bin/python", "-c", program, cwd=prefix, env=env)
    shutil.rmtree(prefix)


def test_wheel_runs_on_oneccl_2022(prefix: Path) -> None:
    uv(prefix, released("*.whl"), "--group", f"{ROOT}/pyproject.toml:oneccl-2022")
    found = libraries(prefix, "oneccl")
    assert found and all(library.is_relative_to(prefix) for library in found)
    run_job(prefix, env=BARE | {"ALCOLL_BACKEND": "oneccl"})
    report = json.loads(run(prefix / "bin/alcoll", "doctor", "--json", env=BARE))
    assert report["ok"] and report["plugins"]["oneccl"]["version"].startswith("oneCCL 2022.")
    shutil.rmtree(prefix)


def test_sdist_with_pip_on_the_newest_python(tmp_path, cheap):
    prefix = new_environment(tmp_path / "env", NEWEST)
    pip(prefix, "--no-cache-dir", released("*.tar.gz"), env=environment(**cheap))
    train(prefix)


def test_sdist_with_no_network(prefix: Path, tmp_path: Path, cheap: dict[str, object]) -> None:
    uv(prefix, "--group", f"{ROOT}/pyproject.toml:build", "cloudpickle", "numpy", "pytest")
    run("tar", "--extract", "--file", released("*.tar.gz"), cwd=tmp_path)
    [source] = tmp_path.glob("alcoll-*")
    # No crate is in a cache, and the namespace has no link but a loopback that is down.
    env = environment("mpich", **cheap, CARGO_HOME=tmp_path / "cargo", VIRTUAL_ENV=prefix)
    env["PATH"] = f"{prefix}/bin:{env['PATH']}"
    offline = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    install = [prefix / "bin/pip", "install", "--no-index", "--no-build-isolation", source]
    run(*offline, *install, env=env, timeout=1700)

    assert "mpi-mpich" in installed_plugins(prefix)[1]
    job = [prefix / "bin/alcoll", "run", "-n", "2", prefix / "bin/python", "examples/allreduce.py"]
    assert "identical on 2 of 2 ranks" in run(*job, cwd=source, env=BARE)
    uv(prefix, "--group", f"{source}/pyproject.toml:test")
    assert " passed" in run(prefix / "bin/pytest", OF_THE_SDIST, cwd=source, env=BARE)


def repair(wheel: Path, folder: Path) -> Path:
    """With the command in the docs, after one that excludes nothing has failed."""
    page = (ROOT / "docs/packaging.md").read_text().replace("\\\n", "")
    [command] = re.findall(r"^auditwheel repair (.*) dist/\S+$", page, re.M)
    tools = Path(sys.executable).parent
    auditwheel = [tools / "auditwheel", "repair", wheel]
    env = BARE | {"PATH": f"{tools}:{os.defpath}"}
    options = {"env": env, "cwd": folder}
    plain = subprocess.run(auditwheel, capture_output=True, text=True, timeout=240, **options)
    assert plain.returncode and "could not be located" in plain.stderr
    run(*auditwheel, *shlex.split(command), "--wheel-dir=repaired", **options)

    [repaired] = folder.glob("repaired/*")
    assert "-manylinux_" in repaired.name
    with zipfile.ZipFile(wheel) as before, zipfile.ZipFile(repaired) as after:
        binaries = [name for name in after.namelist() if ".so" in name]
        assert binaries and all(before.read(name) == after.read(name) for name in binaries)
    return repaired


def test_auditwheel_agrees_with_the_tag_of_the_release(tmp_path: Path) -> None:
    tags = repair(released("*.whl"), tmp_path).stem.rpartition("-")[2].split(".")
    assert "manylinux_2_28_x86_64" in tags


def test_auditwheel_repairs_a_portable_wheel(
    prefix: Path, tmp_path: Path, cheap: dict[str, object]
) -> None:
    settings = {"ALCOLL_PORTABLE": "on", "ALCOLL_CUDART_LINK": "shared", **cheap, **UNOPTIMISED}
    env = environment("cuda", "nccl", "mpich", **settings)
    run(prefix / "bin/pip", "wheel", "--no-deps", ROOT, cwd=tmp_path, env=env, timeout=1700)
    [wheel] = tmp_path.glob("*-linux_x86_64.whl")
    with zipfile.ZipFile(wheel) as archive:
        for folder in (ROOT, ENVS, cheap["CARGO_TARGET_DIR"], "/.cargo/"):
            marker = str(folder).encode()
            assert not [name for name in archive.namelist() if marker in archive.read(name)]

    uv(prefix, f"{repair(wheel, tmp_path)}[cuda,mpi]")
    for plugin in ("cuda", "nccl", "mpi-mpich"):
        found = libraries(prefix, plugin)
        assert found and all(library.is_relative_to(prefix) for library in found)
    run_job(prefix, launcher=[prefix / "bin/mpiexec"], env=BARE | {"ALCOLL_BACKEND": "mpi"})
    shutil.rmtree(prefix)


def test_git_url_with_pip(prefix, cheap):
    pip(prefix, "--no-cache-dir", f"git+{ROOT.as_uri()}", env=environment(**cheap))
    train(prefix)


def check_horovod(prefix):
    program = "from horovod.common import basics as hvd; hvd.init(); print(hvd.size())"
    job = [prefix / "bin/horovodrun", "-np", "2", prefix / "bin/python", "-c", program]
    assert "[1]<stdout>:2" in run(*job, cwd=prefix, env=BARE)


def test_the_checkout_and_its_horovod_with_pip(prefix, cheap):
    pip(prefix, "--no-cache-dir", ROOT, ROOT / "horovod", env=environment(**cheap))
    check_horovod(prefix)


@pytest.mark.parametrize("pattern", ["*.whl", "*.tar.gz"])
def test_horovod_comes_and_goes_with_its_own_distribution(prefix, pattern):
    pip(prefix, released("*.whl"), released(pattern, "alcoll_horovod"))
    check_horovod(prefix)
    run(prefix / "bin/pip", "uninstall", "--yes", "alcoll-horovod")
    program = "import importlib.util as u, alcoll.horovod; assert not u.find_spec('horovod')"
    run(prefix / "bin/python", "-c", program, cwd=prefix, env=BARE)
    assert not (prefix / "bin/horovodrun").exists()


def test_editable_with_pip(prefix, tmp_path, cheap):
    source = tmp_path / "source"
    run("git", "clone", "--quiet", ROOT, source)
    pip(prefix, "--editable", source, env=environment("mpich", **cheap))
    with (source / "python/alcoll/__init__.py").open("a") as module:
        module.write("edited = True\n")
    program = "import alcoll; assert alcoll.edited; alcoll._native.inspect_plugin('mpi-mpich')"
    run(prefix / "bin/python", "-c", program, cwd=prefix, env=BARE)
    train(prefix)


def test_uv_builds_the_sdist_and_fetches_nvcc_and_nccl(prefix, tmp_path, cheap):
    env = environment(ALCOLL_CUDA=None, ALCOLL_NCCL=None, **cheap, **UNOPTIMISED)
    # Or the build would take the tests' own environment for the target, and find NCCL there.
    env["PATH"] = f"{prefix}/bin:{env['PATH']}"
    source = unpacked_sdist(tmp_path)
    uv(prefix, "-C", "ALCOLL_NCCL=on", f"alcoll[cuda] @ {source.as_uri()}", env=env)

    folder, plugins = installed_plugins(prefix)
    assert plugins.keys() == {"cuda", "nccl"}
    assert describe(folder / "libalcoll_cuda.so")["versions"] == "OK"
    assert all(map(os.path.isdir, dynamic(folder / "libalcoll_nccl.so", "RUNPATH")))
    [nccl] = folder.parents[1].glob("nvidia/nccl/lib/libnccl.so.2")
    assert describe(nccl, folder / "libalcoll_nccl.so")["text"].startswith("NCCL 2.")
    train(prefix)


def run_on_the_double(prefix: Path) -> None:
    """The installed package and torch. The double cannot replace the static cudart in the
    installed plugins, so the same sources are linked with a shared one."""
    need("cuda")
    python = prefix / "bin/python"
    uv(prefix, "pytest")
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    double = json.loads(run(python, "-c", DOUBLE_ENVIRONMENT, cwd=prefix, env=env, timeout=900))
    job = [prefix / "bin/alcoll", "run", "-n", "2", python, "-c", ON_CUDA_TENSORS]
    assert run(*job, cwd=prefix, env=BARE | double).count("right") == 2


def check_beside_torch(prefix: Path, nccl: Path, *, torch: int, alcoll: int) -> None:
    """Each has that major version of CUDA, and both share one NCCL, whichever loads it."""
    for order in ("torch, load", "load, torch"):
        found = json.loads(run(prefix / "bin/python", "-c", BESIDE_TORCH, order, env=BARE))
        assert found["torch"].startswith(f"{torch}.")
        assert found["cuda"].startswith(f"CUDA {alcoll}.")
        assert found["mapped"] == [str(nccl)]


@pytest.mark.parametrize(
    ("installer", "torch", "major"),
    [("pip", "torch", 13), ("pip", "torch==2.6.*", 12), ("uv", "torch==2.8.*", 12)],
)
def test_a_plain_install_beside_cuda_torch(
    prefix: Path, installer: str, torch: str, major: int
) -> None:
    uv(prefix, torch, "numpy", "cloudpickle")
    freeze = [prefix / "bin/pip", "freeze", "--all"]
    before = run(*freeze).splitlines()
    unset = {f"ALCOLL_{name}": None for name in ("CUDA", "NCCL", "CUDA_ARCHS")}
    env = environment(**unset, **CHEAP)
    if installer == "pip":
        pip(prefix, ROOT, env=env)
    else:
        env |= {"VIRTUAL_ENV": str(prefix), "PATH": f"{prefix}/bin:{env['PATH']}"}
        run(UV, "pip", "install", ROOT, env=env, timeout=1700)
    assert [line for line in run(*freeze).splitlines() if not line.startswith("alcoll")] == before

    folder, plugins = installed_plugins(prefix)
    assert plugins.keys() == {"cuda", "nccl"}
    oldest = {12: "sm_50", 13: "sm_75"}[major]
    assert gpu_code(folder / "libalcoll_cuda.so") >= {oldest, "sm_90", "sm_120", "compute_120"}
    [nccl] = folder.parents[1].glob("nvidia/nccl/lib/libnccl.so.2")
    assert dynamic(folder / "libalcoll_nccl.so", "RUNPATH") == [str(nccl.parent)]
    check_beside_torch(prefix, nccl, torch=major, alcoll=major)
    report = json.loads(run(prefix / "bin/alcoll", "doctor", "--json", env=BARE))
    assert report["build"]["warnings"] == []
    seen = report["build"]["components"]["cuda"]["details"]["framework"]
    assert seen.startswith("torch ") and seen.endswith(f" for CUDA {major}")
    # The double stands for CUDA 13 only.
    if major == 13:
        run_on_the_double(prefix)

    # One wheel serves them all.
    uv(prefix, "--reinstall-package", "alcoll", released("*.whl"))
    check_beside_torch(prefix, nccl, torch=major, alcoll=12)
    assert json.loads(run(prefix / "bin/alcoll", "doctor", "--json", env=BARE))["ok"]
    shutil.rmtree(prefix)


def test_pip_builds_with_icx_and_fetches_cmake_and_mpi(prefix, cheap):
    need("icpx")
    intel = {"CC": "icx", "CXX": "icpx", "PATH": f"{os.environ['PATH']}:{ENVS}/icpx/bin"}
    env = environment("oneccl", ALCOLL_SYCL=None, ALCOLL_MPI="on", **intel, **cheap)
    dist = prefix / "dist"
    run(prefix / "bin/pip", "wheel", "--no-deps", ROOT, "--wheel-dir", dist, env=env, timeout=1700)
    [wheel] = dist.iterdir()
    pip(prefix, f"{wheel}[mpi]", env=env)

    folder, plugins = installed_plugins(prefix)
    assert {"sycl", "oneccl"} < plugins.keys()
    assert "host and SYCL" in describe(folder / plugins["oneccl"]["file"])["text"]
    mpi = plugins.get("mpi-mpich") or plugins["mpi-openmpi"]
    assert mpi["tool"]["compiler"]["family"] == "intel"
    if mpi["name"] == "mpi-mpich":
        assert "MPICH" in describe(prefix / "lib/libmpi.so.12", folder / mpi["file"])["text"]
    run_job(prefix, env=BARE)
