"""Horovod itself and this layer cannot share an environment: a program could mix their state."""

import os
import shlex
import sys


def refuse_real_horovod() -> None:
    # By its files, since reading every distribution's metadata would slow each rank's start.
    for entry in sys.path:
        folder = os.path.abspath(os.path.join(entry, "horovod"))
        if os.path.isfile(os.path.join(folder, "common", "basics.py")):
            raise ImportError(
                f"Horovod itself is installed in {folder}, and cannot share an environment with "
                "alcoll's replacement for it\n"
                f"Remove it with `{shlex.quote(sys.executable)} -m pip uninstall horovod` (or with "
                "conda, or from PYTHONPATH). That also removes horovodrun, so then install "
                "alcoll-horovod again, with `pip install --force-reinstall --no-deps`.\n"
                "To keep Horovod instead, uninstall alcoll-horovod and reinstall Horovod.",
                name="horovod",
                path=folder,
            )
