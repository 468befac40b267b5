"""A report as text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING

from hlosum.formats.sites import ARGUMENT, RESULT, Origin
from hlosum.traces.record import Record
from hlosum.traces.text import count as count
from hlosum.traces.text import printable

if TYPE_CHECKING:
    from hlosum.analysis.report import Cause, Report

_LISTED = 5


def listed(items: Iterable[object], limit: int = _LISTED) -> str:
    texts = list(dict.fromkeys(map(str, items)))
    more = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more


def spans(numbers: Iterable[int]) -> str:
    """`0-3, 7` for 0, 1, 2, 3, 7."""
    runs = groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    members = ([number for _, number in run] for _, run in runs)
    return listed(f"{run[0]}-{run[-1]}" if len(run) > 1 else run[0] for run in members)


def place(where: Record | Origin) -> str:
    """The op and its line."""
    if where.op == ARGUMENT:
        return f"argument {where.name or getattr(where, 'result', '')}"
    op = f"result {where.name}".rstrip() if where.op == RESULT else where.op
    return f"{op} at {where.file}:{where.line}" if where.file else op


def moment(record: Record) -> str:
    """The op and its line, with the trip and the device."""
    trips = [f"trip {'/'.join(map(str, record.iteration))}"] if record.iteration else []
    device = [] if record.device is None else [f"device {record.device}"]
    return ", ".join([place(record), *trips, *device])


def report(report: Report) -> str:
    lines = [f"{report.verdict}: {report.summary}"]
    if report.causes:
        lines += ["", *_cause(report.causes[0])]
    if others := report.causes[1:]:
        lines += ["", f"{count(len(others) + report.more_causes, 'other cause')}:"]
        lines += [
            f"  {_brief(cause)}{'' if cause.certain else ', not certain'}"
            for cause in others[:_LISTED]
        ]
        lines += ["  ..."] if len(others) > _LISTED else []
    rest = []
    if report.first_difference:
        rest += [f"First bit difference: {_brief(report.first_difference)}"]
    if report.jump and report.jump.record != report.first:
        rest += [f"First large jump: {_brief(report.jump)}"]
    if report.following:
        rest += [f"{count(report.following, 'later record')} only followed."]
    rest += report.notes
    lines += ["", *rest] if rest else []
    return "\n".join(map(printable, lines))


def _brief(cause: Cause) -> str:
    facts = [] if cause.error is None else [_error(cause.error)]
    facts += [f"in {count(cause.times, 'rerun')}"] if cause.times else []
    return moment(cause.record) + (f" ({', '.join(facts)})" if facts else "")


def _error(error: float) -> str:
    if math.isinf(error):
        return "NaNs, infs or range differ"
    return f"relative error about {error:.1e}" if error else "too small to estimate"


def _cause(cause: Cause) -> Iterator[str]:
    record = cause.record
    yield f"  {place(record)}"
    if record.text and record.op != ARGUMENT:
        yield f"      {record.text}"
    yield f"  {cause.why}"
    when = [f"{record.phase} pass", f"step {record.step}"]
    when[-1] += f" of {cause.function}" if cause.function else ""
    when += [f"loop trip {'/'.join(map(str, record.iteration))}"] if record.iteration else []
    when += [] if record.device is None else [f"device {record.device}"]
    rows = [("name", record.name), ("when", ", ".join([*when, f"site {record.site}"]))]
    rows += [("value", _value(record)), ("other", _value(cause.other) if cause.other else "")]
    rows += [("error", "" if cause.error is None else _error(cause.error))]
    rows += [("fused", listed(map(place, record.fused)) if len(record.fused) > 1 else "")]
    rows += [("suspects", listed(map(place, cause.suspects)))]
    rows += [("NaN" if link.nan_count else "inf", moment(link)) for link in cause.chain]
    rows += [("through", _line(link)) for link in cause.entry]
    rows += [("certain", "" if cause.certain else "no")]
    rows += [("remedy", cause.remedy)]
    yield from (f"    {label:<9}{text}" for label, text in rows if text)


def _line(record: Record) -> str:
    return f"{moment(record)}: {record.text}" if record.text else moment(record)


def _value(record: Record) -> str:
    words = [] if record.shape is None else [f"{record.dtype}{list(record.shape)}"]
    words += [f"checksum {record.checksum:016x}"]
    words += [] if record.min is None else [f"from {record.min:.7g} to {record.max:.7g}"]
    counts = {"NaN": record.nan_count, "inf": record.inf_count}
    return ", ".join(words + [f"{number:,} {name}" for name, number in counts.items() if number])
