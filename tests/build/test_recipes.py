"""The recipes in packaging/. `make conda` builds conda's; Spack itself is not installed."""

import json
import runpy
import sys
import tomllib
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import yaml
from harness.building import environment, plan_for
from harness.toolchains import ENVS, ROOT, need, nvidia

SPACK = ROOT / "packaging/spack/spack_repo/alcoll/packages/py_alcoll/package.py"
CARGO = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
[MATURIN] = (need.removeprefix("maturin") for need in PROJECT["build-system"]["requires"])


class Spec(dict):
    """A double of a concrete spec: dependencies by name, each with a variant that is on."""

    def __init__(self, prefixes: dict[str, Path], architectures: tuple[str, ...]) -> None:
        for name, prefix in prefixes.items():
            self[name] = SimpleNamespace(prefix=str(prefix), package=None)
        self.variants = {"cuda_arch": SimpleNamespace(value=architectures)}

    def satisfies(self, text: str) -> bool:
        if text.startswith("+"):
            return text[1:] in self
        name, value = text.split("=")
        return value in self.variants[name].value


@pytest.fixture
def spack(monkeypatch: pytest.MonkeyPatch) -> SimpleNamespace:
    """The package, on a double of Spack that records the first word of each directive."""
    said: list[str] = []
    directives = ("conflicts", "depends_on", "license", "variant", "version", "which")
    systems = "spack_repo.builtin.build_systems"
    modules = {
        "spack.package": dict.fromkeys(directives, lambda word, **_: said.append(word))
        | {"EnvironmentModifications": object},
        f"{systems}.cuda": {"CudaPackage": type("CudaPackage", (), {})},
        f"{systems}.python": {"PythonPackage": type("PythonPackage", (), {})},
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        vars(sys.modules[name]).update(members)
    return SimpleNamespace(package=runpy.run_path(str(SPACK))["PyAlcoll"](), said=said)


def test_the_recipes_have_the_versions_of_the_project(spack: SimpleNamespace) -> None:
    recipe = yaml.safe_load((ROOT / "packaging/conda/recipe.yaml").read_text())
    assert recipe["package"]["version"] == CARGO["version"]
    assert f"maturin {MATURIN}" in recipe["requirements"]["host"]
    needs = [f"python{PROJECT['project']['requires-python']}", *PROJECT["project"]["dependencies"]]
    assert [each.replace(" ", "") for each in recipe["requirements"]["run"]] == needs

    assert spack.package.url.endswith(f"/alcoll-{CARGO['version']}.tar.gz")
    oldest = MATURIN.removeprefix(">=").partition(",")[0]
    expected = {CARGO["version"], f"rust@{CARGO['rust-version']}:", f"py-maturin@{oldest}:1"}
    assert expected <= set(spack.said)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variants", "plugins"),
    [
        ("", ""),
        ("mpi", "mpi-openmpi"),
        ("cuda", "cuda"),
        ("cuda nccl mpi", "cuda nccl mpi-openmpi"),
    ],
)
def test_spacks_variants_give_their_plugins_and_no_others(
    spack: SimpleNamespace, tmp_path: Path, variants: str, plugins: str
) -> None:
    need("cuda", "openmpi", "mpich")
    homes = {"cuda": nvidia("cu13"), "nccl": nvidia("nccl"), "mpi": ENVS / "openmpi"}
    spack.package.spec = Spec({name: homes[name] for name in variants.split()}, ("80", "90a"))
    spack.package.stage = SimpleNamespace(path=str(tmp_path))
    settings: dict[str, str] = {}
    spack.package.setup_build_environment(SimpleNamespace(set=settings.__setitem__))

    # The machine has another MPI, and an NCCL.
    others = {"MPI_HOME": ENVS / "mpich", "NCCL_HOME": nvidia("nccl")}
    plan = plan_for(environment(**others | settings))
    assert [plugin["name"] for plugin in plan["plugins"]] == plugins.split()
    assert str(ENVS / "mpich") not in json.dumps(plan["plugins"])
    if "cuda" in variants:
        planned = plan["plugins"][0]["tool"]["architectures"]
        assert [f"{each['number']}{each['suffix']}" for each in planned] == ["80", "90a"]
