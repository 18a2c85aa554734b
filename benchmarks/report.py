"""Turns times into ratios, verdicts on the targets, and Markdown."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from cases import Case

from alcoll._cli.options import show_size

Record = dict[str, Any]


def summarise(case: Case, times: dict[int, dict[str, list[float]]]) -> Record:
    rows = [_row(case, nbytes, rounds) for nbytes, rounds in times.items()]
    ratios = [row["ratio"] for row in rows if row["ratio"] is not None]
    mean = statistics.geometric_mean(ratios) if ratios else None
    goals = [
        ("geometric mean", case.mean_target, mean),
        ("every size", case.floor_target, min(ratios, default=None)),
    ]
    targets = [
        {"what": what, "target": target, "measured": measured, "met": measured >= target}
        for what, target, measured in goals
        if target is not None and measured is not None
    ]
    return {
        "title": case.title,
        "rivals": [rival.label for rival in case.rivals],
        "rows": rows,
        "geometric_mean": mean,
        "targets": targets,
    }


def _row(case: Case, nbytes: int, rounds: dict[str, list[float]]) -> Record:
    ours = rounds[case.subject.label]
    ratios = {
        rival.label: statistics.median(a / b for a, b in zip(theirs, ours, strict=False))
        for rival in case.rivals
        if (theirs := rounds[rival.label])
    }
    fastest = min(ratios, key=ratios.__getitem__, default=None)
    micros = {label: [1e6 * each for each in times] for label, times in rounds.items()}
    return {
        "bytes": nbytes,
        "median_us": {label: statistics.median(us) if us else None for label, us in micros.items()},
        "fastest_rival": fastest,
        "ratio": min(ratios.values(), default=None),
        "rounds_us": micros,
    }


def case_table(case: Record) -> str:
    rows = case["rows"]
    subject, *others = rows[0]["median_us"]
    rivals = case["rivals"]
    lines = [
        [label, *(_time(row["median_us"][label]) for row in rows), ""]
        for label in (subject, *others)
    ]
    if rivals:
        ratios = [*(row["ratio"] for row in rows), case["geometric_mean"]]
        best = rivals[0] if len(rivals) == 1 else "fastest other"
        lines.append([f"**{best} / {subject}**", *map(_ratio, ratios)])
    header = ["µs", *(show_size(row["bytes"]) for row in rows), "geometric mean"]
    return f"### {case['title']}\n\n{_table(header, lines)}"


def target_table(cases: Sequence[Record], overlap: Record | None) -> str:
    lines = [
        [
            case["title"],
            f"{target['what']} at least {_ratio(target['target'])}",
            _ratio(target["measured"]),
            _verdict(target["met"]),
        ]
        for case in cases
        for target in case["targets"]
    ]
    if overlap:
        lines.append(
            [
                f"non-blocking allreduce of {show_size(overlap['bytes'])}",
                f"done after sleeping twice its {_time(overlap['blocking_us'])} µs",
                f"{overlap['done']} of {overlap['trials']}",
                _verdict(overlap["done"] == overlap["trials"]),
            ]
        )
    header = ["case", "target", "measured", "verdict"]
    return f"### Targets\n\n{_table(header, lines, text_columns=2)}" if lines else ""


def _table(header: list[str], lines: Iterable[list[str]], text_columns: int = 1) -> str:
    rows = [header, *lines]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * (w - 1) + "-:"[at >= text_columns] for at, w in enumerate(widths)])

    def pad(at: int, cell: str) -> str:
        return cell.ljust(widths[at]) if at < text_columns else cell.rjust(widths[at])

    return "".join(f"| {' | '.join(pad(*cell) for cell in enumerate(row))} |\n" for row in rows)


def _time(micros: float | None) -> str:
    if micros is None:
        return "timed out"
    return f"{micros:,.{min(max(2 - math.floor(math.log10(micros)), 0), 2)}f}"


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"
