"""`alcoll run` through ssh. What must be as on one host is in launch/test_ssh_as_one_host.py."""

import ast
import json
import os
import resource
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from cluster import sshd
from harness.namespaces import SSH_DOUBLE, Network, need_namespaces
from launch.test_handover import REPORT, WORDS
from launch.test_output import is_full
from launch.test_terminal import Terminal

pytestmark = pytest.mark.timeout(90)

OVER_TCP = str(SSH_DOUBLE / "ssh-over-tcp")
HASTY = {"ALCOLL_LINK_TIMEOUT": "3"}

# Its child is in a session of its own, and ignores SIGTERM.
STUBBORN = """
    subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600; true"], start_new_session=True)
    post(f"agent{rank}", os.getppid())
    ready()
    idle()
"""


@pytest.fixture
def network():
    need_namespaces()
    with Network(3) as network:
        yield network


@pytest.fixture
def start(jobs, network):
    """Starts a launcher on node0, which has no mpiexec."""

    def start(hosts, rank, *arguments, env=(), **options):
        rank = jobs.python(rank) if isinstance(rank, str) else rank
        command = [*network.hosts[0].enter, *jobs.alcoll, "run", "--launcher", "ssh", "-H", hosts]
        env = {"ALCOLL_SSH": OVER_TCP, **dict(env)}
        return jobs.popen([*command, *rank, *arguments], env, errors="replace", **options)

    return start


def wrapped(jobs, script):
    """Settings for an ssh that is this script, in which $host and $command are set."""
    path = jobs.folder / "my ssh"
    path.write_text(f'#!/bin/bash\nhost="${{@: -2:1}}" command="${{@: -1}}"\n{script}\n')
    path.chmod(0o755)
    return {"ALCOLL_SSH": str(path)}


def login(jobs, script):
    """Settings under which the remote shell runs `script` before its command."""
    return wrapped(jobs, f'exec {SSH_DOUBLE}/ssh "$host" {shlex.quote(script)}" $command"')


def reports(jobs, size):
    return [ast.literal_eval(jobs.posted(f"report{rank}")) for rank in range(size)]


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])


