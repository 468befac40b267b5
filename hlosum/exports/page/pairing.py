"""The executions of a page: each of run a's with its counterpart, then those that only b has."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hlosum import progress
from hlosum.analysis.executions import Execution, executions
from hlosum.analysis.links import Links
from hlosum.analysis.pairing.counterparts import function_of
from hlosum.exports.view import View
from hlosum.traces.function import Function


class Series(NamedTuple):
    """The executions that share an axis of steps."""

    function: Function
    only_b: bool = False
    """Whether they are apart from a's because the two runs number their steps differently."""

    @property
    def label(self) -> str:
        return self.function.label + ", only in b" * self.only_b


class Paired(NamedTuple):
    series: Series
    a: Execution
    b: Execution
    """Either may be empty. They are one where the links are between a run's own devices."""
    links: list[Links]
    is_last: bool

    @property
    def step(self) -> int:
        return (self.a or self.b)[0].step


def paired(view: View) -> Iterator[Paired]:
    """Only one execution of each run is in memory at a time."""
    ours, link = executions(view.a), view.report and view.report.links
    theirs = executions(view.b) if view.b else []
    owners = {part: each for each in theirs or ours for part in each}
    series: dict[Function, Series] = {}
    seen = set()
    for a in progress.shown(ours, "Exporting"):
        links = [found for part in a if link and (found := link(part))]
        b, own = owners[links[0].b] if links else [], Series(function_of(a))
        if b:
            seen.add(b[0])
            aligned = a[0].step == b[0].step and series.get(function_of(b), own) == own
            series[function_of(b)] = own if aligned else Series(function_of(b), only_b=True)
        yield from _released(Paired(own, a, b, links, a is ours[-1]))
    for b in progress.shown([each for each in theirs if each[0] not in seen], "Exporting"):
        own = series.get(function_of(b), Series(function_of(b), only_b=True))
        yield from _released(Paired(own, [], b, [], b is theirs[-1]))


def _released(each: Paired) -> Iterator[Paired]:
    yield each
    for part in (*each.a, *each.b):
        part.release()
