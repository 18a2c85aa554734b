"""The package builds and installs with no framework, and says so where it cannot."""

import ast
import importlib.metadata
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

import alcoll

ROOT = Path(__file__).parents[2]

PROGRAM = """
import array, importlib.util, alcoll
assert not any(map(importlib.util.find_spec, ["numpy", "torch", "tensorflow", "jax"]))
print(alcoll.allreduce(array.array("d", [alcoll.rank(), 1])).tolist())
"""


def run(*command, timeout=120, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_wheel_is_abi3_typed_and_needs_nothing_outside_extras():
    package = importlib.metadata.distribution("alcoll")
    assert "Tag: cp311-abi3-" in package.read_text("WHEEL")
    assert [need for need in package.requires if "extra ==" not in need] == []
    assert set(package.metadata.get_all("Provides-Extra")) == {"cuda", "mpi"}
    names = {file.name for file in package.files}
    assert {"_native.abi3.so", "_native.pyi", "py.typed", "plan.json", "LICENSE"} <= names


def test_the_stubs_have_every_name_and_parameter():
    stub = ast.parse((Path(alcoll.__file__).parent / "_native.pyi").read_text())
    scopes = [(alcoll._native, stub.body)] + [
        (getattr(alcoll, node.name), node.body)
        for node in stub.body
        if isinstance(node, ast.ClassDef) and node.name in ("Communicator", "Handle")
    ]
    for owner, body in scopes:
        declared = set()
        for node in body:
            if isinstance(node, ast.Assign):
                declared.add(node.targets[0].id)
            elif isinstance(node, ast.AnnAssign):
                declared.add(node.target.id)
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                declared.add(node.name)
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                names = [
                    a.arg for a in node.args.posonlyargs + node.args.args + node.args.kwonlyargs
                ]
                assert names == list(inspect.signature(getattr(owner, node.name)).parameters)
        public = {name for name in declared if not name.startswith("_")}
        assert public == {name for name in vars(owner) if not name.startswith("_")}


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_pip_installs_it_into_an_empty_environment(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    tools = tmp_path / "env" / "bin"
    run(tools / "pip", "install", ROOT, timeout=800)
    launch = [tools / "alcoll", "run", "-n", "3"]
    output = run(*launch, tools / "python", "-c", PROGRAM, cwd=tmp_path)
    assert output.splitlines() == ["[3.0, 3.0]"] * 3
    run(*launch, tools / "alcoll", "check", cwd=tmp_path)


@pytest.mark.parametrize(
    ("system", "width", "complaint"),
    [("macos", "64", "Linux only"), ("linux", "32", "64-bit"), ("linux", "64", None)],
)
def test_other_platforms_get_a_build_error(tmp_path, system, width, complaint):
    # Other targets' standard libraries are not installed, so the script gets Cargo's variables.
    script = tmp_path / "build"
    run("rustc", "--edition=2024", ROOT / "rust/core/build.rs", "-o", script)
    target = {"OS": system, "POINTER_WIDTH": width, "ENDIAN": "little"}
    env = os.environ | {f"CARGO_CFG_TARGET_{key}": value for key, value in target.items()}
    errors = [line for line in run(script, env=env).splitlines() if "cargo::error=" in line]
    assert [complaint in error for error in errors] == ([True] if complaint else [])
