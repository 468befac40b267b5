"""Choosing between the pairs that structure gives and those that contents do.

Alike programs are paired site by site, which is exact to the bit. Elsewhere the structure is only
a hint: its culprit stands unless contents pair values that it could not.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from hlosum.analysis import ops, wording
from hlosum.analysis.diff.align import alike, is_foreign
from hlosum.analysis.diff.pairs import Pairs
from hlosum.analysis.links import Links
from hlosum.analysis.matching.explanation import Match, Parting
from hlosum.analysis.matching.linking import by_value
from hlosum.analysis.notes import Remark, Symptom
from hlosum.analysis.report import Cause, Report
from hlosum.formats import log
from hlosum.traces.part import Part

_OF_STRUCTURE = (Remark.UNMATCHED, Remark.BY_STATISTICS, Remark.CORNERS, Remark.ROUNDING)


def reviewed(report: Report, differing: Collection[int]) -> Report:
    """`differing` has the positions of the results that differ, in the culprit's execution."""
    if not (report.a and report.a.parts and report.b and report.b.parts):
        return report
    if is_foreign(report.a.parts[0].table, report.b.parts[0].table):
        report = _without_structure(report)
    pairs = report.culprit_pairs() if report.symptom and differing else None
    if pairs is None or not _can_match(pairs) or any(map(_overflows, report.causes[:1])):
        return report
    match = Match(pairs.part_a, pairs.part_b, pairs.tolerance)
    parting = at_results(match, differing)
    if report.causes and (_stands(report.causes[0], parting) or not _finds_more(pairs, parting)):
        return report
    return blamed(report, match, parting)


def at_results(match: Match, differing: Collection[int]) -> Parting:
    ours, theirs = (
        [value for position, value in enumerate(side.results) if position in differing]
        for side in (match.a, match.b)
    )
    return match.parting(ours, theirs or match.b.results)


def blamed(report: Report, match: Match, parting: Parting) -> Report:
    """The report with the cause at the frontier, if there is one."""
    if match.only_rounds(parting.ours.wrong):
        if is_foreign(match.a.table, match.b.table):
            symptom = Symptom.RESULTS_DIFFER(when="")
            report = replace(report, symptom=symptom, causes=[], alternatives=())
        return report.remarking([Remark.ROUNDING()])
    if (cause := parting.cause()) is None:
        return report
    assert report.symptom is not None
    symptom = Symptom.PARTED(
        beyond=" beyond the tolerance" * bool(match.allowed),
        where=wording.moment(cause.record),
        when=dict(report.symptom.facts).get("when", ""),
    )
    kept = _without_structure(report).remarks
    remarks = (*parting.remarks(cause), *match.remarks(parting.ours.threshold), *kept)
    return replace(
        report, symptom=symptom, causes=[cause], remarks=remarks, alternatives=(), more_causes=0,
        following=0, first_difference=None, jump=None, crossing=parting.crossing(cause),
        links=linked(report, lambda: match, parting.ours.threshold).links,
    )  # fmt: skip


def linked(report: Report, match: Callable[[], Match], threshold: float | None = None) -> Report:
    """The report, with the records of the two matched logs linked by their contents."""

    def links(part: Part) -> Links | None:
        found = match()
        if part in (found.a.part, found.b.part):
            return by_value(found, found.threshold if threshold is None else threshold)
        return report.links(part) if report.links else None

    return replace(report, links=links)


def _without_structure(report: Report) -> Report:
    kept = (note for note in report.remarks if note.kind not in _OF_STRUCTURE)
    return replace(report, remarks=tuple(kept))


def _can_match(pairs: Pairs) -> bool:
    alignment = pairs.alignment
    if alignment.same_program or alignment.cropped or pairs.part_a.lost or pairs.part_b.lost:
        return False
    return all(
        table.level == "op" and table.rows is log.CURRENT and not table.column("per_device").any()
        for table in (alignment.a, alignment.b)
    ) and not alike(alignment.a, alignment.b, alignment.sites)


def _overflows(cause: Cause) -> bool:
    """Whether one line is finite on one side only. What follows has no contents to match."""
    a, b = cause.record, cause.other
    if b is None or not a.file or (a.op, a.file, a.line) != (b.op, b.file, b.line):
        return False
    computes = ops.plain(a.op) not in ops.SELECTING | {"constant"}
    return computes and bool(a.nan_count or a.inf_count) != bool(b.nan_count or b.inf_count)


def _stands(cause: Cause, parting: Parting) -> bool:
    """Whether it is an op whose inputs had equal bits, ahead of the frontier and not cleared."""
    frontier = parting.theirs if cause.in_b else parting.ours
    v, record = frontier.values, cause.record
    if not (cause.certain and frontier.candidates) or is_foreign(parting.a.table, parting.b.table):
        return False
    first, iteration = frontier.candidates[0], v.part.columns.frames.iteration
    suspect = v.recorded & v.computes & v.is_float & ~frontier.sound & (v.site == record.site)
    ahead = any(
        iteration(frame) == record.iteration for frame in v.columns.frame[:first][suspect[:first]]
    )
    # On one line, the frontier has more to say: it names the other side's step.
    return ahead and v.site_of(first).origin.line != record.line


def _finds_more(pairs: Pairs, parting: Parting) -> bool:
    a, frontier = parting.a, parting.ours
    if is_foreign(a.table, parting.b.table) or a.table.depth.max() != parting.b.table.depth.max():
        return True
    paired = np.zeros(len(pairs.columns_a), bool)
    paired[pairs.index_a[pairs.error <= 4 * frontier.threshold]] = True
    made = a.computes | a.given
    return bool((frontier.agrees & made & a.telling & ~paired[a.record]).any())
