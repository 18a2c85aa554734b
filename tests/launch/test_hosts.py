"""Lists of hosts, allocations and dry runs. No launcher is in PATH, and no host is contacted."""

import json
import os
import re
import shlex
import socket
import sys

import pytest

pytestmark = pytest.mark.timeout(60)

SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NODELIST": "n[08-09].invalid",
    "SLURM_TASKS_PER_NODE": "2,1",
    "SLURM_JOB_CPUS_PER_NODE": "4(x2)",
}


def run(jobs, *arguments, env=None, **options):
    env = {"PATH": str(jobs.folder)} | (env or {})
    return jobs.finish(jobs.popen([*jobs.alcoll, "run", *arguments], env, text=True, **options))


def plan(jobs, *options, command=("true",), env=None):
    result = run(jobs, "--dry-run", "--json", *options, *command, env=env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def places(plan):
    assert [rank["rank"] for rank in plan["ranks"]] == list(range(len(plan["ranks"])))
    return " ".join(
        f"{r['host'].removesuffix('.invalid')}/{r['local_rank']}" for r in plan["ranks"]
    )


def launcher_double(jobs, script):
    (jobs.folder / "mpiexec").write_text(f"#!/bin/sh\n{script}\n")
    (jobs.folder / "mpiexec").chmod(0o755)


def test_a_hostfile_from_windows_keeps_its_order(jobs):
    text = "# café\r\nb slots=2\tmax_slots=4\r\n\r\na[09-10]\r\nb:1\r\n"
    (jobs.folder / "hosts").write_bytes(text.encode("utf-16"))
    result = plan(jobs, "--hostfile", "hosts")
    assert places(result) == "b/0 b/1 a09/0 a10/0 b/2"
    for rank in result["ranks"]:
        assert rank.keys() == {"rank", "host", "local_rank", "cpus"}
        assert rank["cpus"] and os.sched_getaffinity(0) >= set(rank["cpus"])
    assert result["command"] == ["true"]
    assert "like this one" in result["notes"][0]
    assert "need ssh, mpiexec or srun" in result["notes"][1]


@pytest.mark.parametrize(
    ("options", "env", "expected"),
    [
        ("-H b:2,a:2 -n 3", {}, "b/0 b/1 a/0"),
        ("-H b -H a --ppn 2", {}, "b/0 b/1 a/0 a/1"),
        ("", SLURM, "n08/0 n08/1 n09/0"),
        ("--ppn 3 -n 4", SLURM, "n08/0 n08/1 n08/2 n09/0"),
        ("-H a", SLURM, "a/0"),
        ("", {"PBS_NODEFILE": "nodes"}, "b/0 b/1 a/0"),
        ("", {"LSB_MCPU_HOSTS": "c 1 a 2 ", "LSB_DJOB_HOSTFILE": "nodes"}, "c/0 a/0 a/1"),
        ("", {"LSB_DJOB_HOSTFILE": "nodes", "LSB_HOSTS": "c"}, "b/0 b/1 a/0"),
        ("--ppn 1", {"LSB_HOSTS": "b b a a"}, "b/0 a/0"),
    ],
)
def test_where_hosts_come_from(jobs, options, env, expected):
    (jobs.folder / "nodes").write_text("b\nb\na\n")
    assert places(plan(jobs, *options.split(), env=env)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--hostfile bad", "hostfile bad, line 2: the number of slots"),
        ("--hostfile /dev/null", "names no hosts"),
        ("--hostfile absent", "cannot read hostfile absent"),
        ("-H a:2,b -n 4", "too few slots: 4 ranks were asked for, but the list of hosts has 3"),
        ("-H n[1-99999999999]", "at most 1,000,000 ranks"),
        ("--hosts=-v", "not a host name"),
        ("-H a;b", "not a host name"),
        ("-n 3 --ppn 2", "need more hosts than this one"),
    ],
)
def test_bad_hosts(jobs, options, message):
    (jobs.folder / "bad").write_text("a\nb:two\n")
    result = run(jobs, "--dry-run", *options.split(), "true")
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("options", "hosts", "message"),
    [
        ("", "a 2 b", 'LSB_MCPU_HOSTS: "b" has no number of slots'),
        ("", "a b", 'LSB_MCPU_HOSTS: "a" has no number of slots'),
        ("", "-oProxyCommand 1", "not a host name"),
        ("--ppn 3", "a 2 b 4", "the LSF allocation allows 2 on a"),
    ],
)
def test_bad_allocations_of_lsf(jobs, options, hosts, message):
    result = run(jobs, "--dry-run", *options.split(), "true", env={"LSB_MCPU_HOSTS": hosts})
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("options", "env"),
    [
        (f"-H localhost,{socket.gethostname()}", {}),
        ("--ppn 2", {}),
        ("--launcher ssh -H localhost:2", {}),
        # One task was asked of Slurm, and -n divides it.
        ("-n 2", {"SLURM_JOB_NODELIST": "n1", "SLURMD_NODENAME": "n1"}),
        # As in `srun alcoll run -n 2`.
        ("-n 2", SLURM | {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_NTASKS": "1"}),
    ],
)
def test_this_host_alone_needs_no_launcher(jobs, options, env):
    result = run(jobs, *options.split(), "/bin/sh", "-c", "echo $RANK/$WORLD_SIZE", env=env)
    assert sorted(result.stdout.split()) == ["0/2", "1/2"], result.stderr


@pytest.mark.parametrize(
    ("script", "hosts", "message"),
    [
        (None, "a,b", "need ssh, mpiexec or srun, and 'ssh' was not found"),
        ("echo Other 1.0", "a,b", "to --version it says 'Other 1.0'"),
        ("echo HYDRA", "a,b,a", "has no -rankmap"),
        ("echo HYDRA", "2001:db8::1", "cannot read the IPv6 address"),
    ],
)
def test_a_launcher_that_cannot_serve(jobs, script, hosts, message):
    if script:
        launcher_double(jobs, script)
    result = run(jobs, "-H", hosts, "true")
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_the_printed_command_works_in_a_shell_and_holds_no_secret(jobs):
    launcher_double(
        jobs, r"""[ "$1" = --version ] && echo Open MPI || printf '%s\n' "$@"; cat <&3"""
    )
    env = {"PATH": f"{jobs.folder}:/usr/bin:/bin", "API_TOKEN": "hunter2", "SSH_AUTH_SOCK": "/x"}
    text = run(jobs, "--dry-run", "-H", "b:2,a", "echo", "it's $x", env=env).stdout
    assert "hunter2" not in text
    assert "rank 2: host a, local rank 0, CPUs " in text
    script = text[text.index("launcher: ") : text.index("note: ")].removeprefix("launcher: ")
    words = jobs.finish(jobs.popen(["sh", "-c", script], text=True)).stdout.splitlines()
    assert words[-5:] == ["echo", "it's $x", "b", "b", "a"]
    assert "API_TOKEN" in words
    assert "SSH_AUTH_SOCK" not in words


@pytest.mark.parametrize("launcher", ["ssh", "mpiexec", "srun"])
@pytest.mark.parametrize("secret", ["", "hunter2"])
def test_a_dry_run_shows_no_secret(jobs, launcher, secret):
    launcher_double(jobs, "echo Open MPI")
    result = plan(jobs, "-H", "a,b", "--launcher", launcher, env={"ALCOLL_SECRET": secret})
    assert "ALCOLL_SECRET" not in result["env"]
    assert not re.search("hunter2|[0-9a-f]{32}|ALCOLL_SECRET=", json.dumps(result))
    assert ("A new ALCOLL_SECRET is made when the job starts." in result["notes"]) == (not secret)


def test_ssh_is_planned_where_there_is_no_other_launcher(jobs):
    env = {"ALCOLL_SSH": "/bin/true -p 2222", "MASTER_PORT": "1234"}
    result = plan(jobs, "-H", "b:2,localhost,a", command=["train", "--lr=3"], env=env)
    assert result["ssh_hosts"] == ["b", "a"]
    *ssh, host, remote = result["launcher"]
    assert (ssh[:3], host) == (["/bin/true", "-p", "2222"], "HOST")
    assert "-oBatchMode=yes" in ssh
    assert sys.executable in remote
    assert "train" not in remote
    assert "Rank 0's host chooses MASTER_ADDR when the job starts." in result["notes"]
    text = run(jobs, "--dry-run", "-H", "b:2,localhost,a", "train", env=env).stdout
    assert f"launcher: {shlex.join(result['launcher'])}\nfor each HOST of: b a\n" in text


@pytest.mark.parametrize(
    ("hosts", "env", "message"),
    [
        ("a", {"ALCOLL_SSH": "ssh '"}, "is not a command"),
        ("a", {"ALCOLL_PORTS": "9-1"}, "ALCOLL_PORTS must be a range"),
        ("a:1025", {}, "a host takes from 1 to 1024 ranks"),
    ],
)
def test_bad_settings_for_ssh(jobs, hosts, env, message):
    result = run(jobs, "--dry-run", "-H", hosts, "true", env=env)
    assert result.returncode == 2
    assert message in result.stderr


def test_the_users_own_binding_and_the_schedulers_devices_are_left_alone(jobs):
    launcher_double(jobs, "echo Open MPI")
    own = {"OMPI_MCA_hwloc_base_binding_policy": "core", "CUDA_VISIBLE_DEVICES": "1"}
    assert "CUDA_VISIBLE_DEVICES" in plan(jobs, "-H", "a", env=own)["launcher"]
    words = plan(jobs, env=own | SLURM)["launcher"]
    assert not {"--bind-to", "CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID"} & set(words)


@pytest.mark.parametrize(
    ("options", "flags", "hosts"),
    [
        ([], {"--ntasks=3", "--distribution=arbitrary"}, "889"),
        (["--ppn", "2"], {"--nodes=2", "--ntasks-per-node=2", "--distribution=block"}, "8899"),
    ],
)
def test_srun_is_told_the_layout(jobs, options, flags, hosts):
    (jobs.folder / "srun").touch(0o755)
    result = plan(jobs, *options, command=["echo", ":"], env=SLURM)
    assert result["launcher"][0] == str(jobs.folder / "srun")
    assert flags | {"--kill-on-bad-exit=1", "--export=ALL"} <= set(result["launcher"])
    assert ":" not in result["launcher"]
    assert result["hostfile"].split() == [f"n0{digit}.invalid" for digit in hosts]
    assert result["env"]["MASTER_ADDR"] == "n08.invalid"


@pytest.mark.parametrize("each", [1, 8])
def test_100000_ranks_can_be_planned(jobs, each):
    (jobs.folder / "hosts").write_text("".join(f"n{i}:{each}\n" for i in range(100_000 // each)))
    ranks = plan(jobs, "--hostfile", "hosts")["ranks"]
    assert (len(ranks), ranks[-1]["local_rank"]) == (100_000, each - 1)
