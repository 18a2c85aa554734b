"""`--min-ranks` and `--max-restarts` on one host. For more, see cluster/test_elastic_hosts.py."""

import ast
import json
import os
import shlex
import signal
import subprocess

import pytest
from launch.training import Training, holdings, program

pytestmark = pytest.mark.timeout(90)


def start(jobs, size, options, rank, **keywords):
    rank = jobs.python(rank) if isinstance(rank, str) else rank
    return jobs.start(size, [*options.split(), *rank], text=True, **keywords)


def train(jobs, size, options, wrapper=(), env=None, **code):
    command = jobs.command(size, [*options.split(), *wrapper, *program(jobs, **code)])
    return Training(jobs, command, env)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("-n 2 --min-ranks 0", 2, "from 1 to 1,000,000, not '0'"),
        ("-n 2 --min-ranks 3", 2, "--min-ranks is 3, but the job would start with 2"),
        ("-n 2 --max-restarts=-1", 2, "a whole number from 0"),
        ("-n 2 --max-restarts 1 --launcher mpiexec", 2, "or pass --launcher ssh"),
        ("-n 2 --min-ranks 1 --launcher srun", 2, "do not work with srun"),
        ("--discover=", 2, "expected a command that prints hosts"),
        ("--discover hosts", 2, "is not executable. Use chmod +x"),
        ("--discover no-such-script", 1, "--discover failed: exit status 127"),
        ("--discover true", 1, "the output of --discover is empty"),
        ("--discover yes", 1, "--discover printed more than 4 MiB"),
        ("--discover 'echo n[0-10000]'", 1, "has 10001 hosts, and the most is 10000"),
        ("--discover 'echo a:1025'", 2, "from 1 to 1024 ranks, and a has 1025 slots"),
        ("--discover 'echo a' --min-ranks 2", 2, "or give it more hosts or slots"),
        ("--discover date", 1, "the output of --discover, line 1: unexpected"),
    ],
)
def test_bad_options(jobs, arguments, status, message):
    jobs.post("hosts")
    command = [*jobs.alcoll, "run", "--dry-run", *shlex.split(arguments), "true"]
    result = jobs.finish(jobs.popen(command, text=True))
    assert result.returncode == status
    assert message in result.stderr


def test_a_dry_run_shows_the_limits_and_the_discovered_hosts(jobs):
    def plan(*options, env=None):
        command = [*jobs.alcoll, "run", *options, "--dry-run", "--json", "true"]
        plan = json.loads(jobs.finish(jobs.popen(command, env)).stdout)
        return [it["host"] for it in plan["ranks"]], list(plan["elastic"].values()), plan

    script = jobs.folder / "my hosts"
    script.write_text("#!/bin/sh\necho a:2; echo b\n")
    script.chmod(0o755)
    assert plan("--discover", "my hosts")[:2] == (["a", "a", "b"], [1, None, 0, "'./my hosts'"])
    assert plan("--discover", "echo a; echo b", "--ppn", "2", "-n", "3")[0] == ["a", "a", "b"]
    assert plan("--discover", "false", "-H", "c", "-n", "9")[:2] == (["c"], [1, 9, 0, "false"])
    assert plan("-n", "3", "--max-restarts", "5")[1] == [3, 3, 5, None]
    slurm = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "a,b", "SLURM_TASKS_PER_NODE": "1(x2)"}
    assert plan("--min-ranks", "1", env=slurm)[2]["ssh_hosts"] == ["a", "b"]


def test_a_replacement_has_the_slot_of_the_lost_rank_and_a_valid_identity(jobs):
    rank = """
        first = not os.path.exists("lost")
        seen = {name: os.environ[name] for name in ("LOCAL_RANK", "OMP_NUM_THREADS", "MASTER_PORT")}
        seen["cpus"] = os.sched_getaffinity(0)
        if first and rank == 0:
            wait_for("ready1")
            post("lost", seen)
            sys.exit(3)
        elif first:
            ready()
            wait_for("done")
        else:
            import alcoll
            print(rank, alcoll.rank(), alcoll.size(), alcoll.local_rank(), repr(sys.stdin.read()))
            print("to stderr", file=sys.stderr)
            signal.signal(signal.SIGUSR1, lambda *_: post("done"))
            post("new", seen)
            idle()
    """
    rank = jobs.python("signal.signal(signal.SIGUSR1, signal.SIG_IGN)\nif 1:" + rank, packages=True)
    launcher = start(jobs, 2, "--inference --max-restarts 1", rank, stdin=subprocess.PIPE)
    assert ast.literal_eval(jobs.posted("new")) == ast.literal_eval(jobs.posted("lost"))
    launcher.send_signal(signal.SIGUSR1)
    result = jobs.finish(launcher, "for the first rank 0")
    assert (result.returncode, result.stdout) == (0, "1 1 2 0 ''\n")
    assert result.stderr.splitlines() == [
        "alcoll run: lost rank 0: exit status 3",
        "alcoll run: starting a replacement (restart 1 of 1)",
        "to stderr",
    ]


