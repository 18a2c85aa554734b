"""The objects that torch gets for a group.

Calls from Python and from DDP reach the ProcessGroup directly, which spares them torch's
dispatcher, unless something watches that. The Backend, which recent versions of torch allow, serves
whatever comes that way. On older ones `kernels` does.
"""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from _alcoll_torch import DEVICES, NAME
from alcoll._c10d import joining, kernels, monitored
from alcoll._c10d.batches import connect
from alcoll._c10d.calls import Calls, State
from alcoll._c10d.observers import observer
from alcoll._c10d.opaque import opaque
from alcoll._c10d.tensors import OPS_BY_HASH
from alcoll._c10d.unraised import lost
from alcoll._c10d.work import DONE, FOREVER
from alcoll._native import BackendError, Groups


def _can_subclass_backend() -> bool:
    try:
        type("Trial", (c10d.Backend,), {})(0, 1)
    except TypeError:
        return False
    return True


_HAS_BACKEND = _can_subclass_backend()
# These make torch hook its operators, for the check for NaN and for the flight recorder.
_HOOK_VARIABLES = ("TORCH_DIST_NAN_CHECK", "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_OPTIONS: Any = c10d.AllreduceOptions if hasattr(c10d.AllreduceOptions, "asyncOp") else None


def _options(state: State) -> Any:
    timeout = timedelta(seconds=min(state.timeout, FOREVER))
    try:
        return c10d.Backend.Options(NAME, timeout)
    except TypeError:
        # Older releases have no constructor.
        return SimpleNamespace(backend=NAME, _timeout=timeout)


@opaque
class Backend(Calls, c10d.Backend):
    def __init__(self, state: State, may_split: bool) -> None:
        c10d.Backend.__init__(self, state.comm.rank(), state.comm.size())
        self._state, self._may_split = state, may_split

    @property
    def supports_splitting(self) -> bool:
        return self._may_split

    @property
    def options(self) -> Any:
        return _options(self._state)

    def eager_connect_single_device(self, device: torch.device | None) -> None:
        _connect_eagerly(self._state, device)

    # Only members take part in a split.
    def perform_nocolor_split(self, device: object) -> None: ...


# On torch 2.14 and 2.15, reading an inherited capability or `options` recurses without end.
for _name, _member in vars(c10d.Backend).items():
    if "supports_" in _name and isinstance(_member, property) and _name not in vars(Backend):
        setattr(Backend, _name, False)


@opaque
class ProcessGroup(Calls, c10d.ProcessGroup):
    _is_observed: Callable[[], object]
    # For versions of torch in which the group stands in for its backend.
    supports_splitting = supports_coalescing = False

    def __init__(self, store: Any, state: State, members: Sequence[int]) -> None:
        rank, size = state.comm.rank(), state.comm.size()
        try:
            # The only way to give C++ the store, which it uses without a check.
            c10d.ProcessGroup.__init__(self, store, rank, size)
        except TypeError:
            # Some releases cannot make a subclass with that constructor.
            c10d.ProcessGroup.__init__(self, rank, size)
        self._state, self._members, self._store = state, members, store
        self._name = self._description = ""
        self._allreduce = state.comm.allreduce_
        self._is_observed = observer()
        if hasattr(c10d.ProcessGroup, "register_pre_hook") and any(
            os.environ.get(name, "0") not in ("", "0") for name in _HOOK_VARIABLES
        ):
            self._always_dispatch()
        self._devices = [torch.device(kind) for kind in DEVICES]
        self._backend: Any = None
        if _HAS_BACKEND:
            self._backend = Backend(state, may_split=True)
            self._set_default_backend(self.BackendType.CUSTOM)
            for device in self._devices:
                self._register_backend(device, self.BackendType.CUSTOM, self._backend)

    def allreduce(  # type: ignore[override]
        self, tensors: Any = None, opts: Any = None, *rest: Any, **keywords: Any
    ) -> Any:
        # The blocking form, with nothing that it can do without.
        if type(opts) is _OPTIONS and not opts.asyncOp and len(tensors) == 1:
            tensor, op = tensors[0], OPS_BY_HASH.get(hash(opts.reduceOp))
            is_plain = type(tensor) is Tensor and not (tensor.is_sparse or tensor.is_meta)
            if op and is_plain and not (tensor.requires_grad or lost or self._is_observed()):
                self._state.count += 1
                self._allreduce(tensor, op)
                return DONE
        given = [value for value in (tensors, opts) if value is not None]
        return _any_allreduce(self, *given, *rest, **keywords)

    def _always_dispatch(self) -> None:
        self._is_observed = lambda: True

    def boxed(self) -> Any:
        """What an operator takes for the group."""
        if not _HAS_BACKEND:
            kernels.install()
        return super().boxed()

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "ProcessGroup | None":
        if self.rank() not in ranks:
            return None
        name = group_name or f"{self._name}:split:{ranks}"
        members = [self._members[rank] for rank in ranks]
        seconds = self._state.timeout if timeout is None else _seconds(timeout)
        state = State(joining.subgroup(members, f"torch/{name}", seconds), seconds)
        group = ProcessGroup(c10d.PrefixStore(f"{name}/", self._store), state, members)
        group._name, group._description = name, group_desc or "undefined"
        _connect_eagerly(state, self.bound_device_id)
        return group

    def _has_hooks(self) -> bool:
        return False

    @property
    def options(self) -> Any:
        return _options(self._state)

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return list(self._devices)

    def _get_backend(self, device: torch.device) -> Any:
        return self if self._backend is None else self._backend

    # torch keeps these in the backends, and there may be none.
    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


# torch 2.13 asks the group's backend for this, and there is none.
if not _HAS_BACKEND and hasattr(c10d.ProcessGroup, _name := "use_pg_for_symm_mem_rendezvous"):
    setattr(ProcessGroup, _name, False)

_any_allreduce = vars(Calls)["allreduce"]


def _hook_method(name: str) -> Callable[..., Any]:
    def register(self: ProcessGroup, *arguments: Any, **keywords: Any) -> Any:
        # torch calls these hooks from its operators.
        self._always_dispatch()
        return getattr(super(ProcessGroup, self), name)(*arguments, **keywords)

    return register


for _name in ("register_pre_hook", "register_post_hook"):
    if hasattr(c10d.ProcessGroup, _name):
        setattr(ProcessGroup, _name, _hook_method(_name))


def _connect_eagerly(state: State, device: torch.device | None) -> None:
    """With a `device_id`, torch lets any ranks make the first batch."""
    if device is not None and device.type == "cuda":
        connect(state.comm, device)


def _seconds(timeout: timedelta) -> float:
    # torch passes its default as if the user had chosen it.
    if timeout == dist.default_pg_timeout and os.environ.get("ALCOLL_TIMEOUT"):
        return Groups.default_timeout()
    return timeout.total_seconds() or float("inf")


def _unknown_release(what: str) -> BackendError:
    return BackendError(
        f"alcoll cannot {what} on torch {torch.__version__}. Upgrade alcoll, or install a release "
        "of torch that its README lists."
    )


def _check_overrides(group: ProcessGroup, name: Any) -> None:
    """C++ looks these up by name, and does without a word what it does for other groups."""
    group._set_group_name(name)
    if (group._name, group.group_name, group.name()) != (name, name, NAME):
        group.shutdown()
        raise _unknown_release("name its groups")


def _disclaim_absent_devices() -> None:
    """Where torch does not know a backend, as in ShardedTensor, it uses its first accelerator."""
    kinds = [kind for kind in DEVICES if torch.get_device_module(kind).device_count()]
    dist.Backend.backend_capability[NAME] = kinds


def create(options: Any, backends: set[str]) -> Any:
    """`backends` are those that serve the group's devices."""
    if NAME not in backends:
        raise _unknown_release("tell which backend is to serve which device")
    is_shared = len(backends) > 1
    if is_shared and not _HAS_BACKEND:
        raise BackendError(
            f"torch {torch.__version__} cannot combine a backend written in Python with others "
            'in one group. Pass "alcoll" alone, which serves every device, or upgrade torch.'
        )
    if not _HAS_BACKEND:
        monitored.install()
    _disclaim_absent_devices()
    timeout = _seconds(options.timeout)
    comm, members = joining.communicator(options, f"torch/{options.group_id}", timeout)
    state = State(comm, timeout)
    if is_shared:
        return Backend(state, may_split=False)
    group = ProcessGroup(options.store, state, members)
    _check_overrides(group, options.group_id)
    if (blank := getattr(options, "process_group", None)) is not None:
        group.bound_device_id = blank.bound_device_id
    return group
