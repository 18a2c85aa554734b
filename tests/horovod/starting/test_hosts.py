"""`horovodrun` and `horovod.run` between network namespaces."""

import os
import re
import sys

import pytest
from cluster import sshd
from harness.namespaces import SSH_DOUBLE, Network, mpi_settings, need_namespaces
from harness.toolchains import ENVS, need

SSH = {"ALCOLL_SSH": str(SSH_DOUBLE / "ssh")}
PLACE = """
import alcoll, os
from horovod.common import basics as hvd
hvd.init()
names = "rank size local_rank local_size cross_rank cross_size".split()
place = [os.environ[f"HOROVOD_{name.upper()}"] for name in names]
assert place == [str(getattr(hvd, name)()) for name in names], place
host = os.environ["HOROVOD_HOSTNAME"], os.uname().nodename, os.getenv("CUDA_VISIBLE_DEVICES")
os.write(1, f"{' '.join(map(str, [*place, *host, alcoll.allreduce(1)]))}\\n".encode())
"""


def test_uneven_hosts_from_a_hostfile_as_people_type_it(horovodrun, jobs, network):
    here, other = network.hosts
    text = f"\ufeff# ours\r\n{other.address}\tslots=2  \r\n\r\nnode0 slots = 4 # spare\r\n"
    (jobs.folder / "hosts").write_bytes(text.encode())
    options = ["-np", 3, "-hostfile", "hosts", "--output-filename", "out"]
    options += ["--network-interface", "eth0"]
    env = SSH | {"CUDA_VISIBLE_DEVICES": "5"}
    result = horovodrun(*options, sys.executable, "-c", PLACE, env=env, on=here)
    expected = [
        f"[0]<stdout>:0 3 0 2 0 2 {other.address} node1 None 3\n",
        f"[1]<stdout>:1 3 1 2 0 1 {other.address} node1 None 3\n",
        "[2]<stdout>:2 3 0 1 1 2 node0 node0 5 3\n",
    ]
    assert sorted(result.stdout.splitlines(keepends=True)) == expected, result.stderr
    assert [(jobs.folder / f"out/rank.{r}/stdout").read_text() for r in range(3)] == expected


def test_options_for_ssh_and_a_login_that_takes_too_long(horovodrun, jobs, network):
    (jobs.folder / "ssh").write_text('#!/bin/sh\nprintf "%s\\n" "$@" >words; exec sleep 100')
    (jobs.folder / "ssh").chmod(0o755)
    options = ["-np", 1, "-H", "node1:1", "-p", 2222, "-i", "my key", "--start-timeout", 1]
    result = horovodrun(*options, "true", env={"ALCOLL_SSH": "./ssh"}, on=network.hosts[0])
    assert result.returncode == 1 and "node1: no answer for 1 s" in result.stderr
    assert (jobs.folder / "words").read_text().startswith("-p\n2222\n-i\nmy key\n")


RUN = """
import os, sys, horovod

def main(data):
    import alcoll
    from horovod.common import basics as hvd
    hvd.init()
    return hvd.rank(), os.uname().nodename, alcoll.allreduce(len(data)), data

data = os.urandom(3 << 20)
found = horovod.run(main, [data], num_proc=2, hosts="node1:1,node0:1", **eval(sys.argv[1]))
assert found == [(0, "node1", 6 << 20, data), (1, "node0", 6 << 20, data)]
"""


def test_a_function_and_its_results_cross_hosts(python, network):
    python(RUN, {}, env=SSH | {"ALCOLL_PORTS": "24000-24099"}, on=network.hosts[0])


def test_through_openssh_with_a_key_and_a_port(python, jobs):
    need_namespaces()
    with Network(2) as network:
        ssh = sshd.serve(jobs, network.hosts[1:])
        # The settings alone cannot log in.
        (jobs.folder / "user").rename(jobs.folder / "my key")
        with (jobs.folder / "ssh_config").open("a") as file:
            file.write("Port 1\n")
        options = {"ssh_port": 22, "ssh_identity_file": "my key"}
        python(RUN, options, env={"ALCOLL_SSH": ssh}, on=network.hosts[0])


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_through_mpiexec(horovodrun, jobs, network, mpi):
    need(mpi)
    env = mpi_settings(ENVS / mpi)
    env["PATH"] = f"{ENVS / mpi}/bin:{env.get('PATH', os.environ['PATH'])}"
    options = ["-np", 3, "-H", "node0:1,node1:2", "--mpi", "-p", 22, "--output-filename", "out"]
    result = horovodrun(*options, sys.executable, "-c", PLACE, env=env, on=network.hosts[0])
    assert result.returncode == 0, result.stderr
    text = "".join(path.read_text() for path in jobs.folder.rglob("*") if path.is_file())
    assert sorted(re.findall(r"\d 3 \d .*", text)) == [
        "0 3 0 1 0 2 node0 node0 None 3",
        "1 3 0 2 1 2 node1 node1 None 3",
        "2 3 1 2 0 1 node1 node1 None 3",
    ]
