"""`horovodrun` on one host."""

import json
import os
import re
import signal
import sys

import pytest
from harness.toolchains import ENVS, need

import alcoll
from alcoll.horovod.runner import launch

PLACE = " ".join(
    f"$HOROVOD_{name}"
    for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE", "HOSTNAME")
)
SUM = """
import alcoll, os
from horovod.common import basics as hvd
hvd.init()
print(os.environ["HOROVOD_RANK"], hvd.rank(), alcoll.allreduce(hvd.rank() + 1), os.getenv("EXTRA"))
"""
CONFIG = """\
controller: gloo

params:
  fusion_threshold_mb: 32
  cycle_time_ms: 3.5
  hierarchical_allreduce: true
autotune:
  enabled: yes
  log_file: tune log.csv
timeline:
  filename: timeline.json   # for Perfetto
  mark_cycles: false
stall_check:
  enabled: false
  warning_time_seconds: "120"
library_options:
logging:
  level: info
  with_timestamp: false
"""


def lines(text):
    return sorted(text.splitlines())


def variables(result):
    assert result.returncode == 0, result.stderr
    found = re.findall(r"^\[0]<stdout>:(?:HOROVOD_|(?=NCCL_))(\w+)=(.*)", result.stdout, re.M)
    return {name: value for name, value in found if not re.search("RANK|SIZE|HOSTNAME", name)}


def test_ranks_have_horovods_variables_and_not_those_of_an_outer_job(horovodrun):
    outer = {"HOROVOD_RANK": "7", "HOROVOD_HOSTNAME": "other", "HOROVOD_ELASTIC": "1"}
    result = horovodrun("-np", 2, "sh", "-c", f"echo {PLACE} $HOROVOD_ELASTIC", env=outer)
    assert lines(result.stdout) == [f"[{r}]<stdout>:{r} 2 {r} 2 0 1 localhost" for r in range(2)]


def test_the_ranks_form_one_job_on_the_slots_that_they_need(horovodrun):
    result = horovodrun("-np", 2, "--gloo", "-H", "localhost:4", sys.executable, "-c", SUM)
    assert lines(result.stdout) == [f"[{r}]<stdout>:{r} {r} 3 None" for r in range(2)]


def test_output_is_labelled_and_copied_to_files(horovodrun, jobs):
    script = r"printf 'a\n\nb\r\n1%%\r2%%\nlast'; echo bad >&2"
    result = horovodrun("-np", 11, "--output-filename", "out put", "sh", "-c", script)
    expected = "#a\n#\n#b\r\n#1%\r#2%\n#last".replace("#", "[3]<stdout>:")
    assert (jobs.folder / "out put/rank.03/stdout").read_bytes().decode() == expected
    assert (jobs.folder / "out put/rank.10/stderr").read_text() == "[10]<stderr>:bad\n"
    assert [it for it in result.stdout.splitlines() if "[3]" in it] == expected.splitlines()
    assert "[10]<stderr>:bad" in result.stderr.splitlines()


def test_a_copy_that_cannot_be_written_is_a_failure(horovodrun, jobs):
    (jobs.folder / "out/rank.0").mkdir(parents=True)
    (jobs.folder / "out/rank.0/stdout").symlink_to("/dev/full")
    result = horovodrun("-np", 1, "--output-filename", "out", "echo", "hi")
    assert result.returncode == 1 and "output was lost" in result.stderr
    assert result.stdout == "[0]<stdout>:hi\n"


def test_timestamps_stdin_and_the_commands_own_words(horovodrun):
    words = ["--log", "-np", "3", "a b", "$HOME;", "", "--"]
    program = "import json, sys; print(json.dumps([input(), *sys.argv[1:]]))"
    command = [sys.executable, "-c", program, *words]
    result = horovodrun("-np", 1, "-prefix-timestamp", *command, input="typed\n")
    stamp, _, text = result.stdout.partition("[0]<stdout>:")
    assert re.fullmatch(r"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}", stamp)
    assert json.loads(text) == ["typed", *words]


def test_a_failure_ends_the_job_with_that_ranks_status(horovodrun):
    result = horovodrun("-np", 2, "sh", "-c", "[ $HOROVOD_RANK = 1 ] && exit 7; exec sleep 100")
    assert result.returncode == 7 and "rank 1 failed first" in result.stderr


