"""Smoke runs of benchmarks/compare.py. Nothing here depends on how fast anything is."""

import json
import math
import os
import signal
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).resolve().parents[2] / "benchmarks"
COMPARE = (sys.executable, BENCHMARKS / "compare.py")


def compare(shell, *arguments):
    result = shell.run(*COMPARE, "--rounds=1", "--sizes=1K", "--json=out.json", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout, json.loads((shell.folder / "out.json").read_text())


def test_alcoll_against_itself(shell):
    output, report = compare(shell, "algorithms", "trace", "overlap", "--peers=none")
    assert [list(case["rows"][0]["median_us"]) for case in report["cases"]] == [
        ["auto", "recursive_doubling", "ring", "bidirectional_ring", "rabenseifner", "rank_order"],
        ["auto", "binomial_tree", "scatter_allgather"],
        ["on", "off"],
    ]
    assert report["overlap"]["trials"] == 1
    assert "### Targets" in output


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["openmpi", "mpich", "impi", "gloo"])
def test_every_collective_against_a_peer(shell, peer):
    if peer != "gloo":
        shell.mpiexec(peer)
    names = "allreduce,broadcast,reduce,allgather,gather,scatter,reduce_scatter,alltoall"
    _, report = compare(shell, names, "sendrecv", "barrier", "--peers", peer)
    assert [case["rows"][0]["fastest_rival"] for case in report["cases"]] == [peer] * 10


@pytest.mark.slow
def test_torch_tensors_and_crowded_cores(shell):
    shell.mpiexec("openmpi")
    _, report = compare(shell, "torch", "fused", "crowded", "--peers=openmpi", "--cores=1")
    assert [list(case["rows"][0]["median_us"]) for case in report["cases"]] == [
        ["alcoll", "openmpi"],
        ["alcoll", "openmpi .numpy()"],
        *[["fused", "flat"]] * 2,
        *[["alcoll", "openmpi"]] * 2,
    ]


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="the C loop needs a core a rank")
def test_new_results_and_the_bare_loop(shell):
    shell.mpiexec("mpich")
    _, report = compare(shell, "fresh", "bare", "--peers=mpich", "--sizes=1000004")
    routes = ["C cached", "C streamed", "C direct"]
    assert [case["rivals"] for case in report["cases"]] == [["mpich"], ["C"], *[routes] * 6, ["C"]]
    assert all(case["rows"][0]["fastest_rival"] for case in report["cases"])


@pytest.mark.slow
def test_with_direct_reads_denied(shell):
    shell.mpiexec("openmpi")
    _, report = compare(shell, "denied", "--peers=openmpi", "--sizes=1000004")
    assert [case["rows"][0]["fastest_rival"] for case in report["cases"]] == ["openmpi"] * 6


def test_a_large_call_takes_no_memory_but_its_result(shell):
    result = shell.run(sys.executable, BENCHMARKS / "scale.py", "--sizes=128Mi", "--rounds=2")
    assert result.returncode == 0, result.stderr
    rises = [int(line.split("|")[-2]) for line in result.stdout.splitlines() if "`allr" in line]
    assert len(rises) == 2 and rises[0] < 16 and 128 <= rises[1] < 128 + 16


@pytest.mark.slow
def test_backend_mpi_has_only_mpi4py_as_a_rival(shell):
    shell.mpiexec("mpich")
    output, report = compare(shell, "mpi", "--peers=mpich")
    rows = [case["rows"][0] for case in report["cases"]]
    assert [list(row["median_us"]) for row in rows] == [
        ["alcoll", "mpi4py", "alcoll, checks on", "alcoll, rabenseifner"],
        ["alcoll", "mpi4py", "alcoll, checks on"],
    ]
    assert [row["fastest_rival"] for row in rows] == ["mpi4py"] * 2
    assert output.count("**mpi4py / alcoll**") == 2


@pytest.mark.orphans
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_an_interrupted_run_leaves_no_process(shell, number):
    shell.mpiexec("mpich")
    options = ["barrier", "allreduce", "--peers=mpich", "--rounds=3"]
    driver = shell.start(*COMPARE, *options, TMPDIR=str(shell.folder))
    assert any(line.startswith("### barrier") for line in driver.stdout)
    assert len(shell.alive()) > 4
    driver.send_signal(number)
    assert shell.finish(driver).returncode == (130 if number == signal.SIGINT else -number)
    # The fixture looks for survivors.


def test_ratios_pair_the_turns_of_a_round(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import cases
    import report

    (case,) = cases.build("allreduce", ["mpich", "impi", "gloo"], 2, [8, 16], 2)
    times = {
        8: {"alcoll": [1, 10, 10], "mpich": [16, 160, 1], "impi": [20, 200, 200], "gloo": []},
        16: {"alcoll": [2, 2, 2], "mpich": [4, 4, 4], "impi": [1], "gloo": [9]},
    }
    summary = report.summarise(case, times)
    assert [(row["fastest_rival"], row["ratio"]) for row in summary["rows"]] == [
        ("mpich", 16),
        ("impi", 0.5),
    ]
    assert summary["geometric_mean"] == pytest.approx(math.sqrt(8))
    assert [target["met"] for target in summary["targets"]] == [True, False]
    assert "timed out" in report.case_table(summary)


def test_resnet_50_has_its_published_size(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import resnet

    assert (len(resnet.shapes()), resnet.NBYTES) == (161, 4 * 25_557_032)
