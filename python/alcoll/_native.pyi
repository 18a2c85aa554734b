from collections.abc import Iterable, Sequence
from types import GenericAlias
from typing import Any, Generic, Literal, Self, SupportsIndex, TypeVar, final, overload

_T = TypeVar("_T")

__version__: str

class Error(RuntimeError): ...
class MismatchError(Error): ...
class PeerError(Error): ...
class CollectiveTimeout(Error): ...
class BackendError(Error): ...

@final
class Handle(Generic[_T]):
    def done(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> _T: ...
    @classmethod
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...

@final
class Communicator:
    def rank(self) -> int: ...
    def size(self) -> int: ...
    def split(self, /, color: int | None, key: int = 0) -> Communicator | Any: ...
    def dup(self, /) -> Communicator: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_details: object) -> None: ...
    def broadcast_object(self, /, obj: Any = None, root: int = 0) -> Any: ...
    def allgather_object(self, /, obj: _T) -> list[_T]: ...
    @overload
    def allreduce(
        self,
        /,
        x: _T,
        op: str = "sum",
        *,
        out: Any = None,
        algorithm: str = "auto",
        async_op: Literal[False] = False,
    ) -> _T: ...
    @overload
    def allreduce(
        self,
        /,
        x: _T,
        op: str = "sum",
        *,
        out: Any = None,
        algorithm: str = "auto",
        async_op: Literal[True],
    ) -> Handle[_T]: ...
    @overload
    def allreduce(
        self, /, x: _T, op: str = "sum", *, out: Any = None, algorithm: str = "auto", async_op: bool
    ) -> Any: ...
    @overload
    def allreduce_(
        self,
        /,
        x: _T,
        op: str = "sum",
        *,
        algorithm: str = "auto",
        async_op: Literal[False] = False,
    ) -> _T: ...
    @overload
    def allreduce_(
        self, /, x: _T, op: str = "sum", *, algorithm: str = "auto", async_op: Literal[True]
    ) -> Handle[_T]: ...
    @overload
    def allreduce_(
        self, /, x: _T, op: str = "sum", *, algorithm: str = "auto", async_op: bool
    ) -> Any: ...
    @overload
    def broadcast(
        self,
        /,
        x: _T,
        root: int = 0,
        *,
        out: Any = None,
        algorithm: str = "auto",
        async_op: Literal[False] = False,
    ) -> _T: ...
    @overload
    def broadcast(
        self,
        /,
        x: _T,
        root: int = 0,
        *,
        out: Any = None,
        algorithm: str = "auto",
        async_op: Literal[True],
    ) -> Handle[_T]: ...
    @overload
    def broadcast(
        self, /, x: _T, root: int = 0, *, out: Any = None, algorithm: str = "auto", async_op: bool
    ) -> Any: ...
    @overload
    def broadcast_(
        self, /, x: _T, root: int = 0, *, algorithm: str = "auto", async_op: Literal[False] = False
    ) -> _T: ...
    @overload
    def broadcast_(
        self, /, x: _T, root: int = 0, *, algorithm: str = "auto", async_op: Literal[True]
    ) -> Handle[_T]: ...
    @overload
    def broadcast_(
        self, /, x: _T, root: int = 0, *, algorithm: str = "auto", async_op: bool
    ) -> Any: ...
    @overload
    def reduce(
        self,
        /,
        x: _T,
        root: int = 0,
        op: str = "sum",
        *,
        out: Any = None,
        async_op: Literal[False] = False,
    ) -> _T | None: ...
    @overload
    def reduce(
        self, /, x: _T, root: int = 0, op: str = "sum", *, out: Any = None, async_op: Literal[True]
    ) -> Handle[_T | None]: ...
    @overload
    def reduce(
        self, /, x: _T, root: int = 0, op: str = "sum", *, out: Any = None, async_op: bool
    ) -> Any: ...
    @overload
    def reduce_scatter(
        self, /, x: _T, op: str = "sum", *, out: Any = None, async_op: Literal[False] = False
    ) -> _T: ...
    @overload
    def reduce_scatter(
        self, /, x: _T, op: str = "sum", *, out: Any = None, async_op: Literal[True]
    ) -> Handle[_T]: ...
    @overload
    def reduce_scatter(
        self, /, x: _T, op: str = "sum", *, out: Any = None, async_op: bool
    ) -> Any: ...
    @overload
    def allgather(self, /, x: Any, *, out: Any = None, async_op: Literal[False] = False) -> Any: ...
    @overload
    def allgather(self, /, x: Any, *, out: Any = None, async_op: Literal[True]) -> Handle[Any]: ...
    @overload
    def allgather(self, /, x: Any, *, out: Any = None, async_op: bool) -> Any: ...
    @overload
    def gather(
        self, /, x: Any, root: int = 0, *, out: Any = None, async_op: Literal[False] = False
    ) -> Any: ...
    @overload
    def gather(
        self, /, x: Any, root: int = 0, *, out: Any = None, async_op: Literal[True]
    ) -> Handle[Any]: ...
    @overload
    def gather(self, /, x: Any, root: int = 0, *, out: Any = None, async_op: bool) -> Any: ...
    @overload
    def scatter(
        self, /, x: Any = None, root: int = 0, *, out: Any = None, async_op: Literal[False] = False
    ) -> Any: ...
    @overload
    def scatter(
        self, /, x: Any = None, root: int = 0, *, out: Any = None, async_op: Literal[True]
    ) -> Handle[Any]: ...
    @overload
    def scatter(
        self, /, x: Any = None, root: int = 0, *, out: Any = None, async_op: bool
    ) -> Any: ...
    @overload
    def alltoall(
        self,
        /,
        x: _T,
        splits: Iterable[SupportsIndex] | None = None,
        *,
        out: Any = None,
        async_op: Literal[False] = False,
    ) -> _T: ...
    @overload
    def alltoall(
        self,
        /,
        x: _T,
        splits: Iterable[SupportsIndex] | None = None,
        *,
        out: Any = None,
        async_op: Literal[True],
    ) -> Handle[_T]: ...
    @overload
    def alltoall(
        self,
        /,
        x: _T,
        splits: Iterable[SupportsIndex] | None = None,
        *,
        out: Any = None,
        async_op: bool,
    ) -> Any: ...
    @overload
    def barrier(self, /, *, async_op: Literal[False] = False) -> None: ...
    @overload
    def barrier(self, /, *, async_op: Literal[True]) -> Handle[None]: ...
    @overload
    def barrier(self, /, *, async_op: bool) -> Any: ...
    @overload
    def send(
        self, /, x: Any, dst: int, tag: int = 0, *, async_op: Literal[False] = False
    ) -> None: ...
    @overload
    def send(
        self, /, x: Any, dst: int, tag: int = 0, *, async_op: Literal[True]
    ) -> Handle[None]: ...
    @overload
    def send(self, /, x: Any, dst: int, tag: int = 0, *, async_op: bool) -> Any: ...
    @overload
    def recv(
        self, /, out: _T, src: int, tag: int = 0, *, async_op: Literal[False] = False
    ) -> _T: ...
    @overload
    def recv(
        self, /, out: _T, src: int, tag: int = 0, *, async_op: Literal[True]
    ) -> Handle[_T]: ...
    @overload
    def recv(self, /, out: _T, src: int, tag: int = 0, *, async_op: bool) -> Any: ...
    @overload
    def sendrecv(
        self,
        /,
        x: Any,
        dst: int,
        out: _T,
        src: int,
        tag: int = 0,
        *,
        async_op: Literal[False] = False,
    ) -> _T: ...
    @overload
    def sendrecv(
        self, /, x: Any, dst: int, out: _T, src: int, tag: int = 0, *, async_op: Literal[True]
    ) -> Handle[_T]: ...
    @overload
    def sendrecv(
        self, /, x: Any, dst: int, out: _T, src: int, tag: int = 0, *, async_op: bool
    ) -> Any: ...

def init(backend: str | None = None, timeout: float | None = None, *, comm: Any = None) -> None: ...
def shutdown() -> None: ...
def world() -> Communicator: ...
def rank() -> int: ...
def size() -> int: ...
def local_rank() -> int: ...
def local_size() -> int: ...

# The module's calls are the world's methods.
_world: Communicator
allreduce = _world.allreduce
allreduce_ = _world.allreduce_
broadcast = _world.broadcast
broadcast_ = _world.broadcast_
reduce = _world.reduce
reduce_scatter = _world.reduce_scatter
allgather = _world.allgather
gather = _world.gather
scatter = _world.scatter
alltoall = _world.alltoall
barrier = _world.barrier
send = _world.send
recv = _world.recv
sendrecv = _world.sendrecv
broadcast_object = _world.broadcast_object
allgather_object = _world.allgather_object

# For the command line.
MAX_LOCAL_RANKS: int

def plan_job(size: int, command: Sequence[str]) -> dict[str, Any]: ...
def run_job(size: int, command: Sequence[str]) -> int: ...
def inspect_plugin(name: str) -> dict[str, Any]: ...
def identity() -> dict[str, Any]: ...
