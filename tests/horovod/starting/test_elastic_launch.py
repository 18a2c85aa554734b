"""Elastic jobs of `horovodrun`: which slots they use, wait for and give up."""

import re

import pytest
from harness.namespaces import SSH_DOUBLE
from launch.training import Training, program

BEFORE = """
from horovod.common import basics as hvd
hvd.init()
assert os.environ["HOROVOD_ELASTIC"] == "1"
post(f"host-{os.getpid()}", os.environ["HOROVOD_HOSTNAME"])
"""
EACH_STEP = """assert os.environ["HOROVOD_RANK"] == str(hvd.rank())
        assert os.environ["HOROVOD_SIZE"] == str(hvd.size())"""


@pytest.fixture
def train(jobs, horovodrun):
    """With `hosts`, the job discovers what `publish` has written."""

    def train(options, hosts=None, enter=()):
        command = [*enter, horovodrun.program, *options.split()]
        if hosts is not None:
            publish(jobs, hosts)
            (jobs.folder / "our hosts").write_text("#!/bin/sh\ncat hosts")
            (jobs.folder / "our hosts").chmod(0o755)
            command += ["--host-discovery-script", "our hosts"]
        env = {"ALCOLL_SSH": str(SSH_DOUBLE / "ssh")}
        return Training(jobs, [*command, *program(jobs, BEFORE, EACH_STEP)], env)

    return train


def publish(jobs, hosts):
    (jobs.folder / "hosts.tmp").write_text(hosts.replace(" ", "\n"))
    (jobs.folder / "hosts.tmp").rename(jobs.folder / "hosts")


def finish(job, size):
    job.jobs.post("stop")
    result = job.jobs.finish(job.launcher)
    assert result.returncode == 0, job.log.read_text()
    found = re.findall(r"^\[\d+]<stdout>:(\d/\d)", result.stdout, re.M)
    assert sorted(found) == [f"{rank}/{size}" for rank in range(size)]


def slots(members):
    return sorted(int(member.place[-1]) for member in members)


def test_a_lost_rank_goes_to_a_spare_slot_and_never_to_its_own(train):
    job = train("-np 2 --min-np 1 --max-np 2 -H localhost:2,127.0.0.1:1")
    first = job.world(2)
    first[0].kill()
    second = job.world(2, first[:1])
    assert slots(second) == [1, 2]
    second[0].kill()
    job.world(1)
    finish(job, 1)
    assert job.log.read_text().count("starting a replacement") == 1


def test_a_slot_is_used_again_after_its_cooldown_until_the_reset_limit(train):
    job = train("-np 2 --min-np 2 --blacklist-cooldown-range 1 1 --reset-limit 2")
    first = job.world(2)
    first[1].kill()
    second = job.world(2, first[1:])
    assert slots(second) == [0, 1]
    second[1].kill()
    assert job.status() != 0
    assert "the number of resets during the elastic job exceeded its limit of 2" in job.said()


def test_discovery_is_waited_for_and_followed(train, jobs):
    job = train("-np 2 --slots-per-host 2", hosts="")
    job.hear("waiting up to 600 s for 2 slots")
    publish(jobs, "localhost localhost")
    first = job.world(2)
    first[1].kill()
    job.hear("the job is down to 1 rank, and waits up to 600 s for 2")
    publish(jobs, "localhost:4")
    assert slots(job.world(3)) == [0, 2, 3]
    finish(job, 3)


def test_a_job_that_stays_short_ends_at_the_elastic_timeout(train):
    job = train("-np 2 --elastic-timeout 1", hosts="localhost:1")
    assert job.status() == 1 and "timed out after 1 s waiting for 2 slots" in job.log.read_text()

    job = train("-np 2 --elastic-timeout 1", hosts="localhost:2")
    job.world(2)[1].kill()
    assert job.status() == 137


def test_a_script_that_fails_at_first_ends_the_job(horovodrun):
    result = horovodrun("-np", 1, "--host-discovery-script", "echo broken >&2; exit 3", "true")
    assert result.returncode == 1
    assert "--host-discovery-script failed: exit status 3\n  broken" in result.stderr


def test_a_host_is_added_and_the_first_is_dropped(train, jobs, network):
    here, other = network.hosts
    job = train("-np 1", hosts="node0:1", enter=here.enter)
    job.world(1)
    publish(jobs, f"{other.address}:2")
    job.until(lambda: all("node1" in member.place for member in job.world(2)))
    assert {jobs.posted(f"host-{member.pid}") for member in job.world(2)} == {other.address}
    finish(job, 2)
