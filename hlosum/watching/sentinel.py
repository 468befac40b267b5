"""Looking at each step's records as they arrive, for a reason to replay."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from hlosum.analysis.training import alarms
from hlosum.analysis.training.history import Sums, Values
from hlosum.analysis.training.incidents import Incident, Trouble, disagreeing
from hlosum.analysis.training.roles import Dataflow, Roles
from hlosum.analysis.training.series import WINDOW
from hlosum.formats import log
from hlosum.formats.sites import SiteTable
from hlosum.watching.journal import Call
from hlosum.watching.programs import Watched

_RECENT, _EARLIER = 256, 256
"""The steps that are remembered: the first, the latest, and a sample of those between."""


class Sentinel:
    def __init__(self) -> None:
        self._memories = weakref.WeakKeyDictionary[Watched, _Memory]()
        self._flows = weakref.WeakKeyDictionary[SiteTable, Dataflow]()

    def look(self, calls: Sequence[Call], rows: log.Words) -> Iterator[Incident]:
        """At calls of one program that have the same sites on record."""
        program = calls[0].program
        if program not in self._memories:
            self._flows[program.table] = Dataflow(program.table)
            self._memories[program] = _Memory(program.table)
        if not rows.size:
            return
        memory, sites = self._memories[program], rows[0, 0, :, log.TAG].astype(np.int64) - 1
        memory.waiting += [(call.step, call.number, call.rows) for call in calls]
        # A NaN in the state spreads through all later steps, and has been explained.
        spreading = memory.seen[Trouble.NAN][
            [program.first_result + i for i in program.feeds]
        ].any()
        for trouble, word in (Trouble.NAN, log.NAN), (Trouble.INF, log.INF):
            found, is_result = log.field(rows, word).any(axis=1), sites >= program.first_result
            new = found & is_result & ~memory.seen[trouble][sites]
            if trouble is Trouble.INF and not calls[0].step and found[0, ~is_result].any():
                new &= ~found[0]  # a mask, or a best loss, that is handed on from the start
            for i, j in np.argwhere(new)[: int(not spreading)].tolist():
                yield _incident(trouble, calls[i], sites[j])
            memory.seen[trouble][sites] = found[-1]
        if len(program.local) > 1 and not memory.parted:
            odd = disagreeing(program.table, sites, program.local, rows)
            for i, j in np.argwhere(odd)[:1].tolist():
                memory.parted = True
                yield _incident(Trouble.REPLICAS, calls[i], sites[j])

    def spikes(self) -> Iterator[Incident]:
        """Among the calls since it was last asked."""
        for program, memory in list(self._memories.items()):
            if memory.waiting:
                yield from memory.spikes(program.function.label, dict(self._flows))


def _incident(trouble: Trouble, call: Call, site: int) -> Incident:
    return Incident(trouble, call.program.function.label, call.step, call.number, int(site))


class _Memory:
    def __init__(self, table: SiteTable) -> None:
        self.seen = {each: np.zeros(len(table.sites), bool) for each in (Trouble.NAN, Trouble.INF)}
        """Whether a result had such a value in its latest record."""
        self.parted, self.waiting = False, list[tuple[int, int, log.Words]]()
        self._table, self._values = table, Values([table])
        self._steps, self._sums = np.zeros(0, np.int64), Sums(0, len(self._values.sites))
        self._quiet_until = 0

    def spikes(self, function: str, flows: dict[SiteTable, Dataflow]) -> Iterator[Incident]:
        calls, self.waiting = sorted(self.waiting, key=lambda each: each[0]), []
        new, column_of = (
            Sums(len(calls), len(self._values.sites)),
            self._values.columns[self._table],
        )
        logs = [rows.reshape(-1, rows.shape[-1]) for _, _, rows in calls]
        new.add(self._table, column_of, list(enumerate(logs)))
        known = len(self._steps)
        self._steps = np.append(self._steps, [step for step, _, _ in calls])
        self._sums = self._sums.joined(new)
        start = max(known, int(self._steps.searchsorted(self._quiet_until)))
        alarm = alarms.first(self._steps, self._sums, Roles(self._values, flows), start)
        if alarm and alarm.kind is not alarms.Kind.NON_FINITE:
            step, number, _ = calls[alarm.row - known]
            self._quiet_until = 2 * step if alarm.kind is alarms.Kind.GROWTH else step + WINDOW
            yield Incident(
                Trouble.SPIKE, function, step, number, int((column_of == alarm.column).argmax()),
                alarm.kind.name, int(self._steps[max(alarm.since, 0)]),
                float(alarm.before), float(alarm.after),
            )  # fmt: skip
        self._forget()

    def _forget(self) -> None:
        count = len(self._steps)
        if count > WINDOW + _EARLIER + _RECENT:
            between = np.linspace(self._steps[WINDOW], self._steps[-_RECENT - 1], _EARLIER)
            kept = np.unique(
                np.r_[:WINDOW, self._steps.searchsorted(between), count - _RECENT : count]
            )
            self._steps, self._sums = self._steps[kept], self._sums.of(kept)
