"""Makes the release wheel, from the toolchains that the build's usual settings select."""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = Path(sys.executable).parent
TRIPLE = "x86_64-conda-linux-gnu"
# Other builds would otherwise start anew after each release.
TARGET = ROOT / "target/manylinux"


def old_system(prefix: Path) -> dict[str, str]:
    """The variables under which every compiler uses the glibc and libstdc++ in `prefix`."""
    gcc, gxx = (str(prefix / f"bin/{TRIPLE}-{name}") for name in ("gcc", "g++"))
    [gcc_files] = prefix.glob(f"lib/gcc/{TRIPLE}/*")
    icpx = ["icpx", f"--gcc-install-dir={gcc_files}", f"--sysroot={prefix / TRIPLE}/sysroot"]
    specs = f"-specs={specs_without_rpath(gcc_files / 'specs')}"
    return {
        "CC": shlex.join([gcc, specs]),
        "CUDAHOSTCXX": shlex.join([gxx, specs]),
        "CXX": shlex.join(icpx),
        # icpx would first find the newer libstdc++ beside itself.
        "LDFLAGS": shlex.quote(f"-L{gcc_files}"),
        "CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER": gcc,
        # This gcc is too old to drive Rust's own linker.
        "CARGO_ENCODED_RUSTFLAGS": f"-Clinker-features=-lld\x1f-Clink-arg={specs}",
        "CARGO_TARGET_DIR": str(TARGET),
    }


def specs_without_rpath(specs: Path) -> Path:
    """conda's gcc gives all that it links an rpath to its own folder."""
    TARGET.mkdir(parents=True, exist_ok=True)
    copy = TARGET / "gcc.specs"
    copy.write_text(re.sub(r"%\{!static:-rpath [^}]*\}", "", specs.read_text()))
    return copy


def run(*command: str | Path, env: dict[str, str] | None = None) -> None:
    if subprocess.run(command, cwd=ROOT, env=env).returncode:
        raise SystemExit(f"{shlex.join(map(str, command))} failed.")


def add_oneapi(plugins: Path, prefixes: str, env: dict[str, str]) -> None:
    """Adds the plugins for another oneAPI. The loader tells builds apart by their SYCL runtime."""
    env = env | dict.fromkeys(["ALCOLL_CUDA", "ALCOLL_NCCL", "ALCOLL_MPI"], "off")
    env |= {"ALCOLL_PREFIXES": prefixes, "ALCOLL_ONECCL": "on", "ALCOLL_SYCL": "on"}
    builder = ["cargo", "run", "--quiet", "--locked", "--package=alcoll-build", "--"]
    for_the_host = env | {"ALCOLL_SYCL": "auto", "CXX": env["CUDAHOSTCXX"]}
    found = subprocess.check_output([*builder, "plan", "--json"], cwd=ROOT, env=for_the_host)
    has_icpx = json.loads(found)["components"]["sycl"]["enabled"]
    with tempfile.TemporaryDirectory() as out:
        run(*builder, "build", "--out", out, env=env if has_icpx else for_the_host)
        plan, more = (json.loads(Path(each, "plan.json").read_text()) for each in (plugins, out))
        for plugin in more["plugins"]:
            built, component = Path(out, plugin["file"]), more["components"][plugin["name"]]
            plugin["file"] = f"{built.stem}_{component['version'].partition('.')[0]}.so"
            shutil.move(built, plugins / plugin["file"])
            plan["plugins"].append(plugin)
            about = ", ".join([component["version"], *component["details"].values()])
            plan["components"][plugin["name"]]["details"]["second build"] = about
    (plugins / "plan.json").write_text(json.dumps(plan, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", type=Path, help="the conda environment with the old gcc")
    parser.add_argument("out", type=Path, help="the folder for the wheel, which is emptied")
    parser.add_argument("--oneapi", metavar="PREFIXES", help="a second oneAPI to build for")
    options = parser.parse_args()

    shutil.rmtree(options.out, ignore_errors=True)
    options.out.mkdir(parents=True)
    env = os.environ | old_system(options.system.resolve())
    env |= {"ALCOLL_PORTABLE": "on", "PATH": f"{TOOLS}{os.pathsep}{env['PATH']}"}
    # maturin's audit sees only the extension. Ours follows, and sees every file.
    env["MATURIN_PEP517_ARGS"] = "--locked --compatibility manylinux_2_28 --auditwheel skip"
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        build = ["build", "--wheel", "--no-build-isolation", "--python", sys.executable]
        run(TOOLS / "uv", *build, "--out-dir", work, env=env)
        [wheel] = work.glob("*.whl")
        run(TOOLS / "wheel", "unpack", wheel, "--dest", work / "unpacked")
        [tree] = (work / "unpacked").iterdir()
        if options.oneapi:
            add_oneapi(tree / "alcoll/plugins", options.oneapi, env)
        run(TOOLS / "wheel", "pack", tree, "--dest-dir", options.out.resolve())


if __name__ == "__main__":
    main()
