"""The compile stage with the real MPIs: paths, failures, and what is left in the output folder."""

import shutil

import pytest
from harness.building import build, describe, dynamic, environment, plan_for, symbols
from harness.toolchains import ENVS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("mpi", "name", "library", "vendor"),
    [
        ("openmpi", "mpi-openmpi", "libmpi.so.40", "Open MPI"),
        ("mpich", "mpi-mpich", "libmpi.so.12", "MPICH"),
        ("impi", "mpi-mpich", "libmpi.so.12", "Intel"),
        ("mpich", "mpi-abi", "libmpi_abi.so.1", "MPICH"),
    ],
)
def test_an_mpi_plugin_names_no_library_and_runs_on_its_own(tmp_path, mpi, name, library, vendor):
    plugin = build(tmp_path, environment(mpi)).plugin(name)
    assert not [needed for needed in dynamic(plugin, "NEEDED") if "mpi" in needed]
    assert symbols(plugin, "defined") == ["alcoll_plugin_entry"]
    assert vendor in describe(ENVS / mpi / "lib" / library, plugin)["text"]


def test_three_mpis_give_one_plugin_for_each_family(tmp_path):
    built = build(tmp_path, environment("openmpi", "mpich", "impi"))
    plugins = [f"libalcoll_mpi_{family}.so" for family in ("abi", "mpich", "openmpi")]
    assert built.files == [*plugins, "plan.json"]
    assert "Intel" in describe(ENVS / "impi/lib/libmpi.so.12", built.plugin("mpi-mpich"))["text"]


def test_no_plugin_outlives_its_setting_and_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "libalcoll_mpi_mpich.so" in build(tmp_path, environment("mpich")).files
    built = build(tmp_path, environment())
    assert (built.files, built.plan["plugins"]) == (["notes.txt", "plan.json"], [])

    build(tmp_path, environment("mpich")).plugin("mpi-mpich")
    failed = build(tmp_path, environment(ALCOLL_MPI="perhaps"))
    assert "ALCOLL_MPI" in failed.failure and failed.files == ["notes.txt"]


def test_shell_text_in_a_path_is_never_run(tmp_path):
    env = environment("mpich", "cuda", ALCOLL_CUDA="auto")
    plan = plan_for(env)
    for plugin in plan["plugins"]:
        plugin["required"] = False
        plugin["include_dirs"].append(f"/x/$(touch {tmp_path}/ran)")
    built = build(tmp_path / "out", env, plan)
    assert built.files == ["libalcoll_mpi_abi.so", "libalcoll_mpi_mpich.so", "plan.json"]
    assert "nvcc cannot take a path" in built.plan["components"]["cuda"]["reason"]
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def broken_mpi(tmp_path):
    """An MPI that passes the probe, with a header that does not compile."""
    environment("mpich")
    home = tmp_path / "broken"
    shutil.copytree(ENVS / "mpich/include", home / "include")
    (home / "lib").symlink_to(ENVS / "mpich/lib")
    with (home / "include/mpi.h").open("a") as header:
        header.write("#warning noise\n" * 50 + "#error this header is damaged\n")
    return home


def test_auto_skips_a_plugin_that_does_not_compile(tmp_path, broken_mpi):
    built = build(tmp_path / "out", environment(ALCOLL_MPI="auto", MPI_HOME=broken_mpi))
    assert "libalcoll_mpi_mpich.so" not in built.files
    assert "mpi-mpich" not in [plugin["name"] for plugin in built.plan["plugins"]]
    assert any("this header is damaged" in warning for warning in built.plan["warnings"])


def test_a_required_plugin_fails_with_the_cause_in_the_last_lines(tmp_path, broken_mpi):
    built = build(tmp_path / "out", environment("mpich", ALCOLL_MPI_HOME=broken_mpi))
    lines = built.failure.splitlines()
    assert len(lines) < 12 and "this header is damaged" in lines[0]
    assert "ALCOLL_MPI=off" in lines[-1] and "noise" not in built.failure
    assert "noise" in built.log("mpi-mpich")
    assert built.files == []


def test_required_nccl_makes_a_failure_of_cuda_fatal(tmp_path):
    env = environment("cuda", "nccl", NVCC_APPEND_FLAGS="--no-such-option")
    plan = plan_for(env)
    plan["plugins"][0]["required"] = False
    assert "--no-such-option" in build(tmp_path / "out", env, plan).failure
