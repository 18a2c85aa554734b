"""The backends under test. A new entry here puts a backend through the whole suite.

HARNESS_BACKENDS may name a module with more `BACKENDS`. Tests then run on those alone.
"""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

from harness.namespaces import need_namespaces
from harness.seccomp import deny_direct_reads, hide_the_cores
from harness.toolchains import ENVS, on_sycl


def alcoll_run(size):
    # A rank that is bound to one core has no second thread running, and so hides races.
    return [sys.executable, "-m", "alcoll", "run", "--bind", "none", "-n", str(size)]


@dataclass(frozen=True)
class Backend:
    env: dict[str, str]
    # The words before a rank's command, for a number of ranks.
    launcher: Callable[[int], list[str]] = alcoll_run
    # Runs in each rank before `alcoll.init()`.
    prepare: Callable[[], None] = lambda: None
    # What start-up must log, to show that the ranks run what the entry stands for.
    logs: str = ""
    # A variant that differs only in how bulk data moves runs only those tests, at these sizes.
    bulk_only: tuple[int, ...] | None = None
    # The toolchain that it needs. Such a backend is left out of the quick tests.
    needs: str | None = None
    # The most ranks worth the time, unless a test has no smaller size.
    most: int = sys.maxsize
    # The fewest ranks that tell it from another entry.
    fewest: int = 1
    # Whether an earlier entry runs the same code of alcoll's, on another library. Then `most` holds
    # for every test, and the `exhaustive` ones are left out.
    repeats: bool = False
    # Gives more variables when a job starts, for those that take a build.
    setup: Callable[[], dict[str, str]] = dict
    # Runs in each rank after `alcoll.init()`. Tests then use its tensors: see `harness.proxy`.
    producer: Callable[[], object] | None = None
    # Each rank's host, if there are several: see `cluster.spread`.
    layout: str = ""

    @property
    def is_cuda(self):
        return self.producer is not None and self.needs != "dpctl"

    def sizes(self, wanted, bulk):
        if self.bulk_only is not None:
            return [size for size in wanted if bulk and size in self.bulk_only]
        most = self.most if self.repeats else max(self.most, min(wanted))
        return [size for size in wanted if self.fewest <= size <= most]


def mpi(name, options, env, **more):
    """Backend mpi under one library's mpiexec, on shared memory and loopback only."""
    return Backend(
        {"ALCOLL_BACKEND": "mpi", "PATH": f"{ENVS / name / 'bin'}:{os.environ['PATH']}"} | env,
        launcher=lambda size: [ENVS / name / "bin/mpiexec", *options, "-n", str(size)],
        logs=f'runs on ["{ENVS / name}/',
        needs=name,
        **more,
    )


def double_environment(**options):
    return importlib.import_module("doubles.cuda.build").environment(**options)


def on_double(route, device_of, **more):
    """Device tensors on the CUDA double. Odd ranks work on a stream that is not the default."""

    def producer():
        from doubles.cuda.producer import Producer

        import alcoll

        return Producer(device_of(alcoll.rank()), own_stream=alcoll.rank() % 2 == 1)

    env = {"ALCOLL_BACKEND": route}
    return Backend(env, needs="cuda", setup=double_environment, producer=producer, **more)


def torch_on_double(route, device_of):
    """Real torch's CUDA tensors on the double, with the rank's device current."""

    def producer():
        from gpu import producers

        return producers.for_rank("torch", device_of(int(os.environ["RANK"])))

    setup = functools.partial(double_environment, torch=True)
    return Backend({"ALCOLL_BACKEND": route}, needs="cuda", setup=setup, producer=producer)


def on_usm(route, **more):
    """dpctl's arrays on the SYCL CPU device. Odd ranks work on a queue that is in order."""

    def producer():
        import alcoll
        from harness.usm import Producer

        return Producer(in_order=alcoll.rank() % 2 == 1)

    env = {"ALCOLL_BACKEND": route}
    more |= {"needs": "dpctl", "setup": on_sycl, "most": 3}
    return Backend(env, producer=producer, **more)


def on_hosts(launcher, layout, backend="mpi"):
    """Made-up hosts with TCP between them, under an MPI's launcher or started by "hand"."""

    def setup():
        need_namespaces()
        return {}

    return Backend(
        {"ALCOLL_BACKEND": backend, "HARNESS_LAYOUT": layout},
        launcher=lambda _: [sys.executable, "-m", "cluster.spread", launcher, layout],
        logs="hierarchical",
        needs={"mpi": launcher, "oneccl": "oneccl"}.get(backend),
        fewest=len(layout),
        most=len(layout),
        repeats=True,
        setup=setup,
        layout=layout,
    )


HYDRA = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]

BACKENDS = {
    "shm": Backend({"ALCOLL_BACKEND": "shm"}),
    "shm-denied": Backend(
        {"ALCOLL_BACKEND": "shm"},
        prepare=deny_direct_reads,
        logs="direct reads are denied",
        bulk_only=(2, 3, 7),
    ),
    "tcp": Backend({"ALCOLL_BACKEND": "tcp"}, logs="backend tcp", fewest=2),
    "openmpi": mpi(
        "openmpi",
        ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"],
        {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"},
    ),
    "mpich": mpi(
        "mpich",
        HYDRA,
        {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_TLS": "self,sm"},
        fewest=2,
        most=3,
        repeats=True,
    ),
    "impi": mpi(
        "impi", HYDRA, {"I_MPI_FABRICS": "shm", "I_MPI_PIN": "off"}, fewest=2, most=3, repeats=True
    ),
    # No rank is on device 0, which is where a mistake would put work.
    "nccl": on_double("nccl", lambda rank: rank + 1, most=3),
    "host-transfer": on_double("host-transfer", lambda rank: 1, fewest=2, most=3),
    "oneccl": Backend({"ALCOLL_BACKEND": "oneccl"}, needs="oneccl", fewest=2, most=3),
    "usm-oneccl": on_usm("oneccl", fewest=2, repeats=True),
    "usm-transfer": on_usm("host-transfer", fewest=2, repeats=True),
    "hosts-2x2": on_hosts("openmpi", "0011"),
    "hosts-3+1": on_hosts("mpich", "0100"),
    "hosts-ccl": on_hosts("hand", "010", "oneccl"),
    "hosts-tcp": on_hosts("hand", "0101", "auto"),
}

SELECTED = list(BACKENDS)

# Only for the tests that name them: the algorithms for a core a rank, on any machine.
BACKENDS["shm-roomy"] = Backend(
    {"ALCOLL_BACKEND": "shm"}, prepare=hide_the_cores, logs="each rank has a core"
)
BACKENDS["shm-roomy-denied"] = replace(
    BACKENDS["shm-roomy"], prepare=lambda: (hide_the_cores(), deny_direct_reads())
)

# Only for the tests that name it. The ranks share a GPU, so the route is host-transfer.
BACKENDS["openmpi-transfer"] = replace(
    BACKENDS["openmpi"], setup=double_environment, producer=BACKENDS["host-transfer"].producer
)

# For `gpu.marks`, in place of gpu-nccl and gpu-host-transfer.
BACKENDS["double-nccl"] = torch_on_double("nccl", lambda rank: rank + 1)
BACKENDS["double-host-transfer"] = torch_on_double("host-transfer", lambda rank: 1)

BACKENDS["usm-alone"] = on_usm("auto")

if "HARNESS_BACKENDS" in os.environ:
    _more = importlib.import_module(os.environ["HARNESS_BACKENDS"]).BACKENDS
    BACKENDS |= _more
    SELECTED = list(_more)
