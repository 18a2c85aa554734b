"""Made-up hosts on one machine: network namespaces on a bridge that has a namespace of its own.

The namespaces have no names and no route to the machine's network, and their host names and
addresses mean nothing outside them, so runs may overlap. Each is held by this file as a program,
which ends with its parent and takes the namespace's processes with it.
"""

import contextlib
import functools
import os
import runpy
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

INTERFACE = "eth0"
# Set aside for documentation by RFC 5737.
SUBNET = "192.0.2.0/24"
# In the subnet, but no host has it.
VACANT_ADDRESS = "192.0.2.200"
DOCKER_ADDRESS = "172.17.0.1"
# The folder of the double of ssh, which works from one of these hosts to another.
SSH_DOUBLE = Path(__file__).parents[1] / "doubles/ssh"

_KINDS = ["--net", "--uts", "--mount", "--ipc"]
_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"

# Names resolve from the file alone. Libraries look for interfaces in /sys, which shows those of
# the namespace that mounted it.
_HOST_SETUP = f"""
ip address add "$2/24" dev {INTERFACE}
ip link set {INTERFACE} up
ip link set lo up
echo "$1" > /proc/sys/kernel/hostname
mount -t tmpfs shm /dev/shm
cd /dev/shm
printf %s "$3" > hosts
echo 'hosts: files' > nsswitch.conf
for file in hosts nsswitch.conf; do
    if [ -e /etc/$file ]; then mount --bind $file /etc/$file; fi
done
cat /proc/sys/kernel/random/uuid > boot_id
mount --bind boot_id /proc/sys/kernel/random/boot_id
mkdir sys
mount -t sysfs sysfs sys
for folder in class/net devices/virtual/net; do mount --bind sys/$folder /sys/$folder; done
umount sys
rm -r hosts nsswitch.conf boot_id sys
"""

# As Docker leaves it while a container runs: up, with the same address on every host.
_DOCKER_SETUP = f"""
ip link add name docker0 up type bridge
ip address add {DOCKER_ADDRESS}/16 dev docker0
ip link add name veth0 up master docker0 type veth peer name veth1
ip link set veth1 up
"""


class Traffic(NamedTuple):
    sent: int
    received: int


@functools.cache
def obstacle() -> str | None:
    """Why this machine cannot make hosts, if it cannot."""
    for program in ("ip", "unshare", "nsenter"):
        if not shutil.which(program, path=_PATH):
            return f"{program} is missing: install iproute2 and util-linux"
    trial = "ip link add name switch type bridge && ip link add name near type veth peer name far"
    result = subprocess.run(
        ["unshare", *_KINDS, "sh", "-c", trial], env={"PATH": _PATH}, capture_output=True, text=True
    )
    return f"namespaces are not allowed: {result.stderr.strip()}" if result.returncode else None


def need_namespaces() -> None:
    """Skips the test where hosts cannot be made, or fails it in CI."""
    import pytest

    if reason := obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


