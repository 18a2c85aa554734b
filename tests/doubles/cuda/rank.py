"""A rank of the NCCL double, for tests that play several ranks from one thread."""

import time

import numpy as np

from doubles.cuda import array, calls, control

# Far longer than the double takes to do anything that it can.
STUCK_SECONDS = 0.1


class Rank:
    """Each call takes NumPy values, and gives the tensor that will hold its result."""

    def __init__(self, comm, device):
        self.comm, self.device, self.stream = comm, device, control.Stream(device)
        # An allocator would overwrite a tensor that is let go.
        self.kept = []

    def tensor(self, values):
        with self.stream:
            self.kept.append(array.asarray(values, device=self.device))
        return self.kept[-1]

    def ready(self):
        """The communicator, once it may be called."""
        return calls.settle(self.comm)

    def allreduce(self, values, op="sum"):
        x = self.tensor(values)
        calls.allreduce(self.ready(), self.stream, x.ptr, x.ptr, x.size, x.dtype.name, op)
        return x

    def reduce_scatter(self, values, count):
        x, y = self.tensor(values), self.tensor(values[:count])
        calls.reduce_scatter(self.ready(), self.stream, x.ptr, y.ptr, count, x.dtype.name)
        return y

    def send(self, values, peer):
        x = self.tensor(values)
        calls.send(self.ready(), self.stream, x.ptr, peer, x.size, x.dtype.name)

    def receive(self, like, peer):
        x = self.tensor(np.zeros_like(like))
        calls.receive(self.ready(), self.stream, x.ptr, peer, x.size, x.dtype.name)
        return x

    def abort(self):
        control.nccl.ncclCommAbort(self.ready())

    def read(self, tensor):
        self.ready()
        with self.stream:
            return tensor.get()

    def got_garbage(self, tensor):
        return set(self.read(tensor).tobytes()) == {control.GARBAGE}

    def is_stuck(self):
        self.ready()
        time.sleep(STUCK_SECONDS)
        return not self.stream.is_idle()


def connected(size):
    """A new communicator's ranks, connected for collectives and for messages from rank 0 to 1."""
    ranks = [Rank(comm, device) for device, comm in enumerate(calls.join_all(size))]
    ones = np.ones(1, np.float32)
    for rank in ranks:
        rank.allreduce(ones)
    ranks[0].send(ones, 1)
    ranks[1].receive(ones, 0)
    for rank in ranks:
        rank.ready()
        rank.stream.synchronize()
    return ranks
