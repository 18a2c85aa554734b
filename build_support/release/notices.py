"""Prints licenses/crates.txt, from the crates' own licence files: `make licenses`."""

import json
import re
import subprocess
import textwrap
from pathlib import Path

EXTENSION = f"--manifest-path={Path(__file__).resolve().parents[2]}/rust/python/Cargo.toml"
TARGETS = ("x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu")

HEADING = "These crates are linked into alcoll/_native.abi3.so. `make licenses` writes this file."
RULE = "=" * 80
# Licences that ask for nothing but their text.
ACCEPTED = {"Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "ISC", "MIT", "Unicode-3.0", "Unlicense"}


def _cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked", EXTENSION], encoding="utf-8")


def linked_crates() -> set[str]:
    """As `name-version`. What runs only during the build is left out, and so are our own."""
    targets = (f"--target={name}" for name in TARGETS)
    lines = _cargo("tree", "--edges=normal,no-proc-macro", "--prefix=none", *targets).splitlines()
    crates = (line.split()[:2] for line in lines if line and not line.startswith("alcoll-"))
    return {f"{name}-{version.removeprefix('v')}" for name, version in crates}


def _texts(folder: Path, *beginnings: str) -> list[str]:
    files = (path for path in sorted(folder.iterdir()) if path.name.upper().startswith(beginnings))
    return [path.read_text("utf-8").strip() for path in files]


def notices() -> str:
    platforms = (f"--filter-platform={name}" for name in TARGETS)
    known = json.loads(_cargo("metadata", "--format-version=1", *platforms))["packages"]
    packages = {"{name}-{version}".format(**package): package for package in known}
    under_ours, sections = [], []
    for crate in sorted(linked_crates()):
        terms = packages[crate]["license"] or "no stated licence"
        folder = Path(packages[crate]["manifest_path"]).parent
        texts = _texts(folder, "NOTICE")
        if " AND " not in terms and "Apache-2.0" in re.split(" OR |/", terms):
            under_ours.append(crate)
        else:
            texts += _texts(folder, "LICENSE", "LICENCE", "COPYING", "UNLICENSE")
            if not texts or not set(re.findall(r"[\w.-]+", terms)) <= {*ACCEPTED, "AND", "OR"}:
                raise SystemExit(
                    f"{crate} is under {terms}, which is not in ACCEPTED or has no text in "
                    f"{folder}. Do without the crate, or read its terms and extend {__file__}."
                )
        if texts:
            sections.append("\n\n".join([f"{RULE}\n{crate} ({terms})", *texts]))
    names = textwrap.fill(" ".join(under_ours), len(RULE), break_on_hyphens=False)
    ours = f"{RULE}\nUnder Apache-2.0, whose text is in the file LICENSE:\n{names}"
    return "\n\n".join([HEADING, ours, *sections])


if __name__ == "__main__":
    print(notices())
