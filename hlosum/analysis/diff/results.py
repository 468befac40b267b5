"""Comparing two executions' results by their records: the observed ones, or the plain ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hlosum.analysis import wording
from hlosum.analysis.diff.estimate import Tolerance, estimate
from hlosum.analysis.diff.pairs import Alignment, same_shape
from hlosum.analysis.notes import Gap, Note
from hlosum.formats.sites import NONE, Kind, SiteTable, Skip
from hlosum.traces import columns
from hlosum.traces.columns import Columns
from hlosum.traces.flow import Flow
from hlosum.traces.part import Part


class Outcome(NamedTuple):
    """Of comparing results. With nothing in it, all were compared and agree."""

    differing: frozenset[int] = frozenset()
    """Positions among `arrays_of` the results."""
    gaps: tuple[Note, ...] = ()
    unlike: tuple[str, str] | None = None
    """Each side's results in words, where their shapes or their number differ."""

    def __or__(self, other: Outcome) -> Outcome:
        gaps = tuple(dict.fromkeys(self.gaps + other.gaps))
        return Outcome(self.differing | other.differing, gaps, self.unlike or other.unlike)

    @property
    def fails(self) -> bool:
        return bool(self.differing or self.unlike)


class Results(NamedTuple):
    records: Columns
    at: Sequence[int | None]
    """For each of `arrays_of` the results, its position in `records`, if it has one."""


def arrays_of(table: SiteTable) -> list[int]:
    """The sites of the results that are arrays."""
    return [i for i in table.results if i != NONE and table.sites[i].dtype]


def all_recorded(table: SiteTable) -> bool:
    """Whether each result has a record, or is handed on from values that have."""
    tokens = {i for i in table.results if i == NONE or table.sites[i].skip == Skip.NOT_AN_ARRAY}
    pending, seen = list(set(table.results) - tokens), set()
    while pending:
        site = table.sites[number := pending.pop()]
        if number in seen or site.has_records:
            continue
        if not (site.skip == Skip.HANDED_ON or site.kind == Kind.CARRY):
            return False
        seen.add(number)
        pending += site.operands
    return True


def lacks_some(part: Part) -> bool:
    """Whether `watch` left some of a step's results unmeasured."""
    return part.table.watched and not np.isin(arrays_of(part.table), part.columns.site).all()


def observed(part: Part) -> Results:
    flow = Flow(part.columns)
    nodes = (flow.recorded((i, 0)) for i in arrays_of(part.table))
    return Results(part.columns, [node and flow.index(node) for node in nodes])


def plain(part: Part) -> Results | None:
    """The kernel level keeps the plain program's bits."""
    if part.table.level == "kernel":
        return observed(part)
    if part.plain is None:
        return None
    sites = arrays_of(part.table)
    rows = part.plain[np.isin(part.table.results, sites)]
    return Results(columns.of_rows(part.table, sites, rows), range(len(sites)))


class Judge(NamedTuple):
    alignment: Alignment
    tolerance: Tolerance
    own_kernels: bool
    """Whether hlosum's kernels measured both sides."""

    def __call__(self, a: Results, b: Results) -> Outcome:
        if len(a.at) != len(b.at):
            counts = wording.count(len(a.at), "result"), len(b.at)
            return Outcome(gaps=(Gap.RESULT_COUNT(ours=counts[0], theirs=counts[1]),))
        outcome, comparable = Outcome(), []
        for position, (i, j) in enumerate(zip(a.at, b.at, strict=True)):
            if i is None or j is None:
                outcome |= Outcome(gaps=(Gap.RESULT_UNSEEN(),))
            elif self.alignment.same_layout or not (odd := self._odd(a, i, b, j, position)):
                comparable.append((position, i, j))
            else:
                outcome |= odd
        positions, ours, theirs = np.array(comparable, np.int64).reshape(-1, 3).T
        return outcome | self._values(positions, a.records.take(ours), b.records.take(theirs))

    def _odd(self, a: Results, i: int, b: Results, j: int, position: int) -> Outcome | None:
        ours, theirs = (x.records.table.sites[x.records.site[k]] for x, k in ((a, i), (b, j)))
        pieces = ours.per_device or theirs.per_device
        if same_shape(ours.shape, theirs.shape) and not (pieces and not self.alignment.pieces):
            return None
        if pieces:
            return Outcome(gaps=(Gap.RESULT_UNSEEN(),))
        if self.alignment.other_sizes:
            return Outcome(gaps=(Gap.RESULT_SHAPES(),))
        kinds = [f"{site.dtype}{list(site.shape)}" for site in (ours, theirs)]
        return Outcome(frozenset({position}), unlike=(kinds[0], kinds[1]))

    def _values(self, positions: columns.Ints, a: Columns, b: Columns) -> Outcome:
        by_bits = (a.dtype == b.dtype) & (a.table.rows is b.table.rows)
        if by_bits.all() and not self.tolerance:
            return Outcome(frozenset(positions[a.checksum != b.checksum].tolist()))
        found = estimate(a, b, own_kernels=self.own_kernels)
        allowed = self.tolerance.allowed(found.norm, a.size)
        differs = found.low > allowed
        if not self.tolerance:
            differs |= by_bits & (a.checksum != b.checksum)
        gaps = []
        for i in np.flatnonzero(~differs & ~(found.high <= allowed))[:1].tolist():
            if a.table.rows is not b.table.rows:
                gaps.append(other_versions(a.table, b.table))
            elif not self.tolerance:
                gaps.append(Gap.RESULT_DTYPES())
            else:
                where, error = wording.place(a.table.sites[a.site[i]].origin), found.error[i]
                bounded = np.isfinite(found.high[i]) and error > 0
                size = f"it is about {error:.1e}" if bounded else "the sketch does not show it"
                gaps.append(Gap.TOO_CLOSE(where=where, estimate=size))
        return Outcome(frozenset(positions[differs].tolist()), tuple(gaps))


def other_versions(a: SiteTable, b: SiteTable) -> Note:
    version, side = min((a.rows.version, "a"), (b.rows.version, "b"))
    return Gap.VERSIONS(side=side, version=version)
