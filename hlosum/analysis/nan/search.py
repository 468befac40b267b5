"""Where the NaN or inf that reaches a result was born."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlosum import progress
from hlosum.analysis import executions, ops, wording
from hlosum.analysis.diff.blame import best_line
from hlosum.analysis.diff.traces import CAUSES
from hlosum.analysis.executions import Execution
from hlosum.analysis.flow import Node
from hlosum.analysis.nan import origins
from hlosum.analysis.nan.origins import INF, NAN
from hlosum.analysis.nan.walk import Birth, Demand, Trail
from hlosum.analysis.report import Cause, Report
from hlosum.formats import log
from hlosum.formats.files import StrPath
from hlosum.formats.options import Point
from hlosum.formats.sites import HANDED_ON, NONE, Kind, SiteTable
from hlosum.traces.part import Part
from hlosum.traces.record import Record, record_at
from hlosum.traces.trace import Trace

Fetch = Callable[[Sequence[Point]], Mapping[Point, NDArray[Any]]]
"""Reruns the program, and returns the values at as many of the points as it can afford."""


class _Found(NamedTuple):
    rank: tuple[Any, ...]
    cause: Cause


def nan_origin(given: Trace | StrPath, fetch: Fetch | None = None) -> Report:
    """The first execution with a non-finite result, and the op where that value was born."""
    trace = executions.as_trace(given)
    report = Report("clean", "", a=trace)
    doubts = dict.fromkeys([] if trace.finished else ["The recording was cut off, or still runs."])
    masked, first_masked, searched, handed_on = 0, None, executions.executions(trace), set[str]()
    for execution in progress.shown(searched, "Searching"):
        if not execution[0].table.measured:
            doubts["The trace holds only checksums, which say nothing of NaNs."] = None
            continue
        search = _Search(trace, execution, fetch)
        causes = search.causes()
        doubts |= dict.fromkeys(search.doubts)
        masked, first_masked = masked + search.non_finite, first_masked or search.earliest
        # A mask or a `best_loss = inf` comes out of every step. Look on for something worse.
        benign = all(
            cause.kind == "constant"
            or (cause.kind == "argument" and (not cause.record.nan_count or NAN in handed_on))
            for cause in causes
        )
        handed_on |= {NAN for cause in causes if cause.record.nan_count}
        if causes and not (benign and report.causes):
            report.causes, report.more_causes = causes[:CAUSES], len(causes[CAUSES:])
            report.following = max(0, search.followed - len(causes))
            report.verdict, report.summary = "found", _summary(causes[0])
            report.summary += f", in {executions.described([execution])}" * (len(searched) > 1)
        if not benign:
            break
    if report.causes:
        report.notes += _caveats(report.causes[0], several=len(searched) > 1)
        return report
    if not searched:
        doubts["The trace is empty."] = None
    report.verdict = "inconclusive" if doubts else "clean"
    report.summary = "not every result was seen" if doubts else "every result is finite"
    report.notes = list(doubts)
    if first_masked:
        fate = "" if doubts else ", and none reaches a result"
        report.notes.append(
            f"NaNs or infs are in {wording.count(masked, 'record')}{fate}. "
            f"The first is {wording.moment(first_masked)}."
        )
    if len(searched) > 1:
        report.notes.append(f"Searched {executions.described(searched)}.")
    return report


def _summary(cause: Cause) -> str:
    what = NAN if cause.record.nan_count and cause.kind not in ("overflow", "pole") else INF
    fate = "turns into a result's NaN" if what == INF and cause.chain else "reaches a result"
    return f"the {what} that {fate} comes from {wording.moment(cause.record)}"


def _caveats(cause: Cause, *, several: bool) -> Iterator[str]:
    if cause.kind == "argument" and (several or cause.record.step):
        yield "It came in as an argument: it was made on the host, or in an unrecorded step."
    if len(cause.record.fused) > 1:
        yield "The line is that of the kernel's likeliest op: level 'op' tells its ops apart."
    if not cause.certain and not cause.suspects:
        yield "Counts cannot tell which of several was masked: this one is the likeliest."


def _hidden_results(table: SiteTable) -> bool:
    """Whether a result that could be non-finite has no record, nor is handed on from one."""
    pending, seen = [i for i in table.results if i != NONE], set()
    while pending:
        site = table.sites[number := pending.pop()]
        if number in seen or site.has_records or (site.dtype and not ops.epsilon(site.dtype)):
            continue
        seen.add(number)
        if site.skip == HANDED_ON or site.kind == Kind.CARRY:
            pending += site.operands
        elif site.dtype:
            return True
    return False


class _Search:
    """One execution. A walk that ends at a collective goes on, at its operands, on each device."""

    def __init__(self, trace: Trace, execution: Execution, fetch: Fetch | None) -> None:
        self._trace, self._parts, self._fetch = trace, execution, fetch
        self._table = execution[0].table
        self._crossings: dict[tuple[int, tuple[int, ...], str], Demand] = {}
        self._explained: set[tuple[int, tuple[int, ...], str]] = set()
        self._born: set[Node] = set()
        self.doubts: list[str] = []
        self.non_finite = self.followed = 0
        self.earliest: Record | None = None

    def causes(self) -> list[Cause]:
        if _hidden_results(self._table):
            self.doubts.append("Some results have no records: trace again with no filter.")
        suspects = [part for part in self._parts if self._screen(part)]
        while True:
            crossings, found = len(self._crossings), []
            for part in suspects:
                with executions.visiting(self._trace, part):
                    found += self._on(part)
            if len(self._crossings) == crossings:
                break
        causes: dict[tuple[int, str], Cause] = {}
        devices: dict[tuple[int, str], set[Any]] = defaultdict(set)
        for _, cause in sorted(found, key=lambda each: each.rank):
            record = cause.record
            key = record.site, record.iteration, NAN if record.nan_count else INF
            if key not in self._explained:
                causes.setdefault((record.site, cause.kind), cause)
                devices[record.site, cause.kind] |= {record.device} - {None}
        ranked = [replace(c, devices=tuple(sorted(devices[k]))) for k, c in causes.items()]
        if (
            len(self._born) == len(ranked) == 1 and not ranked[0].suspects
        ):  # nothing else could have reached it
            return [replace(ranked[0], certain=True)]
        return ranked

    def _screen(self, part: Part) -> bool:
        """Whether a log has any NaN or inf. Most have none, and are never decoded."""
        with executions.visiting(self._trace, part):
            if part.lost:
                self.doubts.append("A log overflowed and lost records: give it a larger capacity.")
            if not (part.rows[:, log.NAN : log.ZERO].any() or self._known_non_finite):
                return False
            at = np.flatnonzero(part.columns.nan_count | part.columns.inf_count)
            self.non_finite += len(at)
            if len(at) and not self.earliest:
                made = (i for i in at if not ops.is_literal(self._table, part.columns.site[i]))
                self.earliest = record_at(part, int(next(made, at[0])))
            return bool(len(at)) and not part.lost

    @property
    def _known_non_finite(self) -> bool:
        """Constants' records are in the table, not in the log."""
        span = slice(4 * log.NAN, 4 * log.ZERO)
        known = np.flatnonzero(self._table.column("follows") != NONE).tolist()
        return any(any(self._table.sites[i].known[span]) for i in known)

    def _on(self, part: Part) -> list[_Found]:
        trail = Trail(part.columns, {})
        found = self._walk(part, trail)
        unsure = any(not cause.certain for _, cause in found)
        if self._fetch and unsure and trail.unsure and len(self._born) > 1:
            frames, device = part.columns.frames, part.device if len(self._parts) > 1 else None
            points = {Point(n, frames.iteration(f), device): (n, f) for n, f in trail.unsure}
            values = {points[point]: value for point, value in self._fetch(list(points)).items()}
            found = self._walk(part, Trail(part.columns, values)) or found
        return found

    def _walk(self, part: Part, trail: Trail) -> list[_Found]:
        found = []
        for what in (NAN, INF):
            starts = {(i, 0): Demand() for i in self._table.results if i != NONE}
            starts |= self._from_other_devices(trail, what)
            born = trail.births(starts, what)
            self.followed = max(self.followed, trail.visited)
            earliest: dict[tuple[int, str], Birth] = {}
            self._born |= {birth.node for birth in born}
            for birth in sorted(born, key=lambda x: (not x.demand.some, x.record)):
                earliest.setdefault((birth.node[0], birth.kind), birth)
                self._cross(part, birth)
            found += [self._cause(part, trail, birth) for birth in earliest.values()]
        return found

    def _cross(self, part: Part, birth: Birth) -> None:
        number, frame = birth.node
        if self._table.sites[number].collective and len(self._parts) > 1:
            key = number, part.columns.frames.iteration(frame), birth.what
            self._crossings.setdefault(key, birth.demand._replace(mask=None))

    def _from_other_devices(self, trail: Trail, what: str) -> dict[Node, Demand]:
        starts = {}
        for key, demand in self._crossings.items():
            node = trail.flow.at(*key[:2]) if key[2] == what else None
            for operand in trail.flow.operands(node) if node else ():
                if trail.carriers([operand], what):
                    starts[operand] = demand
                    self._explained.add(key)
        return starts

    def _cause(self, part: Part, trail: Trail, birth: Birth) -> _Found:
        """An overflow is the origin of the NaN that comes of it. A pole or a mask is only its
        background, since those are how correct programs say "infinite"."""
        site, operands = self._table.sites[birth.node[0]], trail.operands(birth.node)
        chain: tuple[Record, ...] = ()
        origin = birth
        if birth.kind == "invalid" and origins.needs_inf(site, operands):
            starts = dict.fromkeys(trail.flow.operands(birth.node), Demand())
            if infs := sorted(trail.births(starts, INF), key=_rank):
                chain = self._record(part, infs[0]), self._record(part, birth)
                origin = infs[0] if infs[0].kind == "overflow" else birth
        site, operands = self._table.sites[origin.node[0]], trail.operands(origin.node)
        unseen = tuple(self._table.sites[i].origin for i in trail.unseen(origin.node))
        why = origins.why(origin.kind, site, operands, origin.what)
        cause = Cause(
            origin.kind, self._record(part, origin),
            "It is this op, or a suspect that was not observed." if unseen else why,
            function=self._table.name, chain=chain, suspects=unseen,
            certain=birth.demand.some and not unseen,
        )  # fmt: skip
        return _Found(_rank(origin._replace(demand=birth.demand)), cause)

    def _record(self, part: Part, birth: Birth) -> Record:
        return best_line(record_at(part, birth.record), origins.LIKELY[birth.what])


def _rank(birth: Birth) -> tuple[Any, ...]:
    """What surely reaches a result goes first, and what is deliberate last. Then the earliest;
    or, among the doubtful, the latest, which has had the fewest chances to be masked."""
    deliberate = birth.kind == "constant" or (birth.kind == "argument" and birth.what == INF)
    if birth.demand.some:
        return deliberate, False, 0, birth.record
    return deliberate, True, -birth.demand.chance, -birth.node[0], birth.record
