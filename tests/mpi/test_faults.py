"""A rank that raises, leaves, is late or is interrupted does not leave the job hanging."""

import subprocess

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


@pytest.mark.parametrize(
    ("mpi", "starter", "ending"),
    [
        ("openmpi", "alcoll", "raise SystemExit(3)"),
        ("mpich", "alcoll", "sys.exit(3)"),
        ("impi", "alcoll", "exit(3)"),
        ("openmpi", "mpi4py", "sys.exit(3)"),
    ],
)
def test_a_failing_exit_ends_the_job(mpiexec, mpi, starter, ending):
    code = f"""
        import sys
        import alcoll
        {"from mpi4py import MPI" if starter == "mpi4py" else ""}
        alcoll.barrier()
        expect_no_finalize()
        post(f"ready{{rank}}")
        if rank == 1:
            wait_for("ready0")
            {ending}
        time.sleep(600)
    """
    result = mpiexec.run(mpi, code)
    assert result.returncode != 0, result.stdout
    assert mpi != "openmpi" or result.returncode == 3, result.stdout


def test_an_exit_that_was_caught_ends_nothing(mpiexec):
    code = """
        import sys
        from mpi4py import MPI
        import alcoll
        alcoll.barrier()
        with raises(SystemExit):
            sys.exit(3)
        time.sleep(1.5 * rank)
    """
    mpiexec.check("mpich", code)


@pytest.mark.parametrize("when", ["before it leaves", "after it has left"])
def test_a_message_that_nobody_receives_fails_the_job(mpiexec, when):
    code = f"""
        import alcoll
        alcoll.barrier()
        if rank == 1:
            {'wait_for("left")' if "after" in when else ""}
            alcoll.send(b"lost", 0, tag=5)
        {"" if "after" in when else "alcoll.barrier()"}
        alcoll.shutdown()
        post("left")
    """
    result = mpiexec.run("mpich", code)
    assert result.returncode != 0, result.stdout
    assert result.stdout.count("without receiving a message from rank 1 with tag 5") == 1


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


@both_families
def test_an_error_says_that_mpi_may_go_on_writing(mpiexec, mpi):
    code = """
        import alcoll
        alcoll.barrier()
        expect_no_finalize()
        x = bytearray(16 << 20)
        if rank == 0:
            alcoll.init(timeout=0.5)
            with raises(alcoll.CollectiveTimeout, "may go on changing"):
                alcoll.sendrecv(bytes(x), 1, x, 1)
            post("gave_up")
        else:
            wait_for("gave_up")
    """
    mpiexec.check(mpi, code)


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
def test_a_start_up_that_one_rank_has_given_up_is_reported_to_a_late_one(mpiexec, mpi):
    code = """
        from mpi4py import MPI
        import alcoll
        if rank == 0:
            with raises(alcoll.CollectiveTimeout, "rank 1", "start-up"):
                alcoll.init(timeout=0.3)
            post("gave_up")
            wait_for("heard")
        else:
            wait_for("gave_up")
            with raises(alcoll.PeerError, "rank 0 gave up"):
                alcoll.init()
            post("heard")
        MPI.Finalize()
    """
    mpiexec.check(mpi, code)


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


def test_a_split_that_one_rank_gives_up_too_late_is_reported_to_the_others(mpiexec):
    # MPI's profiling interface holds rank 0 back once the communicator exists.
    source = """
        #include <stdlib.h>
        #include <unistd.h>
        int PMPI_Comm_create_group(int, int, int, int *);
        int MPI_Comm_create_group(int parent, int group, int tag, int *made) {
            int status = PMPI_Comm_create_group(parent, group, tag, made);
            while (!atoi(getenv("PMI_RANK")) && access("gave_up", F_OK)) usleep(1000);
            return status;
        }
    """
    shim = mpiexec.folder / "shim.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim]
    subprocess.run(command, input=source, text=True, check=True)
    code = """
        import signal, threading
        import alcoll
        signal.signal(signal.SIGINT, signal.default_int_handler)
        alcoll.barrier()
        if rank == 0:
            def interrupt():
                wait_for("has_it")
                os.kill(os.getpid(), signal.SIGINT)
            threading.Thread(target=interrupt).start()
            with raises(KeyboardInterrupt):
                alcoll.world().dup()
            post("gave_up")
        else:
            comm = alcoll.world().dup()
            post("has_it")
            with raises(alcoll.PeerError, "rank 0 gave up"):
                comm.recv(bytearray(1), 0)
    """
    mpiexec.check("mpich", code, LD_PRELOAD=str(shim))


def test_ucx_leaves_the_hangup_to_the_program(mpiexec):
    code = """
        import alcoll, signal
        heard = []
        signal.signal(signal.SIGHUP, lambda *_: heard.append(True))
        alcoll.barrier()
        assert "libucs" in open("/proc/self/maps").read()
        signal.raise_signal(signal.SIGHUP)
        assert heard
    """
    mpiexec.check("mpich", code)
