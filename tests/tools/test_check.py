import re
import sys
import weakref

import pytest

from alcoll._cli import samples
from alcoll._cli.dlpack import Vector


def rows(output):
    return dict(re.findall(r"^(\S.*?) +\d+  (ok|\d+ FAILED)$", output, re.MULTILINE))


def test_passes_on_three_ranks_with_no_other_package(shell):
    result = shell.bare(3, "check")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "3 ranks" in result.stdout
    assert result.stdout.count("cases passed") == 1
    assert set(rows(result.stdout).values()) == {"ok"}
    named = set(re.findall(r"\w+", " ".join(rows(result.stdout))))
    assert named >= {
        *("allreduce", "broadcast", "reduce", "reduce_scatter", "allgather", "gather", "scatter"),
        *("alltoall", "send", "recv", "sendrecv", "barrier", "objects", "split", "dup"),
        *("recursive_doubling", "ring", "bidirectional_ring", "rabenseifner"),
        *("binomial_tree", "scatter_allgather"),
    }


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 7])
def test_starts_its_own_ranks(shell, ranks):
    result = shell.alcoll("check", "-n", ranks, "--backend", "shm")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(f"{ranks} ranks") == 1


def test_alone_it_says_how_to_check_more(shell):
    result = shell.alcoll("check")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "alcoll check -n 4" in result.stdout


@pytest.mark.slow
def test_under_mpiexec(shell):
    mpiexec = [shell.mpiexec("mpich"), "-launcher", "fork", "-hosts", "127.0.0.1"]
    result = shell.run(*mpiexec, "-n", 2, sys.executable, "-m", "alcoll", "check")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("2 ranks") == 1


def test_one_wrong_bit_on_one_rank_fails_every_rank(shell):
    fault = """
        from alcoll._cli.trial import Trial
        call = Trial._call
        def faulty(trial, method, *arguments, **options):
            result = call(trial, method, *arguments, **options)
            if method.__name__ == "allgather" and str(trial) == "bfloat16[600001], async":
                result.memory[-1] ^= 1
            return result
        Trial._call = faulty
    """
    result = shell.sabotaged(fault, "check")
    assert result.stderr.count("status 1") == 2, result.stderr
    failed = {name: verdict for name, verdict in rows(result.stdout).items() if verdict != "ok"}
    assert failed == {"allgather": "1 FAILED"}
    assert "(bfloat16[600001], async) on rank 1: element 900002 of the result" in result.stdout


def test_an_error_on_one_rank_fails_every_rank(shell):
    fault = """
        from alcoll._cli.trial import Trial
        Trial.allreduce = lambda trial, algorithm: trial.comm.barrier()
    """
    result = shell.sabotaged(fault, "check")
    assert result.stderr.count("status 1") == 2
    assert "MismatchError" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_vector_lives_as_long_as_its_capsule():
    vector = Vector(samples.FLOAT32.code, 4, 3)
    alive, capsule = weakref.ref(vector), vector.__dlpack__()
    del vector
    assert alive()
    del capsule
    assert not alive()


def test_an_unknown_backend_is_named(shell):
    result = shell.alcoll("check", "--backend", "pigeon")
    assert result.returncode == 1
    assert "pigeon" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("dtype", samples.DTYPES, ids=lambda dtype: dtype.name)
def test_the_reference_agrees_with_numpy(dtype):
    import ml_dtypes
    import numpy as np

    kind = np.dtype(ml_dtypes.bfloat16 if dtype.name == "bfloat16" else dtype.name)
    folds = {
        "sum": np.add,
        "prod": np.multiply,
        "min": np.minimum,
        "max": np.maximum,
        "band": np.bitwise_and,
        "bor": np.bitwise_or,
        "bxor": np.bitwise_xor,
    }
    for size in (2, 5):
        for op in set(dtype.ops) - {"avg"}:
            given = [np.frombuffer(samples.given(dtype, op, r, size), kind) for r in range(size)]
            wanted = folds[op].reduce(given, dtype=kind)
            assert samples.reduced(dtype, op, size) == wanted.tobytes(), op
            # A backend that only copied one rank's input must not pass.
            assert all((wanted != one).any() for one in given), op
    if dtype.name != "bfloat16":
        vector = Vector(dtype.code, dtype.itemsize, 3)
        view = np.from_dlpack(vector)
        view[:] = [0, 0, 1]
        assert view.dtype == kind
        assert vector.memory == dtype.encode(0) * 2 + dtype.encode(1)