def test_sigterm_reaches_the_ranks(horovodrun, jobs):
    launcher = jobs.popen([horovodrun.program, "-np", "2", *jobs.python("ready(); idle()")])
    jobs.ready(2)
    launcher.terminate()
    assert jobs.finish(launcher).returncode == 128 + signal.SIGTERM


def test_every_setting_becomes_its_variable(horovodrun):
    words = """
        --num-proc=1 --disable-cache --start-time 5 --verbose --network-interface lo
        --network-interfaces a,b --tcp -p 2222 -i key --fusion-threshold-mb 2 --cycle-time-ms 0.5
        --cache-capacity 0 --hierarchical-allreduce --no-hierarchical-allgather --torus-allreduce
        --autotune --autotune-log-file log --autotune-warmup-samples 1
        --autotune-steps-per-sample 2 --autotune-bayes-opt-max-samples 3
        --autotune-gaussian-process-noise 0.25 --timeline-filename t.json --timeline-mark-cycles
        --no-stall-check --stall-check-warning-time-seconds 4
        --stall-check-shutdown-time-seconds 5 --mpi-threads-disable --num-nccl-streams 6
        --thread-affinity 0 --gloo-timeout-seconds 70 --log-level DEBUG --log-hide-timestamp env
    """
    expected = """
        GLOO_IFACE=lo NCCL_SOCKET_IFNAME=lo,a,b NCCL_IB_DISABLE=1 FUSION_THRESHOLD=2097152
        CYCLE_TIME=0.5 CACHE_CAPACITY=0 HIERARCHICAL_ALLREDUCE=1 HIERARCHICAL_ALLGATHER=0
        TORUS_ALLREDUCE=1 AUTOTUNE=1 AUTOTUNE_LOG=log AUTOTUNE_WARMUP_SAMPLES=1
        AUTOTUNE_STEPS_PER_SAMPLE=2 AUTOTUNE_BAYES_OPT_MAX_SAMPLES=3
        AUTOTUNE_GAUSSIAN_PROCESS_NOISE=0.25 TIMELINE=t.json TIMELINE_MARK_CYCLES=1
        STALL_CHECK_DISABLE=1 STALL_CHECK_TIME_SECONDS=4 STALL_SHUTDOWN_TIME_SECONDS=5
        MPI_THREADS_DISABLE=1 NUM_NCCL_STREAMS=6 THREAD_AFFINITY=0 GLOO_TIMEOUT_SECONDS=70
        LOG_LEVEL=DEBUG LOG_HIDE_TIME=1
    """
    result = horovodrun(*words.split())
    assert variables(result) == dict(pair.split("=") for pair in expected.split())
    assert "starting env on localhost:1" in result.stderr


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\n")])
def test_a_config_file_gives_what_options_do_not(horovodrun, jobs, encoding, newline):
    (jobs.folder / "c.yaml").write_text(CONFIG + "  colour: red\n", encoding, newline=newline)
    result = horovodrun("-np", 1, "--cycle-time-ms", 9, "--config-file", "c.yaml", "env")
    assert variables(result) == {
        **{"FUSION_THRESHOLD": "33554432", "CYCLE_TIME": "9.0", "HIERARCHICAL_ALLREDUCE": "1"},
        **{"AUTOTUNE": "1", "AUTOTUNE_LOG": "tune log.csv", "LOG_LEVEL": "INFO"},
        **{"TIMELINE": "timeline.json", "TIMELINE_MARK_CYCLES": "0", "LOG_HIDE_TIME": "1"},
        **{"STALL_CHECK_DISABLE": "1", "STALL_CHECK_TIME_SECONDS": "120"},
    }
    assert "logging.colour is no setting" in result.stderr


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    """Runs in this process a command line that starts nothing. Gives its status and message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    return lambda words: (launch.main(words.split()), capsys.readouterr().err)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("x", 2, "the number of ranks is required"),
        ("-np 2", 2, "no command"),
        ("-np 0 x", 2, "whole number from 1"),
        ("-np 2 --jsrun x", 2, "--jsrun is not supported"),
        ("-np 2 --gloo --mpi x", 2, "not allowed with"),
        ("-np 2 --mpi-args=-v x", 2, "--mpi-args is for mpiexec, and none was found"),
        ("-np 2 --binding-args=' x", 2, "cannot be split"),
        ("-np 2 --colour x", 2, "--colour"),
        ("-np 3 -H localhost:2 x", 2, "too few slots: 3 ranks"),
        ("-np 2 --hostfile missing x", 2, "cannot read hostfile missing"),
        ("-np 2 --config-file missing x", 2, "--config-file missing: cannot read"),
        ("-np 2 --cycle-time-ms nan x", 2, "a number from 0"),
        ("-np 2 --network-interface ^lo x", 2, "--network-interfaces: expected one interface"),
        ("-np 4 --min-np 2 --max-np 3 x", 2, "-np is 4, which is more than --max-np 3"),
        ("-np 2 --min-np 2 --blacklist-cooldown-range 9 1 x", 2, "the shorter time first"),
        ("-np 2 train.py", 127, "Name the interpreter"),
        ("-np 2 /etc/passwd", 126, "cannot be run"),
    ],
)
def test_refusals(refused, words, status, message):
    found, text = refused(words)
    assert found == status and message in text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("controller: nccl", "controller must be gloo or mpi"),
        ("params:\n  cache_capacity: -1", "params.cache_capacity: expected a whole number"),
        ("params:\n  cache_capacity:1", "params must hold lines"),
        ("params:\n\tcache_capacity: 1", "not YAML"),
        ("stall_check:\n  enabled: maybe", "must be true or false"),
        ("- a list", "expected sections"),
        ("a: !!python/name:os.getcwd", "not YAML"),
    ],
)
def test_bad_config_files(refused, tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    status, said = refused("-np 1 --config-file c.yaml x")
    assert status == 2 and message in said


def test_check_build_needs_no_ranks_and_tells_the_truth(horovodrun):
    text = horovodrun("--check-build").stdout
    has_mpi = alcoll.build_info()["components"]["mpi"]["enabled"]
    assert text.startswith("Horovod v0.28.1:\n")
    for line in ("[ ] MXNet", "[X] Gloo", "[ ] DDL", f"[{'X' if has_mpi else ' '}] MPI"):
        assert f"    {line}\n" in text


def test_an_lsf_allocation_needs_no_np(horovodrun):
    env = {"LSB_JOBID": "1", "LSB_MCPU_HOSTS": f"{os.uname().nodename} 2"}
    assert len(horovodrun("echo", "hi", env=env).stdout.splitlines()) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mpi", "extra", "label"),
    [
        ("mpich", "-genv EXTRA 'a b' -bind-to none", r"\[{}\] "),
        ("openmpi", "-x 'EXTRA=a b' --map-by slot:OVERSUBSCRIBE", r"\[1,{}\]<stdout>: ?"),
    ],
)
def test_mpi_args_go_to_mpiexec(horovodrun, jobs, mpi, extra, label):
    need(mpi)
    env = {"PATH": f"{ENVS / mpi}/bin:{os.environ['PATH']}", "HOME": str(jobs.folder)}
    result = horovodrun("-np", 2, f"--mpi-args={extra}", sys.executable, "-c", SUM, env=env)
    assert result.returncode == 0, result.stderr
    for rank in range(2):
        assert re.search(f"^{label.format(rank)}{rank} {rank} 3 a b$", result.stdout, re.M)


@pytest.mark.slow
def test_beside_mpi4py_the_default_is_mpiexec(horovodrun):
    need("mpich")
    home = ENVS / "mpich"
    [packages] = home.glob("lib/python*/site-packages")
    env = {"PATH": f"{home}/bin:{os.environ['PATH']}", "PYTHONPATH": str(packages)}
    env["LD_LIBRARY_PATH"] = str(home / "lib")
    program = "from mpi4py import MPI; from horovod.common.basics import init; init()\n"
    command = [sys.executable, "-c", program + "print(f'size={MPI.COMM_WORLD.size}')"]
    result = horovodrun("-np", 2, *command, env=env)
    assert result.stdout.count("size=2") == 2 and "mpi4py" not in result.stderr, result.stderr
    result = horovodrun("-np", 2, "--gloo", *command, env=env)
    assert result.stdout.count("size=1") == 2, result.stderr
    assert "mpi4py sees each rank as a job of one" in result.stderr