class _Namespace:
    def __init__(self) -> None:
        self._holder = subprocess.Popen(
            ["unshare", *_KINDS, sys.executable, "-I", "-S", __file__, _network_of("self")],
            env={"PATH": _PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # A signal to the tests' group must leave it to clean up.
            start_new_session=True,
        )
        self.pid = self._holder.pid
        # Before this line comes, entering the process could mean entering the machine's namespaces.
        if not (self._holder.stdout and self._holder.stdout.readline()):
            self.close()
            raise RuntimeError(obstacle() or "could not make a namespace")

    @property
    def enter(self) -> list[str]:
        """The words before a command that run it here, with the same process id and folder."""
        nsenter = f"{shutil.which('nsenter', path=_PATH)} --target {self.pid} {' '.join(_KINDS)}"
        return ["/bin/sh", "-c", f'exec {nsenter} /usr/bin/env -C "$PWD" "$@"', "enter"]

    def shell(self, script: str, *arguments: str) -> None:
        command = [*self.enter, "sh", "-ec", script, "sh", *arguments]
        subprocess.run(command, env={"PATH": _PATH}, check=True, timeout=60)

    def close(self) -> None:
        self._holder.communicate(timeout=60)


class Host(_Namespace):
    """Has its own name, address, boot id and /dev/shm. The rest is the machine's."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.name = f"node{index}"
        self.address = f"192.0.2.{index + 1}"

    def resolve(self, name: str, *addresses: str) -> None:
        """From now on, `name` stands for these addresses on this host."""
        path = Path(f"/proc/{self.pid}/root/etc/hosts")
        kept = [line for line in path.read_text().splitlines() if name not in line.split()]
        path.write_text("\n".join([*kept, *(f"{address} {name}" for address in addresses), ""]))

    def traffic(self) -> Traffic:
        """The bytes that have crossed this host's link, with headers."""
        table = Path(f"/proc/{self.pid}/net/dev").read_text()
        counters = table.split(f"{INTERFACE}:")[1].split()
        return Traffic(sent=int(counters[8]), received=int(counters[0]))


class Network:
    """Hosts node0, node1 and so on. Closing it kills whatever still runs on them.

    With `docker`, each has a docker0 that comes before its real interface.
    """

    def __init__(self, count: int, *, docker: bool = False) -> None:
        with contextlib.ExitStack() as stack:
            self._switch = stack.enter_context(contextlib.closing(_Namespace()))
            self.hosts = [stack.enter_context(contextlib.closing(Host(i))) for i in range(count)]
            self._switch.shell("ip link add name switch up type bridge")
            names = "127.0.0.1 localhost\n" + "".join(
                f"{host.address} {host.name} # holder {host.pid}\n" for host in self.hosts
            )
            for host in self.hosts:
                if docker:
                    host.shell(_DOCKER_SETUP)
                self._switch.shell(
                    f"ip link add name {host.name} up master switch type veth"
                    f" peer name {INTERFACE} netns {host.pid}"
                )
                host.shell(_HOST_SETUP, host.name, host.address, names)
            self.close = stack.pop_all().close

    def __enter__(self) -> "Network":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def cut(self, host: Host) -> None:
        """Drops all that the host sends or is sent, and tells nobody."""
        self._switch.shell(f"ip link set dev {host.name} nomaster")

    def mend(self, host: Host) -> None:
        self._switch.shell(f"ip link set dev {host.name} master switch")


def mpi_settings(prefix: Path) -> dict[str, str]:
    """The variables under which the mpiexec in `prefix` reaches these hosts, and talks TCP."""
    return {
        "PATH": f"{prefix / 'bin'}:{SSH_DOUBLE}:{os.environ['PATH']}",
        # Each host's own, so session folders go with it.
        "TMPDIR": "/dev/shm",
        "HOME": "/dev/shm",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,sm,tcp",
        "OMPI_MCA_btl_tcp_if_include": INTERFACE,
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": INTERFACE,
        "UCX_TLS": "self,sm,tcp",
        "UCX_NET_DEVICES": INTERFACE,
        "I_MPI_FABRICS": "shm:ofi",
        "I_MPI_HYDRA_BOOTSTRAP": "ssh",
        "I_MPI_HYDRA_BOOTSTRAP_EXEC": str(SSH_DOUBLE / "ssh"),
        "I_MPI_PIN": "off",
    }


def _network_of(process: str) -> str:
    return os.readlink(f"/proc/{process}/ns/net")


def _kill_one_inside(network: str) -> bool:
    # As a program, this file cannot import its package.
    pidfds = runpy.run_path(str(Path(__file__).with_name("pidfds.py")))
    for process in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            # Opened first, so that the signal cannot reach a later process with the same id.
            pidfd = pidfds["pidfd_open"](int(process))
            stack.callback(os.close, pidfd)
            if int(process) != os.getpid() and _network_of(process) == network:
                pidfds["pidfd_send_signal"](pidfd, signal.SIGKILL)
                select.select([pidfd], [], [], 5)
                return True
    return False


def _hold(outer: str) -> None:
    network = _network_of("self")
    if network == outer:
        sys.exit("not in a namespace of its own")
    print("ready", flush=True)
    sys.stdin.read()
    while _kill_one_inside(network):
        pass


if __name__ == "__main__":
    _hold(sys.argv[1])
