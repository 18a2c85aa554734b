"""The SYCL and oneCCL plugins, built through CMake with the real icpx and oneCCL."""

import pytest
from harness.building import build, describe, environment, plan_for, symbols
from harness.installed import installed_build
from harness.toolchains import ENVS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def with_icpx():
    return installed_build("sycl", "oneccl")


def test_sycl_lists_the_cpu_device(with_icpx):
    report = describe(with_icpx.plugin("sycl"))
    assert report["built"] == 20250302
    assert report["devices"] and all(name and memory > 0 for name, memory in report["devices"])
    missing = f"FAILED: describing a device: there is no SYCL device {report['count']}"
    assert report["past_the_end"].startswith(missing)


def test_kernels_are_compiled_for_exact_division(with_icpx):
    # A CPU divides exactly in any case, so only the option that a GPU's driver gets can show this.
    assert b"-cl-fp32-correctly-rounded-divide-sqrt" in with_icpx.plugin("sycl").read_bytes()


def test_an_exception_of_the_sycl_runtime_becomes_a_status(with_icpx):
    report = describe(with_icpx.plugin("sycl"), ONEAPI_DEVICE_SELECTOR="no such selector")
    assert report["device_count"].startswith("FAILED: listing SYCL devices: ")
    assert "no such selector" in report["device_count"]


def test_oneccl_loads_with_no_library_path(with_icpx):
    report = describe(with_icpx.plugin("oneccl"))
    assert report["text"] == "oneCCL 2021.17.2 (host and SYCL memory)"
    assert report["built"] == report["running"] == 20211702
    assert symbols(with_icpx.plugin("oneccl"), "defined") == ["alcoll_plugin_entry"]


def test_oneccl_without_icpx_serves_host_memory(tmp_path):
    home = tmp_path / "one ccl; $x, 'y'"
    env = environment("oneccl")
    home.symlink_to(ENVS / "oneccl")
    plan = plan_for(env)
    plan["plugins"][0]["late_include_dirs"] = [str(home / "include")]
    plan["plugins"][0]["rpaths"].append(str(home / "lib"))
    built = build(tmp_path / "out put", env, plan)
    assert built.plan["plugins"][0]["tool"]["cxx_compiler"]["family"] != "intel"
    assert not any("sycl" in name for name in symbols(built.plugin("oneccl"), "undefined"))
    assert describe(built.plugin("oneccl"))["text"] == "oneCCL 2021.17.2 (host memory only)"


def test_a_failure_under_cmake_ends_with_the_compilers_error(tmp_path):
    env = environment("oneccl")
    plan = plan_for(env)
    plan["plugins"][0]["late_include_dirs"] = []
    lines = build(tmp_path / "out", env, plan).failure.splitlines()
    assert "the oneccl plugin could not be built" in lines[0] and "oneapi/ccl.hpp" in lines[0]
    assert len(lines) < 12 and not any("panicked" in line for line in lines)
