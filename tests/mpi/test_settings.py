"""The backend without its check, and over a long life."""

import pytest
from mpi.mpiexec import both_families, every_mpi

pytestmark = pytest.mark.slow


@every_mpi
def test_results_without_the_check(mpiexec, mpi):
    code = """
        import alcoll, numpy as np
        # The last is more than the backend moves at a time.
        for count in (2, 5000, 1_200_002):
            base = np.arange(count, dtype=np.float32) % 1000
            x, half = base + rank, count // 2
            ours = slice(rank * half, (rank + 1) * half)
            for algorithm in ("auto", "rabenseifner"):
                assert np.array_equal(alcoll.allreduce(x, algorithm=algorithm), 2 * base + 1)
            assert np.array_equal(alcoll.allreduce(x, "max", async_op=True).wait(), base + 1)
            assert np.array_equal(alcoll.broadcast(x, 1), base + 1)
            assert np.array_equal(alcoll.allgather(x).ravel(), np.r_[base, base + 1])
            assert np.array_equal(alcoll.reduce_scatter(x), (2 * base + 1)[ours])
            assert np.array_equal(alcoll.alltoall(x), np.r_[base[ours], base[ours] + 1])
        assert alcoll.allgather_object(rank) == [0, 1]
        # The exchange of sizes carries the check.
        with raises(alcoll.MismatchError, "float32", "int32"):
            alcoll.allgather(np.ones(2, ["float32", "int32"][rank]))
    """
    mpiexec.check(mpi, code, ALCOLL_CHECK="off")


def test_small_broadcasts_without_the_check(mpiexec):
    code = """
        import time, alcoll, numpy as np
        for turn in range(100):
            time.sleep(0.001 * (turn % 7 == rank))
            count, root = [1, 5, 992][turn % 3], turn % 5
            x = np.full(count, 10 * turn + rank, np.int32)
            assert alcoll.broadcast(x, root).tolist() == [10 * turn + root] * count
        for count in (1, 3):
            with alcoll.world().dup() as comm:
                x = np.full(count if rank == 3 else 2, rank)
                if rank == 3:
                    with raises(alcoll.MismatchError, "16 bytes on its root"):
                        comm.broadcast_(x)
                    assert x.tolist() == [3] * count
                else:
                    assert comm.broadcast_(x).tolist() == [0, 0]
                alcoll.barrier()
    """
    mpiexec.check("openmpi", code, 5, ALCOLL_CHECK="off")


def test_ranks_that_differ_in_the_check_are_refused(mpiexec):
    code = """
        os.environ["ALCOLL_CHECK"] = ["on", "off"][rank]
        import alcoll
        with raises(alcoll.BackendError, "ALCOLL_CHECK"):
            alcoll.allreduce(1.0)
    """
    mpiexec.check("openmpi", code)


@both_families
def test_closed_communicators_are_given_back(mpiexec, mpi):
    code = """
        from mpi4py import MPI
        import alcoll

        def next_handle():
            comm = MPI.COMM_WORLD.Dup()
            handle = comm.py2f()
            comm.Free()
            return handle & 0xFFFFF

        for cycle in range(300):
            with alcoll.world().dup() as comm:
                assert comm.allreduce(cycle + rank) == 2 * cycle + 1
        # Both libraries reuse the numbers of freed communicators, so a leak shows as a high one.
        assert next_handle() < 50
    """
    mpiexec.check(mpi, code)
