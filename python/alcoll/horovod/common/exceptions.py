"""Horovod's exceptions."""


class HorovodInternalError(RuntimeError):
    """A collective has failed. Its `__cause__`, an `alcoll.Error`, tells in which way."""


class HostsUpdatedInterrupt(RuntimeError):
    """Ranks are to join or leave an elastic job."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """For programs that catch it. alcoll is tied to no release of a framework."""
