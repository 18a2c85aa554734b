"""The `horovodrun` command."""

import sys

from alcoll import _cli


def run_commandline() -> None:
    sys.exit(_cli.main(["run", *sys.argv[1:]]))


if __name__ == "__main__":
    run_commandline()