def test_what_a_lost_rank_has_started_ends_with_it(jobs):
    rank = """
        script = "trap '' TERM; env -i sleep 600 & echo $! >pid$RANK; mv pid$RANK ready$RANK; wait"
        subprocess.Popen(["sh", "-c", script], start_new_session=True)
        wait_for(f"end{rank}")
        sys.exit(rank)
    """
    launcher = start(jobs, 2, "--min-ranks 1", rank)
    kept, lost = jobs.ready(2)
    jobs.post("end1")
    jobs.until(lambda: jobs.state(lost) == "X")
    assert jobs.state(kept) not in "XZ"
    jobs.post("end0")
    assert jobs.finish(launcher).returncode == 0


def test_a_command_that_is_missing_is_not_restarted(jobs):
    result = jobs.finish(start(jobs, 2, "--max-restarts 9", ["no-such-program"]))
    assert result.returncode == 127
    assert result.stderr == "alcoll run: no-such-program: command not found\n"


def check_1000_replacements(jobs, launcher):
    """For a job of `REPLACED`."""

    def measure(count):
        supervisor = int(jobs.posted(f"pause{count}"))
        found = {pid: holdings(pid) for pid in jobs.alive() if is_supervisor(pid)}
        assert supervisor in found
        jobs.post(f"go{count}")
        return found

    def is_supervisor(pid):
        try:
            with open(f"/proc/{pid}/cmdline") as file:
                return "alcoll" in file.read() and pid == os.getsid(pid) != launcher.pid
        except OSError:
            return False

    before = measure(100)
    for count in range(200, 1100, 100):
        measure(count)
    after = measure(1100)
    for pid, (descriptors, threads, memory) in before.items():
        # A pipe of the last one may not have been closed yet.
        assert after[pid][0] <= descriptors + 2 and after[pid][1] == threads
        assert after[pid][2] < memory + 200
    result = jobs.finish(launcher)
    assert result.returncode == 0
    assert result.stdout.split() == [str(count) for count in range(1, 1102)]


# Slot 0 of the first host stays. The other rank fails again and again, and leaves a child.
REPLACED = """
[ "$RANK" = 0 ] && { until [ -e last ]; do sleep 0.1; done; exit 0; }
count=0; [ -e count ] && read count <count
count=$((count + 1)); echo $count >count; echo $count
[ $count = 1101 ] && { touch last; exec sleep 600; }
if [ $((count % 100)) = 0 ]; then
    sleep 0.5; echo $PPID >tmp; mv tmp pause$count
    until [ -e go$count ]; do sleep 0.01; done
fi
sleep 600 &
exit 1
"""


def test_the_supervisor_does_not_grow_over_1000_replacements(jobs):
    rank = ["sh", "-c", REPLACED]
    launcher = start(jobs, 2, "--max-restarts 1100", rank, stderr=subprocess.DEVNULL)
    check_1000_replacements(jobs, launcher)


def test_a_job_shrinks_and_ends_with_status_0(jobs):
    job = train(jobs, 3, "--min-ranks 2")
    first = job.world(3)
    first[0].kill()
    assert job.world(2) == first[1:]
    job.stop(2, first[0])
    assert job.said() == ["lost rank 0: killed by SIGKILL"]


def test_below_the_least_the_job_ends_with_the_cause(jobs):
    job = train(jobs, 3, "--min-ranks 2")
    first = job.world(3)
    first[1].kill()
    job.world(2)[1].kill(signal.SIGTERM)
    assert job.status() == 128 + signal.SIGTERM
    assert "the job is down to 1 rank, below --min-ranks 2" in job.said()
    assert job.said()[-1] == "rank 1 failed first: killed by SIGTERM"


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_all_first_ranks_are_replaced_in_turn_through_a_wrapper_script(jobs, backend):
    wrapper = ["sh", "-c", '"$@"; exit', "sh"]
    job = train(jobs, 2, "--max-restarts 2", wrapper, {"ALCOLL_BACKEND": backend})
    first = job.world(2)
    first[0].kill()
    assert [it.place for it in job.world(2, first[:1])] == [first[1].place, first[0].place]
    first[1].kill()
    assert [it.place for it in job.world(2, first)] == [it.place for it in first]
    job.stop(2, first[0])


