"""Jobs that are started from an interactive shell on a pseudo-terminal."""

import fcntl
import os
import shlex
import termios
import time

import pytest

pytestmark = pytest.mark.timeout(60)


class Terminal:
    def __init__(self, jobs):
        self.jobs = jobs
        self.fd, device = os.openpty()
        self.unread = b""
        jobs.popen(
            ["sh", "-i"],
            env={"PS1": "shell> "},
            stdin=device,
            stdout=device,
            stderr=device,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(device)
        self.expect("shell> ")

    def launch(self, size, code):
        *python, _, source = self.jobs.python(code)
        (self.jobs.folder / "rank.py").write_text(source)
        self.type(shlex.join(self.jobs.command(size, [*python, "rank.py"])) + "\n")

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def expect(self, text):
        while text.encode() not in self.unread:
            self.unread += os.read(self.fd, 4096)
        self.unread = self.unread.partition(text.encode())[2]

    def expect_status(self, status):
        self.expect("shell> ")
        self.type("echo status=$?\n")
        self.expect(f"status={status}\r")

    def hang_up(self):
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None


@pytest.fixture
def terminal(jobs):
    terminal = Terminal(jobs)
    yield terminal
    terminal.hang_up()
    jobs.until(lambda: not jobs.alive())


def test_ctrl_c_interrupts_each_rank_once(jobs, terminal):
    rank = """
        try:
            ready()
            idle()
        except KeyboardInterrupt:
            time.sleep(0.3)
            post(f"saved{rank}")
            sys.exit(9)
    """
    terminal.launch(3, rank)
    jobs.ready(3)
    terminal.type("\x03")
    terminal.expect_status(9)
    assert len(list(jobs.folder.glob("saved?"))) == 3


def test_ctrl_c_twice_kills(jobs, terminal):
    terminal.launch(2, "signal.signal(signal.SIGINT, signal.SIG_IGN); ready(); idle()")
    jobs.ready(2)
    terminal.type("\x03")
    terminal.expect("Ctrl-C again")
    time.sleep(0.5)  # a repeat within 0.1 s counts as the same signal
    start = time.monotonic()
    terminal.type("\x03")
    terminal.expect_status(130)
    assert time.monotonic() - start < 10


def test_pdb_works_on_rank_0(terminal):
    rank = """
        if rank == 0:
            breakpoint()
            print("terminal:", sys.stdin.isatty())
    """
    terminal.launch(2, rank)
    terminal.expect("(Pdb) ")
    terminal.type("p 111 * 111\n")
    terminal.expect("12321")
    terminal.expect("(Pdb) ")
    terminal.type("continue\n")
    terminal.expect("terminal: True")
    terminal.expect_status(0)


def test_ctrl_z_suspends_the_ranks_until_fg(jobs, terminal):
    terminal.launch(2, "ready(); wait_for('go')")
    pids = jobs.ready(2)
    terminal.type("\x1a")
    terminal.expect("shell> ")
    jobs.until(lambda: {jobs.state(pid) for pid in pids} == {"T"})
    jobs.post("go")
    terminal.type("fg\n")
    terminal.expect_status(0)


def test_closing_the_terminal_lets_ranks_save(jobs, terminal):
    rank = """
        signal.signal(signal.SIGHUP, lambda *_: post(f"got{rank}"))
        ready()
        wait_for(f"got{rank}")
        for _ in range(3):
            print("saving")
            time.sleep(0.05)
        post(f"saved{rank}", "yes")
    """
    terminal.launch(2, rank)
    jobs.ready(2)
    terminal.hang_up()
    assert [jobs.posted(f"saved{rank}") for rank in range(2)] == ["yes", "yes"]
