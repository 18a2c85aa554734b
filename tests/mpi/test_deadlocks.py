"""Deadlocks are named over MPI, and the job then ends by itself."""

import pytest
from mpi.mpiexec import both_families

pytestmark = pytest.mark.slow


@both_families
def test_a_large_send_and_then_the_wait_at_shutdown(mpiexec, mpi):
    code = """
        import alcoll
        first, second = alcoll.world().dup(), alcoll.world().dup()
        with raises(alcoll.DeadlockError, "rank 0: send(", "rank 1: barrier()"):
            first.barrier() if rank else first.send(bytes(65 << 20), 1)
        assert alcoll.allreduce(1) == 2
        alcoll.shutdown()

        alcoll.init()
        other = alcoll.world().dup()
        with raises(alcoll.DeadlockError, "rank 0: barrier()", "rank 1: recv("):
            if rank == 0:
                handle = other.barrier(async_op=True)
                alcoll.shutdown()
                handle.wait()
            else:
                other.recv(bytearray(1), 0)
    """
    mpiexec.check(mpi, code)
