import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from launch.conftest import network  # noqa: F401
from launch.processes import jobs  # noqa: F401

HOROVODRUN = str(Path(sys.executable).with_name("horovodrun"))


@pytest.fixture
def horovodrun(jobs):  # noqa: F811
    """Runs the installed command to its end. `on` is the made-up host to run it on."""

    def run(*words, env=None, on=None, input=None):
        command = [*(on.enter if on else ()), HOROVODRUN, *map(str, words)]
        options = {} if input is None else {"stdin": subprocess.PIPE}
        return jobs.finish(jobs.popen(command, env, text=True, **options), input)

    run.program = HOROVODRUN
    return run


@pytest.fixture
def python(jobs):  # noqa: F811
    """Runs a program that must succeed, and gives its stdout."""

    def run(code, *words, env=None, on=None):
        (jobs.folder / "program.py").write_text(textwrap.dedent(code))
        command = [*(on.enter if on else ()), sys.executable, "program.py", *map(str, words)]
        result = jobs.finish(jobs.popen(command, env, text=True), timeout=90)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run
