"""The targets, and the table that sets what was measured beside them."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from benchmarks import timing


class Target(NamedTuple):
    title: str
    limit: float
    is_floor: bool = False


TARGETS = {
    **{
        f"bandwidth {name}": Target(f"Share of the read bandwidth, {name}", 0.8, is_floor=True)
        for name in ("float32", "bfloat16", "int8")
    },
    "training kernel": Target("Large training step, kernel level", 1.08),
    "training op": Target("Large training step, op level", 1.25),
    "peer": Target("The op level's added time over the best peer's, large programs", 0.5),
    "small": Target("Small programs, kernel level", 1.5),
    "compile kernel": Target("Compile time, kernel level", 1.25),
    "compile op": Target("Compile time, op level", 2),
    "memory kernel": Target("Peak memory without the log, kernel level", 1),
    "memory op": Target("Peak memory without the log, op level", 1.4),
    "instructions float32": Target("sm_90 instructions an element, float32", 12),
    "instructions bfloat16": Target("sm_90 instructions an element, bfloat16", 8),
    "launches kernel": Target("Launches added on an H100 over plain's, kernel level", 0.5),
    "launches op": Target("Launches added on an H100 over plain's, op level", 1.5),
    "xla": Target("Added time on a GPU over that of XLA's own tracing", 0.1),
}
_measured = defaultdict[str, list[float]](list)


def note(target: str, figure: float) -> None:
    _measured[target].append(round(figure, 2))


def report() -> None:
    if not _measured:
        return
    timing.table("Measure", "Target", "Measured", "Met")
    for key, (title, limit, is_floor) in TARGETS.items():
        if not (figures := _measured[key]):
            timing.row(title, f"{limit:g}", "not measured", "")
            continue
        met = sum(x >= limit if is_floor else x <= limit for x in figures)
        span = " to ".join(dict.fromkeys(f"{f(figures):.2f}" for f in (min, max)))
        verdict = "yes" if met == len(figures) else f"{met} of {len(figures)}" if met else "no"
        timing.row(title, f"{limit:g}", span, verdict)
