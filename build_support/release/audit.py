"""Checks release wheels: `python audit.py WHEEL...`, where they were made."""

import io
import json
import os
import re
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

from linkage import Linkage

ROOT = Path(__file__).resolve().parents[2]
PLATFORM = "manylinux_2_28_x86_64"
SIZE_LIMIT = 20_000_000

# The newest symbol versions that the tag promises.
NEWEST = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}
SYSTEM = {
    *("libc.so.6", "libm.so.6", "libdl.so.2", "librt.so.1", "libpthread.so.0", "libutil.so.1"),
    *("libgcc_s.so.1", "libstdc++.so.6", "ld-linux-x86-64.so.2"),
}

EXTENSION = "alcoll/_native.abi3.so"
PLAN = "alcoll/plugins/plan.json"
# Every plugin, with the libraries that it may take from the user's environment.
PLUGINS: dict[str, set[str]] = {
    "libalcoll_mpi_abi.so": set(),
    "libalcoll_mpi_mpich.so": set(),
    "libalcoll_mpi_openmpi.so": set(),
    "libalcoll_cuda.so": set(),
    "libalcoll_nccl.so": {"libnccl.so.2"},
    "libalcoll_sycl.so": {"libsycl.so.8"},
    "libalcoll_oneccl.so": {"libccl.so.1", "libccl.so.2", "libsycl.so.8"},
    "libalcoll_oneccl_2022.so": {"libccl.so.1", "libccl.so.2", "libsycl.so.9"},
}
# Only a release that was made with icpx 2026 has it.
OPTIONAL = {"alcoll/plugins/libalcoll_sycl_2026.so": {"libsycl.so.9"}}
BINARIES = {f"alcoll/plugins/{name}": uses for name, uses in PLUGINS.items()} | OPTIONAL
BINARIES[EXTENSION] = set()
LICENCES = [ROOT / "LICENSE", *sorted(ROOT.glob("licenses/*.txt"))]


def faults(wheel: Path) -> Iterator[str]:
    if (size := wheel.stat().st_size) >= SIZE_LIMIT:
        yield f"it has {size:,} bytes, and the limit is {SIZE_LIMIT:,}"
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}

    tag = f"cp311-abi3-{PLATFORM}"
    metadata = b"".join(data for name, data in files.items() if name.endswith(".dist-info/WHEEL"))
    if not wheel.stem.endswith(tag) or re.findall(r"Tag: (\S+)", metadata.decode()) != [tag]:
        yield f"its name and its WHEEL file must have the one tag {tag}"

    binaries = {name for name, data in files.items() if data.startswith(b"\x7fELF")}
    for name in sorted(binaries - BINARIES.keys()):
        yield f"it bundles {name}, which is not ours"
    for name, vendors in BINARIES.items():
        if name in binaries:
            linkage = Linkage.read(io.BytesIO(files[name]))
            yield from (f"{name} {fault}" for fault in _binary_faults(name, linkage, vendors))
        elif name not in OPTIONAL:
            yield f"it lacks {name}"
    yield from _plan_faults(files[PLAN].decode()) if PLAN in files else [f"it lacks {PLAN}"]

    shipped = {name.partition(".dist-info/licenses/")[2]: data for name, data in files.items()}
    for licence in LICENCES:
        if shipped.get(name := str(licence.relative_to(ROOT))) != licence.read_bytes():
            yield f"it lacks the checkout's {name}"
    for folder in build_folders():
        marker = os.fsencode(folder) + b"/"
        yield from (f"{name} names {folder}" for name, data in files.items() if marker in data)


def build_folders() -> list[Path]:
    """Where a build on this machine has its sources, its toolchains and its output."""
    homes = {"CARGO_HOME": ".cargo", "RUSTUP_HOME": ".rustup"}
    folders = {Path(os.environ.get(name) or Path.home() / usual) for name, usual in homes.items()}
    folders |= {ROOT, ROOT / ".envs", ROOT / "target"}
    folders |= {folder.resolve() for folder in folders}
    return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))


def _binary_faults(name: str, linkage: Linkage, vendors: set[str]) -> Iterator[str]:
    if linkage.machine != "EM_X86_64":
        yield f"is for {linkage.machine}"
    for library in sorted(linkage.needed - SYSTEM - vendors):
        yield f"needs {library}"
    for library, version in sorted(linkage.versions):
        if library in SYSTEM and not _is_promised(version):
            yield f"needs {version}, which {PLATFORM} does not have"
    for folder in linkage.rpaths:
        if folder.partition("/")[0] != "$ORIGIN":
            yield f"has the rpath {folder!r}"
    if not vendors:
        # The linker lets a function that the old glibc lacks pass, as it does Python's and MPI's.
        hosts = ("Py", "_Py") if name == EXTENSION else ("MPI_", "PMPI_", "OMPI_", "ompi_")
        for symbol in sorted(linkage.unversioned):
            if not symbol.startswith(hosts):
                yield f"uses {symbol}, which no library of {PLATFORM} defines"


def _is_promised(version: str) -> bool:
    parts = re.fullmatch(r"([A-Z]+)_([\d.]+)", version)
    return bool(parts and tuple(map(int, parts[2].split("."))) <= NEWEST.get(parts[1], ()))


def _plan_faults(text: str) -> Iterator[str]:
    plan = json.loads(text)
    for name in sorted(PLUGINS.keys() - {plugin["file"] for plugin in plan["plugins"]}):
        yield f"plan.json does not list {name}"
    # The loader would open a library there, and on another machine anyone may own that folder.
    for path in sorted(set(re.findall(r"""(?:["'\s=:(]|\\n|-[IL])(/[^\s"]+)""", text))):
        yield f"plan.json names {path}"


def main(wheels: list[str]) -> None:
    if not wheels:
        raise SystemExit("Name the wheels to audit.")
    found = [f"{wheel}: {fault}" for wheel in wheels for fault in faults(Path(wheel))]
    if found:
        raise SystemExit("\n".join([*found, "Do not publish this. See docs/releasing.md."]))
    for wheel in wheels:
        print(f"{wheel} passes the audit ({Path(wheel).stat().st_size / 1e6:.1f} MB).")


if __name__ == "__main__":
    main(sys.argv[1:])
