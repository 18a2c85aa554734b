"""Which CUDA framework a build sees, and what it says when that gets no GPU support."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
from harness.building import assume_absent, build, plan_for, run
from harness.installed import Copy
from harness.installing import FRAMEWORKS, Target
from harness.toolchains import ROOT

PEP517 = ROOT / "build_support/pep517"


@pytest.fixture
def target(tmp_path: Path) -> Target:
    return Target(tmp_path / "project/.venv")


def seen(python: Path, **variables: object) -> Any:
    env = {"PATH": os.defpath} | {name: str(value) for name, value in variables.items()}
    return json.loads(run(python, PEP517 / "alcoll_target.py", env=env))


@pytest.mark.parametrize("cuda", [12, 13])
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_each_framework_tells_its_cuda(target: Target, name: str, cuda: int) -> None:
    target.add_framework(name, cuda)
    expected = {"name": name, "version": "1.0", "cuda": cuda, "site": str(target.site)}
    assert seen(target.python) == expected | {"nccl": None}
    target.add(f"nvidia_nccl_cu{cuda}")
    assert seen(target.python)["nccl"] == str(target.site / "nvidia/nccl")
    # Now the files may be those of either wheel.
    target.add("nvidia_nccl_cu11")
    assert seen(target.python)["nccl"] is None


def test_builds_for_the_cpu_do_not_count(target: Target) -> None:
    target.add_framework("torch", None)
    target.add("jax")
    target.add("tensorflow", requires="nvidia-cuda-runtime-cu12>=12.5; extra == 'and-cuda'")
    # XGBoost brings the first to any machine. The second is not the one that TensorFlow names.
    target.add("nvidia_nccl_cu12")
    target.add("nvidia_cuda_runtime", "13.0.96")
    assert seen(target.python) is None


def test_pip_cannot_hide_the_target(target: Target, tmp_path: Path) -> None:
    target.add_framework("torch", 12)
    hide = f"import sys; sys.path.remove({str(target.site)!r})"
    (tmp_path / "sitecustomize.py").write_text(hide)
    assert seen(target.python, PYTHONPATH=tmp_path)["cuda"] == 12


def test_under_uv_the_target_is_searched_as_uv_does(target: Target, tmp_path: Path) -> None:
    temporary = Target(tmp_path / "cache/builds-v0/.tmpAbCdEf")
    active, conda = Target(tmp_path / "active"), Target(tmp_path / "conda")
    for each, name in [(target, "torch"), (active, "JAX"), (conda, "CuPy")]:
        each.add_framework(name, 12)
    env = {"PATH": temporary.python.parent, "PWD": tmp_path / "project/folder"}
    assert seen(temporary.python, **env)["name"] == "torch"
    env |= {"CONDA_PREFIX": conda.prefix}
    assert seen(temporary.python, **env, CONDA_DEFAULT_ENV="base")["name"] == "torch"
    assert seen(temporary.python, **env)["name"] == "CuPy"
    env |= {"PATH": f"{temporary.python.parent}:{active.python.parent}"}
    assert seen(temporary.python, **env)["name"] == "JAX"
    # Under pip there is nothing to guess.
    assert seen(Target(tmp_path / "bare").python, **env) is None


@pytest.mark.slow
@pytest.mark.parametrize("cuda", [12, 13])
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_the_planner_sees_the_same(target: Target, name: str, cuda: int) -> None:
    assume_absent("CUDA")
    target.add_framework(name, cuda)
    [warning] = plan_for(target.environment())["warnings"]
    assert f"not built, although {name} 1.0 for CUDA {cuda} (in {target.site})" in warning


@pytest.mark.slow
def test_the_reason_reaches_the_error_and_the_doctor(target: Target, tmp_path: Path) -> None:
    assume_absent("CUDA")
    target.add_framework("torch", 12)
    copy = Copy(tmp_path / "installed")
    copy.plan = build(tmp_path / "out", target.environment()).plan
    copy.save()
    remedy = f"ALCOLL_CUDA=on {sys.executable} -m pip install --force-reinstall"
    # A CUDA tensor's first call loads the plugin in the same way.
    error = copy.python("-c", "import alcoll; alcoll._native.inspect_plugin('cuda')").stderr
    assert "no CUDA toolkit was found" in error and remedy in error
    findings = json.loads(copy.python("-m", "alcoll", "doctor", "--json").stdout)["findings"]
    [message] = [finding["message"] for finding in findings if finding["subject"] == "build"]
    assert "torch 1.0 for CUDA 12" in message and remedy in message


@pytest.mark.slow
def test_under_an_installer_the_build_fails(target: Target, tmp_path: Path) -> None:
    assume_absent("CUDA")
    target.add_framework("JAX", 13)
    # In the place of maturin, whose minutes of compiling would end in the same planner.
    program = """
import subprocess, sys
import alcoll_backend
from harness.building import builder
alcoll_backend.maturin.build_wheel = lambda *_: sys.exit(subprocess.call([builder(), "plan"]))
alcoll_backend.build_wheel("dist")
"""
    env = target.environment(PYTHONPATH=f"{PEP517}:{ROOT}/tests")
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert "JAX 1.0 for CUDA 13" in done.stderr and "ALCOLL_CUDA=off" in done.stderr
    run(sys.executable, "-c", program, env=env | {"ALCOLL_CUDA": "off"})
