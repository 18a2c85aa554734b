"""The facts behind `alcoll doctor`, and which of them are problems."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import sys
import time
from pathlib import Path
from typing import Any

import alcoll
from alcoll import _native
from alcoll._cli.doctor import mpiexec, trials
from alcoll._cli.doctor.child import Child, describe_failure, python

Facts = dict[str, Any]

_LEVELS = ("error", "warning", "note")
_NVIDIA_PLUGINS = ("cuda", "nccl")
_INTEL_PLUGINS = ("sycl", "oneccl")

# Each framework, and the distributions that provide it.
_FRAMEWORKS = {
    "numpy": ("numpy",),
    "torch": ("torch",),
    "jax": ("jax",),
    "cupy": ("cupy-cuda13x", "cupy-cuda12x", "cupy"),
    "tensorflow": ("tensorflow", "tensorflow-cpu", "tf-nightly"),
    "dpctl": ("dpctl",),
    "mpi4py": ("mpi4py",),
}

# The answer gets a descriptor to itself, since vendors print; their exit handlers are not run.
_INSPECT = """
import json
answer = os.dup(1)
os.dup2(2, 1)
from alcoll import _native
try:
    facts = _native.inspect_plugin(sys.argv[1])
except _native.BackendError as error:
    facts = {"error": str(error)}
os.write(answer, json.dumps(facts).encode())
os._exit(0)
"""


class _Findings(list[Facts]):
    def add(self, level: str, subject: str, message: str, remedy: str | None) -> None:
        self.append({"level": level, "subject": subject, "message": message, "remedy": remedy})

    def add_error_text(self, level: str, subject: str, text: str, fallback: str) -> None:
        """alcoll's errors say what is wrong, then what to do."""
        message, *remedy = re.split(r"(?:(?<=\.) |\n)(?=[A-Z])", text, maxsplit=1)
        self.add(level, subject, message.removeprefix(f"{subject}: "), (*remedy, fallback)[0])


def examine(timeout: float) -> Facts:
    """The whole report. Loads no plugin and no framework into this process."""
    findings = _Findings()
    plan = _plan(findings)
    names = dict.fromkeys(plugin["name"] for plugin in plan["plugins"]) if plan else {}
    deadline = time.monotonic() + timeout
    path = mpiexec.on_path()
    # A job finds the library beside its launcher.
    homes = [os.environ.get("ALCOLL_MPI_HOME"), path and mpiexec.prefix_of(path)]
    env = os.environ | {"ALCOLL_MPI_HOME": os.pathsep.join(filter(None, homes))}
    with contextlib.ExitStack() as stack:
        # One process each: two MPIs cannot share one, and a vendor's library may crash or hang.
        children = {name: Child(stack, python(_INSPECT, name), env) for name in names}
        frameworks = _frameworks()
        needed = path and mpiexec.plugin_for(path, timeout)
        plugins = {name: _plugin(child, deadline) for name, child in children.items()}
    on_path = {"path": path, "plugin": needed, "built": needed in plugins} if path else None

    driver = _driver(plugins)
    # Without its hardware or its launcher, nobody here would miss a plugin's library.
    wanted = set(_NVIDIA_PLUGINS) if any(driver.values()) else set()
    if frameworks["dpctl"] or "+xpu" in (frameworks["torch"] or ""):
        wanted.update(_INTEL_PLUGINS)
    if needed:
        wanted.add(needed)
    for name, plugin in plugins.items():
        _judge_plugin(findings, name, plugin, name in wanted)
    if plan:
        _judge_gaps(findings, plan, wanted.difference(plugins))
    launcher = _launcher(findings)
    is_in_job = launcher is None or launcher["launcher"] != "no launcher"
    backends = trials.run(plugins, on_path, is_in_job, timeout)
    for name, outcome in backends.items():
        if outcome["works"] is False:
            _judge_failure(findings, name, outcome)
    if on_path and plan:
        _judge_mpiexec(findings, on_path, backends)
    if driver["cuda"] and plugins.get("nccl", {}).get("loads"):
        _judge_nccl_wheel(findings, plugins["nccl"], driver["cuda"])

    return {
        "ok": all(finding["level"] != "error" for finding in findings),
        "version": _native.__version__,
        "path": os.path.dirname(alcoll.__file__),
        "python": sys.version.split()[0],
        "build": plan,
        "plugins": plugins,
        "backends": backends,
        "driver": driver,
        "cuda_tensors": _cuda_route(plugins),
        "launcher": launcher,
        "mpiexec": on_path,
        "frameworks": frameworks,
        "findings": sorted(findings, key=lambda finding: _LEVELS.index(finding["level"])),
    }


def _plan(findings: _Findings) -> Facts | None:
    try:
        plan = alcoll.build_info()
    except (OSError, ValueError) as error:
        findings.add("error", "build", f"cannot read plan.json: {error}", _reinstall())
        return None
    for warning in plan["warnings"]:
        # These hold their own remedies.
        findings.add("warning", "build", _native.localize_remedy(warning), None)
    return plan


def _reinstall(sentence: str = "Reinstall alcoll") -> str:
    return _native.localize_remedy(f"{sentence}:\n  pip install alcoll")


def _plugin(child: Child, deadline: float) -> Facts:
    status, out, err = child.finish(deadline)
    if status == 0 and out:
        facts: Facts = json.loads(out)
        return {"loads": "error" not in facts} | facts
    remedy = _reinstall(
        "Check the vendor's driver and the libraries in LD_LIBRARY_PATH. --timeout allows a slow "
        "driver more time. Or reinstall alcoll"
    )
    return {"loads": False, "error": f"loading it {describe_failure(status, err)}\n{remedy}"}


