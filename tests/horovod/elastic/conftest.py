import ast
import sys
from pathlib import Path

import pytest
from elastic.conftest import jobs, ranks  # noqa: F401
from faults.script import script

HERE = Path(__file__).parent
ENV = {
    "PYTHONPATH": f"{HERE.parents[1]}:{HERE}",
    "OMP_NUM_THREADS": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}


@pytest.fixture
def launch(jobs):  # noqa: F811
    """Runs `main` on the ranks of a job, and gives what they have posted as their results."""

    def launch(main, *options, launcher=(*jobs.alcoll, "run"), status=0):
        (jobs.folder / "job.py").write_text(script(main))
        command = [*launcher, *map(str, options), sys.executable, "job.py"]
        result = jobs.finish(jobs.popen(command, ENV, text=True), timeout=280)
        assert result.returncode == status, result.stdout + result.stderr
        launch.output = result.stdout + result.stderr
        return [ast.literal_eval(path.read_text()) for path in sorted(jobs.folder.glob("result?"))]

    return launch
