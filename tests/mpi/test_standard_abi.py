"""`libmpi_abi`, with the ABI of MPI 5, as MPICH and Intel MPI ship it."""

import pytest
from harness.installed import need_plugins
from harness.toolchains import ENVS, need

pytestmark = pytest.mark.slow


def library(mpi):
    need(mpi)
    need_plugins("mpi-abi")
    return ENVS / mpi / "lib/libmpi_abi.so.1"


@pytest.mark.parametrize("mpi", ["mpich", "impi"])
def test_every_call_runs_on_one_that_is_loaded(mpiexec, mpi):
    code = f"""
        import ctypes, sys
        from alcoll import _cli
        ctypes.CDLL({str(library(mpi))!r})
        status = _cli.main(["check"])
        assert status == 0 and not mapped(r"/libmpi\\.so")
    """
    output = mpiexec.check(mpi, code, ALCOLL_LOG="info")
    assert "cases passed" in output and output.count("plugin mpi-abi runs on") == 2, output


def test_it_is_taken_from_a_prefix_that_has_no_other(mpiexec, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libmpi_abi.so.1").write_bytes(library("mpich").read_bytes())
    (tmp_path / "lib/mpich").symlink_to(ENVS / "mpich/lib/mpich")
    code = "import alcoll; assert alcoll.allreduce(rank + 1) == 3"
    output = mpiexec.check("mpich", code, ALCOLL_LOG="info", ALCOLL_MPI_HOME=str(tmp_path))
    assert output.count(f'plugin mpi-abi runs on ["{tmp_path}/lib/') == 2, output


def test_a_communicator_of_its_user_can_be_the_world(mpiexec):
    # PyPI's mpi4py is not built for this ABI, so the calls that it would make are made here.
    code = f"""
        import ctypes, sys, types, alcoll
        mpi = ctypes.CDLL({str(library("mpich"))!r})
        world, half = ctypes.c_void_p(0x101), ctypes.c_void_p()
        assert mpi.MPI_Init(None, None) == 0
        assert mpi.MPI_Comm_split(world, rank % 2, rank, ctypes.byref(half)) == 0

        class Half:
            py2f = lambda _: mpi.MPI_Comm_toint(half)
            Get_rank = lambda _: rank // 2
            Get_size = lambda _: 2 - rank % 2
            Is_inter = lambda _: False

        sys.modules["mpi4py.MPI"] = types.SimpleNamespace(Comm=Half)
        alcoll.init(comm=Half())
        assert alcoll.allreduce(rank + 1) == [4, 2, 4][rank]
        assert mpi.MPI_Finalize() == 0
    """
    mpiexec.check("mpich", code, 3)


def test_another_makers_launcher_is_refused(mpiexec):
    code = f"""
        import ctypes, alcoll
        ctypes.CDLL({str(library("mpich"))!r})
        with raises(alcoll.BackendError, "launcher belongs to Open MPI", "libmpi_abi"):
            alcoll.allreduce(1)
    """
    mpiexec.check("openmpi", code)
