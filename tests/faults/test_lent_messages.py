"""On `shm` the receiver of a long message reads it from the sender's memory."""

import contextlib
import mmap
import time

import numpy as np
import pytest

import alcoll

pytestmark = [pytest.mark.timeout(60), pytest.mark.shm_only("no other backend lends")]


def test_a_receiver_that_fails_while_it_reads_takes_nothing_that_was_let_go_of(ranks):
    def main(rank):
        for turn in range(200):
            comm, x = alcoll.world().dup(), np.ones(4 << 20, np.uint8)
            if rank == 2:
                comm.close()
            alcoll.barrier()
            if rank == 0:
                with contextlib.suppress(alcoll.PeerError):
                    comm.send(x, 1)
                x[-4096:] = 7
            elif rank == 1:
                # Fresh pages make the read slow enough for the failure to come in the middle.
                out = np.frombuffer(mmap.mmap(-1, len(x)), np.uint8)
                time.sleep(0.004)
                handle = comm.recv(out, 0, async_op=True)
                time.sleep(0.0002 + 0.00005 * (turn % 10))
                with contextlib.suppress(alcoll.PeerError):
                    comm.barrier()
                with contextlib.suppress(alcoll.Error):
                    assert (handle.wait() == 1).all(), f"turn {turn} gave {np.unique(out)}"
            alcoll.barrier()
            comm.close()

    ranks.run(3, main)