def _judge_plugin(findings: _Findings, name: str, plugin: Facts, wanted: bool) -> None:
    if error := plugin.get("error"):
        # The plugin's own file would be named by its path.
        is_absent = re.search(r"^no library of|: [^\s/]+: cannot open shared object file", error)
        level = "note" if is_absent and not wanted else "error"
        findings.add_error_text(level, name, error, _reinstall())
    elif problem := plugin["device_problem"]:
        level = "note" if "no NVIDIA driver" in problem and not wanted else "error"
        findings.add_error_text(level, name, problem, "Check the device and its driver.")


def _judge_gaps(findings: _Findings, plan: Facts, missing: set[str]) -> None:
    """Of the plugins that this machine calls for, the first of each vendor that was not built."""
    causes = {"an NVIDIA driver": _NVIDIA_PLUGINS, "a SYCL framework": _INTEL_PLUGINS}
    for cause, names in causes.items():
        if name := next(filter(missing.__contains__, names), None):
            reason = plan["components"][name]["reason"]
            message = f"there is {cause}, but the plugin was not built: {reason}"
            findings.add("warning", name, message, _native.remedy_for(name))


def _judge_failure(findings: _Findings, name: str, outcome: Facts) -> None:
    command = f"ALCOLL_LOG=info {shlex.quote(sys.executable)} -m alcoll doctor --json"
    remedy = f"For all that the ranks print, read the backend's output in:\n  {command}"
    findings.add("error", name, f"an allreduce on two ranks {outcome['detail']}", remedy)


def _driver(plugins: Facts) -> Facts:
    """The kernel's driver shows even where libcuda is missing, or no plugin can ask it."""
    kernel = None
    with contextlib.suppress(OSError), open("/proc/driver/nvidia/version") as file:
        kernel = re.search(r"\b\d{3,}(\.\d+)+", file.readline())
    code = max(plugins.get(name, {}).get("driver", 0) for name in _NVIDIA_PLUGINS)
    return {
        "nvidia": kernel[0] if kernel else None,
        "cuda": f"{code // 1000}.{code % 1000 // 10}" if code else None,
    }


def _cuda_route(plugins: Facts) -> Facts:
    """The backend that CUDA tensors would use, if any, and why."""

    def lack(name: str) -> str | None:
        if name not in plugins:
            return f"alcoll was built without {name.upper()}"
        if not plugins[name]["loads"]:
            return f"plugin {name} does not load"
        return None if plugins[name]["devices"] else f"plugin {name} finds no usable GPU"

    no_cuda, no_nccl, chosen = lack("cuda"), lack("nccl"), os.environ.get("ALCOLL_BACKEND")
    backend: str | None
    if no_cuda:
        backend, reason = None, no_cuda
    elif chosen == "nccl" and no_nccl:
        backend, reason = None, f"ALCOLL_BACKEND is nccl, but {no_nccl}"
    elif chosen in ("nccl", "host-transfer"):
        backend, reason = chosen, "ALCOLL_BACKEND says so"
    elif no_nccl:
        backend, reason = "host-transfer", no_nccl
    else:
        backend = "nccl"
        reason = f"{plugins['nccl']['version']} loads; ranks that share a GPU use host-transfer"
    return {"backend": backend, "reason": reason}


def _launcher(findings: _Findings) -> Facts | None:
    try:
        return dict(_native.identity())
    except _native.BackendError as error:
        findings.add_error_text("error", "launcher", str(error), "Correct or unset the variable.")
        return None


def _judge_mpiexec(findings: _Findings, on_path: Facts, backends: Facts) -> None:
    path, plugin = on_path["path"], on_path["plugin"]
    passed = [each["mpiexec"] for each in backends.values() if each["works"] and each["mpiexec"]]
    if any(os.path.samefile(path, other) for other in passed) and _lacks_native_library(path):
        return
    if plugin is None:
        message = f"{path} --version names no MPI that alcoll knows"
        remedy = f"Try it:\n  {shlex.quote(path)} -n 2 alcoll check"
        findings.add("warning", "mpiexec", message, remedy)
    elif not on_path["built"]:
        message = f"backend mpi cannot run under {path}: {plugin} was not built"
        remedy = _native.remedy_for("mpi", mpiexec.prefix_of(path))
        findings.add("warning", "mpiexec", message, remedy)


def _lacks_native_library(launcher: str) -> bool:
    """A job under it then takes `libmpi_abi` by itself."""
    return not any(Path(mpiexec.prefix_of(launcher)).glob("lib*/libmpi.so.*"))


def _judge_nccl_wheel(findings: _Findings, plugin: Facts, driver: str) -> None:
    """The plugin may be built for this driver, and still load an NCCL that is not."""
    sites = [site for library in plugin["libraries"] for site in Path(library).parents[3:4]]
    for record in (each for site in sites for each in site.glob("nvidia_nccl_cu*.dist-info")):
        wheel = record.name.partition("-")[0].replace("_", "-")
        if int(wheel.removeprefix("nvidia-nccl-cu")) > int(major := driver.partition(".")[0]):
            message = f"it runs on {wheel}, but the driver supports CUDA up to {driver}"
            remedy = f"Upgrade the driver, or use an environment whose wheels are for CUDA {major}."
            findings.add("error", "nccl", message, remedy)


def _frameworks() -> dict[str, str | None]:
    # Slow to import, so it waits until the children have started.
    from importlib import metadata

    def version(names: tuple[str, ...]) -> str | None:
        for name in names:
            with contextlib.suppress(metadata.PackageNotFoundError):
                return metadata.version(name)
        return None

    return {framework: version(names) for framework, names in _FRAMEWORKS.items()}
