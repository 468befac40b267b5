"""The records that a report names, and where a log has them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hlosum.analysis.report import Report
from hlosum.traces.flow import Flow
from hlosum.traces.part import Part
from hlosum.traces.record import Record, record_at


class Mark(NamedTuple):
    label: str
    record: Record
    function: str = ""
    in_b: bool = False


def marks_of(report: Report | None) -> list[Mark]:
    """The culprit is first."""
    causes = report.causes if report else []
    marks = [
        Mark("root cause" if n else "culprit", cause.record, cause.function, cause.in_b)
        for n, cause in enumerate(causes)
    ]
    for link in causes[0].chain if causes else ():
        marks.append(Mark("NaN" if link.nan_count else "inf", link, causes[0].function))
    if report and (jump := report.jump):
        marks.append(Mark("first jump", jump.record, jump.function))
    return marks


def found_in(part: Part, marks: Iterable[Mark], *, in_b: bool) -> Iterator[tuple[Mark, int]]:
    """Those that the part has, each with its position in `part.columns`."""
    flow = Flow(part.columns)
    for mark in marks:
        record = mark.record
        if (
            mark.in_b == in_b
            and (record.step, record.device) in ((part.step, None), (part.step, part.device))
            and mark.function in ("", part.table.name, part.function and part.function.label)
            and record.site < len(part.table.sites)
            and (node := flow.at(record.site, record.iteration))
            and (index := flow.index(node)) is not None
            and (own := record_at(part, index)).checksum == record.checksum
            and own.fused == record.fused
        ):
            yield mark, index
