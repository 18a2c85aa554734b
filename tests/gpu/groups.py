"""torch's default group in the ranks of a pool."""

import contextlib
import os
import tempfile

from training.c10d.models import dist, torch


@contextlib.contextmanager
def default_group(comm, **options):
    """Gives the rank."""
    with tempfile.TemporaryDirectory() as folder:
        store = dist.FileStore(os.path.join(comm.broadcast_object(folder), "store"))
        rank, size = comm.rank(), comm.size()
        dist.init_process_group("alcoll", store=store, rank=rank, world_size=size, **options)
        try:
            yield rank
            dist.barrier()
        finally:
            torch.cuda.synchronize()
            dist.destroy_process_group()
        del store
        comm.barrier()
