"""Elastic jobs through ssh: lost hosts, new connections, and `--discover`."""

import contextlib
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
from cluster import sshd
from cluster.test_ssh import HASTY, OVER_TCP, network, parent, wrapped  # noqa: F401
from launch.test_elastic import REPLACED, check_1000_replacements
from launch.training import Training, holdings, program

pytestmark = pytest.mark.timeout(90)


@pytest.fixture
def train(jobs, network):  # noqa: F811
    """Starts a launcher on node0. With `hosts`, it discovers what `publish` has written."""

    def train(options, env=(), hosts=None, rank=None):
        command = [*network.hosts[0].enter, *jobs.alcoll, "run", *options.split()]
        if hosts:
            publish(jobs, hosts)
            command += ["--discover", "echo >>runs; . ./hosts"]
        env = {"ALCOLL_SSH": OVER_TCP, **dict(env)}
        return Training(jobs, [*command, *(rank or program(jobs))], env)

    yield train
    # The agent of a lost host ends by itself.
    jobs.until(lambda: not jobs.alive())


def publish(jobs, hosts, script="printf '%s\\n' {}"):
    (jobs.folder / "hosts.tmp").write_text(script.format(hosts))
    (jobs.folder / "hosts.tmp").rename(jobs.folder / "hosts")


def rediscover(job, times):
    runs = job.jobs.folder / "runs"
    goal = runs.stat().st_size + times
    job.until(lambda: runs.stat().st_size >= goal)


def places(members):
    return sorted(member.place for member in members)


def refusing(jobs):
    """Settings under which ssh notes its calls, and fails for a host while a file says so."""
    refuse = '[ -e "no-$host" ] && { echo "Connection refused" >&2; exit 255; }'
    return wrapped(jobs, f'echo $host >>calls; {refuse}; exec {OVER_TCP} "$@"')


def test_a_rank_is_replaced_on_its_host_and_a_lost_agent_through_a_new_connection(jobs, train):
    job = train("-H node1:2,node0 --max-restarts 3")
    first = job.world(3)
    first[0].kill()
    second = job.world(3, first[:1])
    assert second[2].place == "node1:0"
    os.kill(parent(first[1].pid), signal.SIGKILL)
    assert places(job.world(3, [second[0], second[2]])) == places(first)
    job.stop(3, first[0])
    assert job.said()[0] == "lost rank 0 on node1: killed by SIGKILL"
    assert job.said()[2].startswith("lost host node1: ssh ended with status")


def test_the_ranks_of_a_host_that_is_cut_off_go_to_a_spare_one(jobs, network, train):  # noqa: F811
    job = train("-H node0,node1,node2 -n 2 --max-restarts 1", HASTY)
    first = job.world(2)
    network.cut(network.hosts[1])
    assert places(job.world(2, first[1:])) == ["node0:0", "node2:0"]
    job.stop(2, first[0])


def test_a_host_that_is_shut_down_leaves_the_others_running(jobs, train):
    job = train("-H node0,node1 --min-ranks 1")
    first = job.world(2)
    os.kill(parent(first[1].pid), signal.SIGTERM)
    job.world(1)
    job.stop(1, first[0])
    assert job.said() == ["lost host node1: its agent got SIGTERM"]


def test_a_host_that_stays_away_ends_a_job_that_needs_it(jobs, train):
    job = train("-H node0,node1 --max-restarts 9", refusing(jobs))
    first = job.world(2)
    jobs.post("no-node1")
    ssh = parent(parent(parent(first[1].pid)))
    os.kill(ssh, signal.SIGKILL)
    assert job.status() == 1
    assert job.said()[-1] == "lost host node1: ssh was killed by SIGKILL"
    assert (jobs.folder / "calls").read_text().split() == ["node1"] * 4


def test_a_first_host_that_cannot_be_started(jobs, train):
    jobs.post("no-node1")
    job = train("-H node1,node0,node2 --min-ranks 2", refusing(jobs))
    job.stop(2, job.world(2)[0])
    assert job.said() == ["cannot start ranks on node1: ssh ended with status 255"]

    job = train("-H node0,node1 --max-restarts 9", refusing(jobs), rank=["touch", "started"])
    assert job.status() == 1
    assert job.said()[-1] == "cannot start ranks on node1: ssh ended with status 255"
    assert not (jobs.folder / "started").exists()


@pytest.mark.parametrize("lost", [0, 2])
def test_a_rank_that_is_lost_before_the_start_while_another_is_late(jobs, train, lost):
    before = f"""
if rank == {lost} and not os.path.exists("lost"):
    post("lost"), exit(3)
rank == 1 and time.sleep(2)
"""
    job = train("-H node1,node0,node2 --max-restarts 1", rank=program(jobs, before))
    members = job.world(3)
    assert members[2].place == ("node2:0" if lost else "node1:0")
    job.stop(3, members[0])


def test_a_frozen_rank_is_killed_by_its_agent_and_replaced(jobs, train):
    job = train("-H node1,node0:2 --max-restarts 1", {"ALCOLL_TIMEOUT": "4"})
    first = job.world(3)
    first[0].kill(signal.SIGSTOP)
    assert job.world(3, first[:1])[2].place == "node1:0"
    assert jobs.state(first[0].pid) == "X"
    job.stop(3, first[0])


