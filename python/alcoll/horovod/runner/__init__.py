"""`horovod.run`. The command `horovodrun` is in `launch`."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

_T = TypeVar("_T")
_Path = str | os.PathLike[str]


def run(
    func: Callable[..., _T],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: _Path | None = None,
    host_discovery_script: _Path | None = None,
    start_timeout: int | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: _Path | None = None,
    disable_cache: bool | None = None,
    output_filename: _Path | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Iterable[str] | None = None,
    executable: _Path | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[_T]:
    """Run `func(*args, **kwargs)` on the ranks of a new job, and return the results in rank order.

    The other arguments are the options of `horovodrun`, and `executable` is the ranks' Python. An
    elastic job returns the results of its first `min_num_proc` ranks. A job that fails raises
    RuntimeError, whose cause is the exception of the rank at fault.
    """
    # `import horovod` must not pay for cloudpickle and subprocess.
    from alcoll.horovod.runner import _caller

    def newer(old_name: str, old: Any, name: str, value: Any) -> Any:
        if old is None:
            return value
        warnings.warn(f"{old_name} is deprecated. Use {name}.", DeprecationWarning, stacklevel=3)
        return old

    nics = newer("network_interface", network_interface, "network_interfaces", network_interfaces)
    options = {
        "num-proc": newer("np", np, "num_proc", num_proc),
        "min-np": newer("min_np", min_np, "min_num_proc", min_num_proc) or None,
        "max-np": newer("max_np", max_np, "max_num_proc", max_num_proc) or None,
        "slots-per-host": slots,
        "reset-limit": reset_limit,
        "hosts": hosts,
        "hostfile": hostfile,
        "host-discovery-script": host_discovery_script,
        "start-timeout": start_timeout and round(start_timeout),
        "ssh-port": ssh_port or None,
        "ssh-identity-file": ssh_identity_file,
        "output-filename": output_filename,
        "mpi-args": mpi_args,
        "network-interfaces": nics if nics is None or isinstance(nics, str) else ",".join(nics),
    }
    words = [f"--{name}={value}" for name, value in options.items() if value is not None]
    switches = {"--gloo": use_gloo, "--mpi": use_mpi, "--verbose": verbose}
    words += [name for name, is_on in switches.items() if is_on]
    if cooldown_range:
        words += ["--blacklist-cooldown-range", *map(str, cooldown_range)]
    return _caller.run(func, tuple(args), dict(kwargs or {}), words, executable)
