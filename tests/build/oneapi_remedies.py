"""Runs the printed remedies for oneAPI in fresh environments. Each must cure its fault.

Too slow for every run, so pytest takes this file only by name: `make oneapi-remedies`.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from build.remedies import User
from harness.building import assume_absent, builder, run
from harness.toolchains import ROOT

pytestmark = pytest.mark.timeout(1800)

JOB = """
import array, alcoll
assert alcoll.allreduce(array.array("i", [1] * 99)).tolist() == [2] * 99
assert "libccl.so.1" in open("/proc/self/maps").read()
"""
OF_2022 = ["oneccl==2022.1.2", "oneccl-devel==2022.1.2", "impi-rt==2021.18.1"]


class IntelUser(User):
    """Has the environment activated, and a home folder of its own."""

    def __init__(self, folder):
        super().__init__(folder)
        tools = {
            "CARGO_HOME": ".cargo",
            "RUSTUP_HOME": ".rustup",
            "XDG_CACHE_HOME": ".cache",
            "XDG_CONFIG_HOME": ".config",
        }
        for name, below in tools.items():
            self.env.setdefault(name, str(Path.home() / below))
        (folder / "tools/cmake").symlink_to(Path(sys.executable).with_name("cmake"))
        self.env |= {"HOME": str(folder), "PATH": f"{self.prefix}/bin:{self.env['PATH']}"}
        self.env |= {f"ALCOLL_{name}": "off" for name in ("CUDA", "NCCL", "MPI")}
        del self.env["ALCOLL_SYCL"], self.env["ALCOLL_ONECCL"]

    def planned(self, component):
        return json.loads(self.run(builder(), "plan", "--json").stdout)["components"][component]

    def replace(self, text, cwd=None):
        """Runs a remedy that may change versions, and gives the packages that it replaced."""
        [command] = re.findall(r":\n +(\S.* install .*)", text)
        before = self.packages()
        done = self.run("sh", "-c", command, cwd=cwd)
        assert done.returncode == 0, f"{command}\n{done.stderr}"
        return {name.partition("-")[0] for name in before - self.packages()}

    def job(self):
        launcher = [self.python, "-m", "alcoll", "run", "-n", "2"]
        return self.run(*launcher, self.python, "-c", JOB, ALCOLL_BACKEND="oneccl")

    def check(self, release):
        done = self.job()
        assert done.returncode == 0, done.stderr
        found = self.doctor()
        assert found["ok"] and found["plugins"]["oneccl"]["version"].startswith(f"oneCCL {release}")

    def pin(self, *requirements):
        """Installs what stands for a framework that pins these."""
        self.install(*requirements)
        [site] = self.prefix.glob("lib/python*/site-packages")
        (record := site / "framework-1.0.dist-info").mkdir()
        lines = ["Metadata-Version: 2.1", "Name: framework", "Version: 1.0"]
        lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
        (record / "METADATA").write_text("\n".join(lines))


@pytest.fixture
def user(tmp_path):
    assume_absent("SYCL")
    assume_absent("ONECCL")
    yield IntelUser(tmp_path)
    # Each takes gigabytes.
    shutil.rmtree(tmp_path)


def test_headers_alone_and_then_a_lost_runtime(user):
    user.install("oneccl-devel==2021.17.2")
    refused = user.planned("oneccl")
    assert "its headers are of 2021.17.2" in refused["reason"]
    user.replace(refused["remedy"], ROOT)
    user.check("2021.17.2")

    os.remove(user.prefix / "lib/libsycl.so.8")
    assert user.follow(user.remedy("oneccl")) == set()
    user.check("2021.17.2")
    run("uv", "pip", "uninstall", "oneccl", "intel-sycl-rt", "-p", user.python, env=user.env)
    assert user.follow(user.remedy("oneccl")) == {"oneccl", "intel_sycl_rt"}
    user.check("2021.17.2")


def test_no_oneccl_beside_a_frameworks_runtime_and_then_one_that_is_too_new(user):
    user.pin("intel-sycl-rt==2026.0.0")
    assert "oneccl" in user.follow(user.planned("oneccl")["remedy"], ROOT)
    user.check("2022.0")

    # It needs a newer runtime, and a libfabric that pip may not find.
    user.install("intel-sycl-rt==2026.2.1")
    user.install("--no-deps", "oneccl==2022.2.0", "oneccl-devel==2022.2.0")
    assert "it is oneCCL 2022.2.0" in user.planned("oneccl")["reason"]
    assert "this process has oneCCL 2022.2," in user.job().stderr
    assert user.replace(user.remedy("oneccl")) == {"oneccl", "oneccl_devel"}
    user.check("2022.1")


def test_a_release_of_another_year_that_came_after_the_build(user):
    user.follow(user.planned("oneccl")["remedy"], ROOT)
    user.check("2021.17.2")
    user.install(*OF_2022, "intel-sycl-rt==2026.1.0", "intel-opencl-rt==2026.1.0")
    assert user.follow(user.remedy("oneccl")) == set()
    user.check("2022.1")


def test_an_old_release_that_a_framework_pins(user):
    user.pin("oneccl==2021.16.2", "oneccl-devel==2021.16.2", "intel-sycl-rt==2025.2.2")
    failed = user.run(user.python, "-m", "pip", "install", ROOT, ALCOLL_ONECCL="on")
    assert "it is oneCCL 2021.16.2" in failed.stderr
    assert user.follow(failed.stderr, ROOT, ALCOLL_ONECCL="on") == {"alcoll", "cloudpickle"}
    assert user.doctor()["ok"]


def test_no_oneccl_beside_another_mpi_and_then_no_icpx(user):
    user.install("mpich")
    mpi = (user.prefix / "lib/libmpi.so.12").read_bytes()
    assert user.follow(user.planned("oneccl")["remedy"], ROOT) == {"alcoll", "cloudpickle"}
    assert (user.prefix / "lib/libmpi.so.12").read_bytes() == mpi
    user.check("2021.17.2 (host memory only)")

    if not shutil.which("micromamba"):
        pytest.skip("icpx needs micromamba")
    enable = "import alcoll; alcoll._native.inspect_plugin('sycl')"
    assert user.follow(user.run(user.python, "-c", enable).stderr) == set()
    user.check("2021.17.2 (host and SYCL memory)")
