import json
import sys

import numpy as np
import pytest

from alcoll._cli.options import byte_sizes
from alcoll._cli.timing import Loop
from alcoll._cli.workload import Workload, allocator

# On three ranks.
BUS_FACTORS = {
    "allreduce": 4 / 3,
    **dict.fromkeys(["allgather", "gather", "scatter", "reduce_scatter", "alltoall"], 2 / 3),
    **dict.fromkeys(["broadcast", "reduce", "sendrecv", "barrier"], 1),
}


def saved(shell):
    return json.loads((shell.folder / "out.json").read_text())


def test_every_collective_and_algorithm_with_no_other_package(shell):
    result = shell.bare(3, "bench", "all", "--algorithm=all", "--sizes=4K", "--json=out.json")
    assert result.returncode == 0, result.stdout + result.stderr
    report = saved(shell)
    assert (report["ranks"], report["tensors"]) == (3, "buffer")
    assert {row["collective"] for row in report["results"]} == set(BUS_FACTORS)
    assert len({row["algorithm"] for row in report["results"]}) == 8
    for row in report["results"]:
        factor = BUS_FACTORS[row["collective"]]
        assert row["correct"]
        assert row["bytes"] == (0 if row["collective"] == "barrier" else 4096 - 4 * (factor < 1))
        assert row["algbw_gbps"] == pytest.approx(row["bytes"] / row["time_us"] / 1000)
        assert row["busbw_gbps"] == pytest.approx(row["algbw_gbps"] * factor)
        assert f"{row['time_us']:.2f}" in result.stdout


@pytest.mark.parametrize(
    ("options", "tensors"),
    [([], "numpy"), pytest.param(["--tensors", "torch"], "torch", marks=pytest.mark.slow)],
)
def test_starts_its_own_ranks(shell, options, tensors):
    result = shell.alcoll("bench", "-n", 2, "--sizes", "8,1MiB", "--json", "out.json", *options)
    assert result.returncode == 0, result.stdout + result.stderr
    report = saved(shell)
    assert (report["ranks"], report["tensors"]) == (2, tensors)
    assert [(row["collective"], row["bytes"]) for row in report["results"]] == [
        ("allreduce", 8),
        ("allreduce", 1 << 20),
    ]


def test_a_wrong_result_on_one_rank_fails_every_rank(shell):
    fault = """
        real = alcoll.allreduce_
        def faulty(x):
            real(x)
            x[-1] = 0
        alcoll.allreduce_ = faulty
    """
    result = shell.sabotaged(fault, "bench", "--sizes", "256K", "--json", "out.json")
    assert result.stderr.count("status 1") == 2, result.stderr
    assert "WRONG" in result.stdout
    assert [row["correct"] for row in saved(shell)["results"]] == [False]


@pytest.mark.parametrize("size", [2, 3, 1024])
def test_sums_in_place_stay_finite_and_normal(size):
    data = Workload("allreduce", 2048, 0, size, allocator("numpy"))
    seen = []

    def allreduce(x):
        x *= size
        seen.extend([x.min(), x.max()])

    Loop("allreduce(x)", {"allreduce": allreduce}, data, lambda: None).time(1000)
    assert len(seen) > 2000
    assert np.finfo(np.float32).tiny <= min(seen) <= max(seen) < np.inf


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("8", [8]),
        ("8B, 1k,1KB,2Ki,64MiB,1.5 G", [8, 1024, 2048, 64 << 20, 3 << 29]),
        ("1K-32K", [1024, 4096, 16384, 32768]),
    ],
)
def test_sizes_as_people_type_them(text, sizes):
    assert byte_sizes(text) == sizes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sizes", "0"], "such as 8, 1K or 64MiB"),
        (["--sizes", "8,1X"], "not '1X'"),
        (["--sizes=-8"], "not '-8'"),
        (["--sizes", "1M-1K"], "smaller end"),
        (["alreduce"], "choose from allreduce"),
        (["gather", "--algorithm", "ring"], "gather has no algorithm 'ring'"),
        (["--json", "absent/out.json"], "cannot write"),
        (["-n", "0"], "from 1 to"),
    ],
)
def test_bad_values_are_explained(shell, arguments, message):
    result = shell.alcoll("bench", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_missing_framework_is_explained(shell):
    result = shell.bare(1, "bench", "--tensors", "torch")
    assert result.returncode == 2
    assert "torch is not installed" in result.stderr


def test_the_command_line_imports_nothing_costly(shell):
    result = shell.run(sys.executable, "-c", "import sys, alcoll._cli; print(*sys.modules)")
    modules = set(result.stdout.split())
    assert "alcoll._cli.bench" in modules
    assert not modules & {"numpy", "torch", "ctypes", "statistics", "alcoll._cli.suite"}
