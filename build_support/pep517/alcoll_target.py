"""The CUDA framework in the environment that alcoll is being installed into.

The planner runs this text as a program, so it imports only the standard library. No framework is
imported: that takes seconds, and can fail without a driver.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple


class Framework(NamedTuple):
    name: str
    version: str
    # The major version.
    cuda: int
    # The folder of packages that holds it.
    site: str
    # The home of the environment's NCCL wheel, if that is for the same CUDA.
    nccl: str | None


class _Package(NamedTuple):
    version: str
    record: Path


_Packages = dict[str, _Package]

# As uv, pip and build name their temporary environments.
_BUILD_ENVIRONMENT = re.compile(r"/builds-v\d+/\.tmp|/(pip-)?build-env-\w{8}(/|$)")


def cuda_framework() -> Framework | None:
    """Of several, the first of torch, JAX, CuPy and TensorFlow."""
    packages = _packages(_target_python())
    for name, package, cuda in _cuda_builds(packages):
        site = str(package.record.parent)
        return Framework(name, package.version, cuda, site, _nccl(packages, cuda))
    return None


def _target_python() -> Path:
    """pip builds with the target's Python. uv does not name the target, so its search is redone."""
    if not _BUILD_ENVIRONMENT.search(sys.prefix):
        return Path(sys.executable)
    for prefix in _likely_targets():
        python = prefix / "bin/python"
        if not _BUILD_ENVIRONMENT.search(str(prefix)) and os.path.exists(python):
            return python
    # That of `uv pip install --system`.
    return Path(sys.executable).resolve()


def _likely_targets() -> Iterator[Path]:
    def is_venv(prefix: Path) -> bool:
        return prefix.is_absolute() and os.path.exists(prefix / "pyvenv.cfg")

    # uv overwrites VIRTUAL_ENV, but an activated environment is also on PATH.
    yield from filter(is_venv, (Path(folder).parent for folder in os.get_exec_path()))
    conda = os.environ.get("CONDA_PREFIX")
    if conda and os.environ.get("CONDA_DEFAULT_ENV") != "base":
        yield Path(conda)
    # The shell's folder: the build runs in that of the source.
    here = Path(os.environ.get("PWD", "/"))
    yield from filter(is_venv, (folder / ".venv" for folder in (here, *here.parents)))


def _sites(python: Path) -> list[str]:
    # pip hides the target's packages from a build with these two.
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE")
    env = {name: value for name, value in os.environ.items() if name not in hiding}
    command = [str(python), "-c", "import sys; print('', *sys.path, sep='\\n')"]
    try:
        own = os.fsdecode(subprocess.run(command, env=env, capture_output=True).stdout)
    except OSError:
        own = ""
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep) + own.splitlines()
    return list(filter(os.path.isabs, folders))


def _packages(python: Path) -> _Packages:
    """By the names of their records alone, since a cluster's file system opens files slowly."""
    packages: _Packages = {}
    for site in _sites(python):
        for record in sorted(Path(site).glob("*.*-info")):
            if found := re.fullmatch(r"(\w+)-([^-]+).*\.(dist|egg)-info", record.name):
                packages.setdefault(found[1].lower(), _Package(found[2], record))
    return packages


def _cuda_builds(packages: _Packages) -> Iterator[tuple[str, _Package, int]]:
    if (torch := packages.get("torch")) and (cuda := _cuda_of_torch(torch)):
        yield "torch", torch, cuda
    for title, pattern in [("JAX", r"jax_cuda(\d\d)_plugin"), ("CuPy", r"cupy_cuda(\d\d)x")]:
        for name, package in packages.items():
            if found := re.fullmatch(pattern, name):
                yield title, package, int(found[1])
    for tensorflow in filter(None, map(packages.get, ("tensorflow", "tf_nightly"))):
        if cuda := _cuda_of_tensorflow(tensorflow, packages):
            yield "TensorFlow", tensorflow, cuda


def _cuda_of_torch(torch: _Package) -> int | None:
    """Its builds for the CPU, ROCm and XPU have the same name, and `cuda = None` there."""
    try:
        text = torch.record.with_name("torch").joinpath("version.py").read_text("utf-8")
    except OSError:
        return None
    found = re.search(r"""^cuda\b[^=\n]*= *['"](\d+)\.""", text, re.MULTILINE)
    return int(found[1]) if found else None


def _cuda_of_tensorflow(tensorflow: _Package, packages: _Packages) -> int | None:
    """Its one wheel also serves the CPU. The extra `and-cuda` adds the runtime that it names."""
    for requirement in metadata.Distribution.at(tensorflow.record).requires or []:
        named = re.match(r"nvidia[-_]cuda[-_]runtime([-_]cu\d+)?", requirement)
        if named and (runtime := packages.get(named[0].replace("-", "_"))):
            return int(runtime.version.partition(".")[0])
    return None


def _nccl(packages: _Packages, cuda: int) -> str | None:
    # The wheels for different CUDAs overwrite each other's files.
    wheels = [name for name in packages if name.startswith("nvidia_nccl_cu")]
    if wheels != [f"nvidia_nccl_cu{cuda}"]:
        return None
    return str(packages[wheels[0]].record.with_name("nvidia") / "nccl")


if __name__ == "__main__":
    framework = cuda_framework()
    print(json.dumps(framework and framework._asdict()))
