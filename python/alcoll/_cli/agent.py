"""What `alcoll run` starts on each host of a job through ssh. It takes on the job's variables and
folder, and then runs that host's ranks for the launcher at the other end of its stdin and stdout.
"""

import json
import os
import signal
import sys

from alcoll import _native
from alcoll._cli import forwarding


def _main() -> int:
    try:
        agent = _native.Agent()
    except OSError as error:
        print(f"alcoll run: {error}", file=sys.stderr)
        return 1
    job = json.loads(agent.description())
    # A login script has no say in who the ranks are, or where they meet.
    kept = forwarding.inherited().keys() - {"MASTER_ADDR", "MASTER_PORT"}
    for name in os.environ.keys() - kept:
        del os.environ[name]
    os.environ.update({_native_text(name): _native_text(job["env"][name]) for name in job["env"]})
    if job["host_variable"]:
        os.environ[job["host_variable"]] = agent.host()
    signal.signal(signal.SIGHUP, signal.SIG_IGN if job["nohup"] else signal.SIG_DFL)
    try:
        os.chdir(os.environ["PWD"])
    except OSError as error:
        return agent.refuse(
            1,
            f"cannot enter the folder {os.environ['PWD']!r}: {error.strerror}\n"
            "Start the job from a folder that every host has.",
        )
    request = job["request"]
    request["netmask"] = request["netmask"] and tuple(request["netmask"])
    labels = job["labels"]
    labels = labels and (labels[0], labels[1] and _native_text(labels[1]))
    return agent.run(list(map(_native_text, job["command"])), request, labels)


def _native_text(portable: str) -> str:
    return os.fsdecode(portable.encode("latin-1"))


if __name__ == "__main__":
    sys.exit(_main())
