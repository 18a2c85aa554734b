"""Elastic training under MPI, on several hosts, and on CUDA, whose streams a loss blocks."""

import threading

import pytest
from cluster.conftest import cluster  # noqa: F401
from cluster.spread import by_hand
from elastic.forks import die, meet
from faults.job import KILLED
from faults.rank import raises
from gpu.marks import job_environment
from gpu.rank import join
from harness import needs
from launch.steps import post, wait_for
from mpi.mpiexec import mpiexec  # noqa: F401

import alcoll

pytestmark = pytest.mark.slow


def test_under_mpi_it_runs_while_nothing_is_lost(mpiexec):  # noqa: F811
    code = """
        import alcoll
        state = alcoll.elastic.State(seen=[rank], sampler=alcoll.elastic.Sampler(range(6)))

        @alcoll.elastic.run
        def train(state):
            for index in state.sampler:
                state.seen += alcoll.allgather(index)
                state.commit()
            return sorted(state.seen)

        assert train(state) == [0, *range(6)]
    """
    mpiexec.check("openmpi", code)


@needs("torch")
def test_a_new_default_group_after_the_host_of_the_store_is_lost(cluster):  # noqa: F811
    def main(rank):
        import torch
        import torch.distributed as dist

        dist.init_process_group("alcoll")
        meet("started")
        rank or die()
        with raises(alcoll.PeerError):
            dist.all_reduce(torch.ones(1))
        alcoll.regroup()
        dist.destroy_process_group()
        dist.init_process_group("alcoll")
        store = dist.distributed_c10d._get_default_store()
        assert 50000 <= store.underlying_store.underlying_store.port <= 50009
        store.add("sum", rank)
        dist.all_reduce(total := torch.tensor([rank]))
        assert total.item() == store.add("sum", 0) == 3
        dist.barrier()

    cluster.run(by_hand, "012", main, {"ALCOLL_PORTS": "50000-50009"}, statuses={0: KILLED})


@pytest.mark.parametrize(
    ("backend", "waits"),
    [("double-nccl", False), ("double-nccl", True), ("double-host-transfer", False)],
)
@pytest.mark.parametrize("api", ["alcoll", "horovod"])
def test_on_cuda_no_commit_holds_what_a_failed_call_has_left(ranks, backend, waits, api):
    def main(rank):
        import torch
        from elastic.torch_cases import DATA, close, network, values

        import alcoll.torch
        import horovod.torch as hvd

        gpu = join(backend)
        distribute, elastic = alcoll.torch.DistributedOptimizer, alcoll.elastic
        new_state = elastic.State
        if api == "horovod":
            hvd.init()
            distribute, elastic = hvd.DistributedOptimizer, hvd.elastic
            new_state = elastic.TorchState
        model, twin = network(rank).cuda(), network(0)
        optimizer, plain = (torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (model, twin))
        distribute(optimizer)
        x = DATA[:12][0]
        on_gpu, starts = x.cuda(), []

        @elastic.run
        def train(state):
            starts.append(state.step)
            while state.step < 4:
                optimizer.zero_grad()
                model(on_gpu[alcoll.rank() :: alcoll.size()]).square().mean().backward()
                optimizer.step()
                is_doomed = state.step == 2 and len(starts) == 1 and "nccl" in backend
                # All hosts get as far as the commit, and this call never ends on the devices.
                gpu.stall(20 * (is_doomed and rank == 0))
                alcoll.allreduce_(model[0].weight, "avg")
                state.step += 1
                post(f"queued{rank}.{state.step}")
                if rank == 0 and state.step == 3:
                    wait_for("queued1.3", "queued2.3")
                    threading.Timer(0.3, die).start() if is_doomed else die()
                if waits and rank:
                    model[0].weight.sum().item()
                    assert not is_doomed, "the function has read garbage"
                state.commit()

        train(new_state(model=model, optimizer=optimizer, step=0))
        for _ in range(4):
            plain.zero_grad()
            twin(x).square().mean().backward()
            plain.step()
        assert starts == [0, 2], starts
        close(values(model), values(twin))

    ranks.run(3, main, job_environment(backend), statuses={0: KILLED}, timeout=200)
