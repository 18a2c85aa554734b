"""What iptables' REJECT does, for a made-up host: it answers by ICMP that the port is closed."""

import fcntl
import os
import socket
import struct
import subprocess
import threading

_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
_IP_HEADER = "!BBHHHBBH4s4s"


def _with_checksum(packet, at):
    total = sum(struct.unpack(f"!{len(packet) // 2}H", packet)) % 0xFFFF
    return packet[:at] + struct.pack("!H", 0xFFFF - total) + packet[at + 2 :]


def _answer(device):
    while packet := os.read(device, 1 << 16):
        if packet[0] >> 4 == 4 and packet[9] == socket.IPPROTO_TCP:
            icmp = _with_checksum(struct.pack("!BBHI", 3, 3, 0, 0) + packet[:28], 2)
            fields = 0x45, 0, 20 + len(icmp), 0, 0, 64, socket.IPPROTO_ICMP, 0
            header = struct.pack(_IP_HEADER, *fields, packet[16:20], packet[12:16])
            os.write(device, _with_checksum(header, 10) + icmp)


def reject_all_for(address):
    """For as long as this process runs, which must be on a made-up host."""
    assert socket.gethostname().startswith("node") and address.startswith("192.0.2.")
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"wall", _IFF_TUN | _IFF_NO_PI))
    threading.Thread(target=_answer, args=[device], daemon=True).start()
    script = f"ip link set wall up; ip route add {address} dev wall"
    subprocess.run(["sh", "-ec", script], env={"PATH": "/usr/sbin:/sbin:/usr/bin:/bin"}, check=True)
