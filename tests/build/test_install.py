"""What the installed package declares, and the platforms on which it refuses to build."""

import ast
import importlib.metadata
import inspect
import os
import platform
import sys
from pathlib import Path

import pytest
from harness.building import run
from harness.toolchains import ROOT

import alcoll


def test_the_wheel_is_abi3_typed_and_needs_only_cloudpickle_outside_extras():
    package = importlib.metadata.distribution("alcoll")
    # Nothing has audited its plugins, so it must not claim to be manylinux.
    assert f"Tag: cp311-abi3-linux_{platform.machine()}\n" in package.read_text("WHEEL")
    assert [need for need in package.requires if "extra ==" not in need] == ["cloudpickle>=3"]
    assert set(package.metadata.get_all("Provides-Extra")) == {"cuda", "mpi", "ray"}
    names = {file.name for file in package.files}
    assert {"_native.abi3.so", "_native.pyi", "py.typed", "plan.json", "LICENSE"} <= names
    assert {"crates.txt", "rust-std.txt", "nvidia-cuda.txt", "intel-compiler.txt"} <= names


def test_the_notices_are_those_of_the_locked_crates():
    current = run(sys.executable, ROOT / "build_support/release/notices.py", encoding="utf-8")
    assert current == (ROOT / "licenses/crates.txt").read_text("utf-8"), "Run `make licenses`."
    assert "pyo3-" in current and "proptest" not in current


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


@pytest.mark.parametrize(
    ("system", "width", "complaint"),
    [("macos", "64", "Linux only"), ("linux", "32", "64-bit"), ("linux", "64", None)],
)
def test_other_platforms_get_a_build_error(tmp_path, system, width, complaint):
    # Other targets' standard libraries are not installed, so the script gets Cargo's variables.
    script = tmp_path / "build"
    run("rustc", "--edition=2024", ROOT / "rust/kernels/build.rs", "-o", script)
    target = {"OS": system, "POINTER_WIDTH": width, "ENDIAN": "little"}
    env = os.environ | {f"CARGO_CFG_TARGET_{key}": value for key, value in target.items()}
    errors = [line for line in run(script, env=env).splitlines() if "cargo::error=" in line]
    assert [complaint in error for error in errors] == ([True] if complaint else [])
