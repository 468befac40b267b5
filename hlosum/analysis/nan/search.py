"""Where the NaN or inf that reaches a result was made."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlosum import progress
from hlosum.analysis import evidence, executions, ops, wording
from hlosum.analysis.diff import results
from hlosum.analysis.diff.sides import best_line, placed_at
from hlosum.analysis.evidence import Evidence
from hlosum.analysis.executions import Execution
from hlosum.analysis.nan import checks, indices, masked, origins, repeats
from hlosum.analysis.nan.origins import INF, NAN
from hlosum.analysis.nan.walk import Demand, Source, Walk
from hlosum.analysis.notes import Checked, Gap, Note, Remark, Symptom
from hlosum.analysis.report import CAUSES, Asks, Cause, Report
from hlosum.formats import log
from hlosum.formats.files import StrPath
from hlosum.formats.options import Options, Point
from hlosum.formats.sites import NONE, Kind
from hlosum.traces.flow import Flow, Node
from hlosum.traces.part import Part
from hlosum.traces.record import Record, record_at
from hlosum.traces.trace import Trace

Fetch = Callable[[Sequence[Point]], Mapping[Point, NDArray[Any]]]
"""Reruns the program, and returns the values at as many of the points as it can afford."""


class _Found(NamedTuple):
    rank: tuple[Any, ...]
    cause: Cause


def nan_origin(
    given: Trace | StrPath, fetch: Fetch | None = None, really_finite: bool | None = None
) -> Report:
    """The first execution with a non-finite result, and the op that made that value.

    `really_finite` is the judgement on the plain results, where someone has the arrays.
    """
    trace = executions.as_trace(given)
    report, gaps = Report(Asks.HEALTH, a=trace), dict.fromkeys(evidence.unrecorded(trace))
    searched, examined, non_finite, handed_on = executions.executions(trace), 0, 0, False
    remarks: list[Note] = []
    masked_lines: list[Note] | None = None
    for execution in progress.shown(searched, "Searching"):
        if not execution[0].table.measured:
            gaps[Gap.ONLY_CHECKSUMS()] = None
            continue
        search, real = (
            _Search(trace, execution, fetch),
            _plain_is_finite(execution[0], really_finite),
        )
        causes = search.causes()
        if real and causes:
            causes, remarks = [], [Remark.NAN_OF_OBSERVING()]
        missing = [] if real or causes else search.gaps + [Gap.NO_ORIGIN()] * (real is False)
        gaps |= dict.fromkeys(missing)
        examined, non_finite = examined + (not missing), non_finite + search.non_finite
        if search.masking and masked_lines is None and not causes:
            with executions.visiting(trace, search.masking):
                masked_lines = list(masked.by_line(search.masking.columns))
        # A mask or a `best_loss = inf` comes out of every step. Look on for something worse.
        benign = all(
            cause.kind == "constant"
            or (cause.kind == "argument" and (not cause.record.nan_count or handed_on))
            for cause in causes
        )
        handed_on |= any(cause.record.nan_count for cause in causes)
        if causes and not (benign and report.causes):
            when = f", in {executions.described([execution])}" * (len(searched) > 1)
            report = replace(
                report, symptom=symptom_of(causes[0], when), causes=causes[:CAUSES],
                more_causes=len(causes[CAUSES:]), following=max(0, search.followed - len(causes)),
            )  # fmt: skip
        if not benign:
            break
    calls = len(searched) + len(trace.missed)
    report = replace(report, evidence=Evidence(Checked.FINITE(), calls, examined, tuple(gaps)))
    if report.causes:
        return report.remarking(_caveats(report.causes[0], several=len(searched) > 1))
    if masked_lines and not (gaps or remarks):
        remarks = [Remark.MASKED(records=wording.count(non_finite, "record")), *masked_lines]
    if len(searched) > 1:
        remarks.append(Remark.SEARCHED(calls=executions.described(searched)))
    return report.remarking(remarks)


def behind_checks(trace: Trace) -> Report | None:
    """For one run that raised though its results are finite: the NaN that its checks saw."""
    if not (causes := _Search(trace, list(trace.parts), None, from_checks=True).causes()):
        return None
    symptom = Symptom.FAILS_A_CHECK(where=wording.moment(causes[0].record))
    causes = [replace(cause, certain=False) for cause in causes[:CAUSES]]
    return Report(Asks.HEALTH, symptom, causes=causes, a=trace)


def _plain_is_finite(part: Part, given: bool | None) -> bool | None:
    """None if that is unknown; or no alibi, as where the trace has a fault or rounds each op."""
    if given is None and part.plain is not None:
        given = not part.plain[:, log.NAN : log.ZERO].any()
    options = Options.from_json(part.table.options) if given else None
    return None if options and (options.fault or options.strict) else given


def symptom_of(cause: Cause, when: str = "") -> Note:
    record, where = cause.record, wording.moment(cause.record)
    inf = not record.nan_count or (cause.kind in ("overflow", "pole") and record.inf_count)
    if inf and cause.chain:
        return Symptom.INF_TURNS_NAN(where=where, when=when)
    return Symptom.NON_FINITE(what=INF if inf else NAN, where=where, when=when)


def _caveats(cause: Cause, *, several: bool) -> Iterator[Note]:
    if cause.kind == "argument" and (several or cause.record.step):
        yield Remark.FROM_OUTSIDE()
    if len(cause.record.fused) > 1:
        yield Remark.LIKELIEST_OP()
    if not cause.certain and not cause.suspects:
        yield Remark.LIKELIEST_ORIGIN()


class _Search:
    """One execution. A walk that ends at a collective goes on, at its operands, on each device."""

    def __init__(
        self, trace: Trace, execution: Execution, fetch: Fetch | None, *, from_checks: bool = False
    ) -> None:
        self._from_checks = from_checks
        self._trace, self._parts, self._fetch = trace, execution, fetch
        self._table = execution[0].table
        self._crossings: dict[tuple[int, tuple[int, ...], str], Demand] = {}
        self._explained: set[tuple[int, tuple[int, ...], str]] = set()
        self._sources: set[Node] = set()
        self.gaps: list[Note] = []
        self._passed: dict[int | None, NDArray[np.bool_]] = {}
        self.non_finite = 0
        self.masking: Part | None = None
        """The first log that has a NaN or an inf."""

    def causes(self) -> list[Cause]:
        if not results.all_recorded(self._table):
            self.gaps.append(Gap.RESULT_UNSEEN())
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
        if len(self._sources) == len(ranked) == 1 and not ranked[0].suspects:  # there is no other
            return [replace(ranked[0], certain=True)]
        return ranked

    def _screen(self, part: Part) -> bool:
        """Whether a log has any NaN or inf. Most have none, and are never decoded."""
        with executions.visiting(self._trace, part):
            if part.lost:
                self.gaps.append(Gap.LOST())
            if not (part.rows[:, log.NAN : log.ZERO].any() or self._known_non_finite):
                return False
            at = np.flatnonzero(part.columns.nan_count | part.columns.inf_count)
            own = self._table.column("per_device")[part.columns.site[at]] > 0
            self.non_finite += len(at) if part is self._parts[0] else int(own.sum())
            self.masking = self.masking or (part if len(at) else None)
            return bool(len(at)) and not part.lost

    @property
    def _known_non_finite(self) -> bool:
        """Constants' records are in the table, not in the log."""
        span = slice(4 * log.NAN, 4 * log.ZERO)
        known = np.flatnonzero(self._table.column("follows") != NONE).tolist()
        return any(any(self._table.sites[i].known[span]) for i in known)

    def _on(self, part: Part) -> list[_Found]:
        flow = Flow(part.columns, repeats.repeated(part.columns))
        walk = Walk(flow, {})
        found = self._walk(part, walk)
        unsure = any(not cause.certain for _, cause in found)
        if self._fetch and unsure and walk.unsure and len(self._sources) > 1:
            frames, device = part.columns.frames, part.device if len(self._parts) > 1 else None
            points = {Point(n, frames.iteration(f), device): (n, f) for n, f in walk.unsure}
            values = {points[point]: value for point, value in self._fetch(list(points)).items()}
            found = self._walk(part, Walk(flow, values)) or found
        return found

    def _walk(self, part: Part, walk: Walk) -> list[_Found]:
        found = []
        for what in (NAN, INF):
            starts = dict.fromkeys(self._starts(walk.flow, what), Demand())
            starts |= self._from_other_devices(walk, what)
            made = walk.sources(starts, what)
            self._pass(part, walk, what)
            earliest: dict[tuple[int, str], Source] = {}
            self._sources |= {source.node for source in made}
            for source in sorted(made, key=lambda x: (not x.demand.some, x.record)):
                earliest.setdefault((source.node[0], source.kind), source)
                self._cross(part, source)
            found += [self._cause(part, walk, source) for source in earliest.values()]
        return found

    def _pass(self, part: Part, walk: Walk, what: str) -> None:
        """Note the records on the way to a result: a device's own, and once, the whole arrays."""
        columns = part.columns
        passed = (columns.nan_count if what == NAN else columns.inf_count) > 0
        passed &= np.isin(columns.site, list(walk.visited))
        own = self._table.column("per_device")[columns.site] > 0
        for device, some in ((part.device, passed[own]), (None, passed[~own])):
            self._passed[device] = self._passed.get(device, False) | some

    @property
    def followed(self) -> int:
        return sum(int(each.sum()) for each in self._passed.values())

    def _starts(self, flow: Flow, what: str) -> Iterator[Node]:
        """The results; or the first NaN at each site that a check tests."""
        if not self._from_checks:
            yield from ((i, 0) for i in self._table.results if i != NONE)
        elif what == NAN:
            holding = np.flatnonzero(flow.columns.nan_count)
            sites, first = np.unique(flow.columns.site[holding], return_index=True)
            tested = np.isin(sites, list(checks.tested(self._table)))
            yield from map(flow.node, holding[first[tested]].tolist())

    def _cross(self, part: Part, source: Source) -> None:
        number, frame = source.node
        if self._table.sites[number].collective and len(self._parts) > 1:
            key = number, part.columns.frames.iteration(frame), source.what
            self._crossings.setdefault(key, source.demand._replace(mask=None))

    def _from_other_devices(self, walk: Walk, what: str) -> dict[Node, Demand]:
        starts = {}
        for key, demand in self._crossings.items():
            node = walk.flow.at(*key[:2]) if key[2] == what else None
            for operand in walk.flow.operands(node) if node else ():
                if walk.carriers([operand], what):
                    starts[operand] = demand
                    self._explained.add(key)
        return starts

    def _cause(self, part: Part, walk: Walk, source: Source) -> _Found:
        """An overflow or an argument is the origin of the NaN that comes of its inf. A pole or a
        mask is only its background, since those are how correct programs say "infinite"."""
        site, operands = self._table.sites[source.node[0]], walk.operands(source.node)
        chain: tuple[Record, ...] = ()
        origin = source
        if source.kind == "invalid" and origins.needs_inf(site, operands):
            starts = dict.fromkeys(walk.flow.operands(source.node), Demand())
            if infs := sorted(walk.sources(starts, INF), key=_rank):
                chain = self._record(part, infs[0]), self._record(part, source)
                origin = infs[0] if _is_to_blame(infs[0]) else source
        site, operands = self._table.sites[origin.node[0]], walk.operands(origin.node)
        unseen = tuple(self._table.sites[i].origin for i in walk.unseen(origin.node))
        why = origins.why(origin.kind, site, operands, origin.what)
        why = indices.why(walk.flow, origin.node, walk.stats) if origin.kind == "index" else why
        entry = self._entry(part, walk, origin) if origin.kind == "argument" else ()
        cause = Cause(
            origin.kind, self._record(part, origin),
            "It is this op, or a suspect that was not observed." if unseen else why,
            function=self._table.name, chain=chain, entry=entry, suspects=unseen,
            certain=source.demand.some and not unseen,
        )  # fmt: skip
        return _Found(_rank(origin._replace(demand=source.demand)), cause)

    def _record(self, part: Part, source: Source) -> Record:
        record, traits = record_at(part, source.record), self._table.sites[source.node[0]].traits
        if source.kind == "overflow" and source.what == NAN and record.fused:
            return placed_at(record, record.fused[traits.narrow_op])
        return best_line(
            record, [{"gather"}] if source.kind == "index" else origins.LIKELY[source.what]
        )

    def _entry(self, part: Part, walk: Walk, source: Source) -> tuple[Record, ...]:
        """On an argument's way to a result: the first op to compute with it, and the last that
        masks some values and let it through."""
        node, path = source.node, []
        while (node := walk.users.get((node, source.what), (NONE, 0)))[0] != NONE:
            site, index = self._table.sites[node[0]], walk.flow.index(node)
            if index is not None and site.kind == Kind.VALUE and site.origin.file:
                path.append((index, set(ops.inside(site))))
        used = [index for index, names in path if not names <= ops.MOVING][:1]
        passed = [index for index, names in path if names & {"select", "gather"}][-1:]
        return tuple(record_at(part, index) for index in dict.fromkeys(used + passed))


def _is_to_blame(inf: Source) -> bool:
    return inf.kind in ("overflow", "argument")


def _rank(source: Source) -> tuple[Any, ...]:
    """What surely reaches a result goes first, and what is deliberate last. Then the earliest;
    or, among the doubtful, the latest, which has had the fewest chances to be masked."""
    deliberate = (source.kind == "argument" and source.what == INF) + 2 * (
        source.kind == "constant"
    )
    if source.demand.some:
        return False, deliberate, False, 0, source.record
    unlikely = not source.demand.chance  # a kernel that could have made its own, and need not have
    return unlikely, deliberate, True, -source.demand.chance, -source.node[0], source.record
