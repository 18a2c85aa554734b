"""Fresh environments, and what must hold in one after alcoll is installed."""

import json
import os
import sys
import venv
from pathlib import Path

from harness.building import dynamic, environment, run
from harness.toolchains import ROOT

UV = Path(sys.executable).parent / "uv"

# Builds under these share their dependencies, and take a fraction of the time of a real one.
CHEAP = {
    "CARGO_TARGET_DIR": ROOT / "target/build-tests",
    "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0",
    "CARGO_PROFILE_RELEASE_LTO": "off",
    "CARGO_PROFILE_RELEASE_CODEGEN_UNITS": "16",
    "CARGO_PROFILE_DEV_DEBUG": "0",
}

JOB = """
import array, importlib.util, alcoll
assert not any(map(importlib.util.find_spec, ["numpy", "torch", "tensorflow", "jax"]))
print(alcoll.allreduce(array.array("d", [alcoll.rank(), 1])).tolist())
"""

FRAMEWORKS = ("torch", "JAX", "CuPy", "TensorFlow")


class Target:
    """An environment whose packages are only the files by which a build recognises them."""

    def __init__(self, prefix: Path) -> None:
        venv.create(prefix, symlinks=True)
        self.prefix, self.python = prefix, prefix / "bin/python"
        [self.site] = prefix.glob("lib/python*/site-packages")

    def add(self, name: str, version: str = "1.0", requires: str = "") -> None:
        record = self.site / f"{name}-{version}.dist-info"
        record.mkdir()
        fields = {"Metadata-Version": "2.1", "Name": name, "Version": version}
        fields |= {"Requires-Dist": requires} if requires else {}
        (record / "METADATA").write_text("".join(f"{k}: {v}\n" for k, v in fields.items()))

    def add_framework(self, name: str, cuda: int | None) -> None:
        """Only torch can be one for no CUDA."""
        match name:
            case "torch":
                self.add("torch")
                (self.site / "torch").mkdir()
                line = f"cuda: Optional[str] = {cuda and f'{cuda}.4'!r}\n"
                (self.site / "torch/version.py").write_text(line)
            case "JAX":
                self.add(f"jax_cuda{cuda}_plugin")
            case "CuPy":
                self.add(f"cupy_cuda{cuda}x")
            case "TensorFlow":
                runtime = "nvidia-cuda-runtime" + ("-cu12" if cuda == 12 else "")
                self.add("tensorflow", requires=f'{runtime}>={cuda}; extra == "and-cuda"')
                self.add(runtime.replace("-", "_"), f"{cuda}.0.96")

    def environment(self, **settings: object) -> dict[str, str]:
        """That of a build for it, with CUDA and NCCL at their defaults, and no other venv."""
        folders = [each for each in os.get_exec_path() if not Path(each, "../pyvenv.cfg").exists()]
        path = os.pathsep.join([str(self.python.parent), *folders])
        own = {"PATH": path, "VIRTUAL_ENV": self.prefix, "PYO3_PYTHON": self.python}
        return environment(**{"ALCOLL_CUDA": None, "ALCOLL_NCCL": None} | own | settings)


def new_environment(prefix, python=sys.executable, **options):
    run(python, "-m", "venv", prefix, **options)
    return prefix


def unpacked_sdist(folder):
    run(UV, "build", "--sdist", "--out-dir", folder, ROOT)
    [sdist] = folder.glob("*.tar.gz")
    (folder / "un packed").mkdir()
    run("tar", "--extract", "--file", sdist, cwd=folder / "un packed")
    [source] = (folder / "un packed").iterdir()
    # Otherwise cargo would take the artifacts in a shared folder for up to date.
    for path in source.rglob("*"):
        path.touch()
    return source


def installed_plugins(prefix):
    """Their folder, and their entries in the plan by name."""
    [folder] = {path.resolve() for path in prefix.glob("lib/python*/site-packages/alcoll/plugins")}
    plan = json.loads((folder / "plan.json").read_text())
    files = {plugin["file"] for plugin in plan["plugins"]}
    assert {path.name for path in folder.iterdir()} == files | {"plan.json"}
    extension = folder.parent / "_native.abi3.so"
    assert {name.partition(".")[0] for name in dynamic(extension, "NEEDED")} <= {
        *("libc", "libm", "libdl", "librt", "libpthread", "libutil", "libgcc_s"),
        *("ld-linux-x86-64", "ld-linux-aarch64"),
    }
    return folder, {plugin["name"]: plugin for plugin in plan["plugins"]}


def run_job(prefix, *, python=None, launcher=None, **options):
    """Runs an allreduce on three ranks that have no framework."""
    launcher = launcher or [prefix / "bin/alcoll", "run"]
    python = python or [prefix / "bin/python"]
    output = run(*launcher, "-n", "3", *python, "-c", JOB, cwd=prefix, **options)
    # Other launchers than ours may mix the ranks' lines.
    assert output.replace("\n", "") == "[3.0, 3.0]" * 3


def run_spawn(prefix, **options):
    """A plain install brings all that `spawn` needs."""
    program = "import alcoll; print(alcoll.spawn(lambda: alcoll.allreduce(1), 2))"
    assert run(prefix / "bin/python", "-c", program, cwd=prefix, **options).strip() == "[2, 2]"
