"""What is compared with what, and the target of each comparison."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import bare
import resnet
from launchers import MPIS, Team

from alcoll._cli.options import ALGORITHMS, COLLECTIVES

SIZES = "8,1Ki,16Ki,256Ki,4Mi,64Mi"
_VERSUS_OTHERS = ("torch", "fresh", "bare", "denied", "mpi", "crowded")
NAMES = (*COLLECTIVES, *_VERSUS_OTHERS, "algorithms", "fused", "overlap", "trace")

# Ranks for each core in the crowded cases.
_CROWDING = 4

# The least speed-up over the fastest peer: at every size, and as a geometric mean.
_FLOOR = 0.95
_MEANS = {
    "allreduce": 2.5,
    "broadcast": 1.4,
    "allgather": 1.4,
    "alltoall": 1.4,
    "scatter": 1.4,
    "gather": 1.2,
    "sendrecv": 1.3,
    "reduce_scatter": 1.3,
}


@dataclass(frozen=True)
class Contender:
    label: str
    team: Team
    # An algorithm or "fused" for alcoll; a suffix of the tensors' names for mpi4py.
    variant: str = ""


@dataclass(frozen=True)
class Case:
    """One table. Its ratios are the fastest rival's time over the subject's."""

    title: str
    collective: str
    tensors: str
    sizes: Sequence[int]
    subject: Contender
    rivals: Sequence[Contender]
    mean_target: float | None = None
    floor_target: float | None = None
    # Rows that are shown and enter no ratio.
    extras: Sequence[Contender] = ()

    @property
    def contenders(self) -> list[Contender]:
        return [self.subject, *self.rivals, *self.extras]


def build(name: str, peers: Sequence[str], ranks: int, sizes: list[int], cores: int) -> list[Case]:
    """The cases that `name` stands for. "overlap" is no comparison, and has none."""
    ours = Team("alcoll", ranks)
    mpis = [peer for peer in peers if peer in MPIS]

    def versus_peers(
        collective: str, tensors: str, ranks: int, mean: float, floor: float | None
    ) -> Case:
        rivals = [Contender(peer, Team(peer, ranks)) for peer in peers]
        title = f"{collective}, {tensors}, {ranks} ranks"
        subject = Contender("alcoll", Team("alcoll", ranks))
        swept = [0] if collective == "barrier" else sizes
        return Case(title, collective, tensors, swept, subject, rivals, mean, floor)

    def versus_bare(collective: str) -> Case:
        title, team = f"{collective} against a bare C loop, {ranks} ranks", Team("bare", ranks)
        routes = bare.ROUTES if collective in bare.MOVES else [""]
        rivals = [Contender(f"C {route}".rstrip(), team, route) for route in routes]
        swept = [0] if collective == "barrier" else sizes
        return Case(title, collective, "numpy", swept, Contender("alcoll", ours), rivals)

    def when_denied(collective: str) -> Case:
        title = f"{collective}, direct reads denied, {ranks} ranks"
        subject = Contender("alcoll", replace(ours, denied=True))
        rivals = [Contender(mpi, Team(mpi, ranks, denied=True)) for mpi in mpis]
        return Case(title, collective, "numpy", sizes, subject, rivals, 1.0, _FLOOR)

    def versus_views() -> Case:
        rivals = [Contender(f"{mpi} .numpy()", Team(mpi, ranks), ".numpy()") for mpi in mpis]
        title = f"allreduce, torch, peers passed t.numpy(), {ranks} ranks"
        return Case(title, "allreduce", "torch", sizes, Contender("alcoll", ours), rivals)

    def versus_mpi4py(mpi: str, collective: str) -> Case:
        unchecked = Team(mpi, ranks, check="off")
        extras = [Contender("alcoll, checks on", Team(mpi, ranks, check="on"))]
        if collective == "allreduce":
            extras.append(Contender("alcoll, rabenseifner", unchecked, "rabenseifner"))
        title = f"{collective}, backend mpi on {mpi}, checks off, {ranks} ranks"
        subject, rival = Contender("alcoll", unchecked), Contender("mpi4py", Team(mpi, ranks))
        return Case(title, collective, "numpy", sizes, subject, [rival], 1 / 1.1, 0.8, extras)

    def versus_portable(collective: str) -> Case:
        rivals = [Contender(algorithm, ours, algorithm) for algorithm in ALGORITHMS[collective]]
        title = f"{collective}, auto against the portable algorithms, {ranks} ranks"
        return Case(title, collective, "numpy", sizes, Contender("auto", ours), rivals, None, 1.0)

    def versus_flat(tensors: str) -> Case:
        title = f"ResNet-50's {len(resnet.shapes())} gradients, {tensors}, {ranks} ranks"
        fused, flat = Contender("fused", ours, "fused"), Contender("flat", ours)
        return Case(title, "allreduce", tensors, [resnet.NBYTES], fused, [flat], 1 / 1.2)

    match name:
        case "torch":
            direct = versus_peers("allreduce", "torch", ranks, 4.0, 1.0)
            return [direct, versus_views()] if mpis else [direct]
        case "fresh":
            rivals = [Contender(mpi, Team(mpi, ranks)) for mpi in mpis]
            title = f"allreduce into a new array, numpy, {ranks} ranks"
            subject = Contender("alcoll", ours)
            return [Case(title, "fresh", "numpy", sizes, subject, rivals, None, 1.0)]
        case "bare":
            # Its ranks only spin, so each needs a core.
            calls = ["allreduce", *bare.MOVES, "barrier"] if ranks <= cores else []
            return [versus_bare(call) for call in calls]
        case "denied":
            return [when_denied(call) for call in bare.MOVES]
        case "mpi":
            return [versus_mpi4py(mpi, call) for mpi in mpis for call in ALGORITHMS]
        case "crowded":
            crowd = _CROWDING * cores
            return [versus_peers(call, "numpy", crowd, 1.0, None) for call in ALGORITHMS]
        case "algorithms":
            return [versus_portable(collective) for collective in ALGORITHMS]
        case "fused":
            return [versus_flat("numpy"), versus_flat("torch")]
        case "trace":
            on, off = Contender("on", Team("alcoll", ranks, traced=True)), Contender("off", ours)
            title = f"allreduce with ALCOLL_TRACE, {ranks} ranks"
            return [Case(title, "allreduce", "numpy", sizes, on, [off])]
        case "overlap":
            return []
        case _:
            return [versus_peers(name, "numpy", ranks, _MEANS.get(name, 1.0), _FLOOR)]
