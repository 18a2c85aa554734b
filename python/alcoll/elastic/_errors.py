"""Tells the loss of a rank from other errors, in whatever form a framework passes it on."""

import re
import traceback

from alcoll._native import CollectiveTimeout, DeadlockError, Error, PeerError

_FRAMEWORKS = ("tensorflow", "keras", "jax", "jaxlib", "torch")
# Graphs and futures keep only an error's text, in which its name leads the message.
_LOSS = re.compile(r"\b(?:PeerError|CollectiveTimeout): ")
_FAULT = re.compile(r"\b(?:MismatchError|DeadlockError|BackendError): ")
# Some releases of JAX raise ValueError for a failed computation, with XLA's status first.
_XLA_STATUS = re.compile(r"[A-Z_]{4,}: ")


def is_loss(error: Exception) -> bool:
    # All ranks are alive then, and would come to the same place again.
    if isinstance(error, DeadlockError):
        return False
    if isinstance(error, Error):
        return isinstance(error, PeerError | CollectiveTimeout)
    kind, text = type(error), str(error)
    if kind is RuntimeError:
        # A program's own error that quotes ours has that as its context.
        is_wrapper = not isinstance(error.__context__, Error)
    elif kind is ValueError:
        is_wrapper = bool(_XLA_STATUS.match(text))
    else:
        is_wrapper = kind.__module__.partition(".")[0] in _FRAMEWORKS
    return is_wrapper and bool(_LOSS.search(text))


def is_fault(error: BaseException) -> bool:
    """Whether it is one of alcoll's other errors, which no regroup cures."""
    if isinstance(error, Error):
        return not is_loss(error)
    return bool(_FAULT.search(str(error))) and not _LOSS.search(str(error))


def release(error: BaseException | None) -> None:
    """Frees the failed step's tensors and communicators, which its frames hold in cycles."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
