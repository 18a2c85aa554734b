"""`State`: the things that training resumes from."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn

from alcoll.elastic._commits import Commits


class State:
    """Holds models, optimizers, arrays and plain values as attributes, and a copy of them."""

    # All that is in `__dict__` is saved.
    __slots__ = ("__dict__", "__weakref__", "_commits", "_reset_callbacks")

    def __init__(self, /, **things: Any) -> None:
        self._reset_callbacks: list[Callable[[], object]] = []
        for name, thing in things.items():
            if name in State.__slots__:
                raise _reserved(name)
            setattr(self, name, thing)
        self._commits = Commits(vars(self))

    def commit(self) -> None:
        """Make the present values the ones to go on from after a loss. Collective.

        Under `run`, this is also where ranks join and retire. The function is then called anew.
        """
        self._commits.commit()

    def restore(self) -> None:
        """Go back to this rank's last commit, and clear the gradients."""
        self._commits.restore()

    def sync(self) -> None:
        """Give all ranks the present values of one, and commit those. Collective.

        That is rank 0, unless a loss has left a later commit on another rank.
        """
        self._commits.save()
        self._commits.spread()

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Have `run` call these on all ranks of each new world, once the state is restored."""
        callbacks = list(callbacks)
        if not all(map(callable, callbacks)):
            raise TypeError("callbacks must be a list of functions that take no arguments")
        self._reset_callbacks += callbacks

    def __setattr__(self, name: str, value: Any) -> None:
        if callable(vars(State).get(name)):
            raise _reserved(name)
        super().__setattr__(name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __reduce__(self) -> NoReturn:
        raise TypeError("a State cannot be pickled or copied. Use vars(state) for its attributes.")

    def __repr__(self) -> str:
        return f"<alcoll.elastic.State of {', '.join(vars(self)) or 'nothing'}>"


def _reserved(name: str) -> Exception:
    return ValueError(f"State uses the name {name!r} itself. Give the attribute another.")
