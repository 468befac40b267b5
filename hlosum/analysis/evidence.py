"""The grounds for "same" and "clean". Without them, a report is inconclusive."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from hlosum.analysis import wording
from hlosum.analysis.notes import Gap, Note
from hlosum.errors import one_line
from hlosum.traces.missed import Missed, Why
from hlosum.traces.trace import Trace


class Evidence(NamedTuple):
    """An account of the calls that ran."""

    checked: Note
    calls: int
    """All that ran, recorded or not, but for those that the user left out."""
    examined: int
    """Those of which every result was compared or checked."""
    gaps: tuple[Note, ...] = ()

    @property
    def suffices(self) -> bool:
        return 0 < self.examined == self.calls and not self.gaps


def unrecorded(trace: Trace) -> Iterator[Note]:
    """The gaps that a trace has whatever is asked of it."""
    if not trace.finished:
        yield Gap.CUT_OFF()
    if not (trace.parts or trace.missed):
        yield Gap.EMPTY()
    groups: dict[tuple[str, Why], list[Missed]] = defaultdict(list)
    for missed in trace.missed:
        groups[missed.function, missed.why].append(missed)
    for (function, why), calls in groups.items():
        yield (Gap.RAISED if why == Why.RAISED else Gap.UNOBSERVED)(
            calls=f"Step {wording.spans(each.step for each in calls)} of {function}",
            detail=calls[0].detail and f" ({one_line(calls[0].detail, 160)})",
        )
