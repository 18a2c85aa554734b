from launch.processes import jobs  # noqa: F401
from mpi.mpiexec import mpiexec  # noqa: F401
