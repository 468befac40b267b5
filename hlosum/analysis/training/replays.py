"""The verdict on one incident, from the job's own records and those of its replays."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from hlosum.analysis import executions, ops, wording
from hlosum.analysis.diff import flips
from hlosum.analysis.executions import Execution
from hlosum.analysis.nan.search import behind_checks, nan_origin, symptom_of
from hlosum.analysis.notes import Remark, Symptom
from hlosum.analysis.replicas import odd_replica
from hlosum.analysis.report import Asks, Cause, Report
from hlosum.analysis.training import alarms, incidents, spike
from hlosum.analysis.training.history import histories
from hlosum.analysis.training.incidents import Incident, Trouble
from hlosum.analysis.training.roles import Dataflow, Roles
from hlosum.analysis.training.series import LEAST
from hlosum.formats.sites import ARGUMENT, NONE, RESULT
from hlosum.traces import folders
from hlosum.traces.part import Part
from hlosum.traces.record import Record, record_at
from hlosum.traces.trace import Trace, load

_SEEN = {
    Trouble.NAN: "{where} has a NaN",
    Trouble.INF: "{where} has an inf",
    Trouble.REPLICAS: "the copies of {where} disagree",
    Trouble.SPIKE: "{where} left its usual range",
}


class Replayed:
    def __init__(self, folder: Path, incident: Incident) -> None:
        self._folder, self._incident = folder, incident
        self._asks = Asks.SAMENESS if incident.trouble is Trouble.REPLICAS else Asks.HEALTH
        self._first, self._again = self._trace(incidents.FIRST), self._trace(incidents.AGAIN)

    def _trace(self, name: str) -> Trace:
        has_files = folders.files(self._folder / name)
        return load(self._folder / name) if has_files else Trace([], {})

    def report(self) -> Report:
        incident = self._incident
        when = f", in step {incident.step} of {incident.function}"
        if not self._replayed:
            report = self._unexplained(when)
        elif not self._shows_again():
            report = self._transient(when)
        elif incident.trouble is Trouble.SPIKE:
            report = self._spike() or self._unexplained(when)
        elif incident.trouble is Trouble.REPLICAS:
            found = odd_replica(self._trace(incidents.KERNELS))
            report = found if found.symptom else odd_replica(self._again)
        else:
            report = self._non_finite() or self._unexplained(when)
        remarks = [Remark.REPLAY_STOPPED(why=incident.failure)] * bool(incident.failure)
        bundle = self._folder / incidents.BUNDLE
        return report.remarking(remarks + [Remark.BUNDLE(path=bundle)] * bundle.exists())

    def _at_the_alarm(self, trace: Trace) -> list[Record]:
        """The records of the value in which it showed, one for each device."""
        return [
            record_at(part, index)
            for part in self._execution(trace)
            for index in np.flatnonzero(part.columns.site == self._incident.site).tolist()
        ]

    def _execution(self, trace: Trace) -> Execution:
        return _by_step(trace).get((self._incident.function, self._incident.step), [])

    @cached_property
    def _replayed(self) -> bool:
        return bool(self._execution(self._again))

    @cached_property
    def _seen(self) -> list[Record]:
        return self._at_the_alarm(self._first)

    def _shows_again(self) -> bool:
        trouble, again = self._incident.trouble, self._at_the_alarm(self._again)
        if trouble is Trouble.REPLICAS:
            return bool(odd_replica(self._again).symptom)
        if not self._seen:  # the step raised
            return True
        if trouble is Trouble.SPIKE:
            sizes = (max(map(spike.size_of, each), default=0) for each in (self._seen, again))
            return math.isclose(*sizes, rel_tol=0.2)
        return any(x.nan_count if trouble is Trouble.NAN else x.inf_count for x in again)

    @property
    def _what(self) -> str:
        where = wording.place(self._seen[0]) if self._seen else "a result"
        return _SEEN[self._incident.trouble].format(where=where)

    def _unexplained(self, when: str) -> Report:
        """That a step raised proves no NaN."""
        proved = self._seen or self._incident.trouble is Trouble.REPLICAS
        symptom = Symptom.WATCHED(what=self._what, when=when) if proved else None
        return Report(self._asks, symptom, a=self._first)

    def _differences(self) -> Iterator[tuple[Part, Part, int, int]]:
        """The records that differ from the replay's, in the first step that has any."""
        again = _by_step(self._again)
        for key, execution in _by_step(self._first).items():
            theirs = {part.device: part for part in again.get(key, ())}
            found = []
            for a in execution:
                if b := theirs.get(a.device):
                    _, i, j = np.intersect1d(a.columns.site, b.columns.site, return_indices=True)
                    differs = a.columns.checksum[i] != b.columns.checksum[j]
                    found += [(a, b, *each) for each in zip(i[differs], j[differs], strict=True)]
            if found:
                yield from sorted(found, key=lambda each: each[0].columns.site[each[2]])
                return

    def _transient(self, when: str) -> Report:
        report, found = self._unexplained(when), list(self._differences())
        if not found:
            return report
        a, b, i, j = found[0]
        if ops.is_argument(a.table.sites[a.columns.site[i]]):
            return report.remarking([Remark.INPUT_CHANGED(where=wording.place(record_at(a, i)))])
        if not self._incident.steady:
            return report.remarking([Remark.UNSTEADY()] * (not self._incident.failure))
        devices = self._at_fault(found)
        a, b, i, j = next(each for each in found if each[0].device in devices)
        flip = flips.flipped(a.columns.take([i]), b.columns.take([j]))
        why = "It is the first result to differ from two replays, which agree in every bit."
        why += f" Bit {flip.bit} of element {flip.element:,} is flipped." if flip else ""
        cause = Cause(
            "transient", record_at(a, i), why, record_at(b, j), self._incident.function,
            devices=tuple(devices), certain=len(devices) == 1,
            element=flip and flip.element, bit=flip and flip.bit,
        )  # fmt: skip
        names = {each[0].device: each[0].device_name for each in found}
        on = " or ".join(f"device {device} ({names[device]})" for device in devices)
        symptom = Symptom.TRANSIENT(what=self._what, when=when, devices=on)
        remarks = (Remark.TRANSIENT_LINE(), *[Remark.SPREAD()] * (len(devices) > 1))
        return Report(self._asks, symptom, causes=[cause], remarks=remarks, a=self._first)

    @staticmethod
    def _at_fault(found: list[tuple[Part, Part, int, int]]) -> list[int]:
        """A collective hands a fault to every device. A value that none made shows whose."""
        by_site: dict[int, set[int]] = {}
        for a, _, i, _ in found:
            by_site.setdefault(int(a.columns.site[i]), set()).add(a.device)
        fewest = min(by_site.values(), key=len)
        return sorted(fewest)

    def _non_finite(self) -> Report | None:
        """Each op tells the line best, but observing each can hide a NaN."""
        for name in (incidents.OPS, incidents.KERNELS, incidents.AGAIN):
            trace = self._trace(name)
            found: Report | None = nan_origin(trace)
            if found and not found.causes and not self._seen and trace.parts:
                return behind_checks(trace) if name == incidents.OPS else None
            if found and found.causes:
                cause = found.causes[0]
                when = f", in step {cause.record.step} of {self._incident.function}"
                return replace(found, symptom=symptom_of(cause, when))
        return None

    def _spike(self) -> Report | None:
        """The job's own record reaches further back, and the replay's has every kernel."""
        record = self._folder.parent
        whole = self._located(load(record) if folders.files(record) else self._first)
        whole = whole or self._located(self._first)
        kernels = self._trace(incidents.KERNELS)
        began = whole.first.step if whole and whole.first else self._incident.step
        if kernels.parts and kernels.parts[0].step <= max(0, began - LEAST):
            finer = self._located(kernels)
            if finer and finer.first and not _is_result(kernels, finer.first, whole):
                return finer
        return whole

    def _located(self, trace: Trace) -> Report | None:
        incident, seen = self._incident, self._seen[:1]
        flows = {table: Dataflow(table) for table in trace.tables}
        for history in histories(trace):
            if not (
                seen
                and history.function.label == incident.function
                and incident.step in history.steps
            ):
                continue
            row, since = history.steps.searchsorted([incident.step, incident.since]).tolist()
            table = history.table_at(row)
            if seen[0].op == ARGUMENT:
                arguments = (i for i, x in enumerate(table.sites) if ops.is_argument(x))
                site = next(
                    (i for i in arguments if table.sites[i].origin.name == seen[0].name), NONE
                )
            else:
                count = len(self._execution(self._first)[0].table.results)
                site = table.results[seen[0].result - count]
            if site != NONE and (column := history.columns[table][site]) != NONE:
                kind = alarms.Kind[incident.kind]
                alarm = alarms.Alarm(row, column, kind, since, incident.before, incident.after)
                return spike.explained(trace, spike.Raised(history, Roles(history, flows), alarm))
        return None


def _is_result(kernels: Trace, record: Record, whole: Report | None) -> bool:
    """Whether a kernel only makes the result that `whole` blames, and has a better name for."""
    if not (whole and whole.a and whole.first and whole.first.op == RESULT):
        return False
    return record.step == whole.first.step and record.site in kernels.tables[0].results


def _by_step(trace: Trace) -> dict[tuple[str, int], Execution]:
    return {
        (each[0].function.label if each[0].function else "", each[0].step): each
        for each in executions.executions(trace)
    }
