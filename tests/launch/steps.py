"""Ranks and tests keep in step through files, so that no test depends on how long a step takes.

Ranks run this too, some without site-packages, so it imports next to nothing.
"""

import os
import time


def post(name, text=""):
    # Several ranks may post one name at once.
    with open(draft := f"{name}.{os.getpid()}.tmp", "w") as file:
        file.write(str(text))
    os.rename(draft, name)


def wait_for(*names):
    while not all(map(os.path.exists, names)):
        time.sleep(0.005)


def idle():
    while True:
        time.sleep(0.02)


def state(pid):
    """The letter that `ps` shows for a process or a thread, or X if it is gone."""
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(") ")[2][0]
    except (FileNotFoundError, ProcessLookupError):
        return "X"
