"""The commands in README.md and how_to_build.md.

An install takes minutes, so its settings go to the planner here, and installs.py runs each kind.
"""

import importlib.metadata
import itertools
import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from harness.building import builder, environment, plan_for, run
from harness.toolchains import ENVS, ROOT, need, nvidia

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PLUGIN_OF = {"CUDA": "cuda", "NCCL": "nccl", "MPI": "mpi-mpich", "SYCL": "sycl", "ONECCL": "oneccl"}


def commands():
    for page in ("README.md", "how_to_build.md", "docs/releasing.md"):
        for block in re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.S):
            for line in block.replace("\\\n", "").splitlines():
                words = shlex.split(line, comments=True)
                # test_wheel.py makes an sdist, and the tests on SYCL set the variables.
                if words and words[0] != "export" and words != ["uv", "build", "--sdist"]:
                    yield shlex.join(words)


def install(settings, arguments):
    """The build has what the settings ask for, with our toolchains as the reader's."""
    for extra in re.findall(r"\.\[(\w+)\]", " ".join(arguments)):
        assert extra in PROJECT["project"]["optional-dependencies"]
    if pins := [word for word in arguments if "==" in word]:
        assert pins in PROJECT["dependency-groups"].values()
    if not settings:
        return
    need("cuda", "openmpi", "mpich", "icpx", "oneccl")
    homes = {
        "ALCOLL_CUDA_HOME": nvidia("cu13"),
        "ALCOLL_NCCL_HOME": nvidia("nccl"),
        "ALCOLL_MPI_HOME": f"{ENVS}/openmpi:{ENVS}/mpich",
    }
    homes["ALCOLL_PREFIXES"] = homes["ALCOLL_MPI_HOME"]
    hints = {"CUDA_HOME": nvidia("cu13"), "NCCL_HOME": nvidia("nccl"), "MPI_HOME": ENVS / "mpich"}
    hints |= {"CMPLR_ROOT": ENVS / "icpx", "CCL_ROOT": ENVS / "oneccl"}
    unset = {f"ALCOLL_{name}": None for name in PLUGIN_OF}
    settings = {name: homes.get(name, value) for name, value in settings.items()}
    plan = plan_for(environment(**unset | hints | settings))
    assert not [warning for warning in plan["warnings"] if "ALCOLL_" in warning]
    planned = {plugin["name"]: plugin["required"] for plugin in plan["plugins"]}
    for name, value in settings.items():
        if name == "ALCOLL_PREFIXES":
            assert planned.keys() == {"mpi-mpich", "mpi-openmpi", "mpi-abi"}
        elif name.startswith("ALCOLL_"):
            assert planned.get(PLUGIN_OF[name.split("_")[1]]) is (None if value == "off" else True)
    assert not planned or set(settings.values()) != {"off"}


@pytest.mark.slow
@pytest.mark.parametrize("command", sorted(set(commands())))
def test_command(command, tmp_path):
    words = shlex.split(command)
    settings = dict(word.split("=", 1) for word in itertools.takewhile(lambda w: "=" in w, words))
    match words[len(settings) :]:
        case ["cargo", "run", "-p", "alcoll-build", "--", *arguments]:
            env = environment("mpich")
            (tmp_path / "plan.json").write_text(run(builder(), "plan", "--json", env=env))
            arguments = [word.replace("/tmp/", f"{tmp_path}/") for word in arguments]
            assert "mpi-mpich" in run(builder(), *arguments, env=env, cwd=tmp_path)
        case ["alcoll", "doctor"]:
            assert run(sys.executable, "-m", "alcoll", "doctor")
        case ["horovodrun", *arguments]:
            assert "[X] Gloo" in run(Path(sys.executable).with_name("horovodrun"), *arguments)
        case ["pip", "uninstall", name]:
            # It must remove Horovod itself, and neither of ours.
            assert not list(importlib.metadata.distributions(name=name))
            assert importlib.metadata.version(f"alcoll-{name}")
        case ["make", *targets]:
            assert run("make", "--dry-run", "--always-make", *targets, cwd=ROOT)
        case ["pip", "install" | "wheel", *arguments]:
            install(settings, arguments)
        case ["conda", "install", "-c", "conda-forge", *packages]:
            assert all(package in (ROOT / "make/oneapi.mk").read_text() for package in packages)
        case _:
            pytest.fail("Teach this test the new command.")
