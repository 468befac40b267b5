"""`hlosum show --annotate`: the program, rebuilt from its site table, with a record on each op."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TextIO

import numpy as np

from hlosum.analysis import wording
from hlosum.exports.query import Query
from hlosum.exports.terminal import BOLD, DIM, Screen, alarm
from hlosum.formats.sites import ARGUMENT, NONE, Kind, Site, SiteTable
from hlosum.traces.columns import Columns
from hlosum.traces.display import words
from hlosum.traces.display.summary import Summary
from hlosum.traces.part import Part
from hlosum.traces.record import Record, make_records
from hlosum.traces.text import printable
from hlosum.traces.trace import Trace

_COMMENT_COLUMN = 72
_ATTRIBUTES = 60
_SHORTER = (
    (r"array<i64:? ?([^<>]*)>", r"[\1]"),
    (r"dense<([^<>]*)> : tensor<[^,]*>", r"\1"),
    (r"\w+=#stablehlo<\w+ (\w+)>", r"\1"),
    (r"\w+=#stablehlo\.\w+<([^<>]*)>?", r"\1"),
    (r"_dimensions\b", ""),
)
_MARKS = {Kind.CARRY: "carry", Kind.EXIT: "exit", Kind.MERGE: "merge"}


def annotate(trace: Trace, query: Query, out: TextIO | None = None) -> None:
    """Print each program once, with the first of its executions that the query has records of."""
    query.check(trace)
    screen, done = Screen(out), set()
    screen.summary(Summary(trace))
    for part, chosen in query.selections(trace):
        on_device = not query.devices or part.device in query.devices
        if part.table not in done and len(chosen) and on_device:
            done.add(part.table)
            screen.print(*_program(screen, part, query.chosen(part, part.columns)))
    if not done:
        screen.print("no record matches")


def _program(screen: Screen, part: Part, chosen: Columns) -> Iterator[str]:
    table, records = part.table, _one_for_each_site(part, chosen)
    counts = np.bincount(part.columns.site, minlength=len(table.sites))
    device = f", device {part.device}" if table.column("per_device").any() else ""
    yield screen.styled(f"func @{printable(table.name)} {{  // step {part.step}{device}", BOLD)
    depth, place = 0, ("", 0)
    for i, site in enumerate(table.sites):
        if site.kind == Kind.NEXT or (counts[i] and i not in records):
            continue
        while depth > table.depth[i]:
            yield "  " * depth + "}"
            depth -= 1
        indent = "  " * (depth + 1)
        if site.origin.file and place != (place := (site.origin.file, site.origin.line)):
            comment = f"{indent}// {words.source_of(site.origin)}  {site.origin.text}"
            yield screen.styled(printable(comment).rstrip(), DIM)
        if site.kind == Kind.ENTER:
            yield f"{indent}{printable(words.op_of(site))} {{"
            depth += 1
            continue
        record = records.get(i)
        if record:
            remark = _remark(table, record, int(counts[i]))
        else:
            remark = "" if site.kind == Kind.CARRY else printable(site.skip) or "no record"
        line = indent + printable(_statement(i, site))
        line = f"{line:<{_COMMENT_COLUMN}}  // {remark}" if remark else line
        yield screen.styled(line, alarm(record.nan_count, record.inf_count) if record else None)
    yield from ("  " * level + "}" for level in range(depth, 0, -1))
    results = ", ".join("token" if site == NONE else f"%{site}" for site in table.results)
    yield from [f"  return {results}"] if results else []
    yield screen.styled("}", BOLD)


def _one_for_each_site(part: Part, chosen: Columns) -> dict[int, Record]:
    """Of a site in a loop: its first record with a NaN, else with an inf, else its last."""
    position = np.arange(len(chosen))
    kind = np.where(chosen.nan_count > 0, 0, np.where(chosen.inf_count > 0, 1, 2))
    order = np.lexsort((np.where(kind == 2, -position, position), kind))
    first = order[np.unique(chosen.site[order], return_index=True)[1]]
    return {record.site: record for record in make_records(part, chosen.take(first))}


def _statement(i: int, site: Site) -> str:
    op = _MARKS.get(site.kind) or words.op_of(site)
    operands = ", ".join(f"%{operand}" for operand in site.operands)
    if op == ARGUMENT:
        operands = site.origin.name or str(site.result)
    attributes = site.attributes
    for pattern, short in _SHORTER:
        attributes = re.sub(pattern, short, attributes)
    if len(attributes) > _ATTRIBUTES:
        attributes = attributes[: _ATTRIBUTES - 3] + "..."
    parts = (
        op,
        operands,
        attributes and f"{{{attributes}}}",
        site.dtype and ":",
        words.type_of(site),
    )
    return f"%{i} = " + " ".join(filter(None, parts))


def _remark(table: SiteTable, record: Record, count: int) -> str:
    parts = [f"{record.checksum:0{16 if table.measured else 8}x}"]
    if record.min is not None:
        parts.append(f"[{words.number(record.min)}, {words.number(record.max)}]")
    counts = {"nan": record.nan_count, "inf": record.inf_count}
    parts += [f"{name}={value}" for name, value in counts.items() if value]
    if record.iteration:
        parts.append(f"trip {words.trips(record.iteration)} ({wording.count(count, 'record')})")
    return "  ".join(parts)
