"""Silent data corruption: values that must be equal on several devices, and are not.

Two devices' logs are compared as two runs would be. Most differences are by design: they start
at a sharded argument, a collective, or an op that knows which device it is on. A difference that
starts anywhere else is a fault, and so is one in a value that is declared to be replicated.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np

from hlosum import progress
from hlosum.analysis import evidence, executions, ops, wording
from hlosum.analysis.diff import results, roots
from hlosum.analysis.diff.blame import Blame
from hlosum.analysis.diff.estimate import Mask
from hlosum.analysis.diff.pairs import Alignment, Pairs
from hlosum.analysis.evidence import Evidence
from hlosum.analysis.executions import Execution
from hlosum.analysis.links import Links
from hlosum.analysis.notes import Checked, Gap, Note, Remark, Symptom
from hlosum.analysis.report import CAUSES, Asks, Cause, Coverage, Report
from hlosum.formats.sites import NONE, Kind, Site, SiteTable
from hlosum.traces.flow import Flow
from hlosum.traces.part import Part
from hlosum.traces.record import Record, record_at
from hlosum.traces.trace import Trace

_OWN_TO_A_DEVICE = frozenset({"partition_id", "replica_id", "custom_call", "rng", "infeed", "recv"})
_UNORDERED_ON_GPU = frozenset({"scatter", "select_and_scatter"})


def odd_replica(trace: Trace) -> Report:
    """The first execution in which a device disagrees with its replicas, and the device."""
    report, check, calls = (
        Report(Asks.SAMENESS, a=trace),
        _Check(trace),
        executions.executions(trace),
    )
    examined = 0
    for execution in progress.shown(calls, "Comparing replicas"):
        if causes := check.execution(execution):
            symptom = Symptom.DEVICE_DISAGREES(
                who=" or ".join(f"device {device}" for device in causes[0].devices),
                where=wording.place(causes[0].record),
                when=f", in {executions.described([execution])}",
            )
            more = len(causes[CAUSES:])
            report = replace(report, symptom=symptom, causes=causes[:CAUSES], more_causes=more)
            break
        examined += not check.gaps
    else:
        gaps = [
            *evidence.unrecorded(trace),
            *check.gaps,
            *[Gap.NO_REPLICAS()] * (not check.compared),
        ]
        checked = Checked.REPLICAS_AGREE(records=wording.count(check.compared, "record"))
        found = Evidence(checked, len(calls) + len(trace.missed), examined, tuple(gaps))
        report = replace(report, evidence=found).remarking([Remark.SHARDED()])
    faulty = report.causes[0].devices if report.causes else ()
    links = partial(check.links, {part: each for each in calls for part in each}, faulty)
    return replace(report, coverage=Coverage(check.compared), links=links)


class _Rules:
    """Which sites of a table may differ between devices though their operands do not."""

    def __init__(self, table: SiteTable, platform: str) -> None:
        self.alignment = Alignment(table, table)
        varying = _OWN_TO_A_DEVICE | (_UNORDERED_ON_GPU if platform != "cpu" else frozenset())
        self.free: Mask = np.array([self._is_free(table, s, varying) for s in table.sites], bool)
        self.labelled = [(i, site.replicas) for i, site in enumerate(table.sites) if site.replicas]
        self.groupings = {labels for _, labels in self.labelled}

    @staticmethod
    def _is_free(table: SiteTable, site: Site, varying: frozenset[str]) -> bool:
        entering = site.per_device and any(not table.sites[i].per_device for i in site.operands)
        return bool(
            ops.is_argument(site)
            or site.collective
            or (entering and site.kind == Kind.VALUE and table.level == "op")
            or not varying.isdisjoint(ops.inside(site))
        )

    def partners(self, devices: list[int]) -> list[tuple[int, int]]:
        """Each device with the first of every group that it is in."""
        found = set()
        for labels in self.groupings | {(0,) * (max(devices) + 1)}:
            first: dict[int, int] = {}
            found |= {(first.setdefault(labels[device], device), device) for device in devices}
        return sorted((a, b) for a, b in found if a != b)

    def declared(self, a: int, b: int) -> Mask:
        equal = np.zeros(len(self.free), bool)
        equal[[i for i, labels in self.labelled if labels[a] == labels[b]]] = True
        return equal

    def shared(self, found: roots.Roots, onset: roots.Onset, declared: Mask) -> Mask:
        """The sites at which two devices must agree: those that no difference by design reaches."""
        free = self.free & ~declared
        starts = free & (found.through | (onset.times(len(free)) != roots.NEVER))
        by_design = found.graph.spread(np.where(starts, 0, roots.NEVER), ~declared)
        return (by_design == roots.NEVER) & (self.alignment.a.column("per_device") > 0)


class _Check:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._rules = trace, dict[SiteTable, _Rules]()
        self.compared, self.gaps = 0, dict[Note, None]()

    def _rules_of(self, table: SiteTable) -> _Rules:
        if table not in self._rules:
            self._rules[table] = _Rules(table, self._trace.provenance.get("platform", ""))
        return self._rules[table]

    def links(
        self, calls: dict[Part, Execution], faulty: tuple[int, ...], part: Part
    ) -> Links | None:
        """With the device that has most in common with it, and if it can, one not at fault."""
        rules, own = self._rules_of(part.table), part.device

        def merit(other: Part) -> tuple[int, bool]:
            common = sum(labels[own] == labels[other.device] for labels in rules.groupings)
            return common, other.device not in faulty

        if not (others := [other for other in calls[part] if other is not part]):
            return None
        pairs = Pairs(rules.alignment, part, max(others, key=merit))
        onset, declared = (
            roots.onset(pairs, pairs.differs),
            rules.declared(own, pairs.part_b.device),
        )
        shared = rules.shared(roots.Roots(rules.alignment, [onset]), onset, declared)
        return Links.of(pairs).take(shared[pairs.a.site])

    def execution(self, execution: Execution) -> list[Cause]:
        parts, table = {part.device: part for part in execution}, execution[0].table
        if len(parts) < 2:
            return []
        if not results.all_recorded(table):
            self.gaps[Gap.RESULT_UNSEEN()] = None
        rules = self._rules_of(table)
        alarms: dict[tuple[int, tuple[int, ...]], list[tuple[int, int, int, Cause]]] = {}
        for a, b in rules.partners(list(parts)):
            with executions.visiting(self._trace, parts[a], parts[b]):
                self.gaps |= dict.fromkeys([Gap.LOST()] * bool(parts[a].lost or parts[b].lost))
                pairs = Pairs(rules.alignment, parts[a], parts[b])
                for index, cause in self._between(pairs, rules, rules.declared(a, b)):
                    key = cause.record.site, cause.record.iteration
                    alarms.setdefault(key, []).append((index, a, b, cause))
        ordered = sorted(alarms.values(), key=lambda each: min(index for index, *_ in each))
        causes = [self._vote(execution, each) for each in ordered[: CAUSES + 1]]
        # A fault on one device reaches the others' declared values through a collective.
        return [c for i, c in enumerate(causes) if not i or c.inputs_matched is not False]

    def _between(self, pairs: Pairs, rules: _Rules, declared: Mask) -> list[tuple[int, Cause]]:
        table, onset = pairs.alignment.a, roots.onset(pairs, pairs.differs)
        found, free = roots.Roots(pairs.alignment, [onset]), rules.free & ~declared
        unseen = free & found.through
        first = onset.times(len(free))
        self.compared += int(rules.shared(found, onset, declared)[pairs.a.site].sum())
        kinds = table.column("kind")
        pure = ~free & ((kinds == Kind.VALUE) | (kinds >= Kind.BEFORE))
        starts = [i for i in found.on(0, unseen).tolist() if pure[pairs.columns_a.site[i]]]
        late = [i for i in first[declared].tolist() if i != roots.NEVER and i not in starts]
        blame, alarms = Blame(pairs, recompiled=False), []
        for index in starts[:CAUSES]:
            cause = blame.explain(index)
            if cause.kind == "argument":
                why = "This argument is declared to be replicated, and its copies differ."
                cause = replace(cause, why=why)
            alarms.append((index, replace(cause, kind="replica")))
        for index in sorted(late)[: not starts]:
            why = "It is declared to be replicated. Its copies differ, and so do their inputs."
            pair = int(pairs.index_a.searchsorted(index))
            alarms.append((index, blame.at(pair, "replica", why, inputs_matched=False)))
        return alarms

    def _vote(self, execution: Execution, alarms: list[tuple[int, int, int, Cause]]) -> Cause:
        """The voters are the devices in dispute, and any other that has one of their values."""
        _, leader, _, cause = alarms[0]
        disputing = {device for _, a, b, _ in alarms if a == leader for device in (a, b)}
        records: dict[int, Record] = {}
        for part in execution:
            with executions.visiting(self._trace, part):
                flow = Flow(part.columns)
                node = flow.at(cause.record.site, cause.record.iteration)
                index = NONE if node is None else flow.index(node)
                if index is not None and index != NONE:
                    records[part.device] = record_at(part, index)
        values = {records[device].checksum for device in disputing}
        votes = Counter(r.checksum for r in records.values() if r.checksum in values)
        (common, most), (_, next_most) = votes.most_common(2)
        if most == next_most:
            why = f"{cause.why} No majority says which device is right."
            return replace(cause, why=why, devices=tuple(sorted(disputing)), certain=False)
        odd = sorted(device for device in disputing if records[device].checksum != common)
        right = next(record for record in records.values() if record.checksum == common)
        why = f"{cause.why} {most} devices agree on another value."
        return replace(cause, why=why, record=records[odd[0]], other=right, devices=tuple(odd))