def test_ranks_get_their_places_arguments_variables_and_folder(jobs, start):
    jobs.folder /= "it's a $folder \udcff"
    jobs.folder.mkdir()
    own = {"ODD": "a 'b'\n\"c\"=$d,;`e`\udcfe", "EMPTY": "", "LONG": "x" * 100_000}
    outer = {"SSH_AUTH_SOCK": "/agent", "RANK": "7", "WORLD_SIZE": "8", "MASTER_ADDR": "old"}
    outer |= {"ALCOLL_JOB_ID": "outer", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
    env = own | outer | {"ALCOLL_SSH": "", "PATH": f"{SSH_DOUBLE}:{jobs.env['PATH']}"}
    launcher = start("node1,localhost,node1:2,node2", REPORT, *WORDS, env=env)
    result = jobs.finish(launcher)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")

    found = reports(jobs, 5)
    assert [
        f"{it['host']} {it['env']['LOCAL_RANK']}/{it['env']['LOCAL_WORLD_SIZE']}" for it in found
    ] == ["node1 0/3", "node0 0/1", "node1 1/3", "node1 2/3", "node2 0/1"]
    shared = own | {"WORLD_SIZE": "5", "MASTER_ADDR": "node1", "SLURM_JOB_ID": "7"}
    shared |= {name: found[0]["env"][name] for name in ("MASTER_PORT", "ALCOLL_SECRET")}
    for report in found:
        assert report["words"] == WORDS
        assert report["folder"] == report["env"]["PWD"] == str(jobs.folder)
        assert not shared.items() - report["env"].items()
        assert not {"ALCOLL_JOB_ID", "SLURM_STEP_ID"} & report["env"].keys()
    assert "SSH_AUTH_SOCK" not in found[0]["env"]


def test_each_host_places_its_ranks_as_the_dry_run_says(jobs, start):
    options = ["--inference", "--netmask", "192.0.2.0/24"]
    plan = jobs.finish(start("node1:2,node0", [*options, "--dry-run", "--json", "true"])).stdout
    result = jobs.finish(start("node1:2,node0", [*options, *jobs.python(REPORT)]))
    assert result.returncode == 0, result.stderr
    for report, planned in zip(reports(jobs, 3), json.loads(plan)["ranks"], strict=True):
        assert report["cpus"] == set(planned["cpus"])
        assert "eth0" in report["env"]["NCCL_SOCKET_IFNAME"]


def test_ranks_meet_where_the_list_says_localhost_and_this_hosts_name_is_loopback(jobs, network):
    network.hosts[0].shell(
        "sed 's/^192.0.2.1 node0/127.0.1.1 node0/' /etc/hosts >/dev/shm/hosts;"
        "mountpoint -q /etc/hosts; cat /dev/shm/hosts >/etc/hosts"
    )
    rank = "import alcoll; print(alcoll.allreduce(rank + 1), os.environ['MASTER_ADDR'])"
    for hosts in ("localhost:2,node1", "node0:2,node1"):
        command = [*jobs.alcoll, "run", "-H", hosts, *jobs.python(rank, packages=True)]
        env = {"PATH": f"{SSH_DOUBLE}:/usr/bin:/bin"}
        result = jobs.finish(jobs.popen([*network.hosts[0].enter, *command], env, text=True))
        assert result.returncode == 0, result.stderr
        assert result.stdout.splitlines() == ["6 192.0.2.1"] * 3


def test_the_port_is_free_on_rank_0s_host(jobs, network, start):
    hold = "held = [__import__('socket').create_server(('', port)) for port in range(5000, 5020)]"
    holder = [*network.hosts[1].enter, *jobs.python(f"{hold}; ready(); idle()")]
    holder = jobs.popen(holder, {"RANK": "0"})
    jobs.ready(1)
    rank = ["sh", "-c", "echo $MASTER_ADDR:$MASTER_PORT"]
    env = {"ALCOLL_PORTS": "5000-5020", "ALCOLL_LINK_TIMEOUT": "inf"}
    result = jobs.finish(start("node1,node0", rank, env=env))
    assert result.stdout.split() == ["node1:5020"] * 2
    result = jobs.finish(start("node1,node0", rank, env={"ALCOLL_PORTS": "5000-5019"}))
    assert "node1: no port of ALCOLL_PORTS=5000-5019 is free" in result.stderr
    own = {"MASTER_ADDR": "mine", "MASTER_PORT": "5000"}
    assert jobs.finish(start("node1,node0", rank, env=own)).stdout.split() == ["mine:5000"] * 2
    holder.kill()
    holder.wait()


def test_each_job_has_a_new_secret_unless_the_user_has_one(jobs, start):
    def secret(env):
        rank = "print(os.environ['ALCOLL_SECRET']); sys.stdin.read()"
        launcher = start("node1,node0", rank, env=env, stdin=subprocess.PIPE)
        [line] = {launcher.stdout.readline().strip() for _ in range(2)}
        assert line.encode() not in jobs.command_lines()
        assert jobs.finish(launcher).returncode == 0
        return line

    assert secret({"ALCOLL_SECRET": "only mine"}) == "only mine"
    first, second = secret({}), secret({"ALCOLL_SECRET": ""})
    assert first != second
    assert len(first) == len(second) == 64


def test_a_login_that_prints_and_leaves_a_process(jobs, start):
    """As with ssh, the session stays open while that process holds its stdout."""
    script = f"""
        cd {jobs.folder}; printf 'Welcome\\0\\377alc'; echo 'no tty' >&2
        export RANK=3 MASTER_PORT=x
        (trap '' PIPE; until [ -e over ]; do echo tick; sleep 0.01; done; touch survived) &
    """
    rank = "print(int(os.environ['MASTER_PORT']) > 0); time.sleep(0.2); print('x' * 3_000_000)"
    env = wrapped(jobs, f'setsid {SSH_DOUBLE}/ssh "$host" {shlex.quote(script)}" $command" | cat')
    result = jobs.finish(start("node1", rank, env=env))
    jobs.post("over")
    jobs.posted("survived")
    jobs.until(lambda: not jobs.alive())
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.replace("x" * 3_000_000, "x") == "True\nx\n"


def test_python_gets_the_variables_that_it_needs_to_start(jobs, start):
    (jobs.folder / "my $lib").mkdir()
    (jobs.folder / "my $lib/sitecustomize.py").write_text(
        f"import os; open('{jobs.folder}/' + os.uname().nodename, 'w').close()"
    )
    rank = ["printenv", "PYTHONPATH"]
    assert jobs.finish(start("node1", rank, env={"PYTHONPATH": "my $lib"})).stdout == "my $lib\n"
    assert (jobs.folder / "node1").exists()


def test_a_large_stdin_waits_for_rank_0(jobs, start):
    launcher = start("node1,node0", ["sh", "-c", "sleep 0.3; wc -c"], stdin=subprocess.PIPE)
    assert sorted(jobs.finish(launcher, "x" * 5_000_000).stdout.split()) == ["0", "5000000"]


@pytest.mark.parametrize(("hosts", "is_terminal"), [("node0,node1", True), ("node1,node0", False)])
def test_the_terminal_is_read_in_the_foreground(jobs, network, hosts, is_terminal):
    (jobs.folder / "rank.py").write_text(
        jobs.python("ready(); rank or print(input().upper(), sys.stdin.isatty())")[-1]
    )
    command = [*network.hosts[0].enter, *jobs.alcoll, "run", "--launcher=ssh", "-H", hosts]
    jobs.env["ALCOLL_SSH"] = OVER_TCP
    terminal = Terminal(jobs)
    try:
        terminal.type(shlex.join([*command, sys.executable, "rank.py"]) + "&" * (not is_terminal))
        terminal.type("\n")
        jobs.ready(2)
        if not is_terminal:
            # The shell is busy, so this line waits for whoever reads first.
            terminal.type("sleep 0.3\necho $((111 * 111))\n")
            terminal.expect("12321")
            terminal.type("fg\n")
            terminal.expect("rank.py")
        terminal.type("typed\n")
        terminal.expect(f"TYPED {is_terminal}")
        terminal.expect_status(0)
    finally:
        terminal.hang_up()
    jobs.until(lambda: not jobs.alive())


def test_a_rank_that_lost_its_peer_on_another_host_is_not_blamed(jobs, start):
    rank = """
        import alcoll
        ready()
        alcoll.barrier()
        if rank == 1:
            alcoll.shutdown()
            pid = open("ready0").read()
            while state(pid) != "X":
                time.sleep(0.005)
            time.sleep(0.2)
            sys.exit(3)
        alcoll.barrier()
    """
    result = jobs.finish(start("node1,node2", jobs.python(rank, packages=True)))
    assert "PeerError" in result.stderr
    assert result.stderr.endswith("alcoll run: rank 1 failed first: exit status 3\n")
    assert result.returncode == 3


OTHER_VERSION = r"printf '\0\377alcoll\11\0\0\0\0\0039.9\0\376\0\375'; exec sleep 600;"
PYTHON_FOLDER = shlex.quote(os.path.dirname(sys.executable))


@pytest.mark.parametrize(
    ("script", "messages"),
    [
        (f"mount -t tmpfs none {PYTHON_FOLDER};", [sys.executable, "needs this Python"]),
        ("mount -t tmpfs none {folder}/..;", ["cannot enter the folder", "No such file"]),
        (OTHER_VERSION, ["it has alcoll 9.9, and this host has", "the same version"]),
    ],
    ids=["python", "folder", "version"],
)
def test_a_host_that_lacks_something_starts_no_rank_anywhere(jobs, start, script, messages):
    script = script.replace("{folder}", str(jobs.folder))
    env = login(jobs, f'if [ "$(uname -n)" = node2 ]; then {script} fi;')
    result = jobs.finish(start("node0,node1,node2", ["echo", "started"], env=env))
    assert (result.returncode, result.stdout) == (1, "")
    assert all(message in result.stderr for message in ["node2: ", *messages]), result.stderr
    jobs.until(lambda: not jobs.alive())


def test_an_unknown_host_and_an_unknown_command(jobs, start):
    result = jobs.finish(start("node1,node9", ["echo", "started"]))
    assert (result.returncode, result.stdout) == (1, "")
    assert "cannot start ranks on node9: ssh ended with status 255" in result.stderr
    assert "could not resolve hostname node9" in result.stderr
    result = jobs.finish(start("node1", ["absent"]))
    assert result.stderr == "alcoll run: node1: absent: command not found\n"
    assert result.returncode == 127
    jobs.until(lambda: not jobs.alive())


def test_a_timeout_that_is_no_number_is_refused(jobs, start):
    result = jobs.finish(start("node1", ["true"], env={"ALCOLL_LINK_TIMEOUT": "soon"}))
    assert result.returncode == 2
    assert 'ALCOLL_LINK_TIMEOUT is "soon"' in result.stderr


def test_ctrl_c_while_a_host_does_not_answer(jobs, start):
    launcher = start("node0,node1", ["true"], env=wrapped(jobs, "touch dialled; sleep 600"))
    jobs.posted("dialled")
    launcher.send_signal(signal.SIGINT)
    assert jobs.finish(launcher).returncode == 130
    jobs.until(lambda: not jobs.alive())


def test_logins_overlap_but_stay_within_sshds_limit(jobs, start):
    script = """
        touch "login-$host"; sleep 0.5; ls login-* | wc -l >>counts; rm "login-$host"
        exec unshare --net sh -c "$command"
    """
    few = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (50, 200))}
    env = wrapped(jobs, script)
    result = jobs.finish(start("192.0.2.[101-114]", ["sh", "-c", "ulimit -n"], env=env, **few))
    assert result.stdout.split() == ["50"] * 14, result.stderr
    assert 1 < max(map(int, (jobs.folder / "counts").read_text().split())) < 10
    result = jobs.finish(start("192.0.2.[101-130]", ["true"], env=env, **few))
    assert "30 hosts need 242 open files, but the hard limit is 200" in result.stderr


