"""What `horovodrun` starts for each rank. It sets Horovod's variables, and becomes the command."""

import json
import os
import sys

from alcoll._cli import rank
from alcoll._cli.hosts import Layout

HOST_VARIABLE = "HOROVOD_HOSTNAME"


def command(layout: Layout, is_elastic: bool, words: list[str]) -> list[str]:
    compact = json.dumps([layout.hosts, layout.blocks, is_elastic], separators=(",", ":"))
    return [sys.executable, "-P", "-m", __spec__.name, compact, *words]


def variables(layout: Layout, host: str, env: dict[str, str]) -> dict[str, str]:
    """For the process on `host` that has torch's variables in `env`.

    Its cross ranks are the hosts that have its local rank. A newcomer's place is not settled yet,
    so one on a new host or slot counts as the last.
    """
    local_rank = int(env["LOCAL_RANK"])
    peers = [
        it for it, count in zip(layout.hosts, layout.counts, strict=True) if count > local_rank
    ]
    peers += [host] * (host not in peers)
    return {
        HOST_VARIABLE: host,
        "HOROVOD_RANK": env["RANK"],
        "HOROVOD_SIZE": env["WORLD_SIZE"],
        "HOROVOD_LOCAL_RANK": env["LOCAL_RANK"],
        "HOROVOD_LOCAL_SIZE": env["LOCAL_WORLD_SIZE"],
        "HOROVOD_CROSS_RANK": str(peers.index(host)),
        "HOROVOD_CROSS_SIZE": str(len(peers)),
    }


def _main(compact: str, *words: str) -> int:
    hosts, blocks, is_elastic = json.loads(compact)
    layout = Layout(hosts, blocks, None)
    # Only an agent of ssh knows its host's name. Other jobs have no newcomers from elsewhere.
    host = os.environ.get(HOST_VARIABLE)
    if host is None:
        own = int(os.environ["RANK"])
        host = next(
            (it for it, ranks in zip(hosts, layout.ranks, strict=True) if own in ranks), hosts[0]
        )
    if is_elastic:
        os.environ["HOROVOD_ELASTIC"] = "1"
    return rank.execute(list(words), variables(layout, host, dict(os.environ)))


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
