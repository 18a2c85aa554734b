"""The caller's side of `horovod.run`. Its child is `horovodrun`, whose ranks run `_worker`."""

import functools
import io
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle

from alcoll._cli import forwarding
from alcoll._cli.hosts import Layout
from alcoll._spawn import launcher, task
from alcoll._spawn.job import Job, environment, python
from alcoll._spawn.outcome import Blame, Outcome, describe, results
from alcoll._spawn.pickling import Definition
from alcoll.horovod.runner import _hosts, _options, _transport, _worker, launch


def run(
    func: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    words: list[str],
    executable: str | os.PathLike[str] | None,
) -> list[Any]:
    options = _options.parse(words)
    launch.check(options)
    # Bad hosts are a ValueError here, and not a failed job.
    is_local = not options.host_discovery_script and _stays_here(*_hosts.plan(options, print))
    file = io.BytesIO()
    pickle.dump((sys.argv, list(map(os.path.abspath, sys.path))), file)
    definitions = task.pack(functools.partial(func, **kwargs), args, file, cloudpickle.Pickler)
    if executable in (None, sys.executable):
        worker = python(_worker.__name__)
    else:
        worker = [str(executable), "-m", _worker.__name__]
    with _transport.Server(file.getbuffer(), is_local, forwarding.ports(os.environ)) as server:
        command = python(__name__, os.getpid(), *words, "--", *worker)
        job = Job(command, environment() | server.variables, server.listener, server.accept)
        job.finish()
    job.outcomes += server.outcomes
    if not _hosts.is_elastic(options):
        return _results(lambda: job.all_outcomes(options.num_proc), definitions)
    size = options.min_num_proc or options.num_proc
    return _results(lambda: _of_the_last_world(job, size), definitions)


def _stays_here(layout: Layout, elasticity: Any) -> bool:
    """Spare slots count too, since a replacement may start there."""
    spares = elasticity.listing if elasticity else ()
    return layout.is_local and all(is_local for _, is_local, _ in spares)


def _of_the_last_world(job: Job, size: int) -> list[Outcome]:
    """The failures that an elastic job has outlived are none of the caller's."""
    if job.status() != 0:
        raised = [it for it in job.outcomes if it.blame == Blame.RAISED]
        # A kill leaves no outcome, and an exception gives status 1.
        if raised and job.status() == 1:
            return raised[-1:]
        job.outcomes.clear()
    returned = {it.rank: it for it in job.outcomes if it.blame == Blame.NONE}
    job.outcomes[:] = [returned[rank] for rank in sorted(returned)[:size]]
    return job.all_outcomes(size)


def _results(outcomes: Callable[[], list[Outcome]], definitions: list[Definition]) -> list[Any]:
    try:
        return results(outcomes(), definitions)
    except Exception as error:
        # Programs match the start of this.
        raise RuntimeError(
            "Horovod detected that one or more processes exited with non-zero status. The cause: "
            + describe(error)
        ) from error


def main(caller: str, *words: str) -> int:
    """The child."""
    return launch.main(words) if launcher.tie_to(int(caller)) else 1