def test_a_bug_on_every_rank_ends_the_job_with_its_status(jobs):
    job = train(
        jobs, 2, "--min-ranks 1 --max-restarts 1000", each_step="state.step > 2 and exit(7)"
    )
    assert job.status() == 7
    assert job.said()[-1].endswith("failed first: exit status 7")
    assert sum("starting a replacement" in line for line in job.said()) <= 1


def test_newcomers_do_not_go_on_when_the_last_member_is_lost(jobs):
    job = train(jobs, 2, "--max-restarts 9", before="os.path.exists('world') and idle()")
    first = job.world(2)
    first[0].kill()
    job.hear("starting a replacement")
    first[1].kill()
    assert job.status() == 128 + signal.SIGKILL
    assert "no rank that had the job's state is left" in job.said()


@pytest.mark.parametrize("lost", [0, 2])
@pytest.mark.parametrize(("options", "size"), [("--min-ranks 2", 2), ("--max-restarts 1", 3)])
def test_a_rank_that_is_lost_before_the_start(jobs, lost, options, size):
    before = f"rank == {lost} and not os.path.exists('lost') and (post('lost'), exit(3))"
    job = train(jobs, 3, options, before=before)
    job.stop(size, job.world(size)[0])
    assert job.said()[0] == f"lost rank {lost}: exit status 3"


def test_a_frozen_rank_in_a_wrapper_script_is_killed_and_replaced(jobs):
    wrapper = ["sh", "-c", '"$@"; exit', "sh"]
    job = train(jobs, 3, "--max-restarts 1", wrapper, {"ALCOLL_TIMEOUT": "4"})
    first = job.world(3)
    first[1].kill(signal.SIGSTOP)
    assert job.world(3, first[1:2])[2].place == first[1].place
    assert jobs.state(first[1].pid) == "X"
    job.stop(3, first[0])
    assert job.said()[0].startswith("lost rank 1: the other ranks went on without it")


def test_a_frozen_rank_that_the_job_outlived_is_not_the_cause(jobs):
    job = train(jobs, 3, "--min-ranks 2", env={"ALCOLL_TIMEOUT": "4"})
    job.world(3)[1].kill(signal.SIGSTOP)
    job.hear("lost rank 1")
    job.world(2)[1].kill(signal.SIGTERM)
    assert job.status() == 128 + signal.SIGTERM
    assert job.said()[-1] == "rank 1 failed first: killed by SIGTERM"


def test_a_rank_that_finishes_early_is_not_replaced(jobs):
    each_step = "rank == 1 and os.path.exists('leave') and exit()"
    job = train(jobs, 2, "--min-ranks 1 --max-restarts 1", each_step=each_step)
    first = job.world(2)
    jobs.post("leave")
    job.world(1)
    jobs.until(lambda: jobs.state(first[1].pid) == "X")
    job.stop(1, first[0])
    assert job.said() == []


def test_sigterm_reaches_newcomers_and_starts_no_more(jobs):
    before = "signal.signal(signal.SIGTERM, lambda *_: (post(str(os.getpid())), os._exit(0)))"
    job = train(jobs, 2, "--max-restarts 9", before=before)
    first = job.world(2)
    first[0].kill()
    members = job.world(2, first[:1])
    job.launcher.terminate()
    assert job.status() == 0
    assert all((jobs.folder / str(member.pid)).exists() for member in members)
    assert job.said()[2:] == ["SIGTERM: ranks have 30 s to finish"]


def test_workers_and_nested_jobs_are_not_taken_for_the_rank(jobs):
    ask = "import alcoll; print(alcoll._native.min_ranks(), alcoll._native.is_newcomer())"
    rank = f"""
        import alcoll
        if not os.path.exists("lost"):
            ready()
            wait_for("ready0", "ready1")
            rank == 1 and (post("lost"), exit(1))
            wait_for("done")
            exit()
        ask = [sys.executable, "-c", {ask!r}]
        exec(ask[2])
        subprocess.run([*{jobs.alcoll!r}, "run", "-n", "2", *ask], check=True)
        print(alcoll.spawn(lambda: alcoll.allreduce(1), 2))
        if os.fork() == 0:
            exec(ask[2])
            os._exit(0)
        os.wait()
        post("done")
        idle()
    """
    result = jobs.finish(start(jobs, 2, "--max-restarts 1", jobs.python(rank, packages=True)))
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == ["2 True", "1 False", "1 False", "[2, 2]", "1 False"]
