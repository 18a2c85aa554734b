"""The README's example runs as it stands."""

import re
import subprocess
import sys
from pathlib import Path


def test_the_example_gives_every_rank_the_same():
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    [code] = re.findall(r"```python\n(.*?)```", readme, re.S)
    command = [sys.executable, "-m", "alcoll", "run", "-n", "4", sys.executable, "-c", code]
    output = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    ranks, results = zip(*(line.split(" ", 1) for line in output.splitlines()), strict=True)
    assert sorted(ranks) == ["0", "1", "2", "3"]
    assert len(set(results)) == 1
    assert results[0].endswith("{'loss': 2.0, 'seen': 128} (16,)")
