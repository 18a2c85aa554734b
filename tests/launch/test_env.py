"""`alcoll env`, read by real shells and followed by real launchers."""

import json
import os
import re
import shlex
import sys

import pytest
from harness.namespaces import SUBNET, mpi_settings
from harness.toolchains import ENVS, MPIS, need
from launch.processes import two_cpus

pytestmark = pytest.mark.timeout(120)

EVERYTHING = "--network tcp --priority lifo --priority-threshold 9 --iallreduce ring --debug"

HOSTILE = "a'b\"c $(touch owned) `touch owned`;\ntouch owned #\\\udcff"

RANK = """
import os
cpus = sorted(os.sched_getaffinity(0))
import alcoll, json
report = [os.uname().nodename, cpus, alcoll.allreduce(1), os.environ.get("NCCL_SOCKET_IFNAME")]
with open(f"report{alcoll.rank()}", "w") as file:
    json.dump(report, file)
"""


def run(jobs, *options, env=None):
    return jobs.finish(jobs.popen([*jobs.alcoll, "env", *options], env, text=True))


def settings(jobs, *options, env=None):
    result = run(jobs, "--json", *options, env=env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def notes(settings):
    return "\n".join(f"{note['about']}: {note['text']}" for note in settings["notes"])


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_shell_gets_what_the_json_holds_and_hostile_text_stays_text(jobs, shell):
    hostfile = jobs.folder / HOSTILE.removesuffix("\udcff")
    hostfile.write_text("a\nb\n")
    options = ["--hostfile", hostfile, "--interface", "lo", *EVERYTHING.split()]
    own = {"NCCL_DEBUG": HOSTILE}
    expected = settings(jobs, *options, env=own)
    assert expected["env"]["I_MPI_HYDRA_HOST_FILE"] == str(hostfile)
    assert expected["reasons"].keys() == expected["env"].keys()
    assert all(expected["reasons"].values())

    script = 'eval "$("$@")" && exec env -0'
    command = [shell, "-c", script, shell, *jobs.alcoll, "env", *options]
    result = jobs.finish(jobs.popen(command, own))
    assert (result.returncode, result.stderr) == (0, b"")
    seen = dict(item.split("=", 1) for item in os.fsdecode(result.stdout).split("\0")[:-1])
    assert (expected["env"] | own).items() <= seen.items()
    assert not (jobs.folder / "owned").exists()


def test_the_users_variables_win_and_what_has_no_equivalent_says_so(jobs):
    own = {"OMP_NUM_THREADS": "7", "I_MPI_PIN_PROCESSOR_LIST": "0", "FI_PROVIDER": "verbs"}
    result = settings(jobs, *EVERYTHING.split(), "--iallreduce", "7", env=own)
    rivals = {"I_MPI_PIN_DOMAIN", "I_MPI_OFI_PROVIDER"}
    assert not (own.keys() | rivals) & result["env"].keys()
    for name, value in own.items():
        assert f'your {name}="{value}" wins' in notes(result)
    assert result["env"]["I_MPI_ADJUST_IALLREDUCE"] == "7"
    assert "Open MPI has no equivalent of nreduce" in notes(result)
    assert "MLSL_MSG_PRIORITY_THRESHOLD has no modern equivalent" in notes(result)


@pytest.mark.parametrize(
    ("options", "env", "hosts", "each", "note"),
    [
        ("", {}, f"{os.uname().nodename}:1", "1", ""),
        ("-H a,b,c --ppn 2 -n 4", {}, "a:2,b:2", "2", ""),
        ("--hostfile nodes", {}, "b:2,a:1", None, "keeps them interleaved"),
        ("--hostfile nodes --ppn 1", {}, "b:1,a:1", "1", "pass them $ALCOLL_HOSTS"),
        (
            "",
            {"SLURM_NODELIST": "n[8-9]", "SLURM_TASKS_PER_NODE": "2,1"},
            "n8:2,n9:1",
            None,
            "full",
        ),
    ],
)
def test_where_hosts_come_from(jobs, options, env, hosts, each, note):
    (jobs.folder / "nodes").write_text("b\na\nb\n")
    result = settings(jobs, *options.split(), env=env)
    assert (result["env"]["ALCOLL_HOSTS"], result["env"].get("I_MPI_PERHOST")) == (hosts, each)
    assert note in notes(result)
    assert "HYDRA_HOST_FILE" not in result["env"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--hostfile /dev/null", "names no hosts"),
        ("--threads 99999", "the maximum is"),
        ("--interface a;b", "expected one interface"),
        ("--netmask eth0", "For a name, use --interface"),
    ],
)
def test_an_error_leaves_nothing_to_evaluate(jobs, options, message):
    result = run(jobs, *options.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_other_networks_give_intel_mpi_only_another_provider(jobs):
    """It cannot start on them here, so the next test, on TCP, has to speak for them."""

    def intels(network):
        variables = settings(jobs, "--network", network)["env"]
        return {name: value for name, value in variables.items() if name.startswith("I_MPI_")}

    tcp = intels("tcp")
    for network, provider in {"opa": "psm2", "ib": "verbs", "efa": "efa"}.items():
        assert intels(network) == tcp | {"I_MPI_OFI_PROVIDER": provider}


@pytest.mark.slow
@pytest.mark.parametrize("mpi", MPIS)
def test_mpiexec_takes_hosts_cores_and_network_from_it_without_a_warning(jobs, network, mpi):
    need(mpi)
    cpus = two_cpus()
    needed = ("PATH", "TMPDIR", "HOME", "OMPI_ALLOW_", "I_MPI_HYDRA_BOOTSTRAP")
    env = {key: it for key, it in mpi_settings(ENVS / mpi).items() if key.startswith(needed)}
    # An obsolete variable, to show that Intel MPI would have spoken up.
    env["I_MPI_FALLBACK"] = "0"
    (jobs.folder / "hosts").write_text("node0\nnode1\n")
    flags = {"openmpi": "$ALCOLL_OPENMPI_FLAGS", "mpich": "$ALCOLL_MPICH_FLAGS", "impi": ""}[mpi]
    script = f"""
        eval "$("$@" env --hostfile hosts --ppn 2 --netmask {SUBNET} {EVERYTHING})"
        exec mpiexec {flags} -n 4 {shlex.join([sys.executable, "-c", RANK])}
    """
    command = [*network.hosts[0].enter, "sh", "-c", script, "sh", *jobs.alcoll]
    options = {"text": True, "preexec_fn": lambda: os.sched_setaffinity(0, cpus)}
    result = jobs.finish(jobs.popen(command, env, **options), timeout=90)
    output = result.stdout + result.stderr
    assert result.returncode == 0, output

    hosts, bound, totals, interfaces = zip(
        *(json.loads(jobs.posted(f"report{rank}")) for rank in range(4)), strict=True
    )
    assert hosts == ("node0", "node0", "node1", "node1")
    assert (set(totals), set(interfaces)) == ({4}, {"=eth0"})
    assert all(not set(bound[first]) & set(bound[first + 1]) for first in (0, 2))
    # Open MPI is told a number of cores, and picks them itself.
    assert mpi == "openmpi" or list(bound) == [[cpu] for cpu in cpus] * 2
    words = ("warn", "not supported", "unsupported", "deprecated", "ignor", "invalid")
    complaints = [line for line in output.splitlines() if any(map(line.lower().count, words))]
    # Now and then Open MPI reports a harmless race with its own ssh.
    assert [line for line in complaints if not re.search("I_MPI_FALLBACK|setpgid", line)] == []
    assert any("I_MPI_FALLBACK" in line for line in complaints) == (mpi == "impi")
    jobs.until(lambda: not jobs.alive())


def test_the_users_secret_is_named_for_open_mpi_and_not_shown(jobs):
    command = [*jobs.alcoll, "env", "-H", "a,b"]
    text = jobs.finish(jobs.popen(command, {"ALCOLL_SECRET": "hunter2"}, text=True)).stdout
    assert "-x ALCOLL_SECRET'" in text
    assert "hunter2" not in text