@pytest.mark.parametrize("victim", ["ssh", "front", "agent"])
def test_a_host_is_lost_with_any_of_its_processes(jobs, start, victim):
    launcher = start("node1,node2", STUBBORN)
    jobs.ready(2)
    pids = {"agent": int(jobs.posted("agent1"))}
    pids["front"] = parent(pids["agent"])
    pids["ssh"] = parent(pids["front"])
    os.kill(pids[victim], signal.SIGKILL)
    result = jobs.finish(launcher)
    assert result.returncode == 1
    assert "alcoll run: lost host node2: " in result.stderr
    jobs.until(lambda: not jobs.alive())


def test_the_launchers_supervisor_is_killed(jobs, start):
    launcher = start("node0,node1", STUBBORN)
    jobs.ready(2)
    os.kill(parent(parent(int(jobs.posted("agent0")))), signal.SIGKILL)
    assert jobs.finish(launcher).returncode == 137
    jobs.until(lambda: not jobs.alive())


def test_a_signal_to_an_agent_ends_the_whole_job(jobs, start):
    launcher = start("node1,node2", "post(f'agent{rank}', os.getppid()); ready(); idle()")
    jobs.ready(2)
    os.kill(int(jobs.posted("agent1")), signal.SIGTERM)
    assert jobs.finish(launcher).returncode == 143


