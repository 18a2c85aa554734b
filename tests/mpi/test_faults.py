"""A rank that raises, leaves, is late or is interrupted does not leave the job hanging."""

import pytest
from mpi.mpiexec import both_families, every_mpi

pytestmark = pytest.mark.slow

PEERS = {
    "sleeps": "time.sleep(600)",
    "blocks in mpi4py": "MPI.COMM_WORLD.Barrier()",
    "blocks in alcoll": "alcoll.barrier()",
}


@pytest.mark.parametrize(
    ("mpi", "starter", "peer"),
    [
        ("openmpi", "alcoll", "sleeps"),
        ("mpich", "alcoll", "sleeps"),
        ("impi", "alcoll", "sleeps"),
        ("openmpi", "mpi4py", "blocks in mpi4py"),
        ("mpich", "alcoll", "blocks in alcoll"),
    ],
)
def test_an_uncaught_exception_ends_the_job(mpiexec, mpi, starter, peer):
    code = f"""
        import alcoll
        {"from mpi4py import MPI" if starter == "mpi4py" else ""}
        alcoll.barrier()
        expect_no_finalize()
        post(f"ready{{rank}}")
        if rank == 1:
            wait_for("ready0")
            raise ZeroDivisionError("rank one's own fault")
        {PEERS[peer]}
    """
    result = mpiexec.run(mpi, code)
    assert result.returncode != 0, result.stdout
    assert "ZeroDivisionError: rank one's own fault" in result.stdout
    assert not list(mpiexec.folder.glob("finished*"))


@every_mpi
def test_a_rank_that_exits_while_needed_is_named(mpiexec, mpi):
    code = """
        import alcoll
        spare = alcoll.world().dup()
        expect_no_finalize()
        if rank != 1:
            with raises(alcoll.PeerError, "rank 1 left"):
                alcoll.allreduce(1.0)
            with raises(alcoll.PeerError, "rank 1 left"):
                spare.recv(bytearray(1), 1)
    """
    mpiexec.check(mpi, code, 3)


@every_mpi
def test_a_timeout_names_the_late_rank(mpiexec, mpi):
    code = """
        from mpi4py import MPI
        import alcoll
        MPI.COMM_WORLD.Barrier()  # so that start-up does not count against the timeout
        alcoll.init(timeout=3)
        alcoll.barrier()
        expect_no_finalize()
        if rank == 1:
            wait_for("gave_up0", "gave_up2")
        else:
            with raises(alcoll.CollectiveTimeout, "for rank 1 in allreduce"):
                alcoll.allreduce(1.0)
            post(f"gave_up{rank}")
    """
    mpiexec.check(mpi, code, 3)


def test_a_timeout_at_start_up(mpiexec):
    code = """
        import alcoll
        if rank == 0:
            with raises(alcoll.CollectiveTimeout, "rank 1", "start-up"):
                alcoll.init(timeout=0.5)
                alcoll.barrier()
            post("gave_up")
            raise SystemExit(3)
        time.sleep(600)
    """
    result = mpiexec.run("openmpi", code)
    assert (mpiexec.folder / "gave_up").exists(), result.stdout
    assert result.returncode != 0


@both_families
def test_sigint_interrupts_a_blocked_call(mpiexec, mpi):
    code = """
        import signal, threading
        import alcoll
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a launcher may ignore it
        alcoll.barrier()
        expect_no_finalize()
        if rank == 0:
            with raises(KeyboardInterrupt):
                threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
                alcoll.allreduce(1.0)
            post("interrupted")
        else:
            wait_for("interrupted")
    """
    mpiexec.check(mpi, code)
