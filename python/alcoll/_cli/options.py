"""Names and argument types that the commands share."""

import argparse
import re

from alcoll import _native

COLLECTIVES = (
    "allreduce",
    "broadcast",
    "reduce",
    "allgather",
    "gather",
    "scatter",
    "reduce_scatter",
    "alltoall",
    "sendrecv",
    "barrier",
)

# Besides "auto".
ALGORITHMS = {
    "allreduce": ("recursive_doubling", "ring", "bidirectional_ring", "rabenseifner", "rank_order"),
    "broadcast": ("binomial_tree", "scatter_allgather"),
}

_PREFIXES = ("", "K", "M", "G", "T")


def rank_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _native.MAX_LOCAL_RANKS:
        raise argparse.ArgumentTypeError(
            f"expected a whole number from 1 to {_native.MAX_LOCAL_RANKS}, not {text!r}"
        )
    return int(text)


def byte_sizes(text: str) -> list[int]:
    """Read "8,1K,64MiB". "1K-1M" stands for 1K, 4K, 16K and so on up to 1M."""
    sizes = []
    for item in text.split(","):
        first, dash, last = item.partition("-")
        size, end = _byte_size(first, item), _byte_size(last if dash else first, item)
        if size > end:
            raise argparse.ArgumentTypeError(f"the range {item!r} must start at its smaller end")
        while size < end:
            sizes.append(size)
            size *= 4
        sizes.append(end)
    return list(dict.fromkeys(sizes))


def _byte_size(text: str, item: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])I?)?B?", text.strip().upper())
    size = int(float(match[1]) * 1024 ** _PREFIXES.index(match[2] or "")) if match else 0
    if not 1 <= size <= 1 << 40:
        raise argparse.ArgumentTypeError(
            f"expected a size from 1 byte to 1T, such as 8, 1K or 64MiB, "
            f"or a range such as 1K-1M, not {item!r}"
        )
    return size


def show_size(size: int) -> str:
    """Write 16384 as "16 KiB"."""
    power = max(power for power in range(len(_PREFIXES)) if size % 1024**power == 0)
    return f"{size // 1024**power} {_PREFIXES[power]}iB" if size and power else f"{size} B"
