"""`alcoll run` through real launchers, to hosts that are network namespaces."""

import ast
import os
import signal
import sys

import pytest
from harness.namespaces import mpi_settings
from harness.toolchains import ENVS, MPIS, need

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120), pytest.mark.parametrize("mpi", MPIS)]

# The last two lines hold the launchers' own options.
WORDS = [
    *("", "a b", "'", '"q"', "$HOME", "`id`", "a\nb", "\\", "*", ";", "é", "\udcff"),
    *(":", "%:", "%", "a:b", "--", ""),
    *("-n", "9", "-np", "--mca", "a", "b", "--bind-to", "core", "-x", "--version", "--help"),
    *("-genv", "A", "B", "-configfile", "-hosts", "-f", "-ppn", "-V"),
]

REPORT = """
report = dict(host=os.uname().nodename, words=sys.argv[1:], folder=os.getcwd())
post(f"report{rank}", ascii(report | dict(cpus=os.sched_getaffinity(0), env=dict(os.environ))))
"""


@pytest.fixture
def start(jobs, network, mpi):
    need(mpi)

    def start(*arguments, **env):
        settings = mpi_settings(ENVS / mpi)
        del settings["I_MPI_PIN"]
        command = [*network.hosts[0].enter, *jobs.alcoll, "run", *arguments]
        return jobs.popen(command, settings | env, errors="replace")

    return start


def test_ranks_get_their_places_arguments_variables_and_folder(jobs, start):
    jobs.folder /= "it's a $folder"
    jobs.folder.mkdir()
    (jobs.folder / "hosts").write_text("node1\nlocalhost\nnode1:2\n")
    own = {"ODD": "a 'b'\n\"c\"=$d,;", "EMPTY": ""}
    outer = {"SSH_AUTH_SOCK": "/agent", "RANK": "7", "WORLD_SIZE": "8", "MASTER_ADDR": "old"}
    options = ["--hostfile", "hosts", "--bind", "none"]
    result = jobs.finish(start(*options, *jobs.python(REPORT), *WORDS, **own, **outer), timeout=90)
    assert result.returncode == 0, result.stderr
    assert "warning" not in result.stdout.lower()

    reports = [ast.literal_eval(jobs.posted(f"report{rank}")) for rank in range(4)]
    assert [
        f"{it['host']} {it['env']['LOCAL_RANK']}/{it['env']['LOCAL_WORLD_SIZE']}" for it in reports
    ] == ["node1 0/3", "node0 0/1", "node1 1/3", "node1 2/3"]
    for report in reports:
        assert report["words"] == WORDS
        assert report["folder"] == report["env"]["PWD"] == str(jobs.folder)
        assert report["cpus"] == os.sched_getaffinity(0)
        assert (own | {"WORLD_SIZE": "4", "MASTER_ADDR": "node1"}).items() <= report["env"].items()
    assert "SSH_AUTH_SOCK" not in reports[0]["env"]
    assert len({report["env"]["MASTER_PORT"] for report in reports}) == 1
    assert len({report["env"]["ALCOLL_SECRET"] for report in reports}) == 1


def test_uneven_hosts_reduce_and_the_exit_status_comes_back(jobs, start):
    script = (
        "import alcoll, sys; total = alcoll.allreduce(alcoll.rank() + 1); "
        "sys.stdout.write(f'{alcoll.rank()} {alcoll.local_size()} {total}\\n')"
    )
    # Rank 2 fails once the others are gone, since Intel MPI gives 255 if it has to kill any.
    shell = """
        echo $$ > pid$RANK
        "$@" && [ $RANK = 2 ] || exit 0
        while [ -e /proc/$(cat pid0) ] || [ -e /proc/$(cat pid1) ]; do sleep 0.01; done
        exit 3
    """
    rank = ["sh", "-c", shell, "sh", sys.executable, "-c", script]
    result = jobs.finish(start("-H", "node1:2,node0", *rank), timeout=90)
    lines = [line for line in result.stdout.splitlines() if line[:1].isdigit()]
    assert sorted(lines) == ["0 2 6", "1 2 6", "2 1 6"], result.stderr
    assert result.returncode == 3
    jobs.until(lambda: not jobs.alive())


def test_sigterm_ends_the_ranks_on_every_host(jobs, start):
    rank = "post('secret' + str(rank), os.environ['ALCOLL_SECRET']); ready(); signal.pause()"
    launcher = start("-H", "node0,node1", *jobs.python(rank))
    jobs.ready(2)
    assert len(jobs.posted("secret1")) >= 32
    assert jobs.posted("secret1").encode() not in jobs.command_lines()
    launcher.send_signal(signal.SIGTERM)
    assert jobs.finish(launcher).returncode != 0
    jobs.until(lambda: not jobs.alive())
