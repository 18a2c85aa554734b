"""Helpers that programs take from Horovod. None loads a framework into the calling process."""

import contextlib
import functools
import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from alcoll.horovod.common import basics

_T = TypeVar("_T")

EXTENSIONS = ["tensorflow", "torch", "mxnet"]

# What each module needs. Keras runs on TensorFlow here.
_FRAMEWORKS = {
    "torch": "torch",
    "tensorflow": "tensorflow",
    "tensorflow.keras": "tensorflow",
    "keras": "tensorflow",
}
_GPU_TESTS = {
    "torch": "torch.cuda.is_available()",
    "tensorflow": "tensorflow.config.list_physical_devices('GPU')",
}


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether the framework of `horovod.<ext_base_name>` is supported, and installed."""
    framework = _FRAMEWORKS.get(ext_base_name)
    return framework is not None and importlib.util.find_spec(framework) is not None


def check_extension(ext_name: str, ext_env_var: str, pkg_path: str, *args: str) -> None:
    """Raise ImportError unless a module such as "horovod.torch" is available."""
    if not extension_available(ext_name.removeprefix("horovod.")):
        raise ImportError(f"{ext_name} is not available: its framework is missing, or unsupported")


@functools.cache
def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether that framework sees a GPU. Another process asks, so that this one may still fork."""
    if not extension_available(ext_base_name):
        return False
    framework = _FRAMEWORKS[ext_base_name]
    program = f"import sys; sys.path[:] = sys.argv[1:]; import {framework}\n"
    program += f"sys.exit(not {_GPU_TESTS[framework]})"
    command = [sys.executable, "-c", program, *map(str, sys.path)]
    return (
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=not verbose).returncode
        == 0
    )


def _with_verbose(question: Callable[[], _T]) -> Callable[..., _T]:
    return lambda verbose=False: question()


mpi_built = _with_verbose(basics.mpi_built)
gloo_built = _with_verbose(basics.gloo_built)
nccl_built = _with_verbose(basics.nccl_built)
ddl_built = _with_verbose(basics.ddl_built)
ccl_built = _with_verbose(basics.ccl_built)


@contextlib.contextmanager
def env(**kwargs: str | None) -> Iterator[None]:
    """Set these variables for a while. None leaves one as it is."""
    wanted = {name: value for name, value in kwargs.items() if value is not None}
    former = {name: os.environ[name] for name in wanted if name in os.environ}
    try:
        os.environ.update(wanted)
        yield
    finally:
        for name in wanted:
            os.environ.pop(name, None)
        os.environ.update(former)


def num_rank_is_power_2(num_rank: int) -> bool:
    return num_rank > 0 and int(num_rank).bit_count() == 1


def split_list(l: Sequence[_T], n: int) -> list[Sequence[_T]]:  # noqa: E741
    """`n` consecutive parts, of which the first may be one longer than the last."""
    parts, start = [], 0
    for left in range(n, 0, -1):
        length = -((start - len(l)) // left)
        parts.append(l[start : start + length])
        start += length
    return parts


def is_iterable(x: Any) -> bool:
    with contextlib.suppress(TypeError):
        return iter(x) is not None
    return False


def is_version_greater_equal_than(ver: str, target: str) -> bool:
    """`target` is major.minor.patch."""
    from packaging.version import Version

    if not (isinstance(ver, str) and isinstance(target, str) and target.count(".") == 2):
        raise ValueError(f"expected a version and a major.minor.patch, not {ver!r} and {target!r}")
    return Version(ver) >= Version(target)
