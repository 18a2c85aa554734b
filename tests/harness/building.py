"""Runs `alcoll-build` and the compilers for the tests of the build, and looks at what they make."""

import functools
import json
import os
import re
import struct
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.toolchains import PATH_WITH_CMAKE, ROOT, need, selecting

DOUBLES = ROOT / "tests/build/doubles"

# Halves nvcc's time, for tests that run no kernel. The wheel under test has the optimised ones.
UNOPTIMISED = {"NVCC_APPEND_FLAGS": "--Ofast-compile=max -Xcompiler=-O0"}

# A folder of its own, since `cargo test` and clippy lock the usual one for minutes.
BUILDER_CARGO = {"CARGO_TARGET_DIR": str(ROOT / "target/builder"), "CARGO_PROFILE_DEV_DEBUG": "0"}

_SETTING = re.compile(r"(ALCOLL|HOROVOD|CUDA|NCCL|MPI|I_MPI|CCL|CMPLR|ONEAPI|CMAKE)|(CC|CXX)$")


def run(*command, timeout=240, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment(*toolchains, **settings):
    """This process's environment, with only these toolchains on. `None` unsets a variable."""
    need(*(name for name in toolchains if name != "nccl"))
    env = {name: value for name, value in os.environ.items() if not _SETTING.match(name)}
    env |= {f"ALCOLL_{name}": "off" for name in ("CUDA", "NCCL", "MPI", "SYCL", "ONECCL")}
    # One architecture compiles several times faster than the default set.
    env |= {"PATH": PATH_WITH_CMAKE, "ALCOLL_CUDA_ARCHS": "90"} | selecting(*toolchains) | settings
    return {name: str(value) for name, value in env.items() if value is not None}


@functools.cache
def builder():
    command = ["cargo", "build", "--locked", "--package=alcoll-build", "--message-format=json"]
    output = run(*command, cwd=ROOT, env=os.environ | BUILDER_CARGO, timeout=None)
    messages = map(json.loads, output.splitlines())
    [program] = [message["executable"] for message in messages if message.get("executable")]
    return program


def plan_for(env):
    return json.loads(run(builder(), "plan", "--json", env=env))


def assume_absent(component: str) -> None:
    import pytest

    if _is_on_the_machine(component):
        pytest.skip(f"this machine has {component} of its own")


@functools.cache
def _is_on_the_machine(component: str) -> bool:
    # Whatever its version: without a Python, no framework has a say.
    env = environment(**{f"ALCOLL_{component}": "auto"}, PYO3_PYTHON="/no/python")
    return bool(plan_for(env)["plugins"])


@dataclass
class Build:
    """The outcome of `alcoll-build build`."""

    out: Path
    status: int
    printed: str

    @property
    def plan(self):
        assert self.status == 0, self.printed
        return json.loads((self.out / "plan.json").read_text())

    @property
    def files(self):
        return sorted(path.name for path in self.out.iterdir() if path.is_file())

    @property
    def failure(self):
        assert self.status == 1, self.printed
        return self.printed

    def plugin(self, name):
        assert name in [plugin["name"] for plugin in self.plan["plugins"]], self.printed
        return self.out / f"libalcoll_{name.replace('-', '_')}.so"

    def log(self, name):
        return (self.out / ".alcoll-work" / name / "build.log").read_text()


def build(out, env, plan=None):
    command = [builder(), "build", "--out", out]
    if plan is not None:
        saved = out.with_name("saved.json")
        saved.write_text(json.dumps(plan))
        command += ["--plan", saved]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    return Build(out, done.returncode, done.stdout + done.stderr)


def describe(*libraries, **variables):
    """What the last of these reports through the plugin ABI, in a process of its own."""
    env = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    env |= {name: str(value) for name, value in variables.items()}
    return json.loads(run(sys.executable, ROOT / "tests/build/describe.py", *libraries, env=env))


def dynamic(library, *tags):
    """Entries of the dynamic section as binutils reads them, a check on our own reader."""
    text = run("readelf", "--dynamic", library, env=os.environ | {"LC_ALL": "C"})
    return re.findall(rf"\((?:{'|'.join(tags)})\).*\[(.*)\]", text)


def symbols(library, kind):
    return run("nm", "--dynamic", f"--{kind}-only", "--format=just-symbols", library).split()


def gpu_images(file: Path) -> Iterator[tuple[str, bytes]]:
    """The code for each architecture in a file's fat binaries. PyPI's toolkit has no cuobjdump."""
    image = file.read_bytes()
    for header in re.finditer(re.escape(struct.pack("<IHH", 0xBA55ED50, 1, 16)), image):
        [size] = struct.unpack_from("<Q", image, header.end())
        entry = start = header.end() + 8
        while entry < start + size:
            kind, length, payload, number = struct.unpack_from("<H2xIQ12xI", image, entry)
            entry += length + payload
            yield f"{'compute' if kind == 1 else 'sm'}_{number}", image[entry - payload : entry]


def gpu_code(plugin: Path) -> set[str]:
    return {architecture for architecture, _ in gpu_images(plugin)}


def driver_double(folder, version=None):
    """A folder for LD_LIBRARY_PATH with a driver of that CUDA version, or with a stub."""
    folder.mkdir()
    defines = [f"-DDRIVER_VERSION={version}"] if version else []
    run("cc", "-shared", "-fPIC", *defines, DOUBLES / "libcuda.c", "-o", folder / "libcuda.so.1")
    return folder
