"""How the task of `horovod.run` gets to ranks on any host, and their outcomes back.

The caller listens, and ranks connect. Each end shows that it has the job's key, and signs what the
other will unpickle. The ends use the key differently, so that no rank can vouch for a caller.
"""

import contextlib
import hmac
import os
import pickle
import secrets
import socket
import struct
import threading
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Self

from alcoll._spawn.outcome import Outcome

# The key, the port, and the caller's names.
_VARIABLE = "_ALCOLL_HOROVOD_CALLER"
_FETCH, _REPORT = b"fetch", b"report"
# For a connection to be made, and for each further byte.
_SILENCE_SECONDS = 60
_CONNECT_SECONDS = 10


class _Keys:
    def __init__(self, key: str) -> None:
        self.rank, self.caller = f"{key} rank".encode(), f"{key} caller".encode()


def _signature(data: bytes | memoryview, key: bytes) -> bytes:
    # Not the key of the challenges, with which an end signs whatever it is asked to.
    return hmac.digest(key + b" data", data, "sha256")


def _send(connection: Connection, data: bytes | memoryview, key: bytes) -> None:
    connection.send_bytes(_signature(data, key))
    connection.send_bytes(data)


def _receive(connection: Connection, key: bytes) -> bytes:
    signature, data = connection.recv_bytes(), connection.recv_bytes()
    if not hmac.compare_digest(signature, _signature(data, key)):
        raise AuthenticationError("what came for horovod.run is not signed with the job's key")
    return data


class Server:
    def __init__(self, task: memoryview, is_local: bool, ports: tuple[int, int] | None) -> None:
        key = secrets.token_hex(32)
        self._task, self._keys = task, _Keys(key)
        self._threads: dict[socket.socket, threading.Thread] = {}
        self.listener = _listen(is_local, ports)
        self.listener.setblocking(False)
        port = self.listener.getsockname()[1]
        self.variables = {_VARIABLE: f"{key} {port} {int(is_local)} {_host()}"}
        # In order of arrival.
        self.outcomes: list[Outcome] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.listener.close()
        for peer, thread in list(self._threads.items()):
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
            thread.join()

    def accept(self, listener: socket.socket) -> list[Outcome]:
        """For `Job`. Outcomes come later, since a slow peer must not hold up the job's output."""
        with contextlib.suppress(BlockingIOError, ConnectionError):
            peer, _ = listener.accept()
            self._threads[peer] = thread = threading.Thread(target=self._serve, args=[peer])
            thread.start()
        return []

    def _serve(self, peer: socket.socket) -> None:
        # A rank that was lost, or a stranger.
        ignored = (OSError, EOFError, AuthenticationError, AssertionError)
        with peer, contextlib.suppress(*ignored), _framed(peer) as connection:
            deliver_challenge(connection, self._keys.rank)
            answer_challenge(connection, self._keys.caller)
            if connection.recv_bytes() == _FETCH:
                _send(connection, self._task, self._keys.caller)
            else:
                self.outcomes.append(pickle.loads(_receive(connection, self._keys.rank)))
                connection.send_bytes(b"")
        del self._threads[peer]


class Client:
    def __init__(self) -> None:
        # What the task starts has no business with the caller.
        key, port, is_local, *host = os.environ.pop(_VARIABLE).split()
        self._keys, self._port = _Keys(key), int(port)
        if is_local == "1" or host == _host().split():
            self._addresses = ["127.0.0.1"]
        else:
            # Where sshd saw the launcher come from. Through a jump host, only its name can work.
            self._addresses = [*os.environ.get("SSH_CONNECTION", "").split()[:1], host[0]]

    def fetch(self) -> bytes:
        with self._connect() as connection:
            connection.send_bytes(_FETCH)
            return _receive(connection, self._keys.caller)

    def report(self, outcome: Outcome) -> None:
        """Returns when the caller has it."""
        with self._connect() as connection:
            connection.send_bytes(_REPORT)
            _send(connection, pickle.dumps(outcome), self._keys.rank)
            connection.recv_bytes()

    def _connect(self) -> Connection:
        problems = []
        for address in self._addresses:
            try:
                with socket.create_connection((address, self._port), _CONNECT_SECONDS) as caller:
                    connection = _framed(caller)
                answer_challenge(connection, self._keys.rank)
                deliver_challenge(connection, self._keys.caller)
            except (OSError, EOFError, AuthenticationError, AssertionError) as error:
                problems.append(f"{address}: {error or type(error).__name__}")
            else:
                self._addresses = [address]
                return connection
        raise ConnectionError(
            f"cannot reach the caller of horovod.run at port {self._port}: {'; '.join(problems)}\n"
            "If a firewall is in the way, name the ports that it lets through in ALCOLL_PORTS."
        )


def _host() -> str:
    """Its name, and what tells it from another of the same name."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return f"{socket.gethostname()} {file.read().strip()} {os.stat('/proc/self/ns/net').st_ino}"


def _listen(is_local: bool, ports: tuple[int, int] | None) -> socket.socket:
    if is_local:
        return socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    first, last = ports or (0, 0)
    for port in range(last, first - 1, -1):
        with contextlib.suppress(OSError):
            return socket.create_server(
                ("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
            )
    raise OSError(f"no port of ALCOLL_PORTS={first}-{last} is free for horovod.run. Widen it.")


def _framed(peer: socket.socket) -> Connection:
    peer.setblocking(True)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        peer.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _SILENCE_SECONDS, 0))
    return Connection(os.dup(peer.fileno()))
