"""alcoll-horovod: `horovod` as another name for `alcoll.horovod`, and nothing else of that name."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness.toolchains import ENVS, ROOT

import alcoll


def test_every_module_has_both_names_and_none_is_loaded_early(python):
    python("""
        import importlib, importlib.util, pickle, pkgutil, sys
        import horovod
        assert not {"torch", "tensorflow", "numpy", "ray", "cloudpickle"} & set(sys.modules)
        import alcoll.horovod
        assert alcoll._native.Groups.running() is None
        assert horovod is alcoll.horovod and horovod.__version__ == "0.28.1"

        assert importlib.util.find_spec("horovod.torch").origin.endswith("torch/__init__.py")
        assert importlib.util.find_spec("horovod.missing") is None
        assert "torch" not in sys.modules

        for package in ("common", "runner"):
            path = importlib.import_module(f"horovod.{package}").__path__
            for found in pkgutil.iter_modules(path, f"horovod.{package}."):
                module = importlib.import_module(found.name)
                assert module is sys.modules[f"alcoll.{found.name}"]
                assert module.__name__ == module.__spec__.name == f"alcoll.{found.name}"

        from horovod.common.exceptions import HorovodInternalError as kind
        assert pickle.loads(pickle.dumps(kind)) is kind
        # As Horovod itself would have written it.
        assert pickle.loads(b"chorovod.common.exceptions\\nHorovodInternalError\\n.") is kind

        for name, words in (("mxnet", "MXNet is not"), ("spark.keras", "Spark is not")):
            try:
                importlib.import_module(f"horovod.{name}")
                sys.exit(f"{name} was imported")
            except ImportError as error:
                assert words in str(error), error
    """)


def test_the_launcher_as_a_module_in_the_repositorys_root():
    command = [sys.executable, "-m", "horovod.runner.launch", "--version"]
    assert subprocess.check_output(command, cwd=ROOT, text=True, timeout=60) == "0.28.1\n"


@pytest.fixture
def site(tmp_path):
    """A folder of packages with alcoll alone, and a way to run Python on nothing else."""
    (tmp_path / "alcoll").symlink_to(Path(alcoll.__file__).parent)

    def run(code, cwd="/"):
        program = f"import site; site.addsitedir({str(tmp_path)!r}); {code}"
        command = [sys.executable, "-E", "-S", "-B", "-c", program]
        return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=60).stderr

    return tmp_path, run


def test_alcoll_alone_does_not_claim_the_name(site):
    _, run = site
    assert run("import alcoll.horovod") == ""
    for cwd in ("/", ROOT):
        error = run("import alcoll.horovod; import horovod", cwd)
        assert "ModuleNotFoundError: No module named 'horovod'" in error


@pytest.mark.parametrize("module", ["horovod", "horovod.torch", "alcoll.horovod.runner.launch"])
def test_horovod_itself_in_the_same_environment(site, module):
    folder, run = site
    for file in (ROOT / "horovod/src").glob("*.p*"):
        shutil.copy(file, folder)
    if real := next(ENVS.glob("horovod/lib/python*/site-packages/horovod"), None):
        (folder / "horovod").symlink_to(real)
    else:
        (folder / "horovod/common").mkdir(parents=True)
        for name in ("__init__.py", "common/__init__.py", "common/basics.py"):
            (folder / "horovod" / name).touch()
    error = run(f"import {module}")
    assert f"ImportError: Horovod itself is installed in {folder}/horovod" in error
    assert "pip uninstall horovod" in error

    # What its removal can leave.
    (folder / "horovod").rename(folder / "gone")
    (folder / "horovod/common/__pycache__").mkdir(parents=True)
    assert run("import horovod.runner.launch") == ""


def test_the_helpers_of_common_util(python):
    has_torch = importlib.util.find_spec("torch") is not None
    python(f"""
        import os, sys, alcoll
        from horovod.common import util
        assert util.extension_available("torch") is {has_torch}
        assert not util.extension_available("mxnet") and not util.gpu_available("mxnet")
        assert "torch" not in sys.modules
        built = alcoll.build_info()["components"]
        assert util.mpi_built(verbose=True) == built["mpi"]["enabled"]
        assert bool(util.nccl_built()) == built["nccl"]["enabled"]
        assert util.gloo_built() and not util.ddl_built()

        os.environ["A"] = "old"
        with util.env(A="new", B="new", PATH=None):
            assert os.environ["A"] == os.environ["B"] == "new" and "PATH" in os.environ
        assert os.environ["A"] == "old" and "B" not in os.environ

        assert util.split_list([1, 2, 3, 4, 5], 3) == [[1, 2], [3, 4], [5]]
        assert util.split_list([1], 2) == [[1], []]
        assert [n for n in range(9) if util.num_rank_is_power_2(n)] == [1, 2, 4, 8]
        assert util.is_iterable("") and not util.is_iterable(1)
        assert util.is_version_greater_equal_than("2.10.0+cpu", "2.9.0")
        assert not util.is_version_greater_equal_than("2.9.0rc1", "2.9.0")
    """)


@pytest.mark.parametrize("answer", [False, True])
def test_gpu_available_asks_the_framework_in_another_process(python, jobs, answer):
    (jobs.folder / "torch.py").write_text(f"class cuda: is_available = lambda: {answer}")
    python(f"""
        import sys
        from horovod.common.util import gpu_available
        assert gpu_available("torch") is {answer} and "torch" not in sys.modules
    """)
