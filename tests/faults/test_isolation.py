"""Jobs keep to themselves, and need little of the host."""

import os
import socket
import subprocess

import pytest
from faults.rank import check_world, entering, joined, loses, mark, raises, read
from launch.processes import unavailable
from launch.steps import post, wait_for

import alcoll

pytestmark = pytest.mark.timeout(60)

NOBODY = 65534

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")


@pytest.mark.parametrize("differing", ["MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"])
@pytest.mark.shm_only("on tcp rank 0 admits the others: see tests/cluster")
def test_two_jobs_never_meet(ranks, differing):
    """Rank 0 of one and rank 1 of the other wait together before their own peers start."""

    def main(rank):
        name = os.environ["JOB"]
        entering(f"{name}{rank}")
        assert alcoll.allgather_object(name) == [name, name]
        assert alcoll.world().dup().allgather_object(name) == [name, name]

    a, b = (ranks.job(2, main, {"JOB": name}) for name in "ab")
    if differing != "MASTER_PORT":
        a.env |= {"TORCHELASTIC_RUN_ID": "none", differing: "0"}
        b.env = a.env | {"JOB": "b", differing: "1"}
    a.start(0)
    b.start(1)
    for name in ("a0", "b1"):
        ranks.jobs.posted(f"entering-{name}")
        joined(name)
    a.start(1)
    b.start(0)
    a.finish()
    b.finish()


@needs_root
@pytest.mark.shm_only("the secret admits a rank to tcp")
def test_another_user_with_the_same_variables_does_not_join(ranks):
    def main(rank):
        if "STRANGER" in os.environ:
            joined(0)
            os.setuid(NOBODY)
            with raises(alcoll.CollectiveTimeout, "for rank 0"):
                alcoll.init(timeout=0.3)
        else:
            entering(rank)
            check_world()

    job = ranks.job(2, main)
    job.start(0)
    job.start(1, STRANGER="1").wait(20)
    job.start(1)
    job.finish()


def listening_address(pid):
    """The abstract address of a socket that this very process holds."""
    held = {os.path.realpath(f"/proc/{pid}/fd/{fd}") for fd in os.listdir(f"/proc/{pid}/fd")}
    rows = [line.split() for line in read("/proc/net/unix").splitlines()[1:]]
    [name] = [row[7] for row in rows if f"/proc/{pid}/fd/socket:[{row[6]}]" in held]
    return "\0" + name.removeprefix("@")


@needs_root
@pytest.mark.shm_only("it has no shared memory")
def test_shared_memory_is_not_handed_to_another_user(ranks):
    def main(rank):
        if rank == 0:
            entering(0)
        else:
            address = listening_address(joined(0))
            for user, descriptors in [(NOBODY, 0), (0, 1)]:
                os.seteuid(user)
                with socket.socket(socket.AF_UNIX) as connection:
                    connection.connect(address)
                    received = socket.recv_fds(connection, 1, 1)[1]
                assert len(received) == descriptors
        check_world()

    ranks.run(2, main)


def unshare(*options):
    """A command prefix that runs a rank in namespaces of its own."""
    command = ["unshare", *([] if os.geteuid() == 0 else ["--map-root-user"]), *options]
    try:
        subprocess.run([*command, "true"], check=True, capture_output=True, text=True, timeout=20)
    except FileNotFoundError:
        unavailable("unshare is not installed")
    except subprocess.CalledProcessError as error:
        unavailable(f"namespaces are not allowed here: {error.stderr.strip()}")
    return command


def check_large_calls(rank):
    data = [bytes([peer + 1]) * (12 << 20) for peer in range(2)]
    assert alcoll.allreduce(data[rank]) == bytes([3]) * (12 << 20)
    assert alcoll.broadcast(data[rank], root=1) == data[1]
    assert alcoll.world().dup().allgather(data[rank]) == b"".join(data)


@pytest.mark.parametrize("folder", ["/dev/shm", "/dev"], ids=["tiny", "absent"])
def test_dev_shm_is_not_needed(ranks, folder):
    def main(rank):
        if folder == "/dev":
            assert not os.path.exists("/dev/shm")
        else:
            assert os.statvfs(folder).f_blocks == 1
        check_large_calls(rank)
        assert os.listdir(folder) == []

    mount = f'mount -t tmpfs -o size=4k none {folder} && exec "$@"'
    ranks.run(2, main, wrapper=unshare("--mount", "sh", "-c", mount, "sh"))


def test_ranks_in_separate_pid_namespaces_work_and_see_each_other_die(ranks):
    def main(rank):
        assert os.getpid() == 1
        check_large_calls(rank)
        if rank == 1:
            wait_for("done")
            mark("fault")
            os._exit(0)
        post("done")
        with loses(1, "died"):
            alcoll.barrier()

    ranks.run(2, main, wrapper=unshare("--pid", "--kill-child", "--mount-proc"))
