"""The verdict on a run that went wrong with no NaN."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hlosum.analysis import evidence, executions, ops, wording
from hlosum.analysis.evidence import Evidence
from hlosum.analysis.notes import Checked, Gap, Note, Remark, Symptom
from hlosum.analysis.report import Asks, Cause, Report
from hlosum.analysis.training import alarms
from hlosum.analysis.training.alarms import Alarm, Kind
from hlosum.analysis.training.history import History, histories
from hlosum.analysis.training.onset import Onset, Search
from hlosum.analysis.training.roles import Dataflow, Roles
from hlosum.formats.sites import ARGUMENT, NONE, RESULT
from hlosum.traces.record import Record
from hlosum.traces.trace import Trace


class Raised(NamedTuple):
    history: History
    roles: Roles
    alarm: Alarm

    @property
    def call(self) -> int:
        return self.history.at(self.alarm.row)[0][0].call


def spike_origin(trace: Trace) -> Report:
    """The first alarm of any function, and the value behind it that left its usual range first."""
    flows = {table: Dataflow(table) for table in trace.tables}
    gaps, raised = list(evidence.unrecorded(trace)), list[Raised]()
    judged, passed_over = list[executions.Execution](), list[executions.Execution]()
    for history in histories(trace):
        roles = Roles(history, flows)
        if alarm := alarms.first(history.steps, history.sums, roles):
            raised.append(Raised(history, roles, alarm))
        watched = history.sums.finite[:, roles.losses | roles.inputs].any(axis=1)
        (judged if watched.sum() >= alarms.STEPS else passed_over).extend(history.executions)
        gaps += [Gap.LOST()] * history.lost
        for table in history.columns:
            unseen = np.flatnonzero(flows[table].losses & (history.columns[table] == NONE))
            gaps += [Gap.RESULT_UNSEEN()] * any(table.sites[i].skip for i in unseen.tolist())
    if raised:
        return explained(trace, min(raised, key=lambda each: each.call))
    gaps += [Gap.FEW_STEPS(steps=alarms.STEPS)] * (bool(trace.parts) and not judged)
    checked = Checked.IN_RANGE(calls=executions.described(judged))
    found = Evidence(checked, len(judged) + len(trace.missed), len(judged), tuple(gaps))
    remarks = [Remark.NOT_JUDGED(calls=executions.described(passed_over))] * bool(passed_over)
    return Report(Asks.HEALTH, evidence=found, remarks=tuple(remarks), a=trace)


def explained(trace: Trace, raised: Raised) -> Report:
    history, roles, alarm = raised
    search = Search(history, roles)
    cause = _cause(history, search, onset := search.onset(alarm))
    shown = max(history.records(alarm.row, alarm.column), key=size_of)
    change = f" from {alarm.before:.4g} to {alarm.after:.4g}" * math.isfinite(alarm.after)
    others = search.others(onset)
    remarks = [
        Remark.ALARM(
            what=wording.place(shown), did=alarm.kind.value, change=change, step=shown.step
        ),
        *[Remark.WITH_OTHERS(weights=wording.count(others, "other weight"))] * (others > 1),
        *[Remark.ASK_FOR_NAN()] * (alarm.kind is Kind.NON_FINITE),
    ]
    return Report(Asks.HEALTH, symptom_of(cause), causes=[cause], remarks=tuple(remarks), a=trace)


def symptom_of(cause: Cause) -> Note:
    when = f", in step {cause.record.step} of {cause.function}"
    return Symptom.LEFT_ITS_RANGE(where=wording.moment(cause.record), when=when)


def size_of(record: Record) -> float:
    if record.nan_count or record.inf_count:
        return math.inf
    return max(abs(record.min or 0), abs(record.max or 0)) if record.rms is None else record.rms


def _cause(history: History, search: Search, onset: Onset) -> Cause:
    row, column, kind, clearest = onset
    recorded = np.flatnonzero(history.sums.finite[:, column])
    earlier, clearest = recorded[recorded < row], max(row, *recorded[recorded <= clearest][-1:], 0)
    usual = history.records(int(earlier[-1] if len(earlier) else recorded[-1]), column)
    before = {(each.iteration, each.device): each for each in usual}

    def change(record: Record) -> float:
        other = before.get((record.iteration, record.device))
        return abs(math.log((size_of(record) or 1e-300) / ((other and size_of(other)) or 1e-300)))

    # Of a loop's trips and the devices, the first that has much of the change.
    clear = history.records(clearest, column)
    last = next(each for each in clear if change(each) >= max(map(change, clear)) / 2)
    place = last.iteration, last.device
    found = (
        each for each in history.records(row, column) if (each.iteration, each.device) == place
    )
    record, other = next(found, last), before.get(place, usual[0])
    why = f"Its root mean square {kind.value} from {size_of(other):.4g} to {size_of(last):.4g}"
    why += f" by step {last.step}." if kind is Kind.GROWTH else "."
    if record.op not in (ARGUMENT, RESULT) and (name := _becomes(history, row, record)):
        why += f" It is the next step's {name}."
    return Cause(
        kind.name.lower(), record, why, other, history.function.label,
        entry=tuple(_around(history, search, onset)),
    )  # fmt: skip


def _becomes(history: History, row: int, record: Record) -> str:
    """The argument that a result is given back as."""
    for part in history.at(row + 1)[0] if row + 1 < len(history.steps) else ():
        for site in part.columns.site[part.columns.checksum == record.checksum].tolist():
            if ops.is_argument(part.table.sites[site]):
                return part.table.sites[site].origin.name
    return ""


def _around(history: History, search: Search, onset: Onset) -> Iterator[Record]:
    """For an argument: the op that wrote it a step before, and the first to compute with it."""
    if history.sites[onset.column].origin.op != ARGUMENT:
        return
    if (writer := search.writer(onset.row, onset.column)) != NONE:
        yield history.records(onset.row - 1, writer)[0]
    table = history.table_at(onset.row)
    column_of = history.columns[table]
    same = set(np.flatnonzero(column_of == onset.column).tolist())
    for i, site in enumerate(table.sites):
        if same.isdisjoint(site.operands):
            continue
        computes = site.origin.file and not ops.MOVING.issuperset(ops.inside(site))
        if computes and column_of[i] != NONE and (read := history.records(onset.row, column_of[i])):
            yield read[0]
            return
        same.add(i)
