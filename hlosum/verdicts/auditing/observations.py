"""What the real program's ops did on the inputs that they had, and the records that name them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hlosum.analysis.notes import Note
from hlosum.formats.options import Options, Point
from hlosum.rewrite.reference import measurements, simulation
from hlosum.rewrite.reference.measurements import Measure
from hlosum.traces.record import Record
from hlosum.traces.trace import Trace
from hlosum.verdicts.auditing.reference import Reference


@dataclass(frozen=True)
class Observation:
    """One execution of one op."""

    point: Point
    values: Mapping[Measure, float] = field(default_factory=dict)

    def __getitem__(self, measure: Measure) -> float:
        return self.values.get(measure, 0.0)

    def share(self, measure: Measure) -> float:
        return self[measure] / max(self[Measure.ELEMENTS], 1)


class Finding(NamedTuple):
    """A cause, before it has a record."""

    kind: str
    point: Point
    why: Note
    result: int
    """The result that shows it most."""
    error: float | None = None
    remedy: Note | None = None
    confirmed: bool = True
    others: tuple[int, ...] = ()
    """A site on each further line that the remedy changes."""


def observe(
    reference: Reference, sites: Iterable[int] = (), indexing: Iterable[int] = ()
) -> list[Observation]:
    """In the order in which they ran."""
    module = measurements.measured(reference.module, sites, indexing)
    quick = simulation.quick_options(reference.listing, reference.subject.platform)
    options = reference.subject.compiler_options | simulation.KEEPING_CASTS | quick
    copy = reference.copy(module, "measuring single ops", options)
    values: dict[Point, dict[Measure, float]] = defaultdict(dict)
    for record in copy.trace(Options(include=f"name:{measurements.PREFIX}")).records:
        if measurements.PREFIX in record.name:
            site, measure = measurements.meaning(record.name)
            values[Point(site, record.iteration, record.device)][measure] = record.max or 0.0
    return [Observation(point, measures) for point, measures in values.items()]


def records_at(reference: Reference, points: Sequence[Point]) -> tuple[list[Record | None], Trace]:
    """The real program's records of those executions, or else of the same sites' last ones."""
    reference.say("tracing the culprit")
    sites = ",".join(str(point.site) for point in points)
    for strict in (False, True):  # only then is a small update of a large array recorded
        trace = reference.subject.observed(Options(strict=strict, sites=sites))()[1]
        last = {record.site: record for record in trace.records}
        exact = {Point(r.site, r.iteration, r.device): r for r in trace.records}
        found = [exact.get(point, last.get(point.site)) for point in points]
        if all(found):
            break
    return found, trace
