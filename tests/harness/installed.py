"""A copy of the installed package, whose plan and plugins a test may alter."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from launch.processes import unavailable

import alcoll
from harness.building import Build
from harness.toolchains import need

PACKAGE = Path(alcoll.__file__).parent


def need_plugins(*names):
    """Skips the test if the wheel lacks these, as that of `make quick` does, or fails it in CI."""
    toolchains = {"nccl": "cuda", "sycl": "icpx", "mpi-abi": "mpich"}
    need(*(toolchains.get(name, name.removeprefix("mpi-")) for name in names))
    built = {plugin["name"] for plugin in alcoll.build_info()["plugins"]}
    if missing := set(names) - built:
        unavailable(f"the installed wheel lacks {sorted(missing)}")


def installed_build(*names):
    """The wheel's own build, for tests that would otherwise repeat it. It has no logs."""
    need_plugins(*names)
    return Build(PACKAGE / "plugins", 0, "")


class Copy:
    """Starts with the plugins named, in an interpreter that sees no other package."""

    def __init__(self, folder, *names):
        need_plugins(*names)
        self.folder = folder
        self.plugins = folder / "alcoll/plugins"
        shutil.copytree(PACKAGE, folder / "alcoll")
        self.plan = alcoll.build_info()
        self.plan["plugins"] = [entry for entry in self.plan["plugins"] if entry["name"] in names]
        self.plan["warnings"] = []
        self.save()

    def save(self):
        (self.plugins / "plan.json").write_text(json.dumps(self.plan))

    def compile(self, name, source, *flags):
        path = self.plugins / name
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-o", path, *flags]
        subprocess.run(command, input=source, text=True, check=True)
        return path

    def add_double(self, name, source, *flags, warnings=()):
        path = self.compile(f"lib{name}.so", source, *flags)
        self.plan["plugins"].append({"name": name, "file": path.name, "warnings": warnings})
        self.plan["warnings"] += warnings
        self.save()
        return path

    def python(self, *arguments, **env):
        env = {"PYTHONPATH": self.folder, "PATH": self.folder / "bin"} | env
        return subprocess.run(
            [sys.executable, "-S", *arguments],
            cwd=self.folder,
            env={name: os.fspath(value) for name, value in env.items()},
            capture_output=True,
            text=True,
            timeout=120,
        )
