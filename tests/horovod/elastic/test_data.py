"""`horovod.data`."""

import itertools
import threading

import pytest

from horovod.data import AsyncDataLoaderMixin, BaseDataLoader


class Loader(BaseDataLoader):
    def __init__(self, batches):
        self.batches, self.threads = batches, set()

    def _iterate(self):
        self.threads.add(threading.current_thread())
        for batch in self.batches:
            yield 1 / batch if batch == 0 else batch

    def _process_batch(self, batch):
        return batch, threading.current_thread() is threading.main_thread()


class AsyncLoader(AsyncDataLoaderMixin, Loader):
    pass


@pytest.mark.parametrize("ahead", [0, 1, 64])
def test_each_iteration_is_one_epoch(ahead):
    batches = [1, None, ValueError("a batch like any other")]
    loader = AsyncLoader(ahead, batches=batches)
    expected = [(batch, True) for batch in batches]
    assert [[*iter(loader)] for _ in range(3)] == [expected] * 3
    assert [*iter(Loader(batches))] == expected
    loader.close_async_loader()
    [thread] = loader.threads
    assert thread.is_alive() == (ahead == 0)
    assert [*iter(loader)] == expected
    loader.close_async_loader()


def test_an_error_comes_out_of_every_epoch():
    loader = AsyncLoader(batches=[1, 0])
    for _ in range(2):
        batches = iter(loader)
        assert next(batches) == (1, True)
        with pytest.raises(ZeroDivisionError):
            next(batches)


def test_closing_ends_an_endless_epoch():
    loader = AsyncLoader(async_loader_queue_size=2, batches=itertools.count(1))
    batches = iter(loader)
    assert next(batches) == (1, True)
    loader.close_async_loader()
    assert list(batches) == [] and not loader.threads.pop().is_alive()
