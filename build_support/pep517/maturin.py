"""alcoll's backend, under the only name that `maturin build` accepts without a warning."""

from alcoll_backend import *  # noqa: F403
