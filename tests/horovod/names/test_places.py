"""A rank's place among several hosts, and beside mpi4py."""

import pytest
from harness import equal, on_ranks
from mpi.mpiexec import both_families, mpiexec  # noqa: F401

import alcoll
from alcoll.horovod.common import basics


@on_ranks(4, backends=["hosts-3+1"], scope="function")
def test_hosts_of_three_ranks_and_one(comm):
    """Rank 1 is alone on its host."""

    def place():
        return basics.local_rank(), basics.local_size(), basics.cross_rank(), basics.cross_size()

    basics.init()
    equal(place(), [(0, 3, 0, 2), (0, 1, 1, 2), (1, 3, 0, 1), (2, 3, 0, 1)][comm.rank()], "all")
    equal((basics.is_homogeneous(), basics.mpi_enabled()), (False, True), "the job")
    basics.shutdown()
    basics.init([1, 2] if alcoll.rank() in (1, 2) else [0, 3])
    equal(place(), [(0, 2, 0, 1), (0, 1, 0, 2), (0, 1, 1, 2), (1, 2, 0, 1)][comm.rank()], "pairs")
    equal(basics.is_homogeneous(), True, "pairs")


@pytest.mark.slow
def test_communicators_of_mpi4py(mpiexec):  # noqa: F811
    code = """
        import numpy as np
        from mpi4py import MPI
        from alcoll.horovod import _job
        from alcoll.horovod._requests import NUMPY, Request
        from alcoll.horovod.common import basics
        from alcoll.horovod.common.process_sets import ProcessSet, global_process_set

        def members(process_set):
            request = Request("allgather", [np.array([rank])], NUMPY)
            return _job.member(process_set.process_set_id).negotiator.call(request)[0].tolist()

        half, expected = MPI.COMM_WORLD.Split(rank % 2), [[0, 2], [1]][rank % 2]
        part = ProcessSet(half)
        basics.init(MPI.COMM_WORLD, [part])
        assert members(part) == part.ranks == expected
        assert part.process_set_id == 1 + rank % 2
        assert basics.mpi_enabled() and basics.mpi_threads_supported() and basics.mpi_built()
        basics.shutdown()
        basics.init(half)
        assert members(global_process_set) == expected and basics.rank() == rank // 2
    """
    mpiexec.check("openmpi", code, 3)


@pytest.mark.slow
@both_families
def test_mpi4py_finds_mpi_started(mpiexec, mpi):  # noqa: F811
    code = """
        from alcoll.horovod.common import basics

        basics.init()
        assert basics.mpi_enabled() and basics.mpi_threads_supported()
        import mpi4py

        mpi4py.rc.initialize = False
        from mpi4py import MPI

        assert MPI.COMM_WORLD.allreduce(1) == basics.size() == 2
    """
    mpiexec.check(mpi, code, ALCOLL_BACKEND="shm")