def test_a_link_that_is_cut_ends_the_job_on_both_sides(jobs, network, start):
    launcher = start("node0,node1,node2", STUBBORN, env=HASTY)
    jobs.ready(3)
    network.cut(network.hosts[2])
    result = jobs.finish(launcher)
    assert result.returncode == 1
    assert "alcoll run: lost host node2: no answer for 3 s\n" in result.stderr
    jobs.until(lambda: not jobs.alive())


def test_a_stopped_launcher_and_a_stalled_reader_lose_nothing(jobs, start):
    """Three jobs wait out the timeout together."""
    rank = "post(sys.argv[1] + str(rank), os.getpid()); wait_for('go')"
    own_group = {"start_new_session": False, "process_group": 0}
    stopped = start("node1,node0", rank, "stopped", env=HASTY)
    suspended = start("node1,node0", rank, "suspended", env=HASTY, **own_group)
    reader, writer = os.pipe()
    stalled = start("node1,node2", ["seq", "500000"], env=HASTY, stdout=writer, stderr=writer)
    pids = [int(jobs.posted(f"{name}{rank}")) for name in ("stopped", "suspended") for rank in "01"]
    jobs.until(lambda: is_full(writer))
    os.close(writer)
    os.killpg(stopped.pid, signal.SIGSTOP)
    os.killpg(suspended.pid, signal.SIGTSTP)
    jobs.until(lambda: {jobs.state(pid) for pid in [suspended.pid, *pids[2:]]} == {"T"})
    time.sleep(4.5)
    jobs.post("go")
    for launcher in (stopped, suspended):
        os.killpg(launcher.pid, signal.SIGCONT)
        assert jobs.finish(launcher).returncode == 0
    with open(reader) as lines:
        assert sum(map(int, lines)) == 500_000 * 500_001
    assert stalled.wait(20) == 0


