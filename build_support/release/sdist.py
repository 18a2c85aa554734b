"""Makes the release's sdist, which also holds every crate: `python sdist.py FOLDER`."""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MATURIN = Path(sys.executable).with_name("maturin")


def make(out: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([MATURIN, "sdist", "--out", folder], cwd=ROOT, check=True)
        [plain] = Path(folder).iterdir()
        subprocess.run(["tar", "--extract", "--file", plain], cwd=folder, check=True)
        tree = Path(folder, plain.name.removesuffix(".tar.gz"))
        config = subprocess.check_output(["cargo", "vendor", "--locked"], cwd=tree)
        (tree / ".cargo").mkdir()
        (tree / ".cargo/config.toml").write_bytes(config)
        date = (tree / "PKG-INFO").stat().st_mtime

        def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
            entry.uid = entry.gid = 0
            entry.uname = entry.gname = ""
            entry.mtime = int(date)
            return entry

        out.mkdir(parents=True, exist_ok=True)
        with tarfile.open(out / plain.name, "w:gz", compresslevel=6) as archive:
            archive.add(tree, tree.name, filter=anonymous)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