def test_a_job_grows_from_one_rank_and_then_moves_to_other_hosts(jobs, train):
    job = train("-n 3", hosts="node0")
    [first] = job.world(1)
    publish(jobs, "node0:2 node1:4")
    second = job.world(3)
    assert places(second) == ["node0:0", "node0:1", "node1:0"]
    agent = parent(next(it.pid for it in second if it.place == "node1:0"))
    publish(jobs, "'node2 slots=2'")
    assert places(job.world(2, second)) == ["node2:0", "node2:1"]
    jobs.until(lambda: jobs.state(agent) == "X")
    job.stop(2, first)
    assert job.said() == [
        "adding 1 rank on node0",
        "adding 1 rank on node1",
        "adding 2 ranks on node2",
        "retiring 2 ranks on node0",
        "retiring 1 rank on node1",
    ]


def test_slots_are_dropped_and_added_on_one_host(jobs, train):
    job = train("", hosts="localhost:3")
    first = job.world(3)
    publish(jobs, "node0:1")
    assert job.world(1) == first[:1]
    publish(jobs, "localhost localhost")
    assert places(job.world(2, first[1:])) == ["node0:0", "node0:1"]
    job.stop(2, first[0])


def test_ranks_stay_until_a_host_that_is_down_has_come_up(jobs, train):
    jobs.post("no-node2")
    job = train("", refusing(jobs), hosts="node1")
    [first] = job.world(1)
    began = time.monotonic()
    publish(jobs, "node2")
    calls = jobs.folder / "calls"
    job.until(lambda: calls.read_text().count("node2") >= 3)
    assert time.monotonic() - began >= 1 + 2
    assert job.world(1) == [first]
    (jobs.folder / "no-node2").unlink()
    assert places(job.world(1, [first])) == ["node2:0"]
    job.stop(1, first)
    assert sum("cannot start ranks on node2" in line for line in job.said()) == 1


def test_a_command_that_fails_prints_rubbish_or_hangs_changes_nothing(jobs, train):
    job = train("--max-restarts 1", hosts="node0:2")
    first = job.world(2)
    for script in ("echo node1; echo broken >&2; exit 3", "echo 'node1;$(touch run)'", "true"):
        publish(jobs, "", script)
        rediscover(job, 2)
    publish(jobs, "", "touch hanging; sleep 600")
    jobs.posted("hanging")
    first[1].kill()
    assert places(job.world(2, first[1:])) == places(first)
    job.stop(2, first[0])
    assert job.said()[:2] == [
        "warning: the hosts stay as they are: --discover failed: exit status 3",
        "lost rank 1 on node0: killed by SIGKILL",
    ]
    assert "\n  broken\n" in job.log.read_text()
    assert not (jobs.folder / "run").exists()


def test_a_command_that_hangs_is_killed_at_its_limit(jobs, train):
    job = train("", hosts="node0")
    [first] = job.world(1)
    publish(jobs, "", "sleep 600 & echo $! >pid; mv pid hanging; wait")
    sleeper = int(jobs.posted("hanging"))
    publish(jobs, "node0:2")
    time.sleep(25)
    job.hear("--discover took more than 30 s")
    job.world(2)
    assert jobs.state(sleeper) == "X"
    job.stop(2, first)


def test_hosts_come_and_go_through_openssh(jobs, network, train):  # noqa: F811
    job = train("", {"ALCOLL_SSH": sshd.serve(jobs, network.hosts[1:])}, hosts="node1:2")
    first = job.world(2)
    publish(jobs, "node2")
    assert places(job.world(1, first)) == ["node2:0"]
    job.stop(1, first[0])


@pytest.mark.timeout(300)
def test_ranks_agents_and_hosts_come_and_go_at_random(jobs, train):
    """The first rank 0 is spared, so that the state always survives."""
    job = train("--max-restarts 1000", hosts="node0:2 node1:2")
    first, draw = job.world(4)[0], random.Random(17)
    supervisor = parent(parent(parent(first.pid)))
    spared = {first.pid, parent(first.pid), parent(parent(first.pid)), supervisor}
    for _ in range(100):
        time.sleep(draw.choice([0, 0.01, 0.1, 0.5]))
        if draw.random() < 0.3:
            others = [f"node{n}:{draw.randint(1, 2)}" for n in (1, 2) if draw.random() < 0.7]
            publish(jobs, " ".join([f"node0:{draw.randint(1, 2)}", *others]))
        elif victims := sorted(set(jobs.alive()) - spared - {job.launcher.pid}):
            with contextlib.suppress(OSError):
                victim = draw.choice(victims)
                if b"python" in Path(f"/proc/{victim}/cmdline").read_bytes():
                    os.kill(victim, signal.SIGKILL)
    publish(jobs, "node0:2 node1:2 node2:3")
    assert len(set(places(job.world(7)))) == 7
    job.stop(7, first)


def test_supervisor_and_agent_do_not_grow_over_1000_replacements(jobs, network):  # noqa: F811
    command = [*network.hosts[0].enter, *jobs.alcoll, "run", "-H", "node0,node1"]
    command += ["--max-restarts", "1100", "sh", "-c", REPLACED]
    env = {"ALCOLL_SSH": OVER_TCP}
    check_1000_replacements(jobs, jobs.popen(command, env, stderr=subprocess.DEVNULL, text=True))


def test_the_supervisor_does_not_grow_with_new_connections(jobs, train):
    rank = ["sh", "-c", "echo $PPID >tmp$RANK; mv tmp$RANK agent$RANK; exec sleep 600"]
    job = train("-H node0,node1 --max-restarts 99", rank=rank)
    supervisor = parent(parent(int(jobs.posted("agent0"))))
    found = []
    for _ in range(30):
        agent = int(jobs.posted("agent1"))
        found.append(holdings(supervisor)[:2])
        (jobs.folder / "agent1").unlink()
        os.kill(agent, signal.SIGKILL)
    jobs.posted("agent1")
    assert min(found[-5:]) == min(found[:5])
    job.launcher.terminate()
    assert job.status() == 128 + signal.SIGTERM
