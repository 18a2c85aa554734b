"""Signals that are sent to the launcher."""

import os
import signal
import time

import pytest

pytestmark = pytest.mark.timeout(60)

FORWARDED = ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"]

# The wake-up pipe gets a byte for every delivery, even where Python runs its handler only once.
COUNT = """
    reader, writer = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(writer)
    signal.signal(signal.{name}, lambda *_: post(f"got{{rank}}"))
    ready()
    wait_for("got0", "got1")
    time.sleep(0.15)
    print(len(os.read(reader, 100)))
"""


@pytest.mark.parametrize("name", FORWARDED)
def test_a_signal_to_the_launchers_group_reaches_each_rank_once(jobs, name):
    launcher = jobs.start(2, COUNT.format(name=name))
    jobs.ready(2)
    os.killpg(launcher.pid, getattr(signal, name))
    result = jobs.finish(launcher)
    assert (result.returncode, result.stdout) == (0, b"1\n1\n")


def test_a_rank_in_a_session_of_its_own_is_reached(jobs):
    launcher = jobs.start(2, "\n    if rank: os.setsid()" + COUNT.format(name="SIGINT"))
    jobs.ready(2)
    launcher.send_signal(signal.SIGINT)
    assert jobs.finish(launcher).stdout == b"1\n1\n"


def test_user_signals_spare_the_ranks_workers(jobs):
    rank = """
        worker = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        signal.signal(signal.SIGUSR1, lambda *_: post("got"))
        ready()
        wait_for("got")
        worker.communicate()
        print(worker.returncode)
    """
    launcher = jobs.start(1, rank)
    jobs.ready(1)
    launcher.send_signal(signal.SIGUSR1)
    assert jobs.finish(launcher).stdout == b"0\n"


def test_a_checkpoint_may_outlast_a_peer_that_died_of_the_interrupt(jobs):
    rank = """
        try:
            ready()
            idle()
        except KeyboardInterrupt:
            if rank == 1:
                raise
            time.sleep(2.5)  # longer than ranks get after a failure
            print("saved")
    """
    launcher = jobs.start(2, rank)
    jobs.ready(2)
    launcher.send_signal(signal.SIGINT)
    result = jobs.finish(launcher)
    assert (result.returncode, result.stdout) == (130, b"saved\n")


def test_a_checkpoint_may_outlast_its_wrapper_script(jobs):
    rank = """
        def save(*_):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(0.6)  # longer than a leftover gets
            print("saved")
            sys.exit()
        signal.signal(signal.SIGTERM, save)
        ready()
        idle()
    """
    launcher = jobs.start(2, ["sh", "-c", '"$@"; echo unreached', "sh", *jobs.python(rank)])
    jobs.ready(2)
    launcher.terminate()
    result = jobs.finish(launcher)
    assert (result.returncode, result.stdout) == (143, b"saved\nsaved\n")


def test_a_helper_that_ignores_the_interrupt_is_not_waited_for(jobs):
    launcher = jobs.start(1, ["sh", "-c", "(touch started; exec sleep 600) & wait"])
    jobs.posted("started")
    launcher.send_signal(signal.SIGINT)
    assert jobs.finish(launcher, timeout=10).returncode == 130


def test_a_second_interrupt_kills(jobs):
    rank = "signal.signal(signal.SIGINT, lambda *_: post(f'got{rank}')); ready(); idle()"
    launcher = jobs.start(2, rank)
    jobs.ready(2)
    launcher.send_signal(signal.SIGINT)
    jobs.posted("got0")
    time.sleep(0.5)  # a repeat within 0.1 s counts as the same signal
    assert launcher.poll() is None
    launcher.send_signal(signal.SIGINT)
    result = jobs.finish(launcher, timeout=10)
    assert result.returncode == 130
    assert b"sending SIGKILL to 2 ranks" in result.stderr


def test_ranks_start_with_default_signals_except_under_nohup(jobs):
    def inherit():
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])

    result = jobs.run(1, ["cat", "/proc/self/status"], preexec_fn=inherit)
    status = dict(line.split(":", 1) for line in result.stdout.decode().splitlines())
    assert result.returncode == 0
    assert int(status["SigBlk"], 16) == 0
    assert int(status["SigIgn"], 16) & 0x7FFF_FFFF == 1 << signal.SIGHUP - 1


def test_a_hangup_under_nohup_does_nothing(jobs):
    rank = "signal.signal(signal.SIGUSR2, lambda *_: post('got')); ready(); wait_for('got')"
    launcher = jobs.popen(["nohup", *jobs.command(1, rank)])
    jobs.ready(1)
    launcher.send_signal(signal.SIGHUP)
    launcher.send_signal(signal.SIGUSR2)
    result = jobs.finish(launcher)
    assert (result.returncode, result.stderr) == (0, b"")
