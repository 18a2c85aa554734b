"""What ranks tell each other through torch's store before alcoll connects them."""

import contextlib
import functools
import ipaddress
import os
import secrets
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from alcoll._native import CollectiveTimeout, Stopwatch


def own_host(store: Any) -> str:
    """This host, as the store's other clients reach it."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if not hasattr(store, "host"):
        return os.environ.get("MASTER_ADDR", "").strip() or socket.gethostname()
    return host_towards(str(store.host).strip("[]"))


def host_towards(name: str) -> str:
    """This host, on the network that leads to that one."""
    ours = []
    with contextlib.suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(name, 1, type=socket.SOCK_DGRAM):
            # This sends nothing. It shows which of our addresses leads there.
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                if (own := str(probe.getsockname()[0])) != address[0]:
                    ours.append(own)
    # On the store's own host the name will do, though it may stand for loopback or docker0 here.
    return next((own for own in ours if not ipaddress.ip_address(own).is_loopback), name)


class StoreExchange:
    """Each rank but 0 reads and writes a few keys, however many ranks there are."""

    def __init__(
        self, store: Any, rank: int, size: int, timeout: float, when: str = "in init_process_group"
    ) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._timeout, self._when = timeout, when

    def place(self) -> tuple[int, int, int, int, str]:
        """The rank, size, local rank, local size and job key."""
        name, local_rank, local_size = self._roll
        return self._rank, self._size, local_rank, local_size, f"torch {name}"

    def host(self) -> str:
        return "127.0.0.1" if self._roll[2] == self._size else own_host(self._store)

    def is_same_everywhere(self, topic: str, note: str) -> bool:
        return len(set(self._exchange(topic, f"={note}", self._size))) == 1

    def share(self, note: str | None) -> str:
        """The note of the one rank that has one. alcoll's rank 0 need not be torch's."""
        return self._exchange("rendezvous", note, 1, index=0)[0]

    @functools.cached_property
    def _roll(self) -> tuple[str, int, int]:
        """A name that only this attempt's ranks have, and the local rank and size.

        A store outlives its default group, and torchrun's outlives restarts, with whatever an
        attempt left that died half-way. No count tells attempts apart: each node has its own. So
        rank 0 draws a name, and a rank takes it only in reply to a number that it drew itself.
        """
        return self._call_roll() if self._rank == 0 else self._answer_roll()

    def _call_roll(self) -> tuple[str, int, int]:
        name, numbers, hosts = secrets.token_hex(16), {}, {0: _host()}
        self._store.set("alcoll/roll", name)
        late = list(range(1, self._size))
        for _ in self._polls(self._absent):
            for rank in late:
                if (answer := self._read(f"alcoll/answer/{rank}")).startswith(name):
                    numbers[rank], hosts[rank] = answer.split()[1:]
            late = [rank for rank in late if rank not in numbers]
            if not late:
                break
        sizes, before = Counter(hosts.values()), Counter([hosts[0]])
        for rank, number in sorted(numbers.items()):
            host = hosts[rank]
            self._store.set(f"alcoll/reply/{rank}", f"{number} {name} {before[host]} {sizes[host]}")
            before[host] += 1
        return name, 0, sizes[hosts[0]]

    def _answer_roll(self) -> tuple[str, int, int]:
        number, answered = secrets.token_hex(16), ""
        for _ in self._polls(self._absent):
            called = self._read("alcoll/roll")
            if (reply := self._read(f"alcoll/reply/{self._rank}")).startswith(number):
                break
            if called != answered:
                self._store.set(f"alcoll/answer/{self._rank}", f"{called} {number} {_host()}")
                answered = called
        _, name, local_rank, local_size = reply.split()
        return name, int(local_rank), int(local_size)

    def _absent(self) -> list[int]:
        """Rank 0 is to blame if it has not called, or if all have answered."""
        name = self._read("alcoll/roll")
        answers = {rank: self._read(f"alcoll/answer/{rank}") for rank in range(1, self._size)}
        return [rank for rank, answer in answers.items() if not answer.startswith(name)] or [0]

    def _read(self, key: str) -> str:
        # A blocking `get` would not see Ctrl-C.
        return str(self._store.get(key).decode()) if self._store.check([key]) else ""

    def _polls(self, late: Callable[[], list[int]]) -> Iterator[None]:
        watch = Stopwatch()
        while True:
            yield
            waited = watch.elapsed()
            if waited > self._timeout:
                raise CollectiveTimeout(
                    f"rank {self._rank} waited {self._timeout:g} s for ranks {late()} "
                    f"{self._when}. Give each process its own rank and the same world_size, "
                    "or raise the timeout if they are only slow."
                )
            time.sleep(min(0.001 + waited / 8, 0.1))

    def _exchange(
        self, topic: str, note: str | None, count: int, index: int | None = None
    ) -> list[str]:
        keys = [f"alcoll/{self._roll[0]}/{topic}/{number}" for number in range(count)]
        if note is not None:
            self._store.set(keys[self._rank if index is None else index], note)
        for _ in self._polls(lambda: [n for n, key in enumerate(keys) if not self._read(key)]):
            if self._store.check(keys):
                break
        return [self._store.get(key).decode() for key in keys]


def _host() -> str:
    """The same for processes that can reach each other's abstract Unix sockets."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()
