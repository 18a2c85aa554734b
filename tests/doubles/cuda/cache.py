"""Where the double's parts are built, and kept until their sources change."""

import fcntl
import hashlib
import inspect
import shutil
from pathlib import Path

from harness.toolchains import ROOT, nvidia

HERE = Path(__file__).parent
CACHE = ROOT / "target/doubles"
FLAGS = ["-std=c++20", "-O1", "-fPIC", "-Wall", "-fno-strict-aliasing", "-ffp-contract=off"]


def cached(name, inputs, make):
    """The folder that `make` fills. `inputs` are files, and other values that it depends on."""
    digest = hashlib.sha256()
    for each in [Path(inspect.getfile(make)), FLAGS, nvidia("cu13") / "include/cuda.h", *inputs]:
        digest.update(each.read_bytes() if isinstance(each, Path) else repr(each).encode())
    folder = CACHE / f"{name}-{digest.hexdigest()[:16]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            (folder / ".ready").touch()
    return folder
