"""Elastic jobs on Ray, which are refused: only alcoll's launcher can add a rank to a job."""

from typing import Any, NoReturn


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"{what} is not supported: alcoll cannot add Ray's actors to a running job\n"
        "Use RayExecutor with num_workers. For an elastic job, use horovodrun or horovod.run with "
        "a host discovery script."
    )


class ElasticRayExecutor:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        refuse("ElasticRayExecutor")

    @staticmethod
    def create_settings(*args: Any, **kwargs: Any) -> NoReturn:
        refuse("ElasticRayExecutor")
