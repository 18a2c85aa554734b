"""A data loader, and a mixin that has a thread read ahead for it."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple


class BaseDataLoader:
    """A subclass has `__len__`, and `_iterate`, which gives one epoch's batches."""

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__()")

    def _iterate(self) -> Iterable[Any]:
        raise NotImplementedError(f"{type(self).__name__} must define _iterate()")

    def _process_batch(self, batch: Any) -> Any:
        return batch

    def __iter__(self) -> Iterator[Any]:
        for batch in self._iterate():
            yield self._process_batch(batch)


class _End(NamedTuple):
    """Of an epoch. After an error the thread reads no more."""

    error: BaseException | None = None


class AsyncDataLoaderMixin:
    """Goes before a `BaseDataLoader` among the bases. A queue size of 0 turns it off.

    The thread reads on into the next epoch, and an iteration that is left early is continued by
    the next one.
    """

    _iterate: Callable[[], Iterable[Any]]
    _process_batch: Callable[[Any], Any]

    def __init__(
        self,
        async_loader_queue_size: int = 64,
        debug_data_loader: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.async_loader_queue_size = async_loader_queue_size
        self.debug_data_loader = debug_data_loader
        super().__init__(*args, **kwargs)
        self._reader: _Reader | None = None

    def close_async_loader(self) -> None:
        """End the thread, and drop what it has read. A later iteration starts another."""
        reader, self._reader = self._reader, None
        if reader:
            reader.close()

    def __iter__(self) -> Iterator[Any]:
        batches = self._read_ahead() if self.async_loader_queue_size > 0 else self._iterate()
        for number, batch in enumerate(batches):
            if self.debug_data_loader:
                print(f"{type(self).__name__}: batch {number}")
            yield self._process_batch(batch)

    def _read_ahead(self) -> Iterator[Any]:
        reader = self._reader = self._reader or _Reader(self._iterate, self.async_loader_queue_size)
        while not isinstance(item := reader.batches.get(), _End):
            yield item
        if item.error:
            self.close_async_loader()
            raise item.error


class _Reader:
    def __init__(self, iterate: Callable[[], Iterable[Any]], ahead: int) -> None:
        self.batches: queue.Queue[Any] = queue.Queue(ahead)
        self._is_closed = False
        self._thread = threading.Thread(target=self._read, args=[iterate], daemon=True)
        self._thread.start()

    def _read(self, iterate: Callable[[], Iterable[Any]]) -> None:
        try:
            while not self._is_closed:
                for batch in iterate():
                    self.batches.put(batch)
                    if self._is_closed:
                        return
                self.batches.put(_End())
        except BaseException as error:
            self.batches.put(_End(error))

    def close(self) -> None:
        self._is_closed = True
        while self._thread.is_alive() or not self.batches.empty():
            with contextlib.suppress(queue.Empty):
                self.batches.get(timeout=0.01)
        # For an iteration that is still open.
        self.batches.put(_End())
