import os

from spack.package import (
    EnvironmentModifications,
    conflicts,
    depends_on,
    license,
    variant,
    version,
    which,
)
from spack_repo.builtin.build_systems.cuda import CudaPackage
from spack_repo.builtin.build_systems.python import PythonPackage


class PyAlcoll(PythonPackage, CudaPackage):
    """Fast, checked collectives for PyTorch, TensorFlow, JAX and NumPy."""

    # The release's sdist, in the current folder. It holds every crate.
    url = f"file://{os.getcwd()}/alcoll-0.1.0.tar.gz"
    manual_download = True

    license("Apache-2.0")

    version("0.1.0")

    variant("mpi", default=True, description="Build the plugin for the MPI")
    variant("nccl", default=True, when="+cuda", description="Build the plugin for NCCL")

    depends_on("c", type="build")
    depends_on("cxx", type="build", when="+cuda")
    depends_on("rust@1.89:", type="build")
    depends_on("py-maturin@1.12.6:1", type="build")
    depends_on("python@3.11:", type=("build", "run"))
    depends_on("py-cloudpickle@3:", type=("build", "run"))
    depends_on("mpi", when="+mpi")
    depends_on("cuda@12:", when="+cuda")
    depends_on("nccl@2.14:", when="+nccl")

    conflicts("platform=darwin")
    conflicts("platform=windows")

    # Most others import a framework.
    import_modules = ("alcoll",)

    def setup_build_environment(self, env: EnvironmentModifications) -> None:
        prefixes = []
        for name in ("cuda", "nccl", "mpi"):
            is_wanted = self.spec.satisfies(f"+{name}")
            env.set(f"ALCOLL_{name.upper()}", "on" if is_wanted else "off")
            if is_wanted:
                # Intel MPI lies further down in its prefix.
                dependency = self.spec[name]
                prefixes.append(getattr(dependency.package, "component_prefix", dependency.prefix))
        if prefixes:
            env.set("ALCOLL_PREFIXES", os.pathsep.join(prefixes))
        env.set("ALCOLL_SYCL", "off")
        env.set("ALCOLL_ONECCL", "off")
        if self.spec.satisfies("+cuda") and not self.spec.satisfies("cuda_arch=none"):
            env.set("ALCOLL_CUDA_ARCHS", ",".join(self.spec.variants["cuda_arch"].value))
        env.set("CARGO_HOME", os.path.join(self.stage.path, "cargo"))
        env.set("MATURIN_PEP517_ARGS", "--locked")

    def test_collectives(self) -> None:
        """check every collective on two ranks"""
        alcoll = which(self.prefix.bin.alcoll, required=True)
        alcoll("run", "-n", "2", alcoll.path, "check")
