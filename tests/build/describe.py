"""Loads the plugin named last, after any libraries named before it, and prints what it reports.

A program, because a process can load only one driver and one MPI.
"""

import ctypes
import json
import sys
from ctypes import CFUNCTYPE, POINTER, c_char, c_int32


class Versions(ctypes.Structure):
    _fields_ = (("codes", c_int32 * 3), ("text", c_char * 244))


class Device(ctypes.Structure):
    _fields_ = (("memory", ctypes.c_uint64), ("name", c_char * 256), ("bus", c_char * 32))


class Plugin(ctypes.Structure):
    """The start of `alcoll_plugin`."""

    _fields_ = (
        ("abi_version", ctypes.c_uint32),
        ("last_error", CFUNCTYPE(ctypes.c_char_p)),
        ("versions", CFUNCTYPE(c_int32, POINTER(Versions))),
        ("device_count", CFUNCTYPE(c_int32, POINTER(c_int32))),
        ("device", CFUNCTYPE(c_int32, c_int32, POINTER(Device))),
        ("stream_create", CFUNCTYPE(c_int32, c_int32, POINTER(ctypes.c_size_t))),
    )


STATUSES = ["OK", "PENDING", "FAILED", "NO_DRIVER", "STUB_DRIVER", "OLD_DRIVER"]


def describe(plugin):
    def outcome(status):
        return f"{STATUSES[status]}: {plugin.last_error().decode()}" if status else "OK"

    versions, count = Versions(), c_int32(-1)
    report = {"versions": outcome(plugin.versions(versions)), "text": versions.text.decode()}
    report |= zip(("built", "running", "driver"), versions.codes, strict=True)
    if plugin.device_count:
        report["device_count"] = outcome(plugin.device_count(count))
        report["count"] = count.value
        devices = [Device() for _ in range(count.value + 1)]
        *listed, report["past_the_end"] = [outcome(plugin.device(*d)) for d in enumerate(devices)]
        assert all(status == "OK" for status in listed), listed
        report["devices"] = [[device.name.decode(), device.memory] for device in devices[:-1]]
    if plugin.stream_create:
        report["stream_create"] = outcome(plugin.stream_create(0, ctypes.c_size_t()))
    return report


if __name__ == "__main__":
    for library in sys.argv[1:-1]:
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    entry = ctypes.CDLL(sys.argv[-1]).alcoll_plugin_entry
    entry.restype = POINTER(Plugin)
    print(json.dumps(describe(entry().contents)))
