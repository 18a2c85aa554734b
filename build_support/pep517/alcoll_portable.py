"""Keeps this machine's folders out of what rustc and maturin write, under ALCOLL_PORTABLE=on."""

import base64
import hashlib
import json
import os
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

# Separates the flags in CARGO_ENCODED_RUSTFLAGS.
SEPARATOR = "\x1f"

MANIFEST = 'package = { name = "flags", edition = "2021" }\nlib.path = "empty.rs"\n[workspace]\n'
SCRIPT = """fn main() {
    std::fs::write("flags", std::env::var("CARGO_ENCODED_RUSTFLAGS").unwrap()).unwrap();
}"""


def is_wanted() -> bool:
    """The build script refuses other values than on and off."""
    return os.environ.get("ALCOLL_PORTABLE", "").strip().lower() == "on"


def rust_environment() -> dict[str, str]:
    """The variable under which rustc has the user's flags, and names no folder in a panic."""
    if not shutil.which("cargo"):
        raise SystemExit("ALCOLL_PORTABLE=on needs cargo on PATH. Install Rust 1.89 or later.")
    metadata = json.loads(_output("cargo", "metadata", "--no-deps", "--format-version=1"))
    names = {
        # With the component rust-src, the standard library's sources are named under it.
        _output(os.environ.get("RUSTC", "rustc"), "--print=sysroot").strip(): "rust",
        os.path.abspath(os.environ.get("CARGO_HOME") or Path.home() / ".cargo"): "cargo",
        metadata["workspace_root"]: "alcoll",
        metadata["target_directory"]: "target",
    }
    # The last that matches wins, so a folder inside another comes after it.
    ours = [f"--remap-path-prefix={folder}={names[folder]}" for folder in sorted(names)]
    return {"CARGO_ENCODED_RUSTFLAGS": SEPARATOR.join([*ours, *_users_flags()])}


def _users_flags() -> list[str]:
    """Cargo takes them from the first of four places, and tells only a build script the result."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {"Cargo.toml": MANIFEST, "build.rs": SCRIPT, "empty.rs": ""}.items():
            Path(folder, name).write_text(text)
        places = [f"--manifest-path={folder}/Cargo.toml", f"--target-dir={folder}/target"]
        _output("cargo", "check", "--quiet", "--offline", *places)
        return list(filter(None, Path(folder, "flags").read_text("utf-8").split(SEPARATOR)))


def _output(*command: str) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8")
    if done.returncode:
        raise SystemExit(f"`{command[0]} {command[1]}` failed: see above.")
    return done.stdout


def clean_sbom(wheel: Path) -> None:
    """maturin's SBOM identifies each of our crates by its folder."""
    with zipfile.ZipFile(wheel) as archive:
        entries = archive.infolist()
        files = {entry.filename: archive.read(entry) for entry in entries}
    [record] = [name for name in files if name.endswith(".dist-info/RECORD")]
    for name, old in list(files.items()):
        if name.endswith("/sboms/alcoll-python.cyclonedx.json"):
            crate = json.loads(old)["metadata"]["component"]["bom-ref"]
            root, _, _ = crate.rpartition("/rust/python#")
            files[name] = old.replace(f"{root}/".encode(), b"path+file://./")
            files[record] = files[record].replace(_record(old), _record(files[name]))
    with zipfile.ZipFile(wheel, "w") as archive:
        for entry in entries:
            archive.writestr(entry, files[entry.filename])


def _record(data: bytes) -> bytes:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")
    return b"sha256=%b,%d" % (digest, len(data))
