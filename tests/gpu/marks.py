"""Where the tests of this folder run: on real GPUs under run.py, else on the CUDA double.

A test's id names its backend. Those on real GPUs start with "gpu-", and those with real torch on
the double with "double-".
"""

import functools
import importlib.util
import inspect
import os

import pytest
from gpu import producers
from harness.backends import BACKENDS, SELECTED
from harness.marks import pools
from harness.toolchains import need

ROUTES = [name for name in SELECTED if BACKENDS[name].producer and not name.startswith("usm-")]
NCCL = [name for name in ROUTES if name.endswith("nccl")]
HOST_TRANSFER = [name for name in ROUTES if name not in NCCL]

IS_REAL = not any(BACKENDS[name].needs for name in ROUTES)
# The producers that have streams.
STREAMED = ("torch", "cupy") if IS_REAL else ("double", "torch")

real_only = pytest.mark.skipif(not IS_REAL, reason="runs on a GPU, under tests/gpu/run.py")


def with_torch(*backends):
    """The backends that take the same routes, and in whose ranks torch has CUDA."""
    return [name if IS_REAL else f"double-{name}" for name in backends]


def run_with(proxy, source, name, framework, takes_producer, arguments):
    """In a rank, runs a test's body on the bare communicator. False if the framework has no GPU."""
    from harness.rank import load

    if (producer := producers.make(framework, proxy.producer.device)) is None:
        return False
    body = inspect.unwrap(getattr(load(source), name))
    body(proxy.inner, *[producer] * takes_producer, **arguments)
    return True


def _cases(framework, sizes, backends, scope):
    if framework == "torch":
        backends, marks = with_torch(*backends), []
    else:
        marks = [] if framework == "double" else [real_only]
    if IS_REAL and importlib.util.find_spec(framework) is None:
        marks.append(pytest.mark.skip(f"not installed: {framework}"))
    for pool in pools(sizes, backends=backends, scope=scope):
        name = f"{pool.id}-{framework}"
        yield pytest.param(*pool.values, framework, id=name, marks=[*pool.marks, *marks])


def _on_pools(frameworks, sizes, backends, scope, takes_producer):
    def decorate(body):
        @functools.wraps(body)
        def test(pool, framework, **arguments):
            __tracebackhide__ = True
            source, name = inspect.getfile(body), body.__name__
            if not all(pool.run(run_with, source, name, framework, takes_producer, arguments)):
                assert IS_REAL, f"{framework} does not see the double"
                pytest.skip(f"this {framework} cannot use CUDA")

        ours = inspect.signature(lambda pool, framework: None).parameters.values()
        others = list(inspect.signature(body).parameters.values())[1 + takes_producer :]
        test.__signature__ = inspect.Signature([*ours, *others])
        cases = [case for each in frameworks for case in _cases(each, sizes, backends, scope)]
        return pytest.mark.parametrize(("pool", "framework"), cases, indirect=["pool"])(test)

    return decorate


def on_gpus(*frameworks, backends=ROUTES):
    """Like `on_ranks(2)`, for a `body(comm, gpu)` that gets each framework's producer in turn."""
    return _on_pools(frameworks or STREAMED, [2], backends, "session", takes_producer=True)


def on_torch(*sizes, backends=NCCL, scope="session"):
    """Like `on_ranks`, for a `body(comm)` in which torch's "cuda" is the rank's own device."""
    return _on_pools(["torch"], sizes or [2], backends, scope, takes_producer=False)


def job_environment(backend):
    """For ranks that a test starts itself."""
    entry = BACKENDS[backend]
    if entry.needs:
        need(entry.needs)
    kept = ("HOME", "CUDA_VISIBLE_DEVICES", "HARNESS_BACKENDS")
    return (
        {name: os.environ[name] for name in kept if name in os.environ} | entry.setup() | entry.env
    )
