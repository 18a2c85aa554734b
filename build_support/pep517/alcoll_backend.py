"""maturin's PEP 517 backend, with the compilers that this machine lacks as build requirements."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

import alcoll_portable
from alcoll_requirements import missing_tools

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = Mapping[str, Any] | None


def _installed_maturin() -> Any:
    """`import maturin` would find the file of that name beside this one."""
    here = Path(__file__).resolve().parent
    spec = PathFinder.find_spec("maturin", [p for p in sys.path if Path(p).resolve() != here])
    if spec is None or spec.loader is None:
        raise SystemExit("Without build isolation, install maturin first: pip install maturin")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


maturin = _installed_maturin()

build_sdist = maturin.build_sdist
get_requires_for_build_sdist = maturin.get_requires_for_build_sdist
prepare_metadata_for_build_wheel = maturin.prepare_metadata_for_build_wheel
prepare_metadata_for_build_editable = maturin.prepare_metadata_for_build_editable


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    _export(config_settings)
    return [*maturin.get_requires_for_build_wheel(config_settings), *missing_tools()]


get_requires_for_build_editable = get_requires_for_build_wheel


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    _export(config_settings)
    if alcoll_portable.is_wanted():
        os.environ |= alcoll_portable.rust_environment()
    name = _failing_last(maturin.build_wheel, wheel_directory, config_settings, metadata_directory)
    if alcoll_portable.is_wanted():
        alcoll_portable.clean_sbom(Path(wheel_directory, name))
    return name


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    _export(config_settings)
    # maturin copies the plugins into the source tree, and removes none.
    shutil.rmtree("python/alcoll/plugins", ignore_errors=True)
    build = maturin.build_editable
    return _failing_last(build, wheel_directory, config_settings, metadata_directory)


def _export(config_settings: Settings) -> None:
    """Makes `-C ALCOLL_MPI=on` mean the same as the variable."""
    for name, value in (config_settings or {}).items():
        if name.startswith("ALCOLL_"):
            # A setting that is given twice arrives as a list.
            os.environ[name] = value if isinstance(value, str) else value[-1]


def _failing_last(build: Callable[..., str], *arguments: object) -> str:
    """Builds, and repeats the build script's failure after all that cargo and maturin add to it."""
    with tempfile.TemporaryDirectory() as folder:
        failure = Path(folder, "failure")
        os.environ["_ALCOLL_FAILURE_FILE"] = str(failure)
        # Nobody would see a warning, so the planner fails where a CUDA framework gets no plugin.
        os.environ["_ALCOLL_INSTALLER"] = "1"
        try:
            return build(*arguments)
        except SystemExit:
            if failure.exists():
                raise SystemExit("\n" + failure.read_text("utf-8")) from None
            raise