def test_ctrl_z_while_ranks_start_stops_them_all(jobs, start):
    rank = ["sh", "-c", "echo $$ >>pids; exec sleep 600"]
    launcher = start("node1:200", rank, start_new_session=False, process_group=0)
    jobs.posted("pids")
    launcher.send_signal(signal.SIGTSTP)
    jobs.until(lambda: sum(jobs.state(pid) == "T" for pid in jobs.alive()) == 1 + 200)
    launcher.kill()
    jobs.until(lambda: not jobs.alive())


@pytest.mark.slow
def test_with_openssh(jobs, network, start):
    env = {"ALCOLL_SSH": sshd.serve(jobs, network.hosts[1:])}
    # Only ssh knows these names, so the addresses must come from sshd.
    rank = jobs.python(f"import alcoll; alcoll.barrier(){REPORT}", packages=True)
    for first, address in [("alias-of-node1", "192.0.2.2"), ("localhost", "192.0.2.1")]:
        result = jobs.finish(start(f"{first},alias-of-node2:2", rank, *WORDS, env=env))
        assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
        for report in reports(jobs, 3):
            assert (report["words"], report["env"]["MASTER_ADDR"]) == (WORDS, address)

    launcher = start("node1,node2", STUBBORN, env=env)
    jobs.ready(2)
    launcher.kill()
    jobs.until(lambda: not jobs.alive())

    (jobs.folder / "user").rename(jobs.folder / "hidden")
    result = jobs.finish(start("node1", ["true"], env=env))
    assert "Permission denied (publickey,password" in result.stderr
    assert "must work without a prompt" in result.stderr
    (jobs.folder / "hidden").rename(jobs.folder / "user")

    for rank in "01":
        (jobs.folder / f"ready{rank}").unlink()
    launcher = start("node1,node2", STUBBORN, env=env | HASTY)
    jobs.ready(2)
    network.cut(network.hosts[2])
    assert "lost host node2: no answer" in jobs.finish(launcher).stderr
    jobs.until(lambda: not jobs.alive())
    assert (
        "node2: ssh ended with status 255" in jobs.finish(start("node2", ["true"], env=env)).stderr
    )


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_ends_before_its_first_call_is_named_on_another_host(jobs, start, absent):
    rank = jobs.python(f"import alcoll; rank == {absent} or alcoll.barrier()", packages=True)
    result = jobs.finish(start("node1,node2", rank))
    assert result.returncode == 1
    assert f"PeerError: rank {absent} exited without joining" in result.stderr
