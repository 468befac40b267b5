"""From an alarm back to the value that left its usual range first."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hlosum.analysis.diff.roots import NEVER, graph_of
from hlosum.analysis.training import series
from hlosum.analysis.training.alarms import Alarm, Kind, recorded_together
from hlosum.analysis.training.history import Floats, History
from hlosum.analysis.training.roles import Roles, reached
from hlosum.analysis.training.series import BLOCK, LEAST, WINDOW, logarithm
from hlosum.formats.sites import ARGUMENT, NONE, SiteTable
from hlosum.traces.columns import Ints

_DEVIATIONS, _RUN_UP = 6, 4 * WINDOW
_GROWN, _OWN_JUMP, _SCHEDULE_JUMP = 1.5, 2.0, 3.0
_GROWN_BEFORE = {True: (_GROWN, 2.0), False: (3.0, 8.0)}
"""The least growth that explains a slow alarm, and a sudden one: of a weight, and of another value.
Logits grow several times in any healthy run."""


class Onset(NamedTuple):
    row: int
    column: int
    kind: Kind
    clearest: int
    """The row in which the departure is plainest."""


class Search:
    def __init__(self, history: History, roles: Roles) -> None:
        self._history, self._roles, self._sums = history, roles, history.sums

    def onset(self, alarm: Alarm) -> Onset:
        """A jump inside a step explains the least, since that is how slow growth ends. One in a
        schedule, an argument or an earlier step's update stands."""
        if alarm.kind is Kind.GROWTH:
            found = self._growth_behind(alarm) or self._own_onset(alarm)
            return self._schedule_before(found) or found
        sudden = self._jump_behind(alarm.row, alarm.column)
        if self._is_from_outside(sudden):
            return sudden
        if sudden.row == alarm.row and not self._roles.inputs[alarm.column]:
            sudden = self._weights_before(sudden) or sudden
        stands = sudden.row < alarm.row or self._roles.inputs[alarm.column]
        stands &= alarm.kind is Kind.JUMP
        # A steep climb also outruns what is usual, though no one step of it jumps.
        climbs = alarm.kind is Kind.JUMP and not self._jumps(sudden.row)[sudden.column]
        growth = self._growth_behind(alarm._replace(kind=Kind.GROWTH) if climbs else alarm)
        if stands and growth and not self._roles.schedules[growth.column]:
            growth = None
        return self._schedule_before(sudden._replace(clearest=alarm.row)) or growth or sudden

    def _table(self, row: int) -> tuple[SiteTable, Ints]:
        table = self._history.table_at(row)
        return table, self._history.columns[table]

    def _jumps(self, row: int) -> Floats:
        """The size of each value's change into a row, if it is far beyond its usual changes."""
        end = row - BLOCK if row >= LEAST + BLOCK else max(row, LEAST + BLOCK)
        first = max(0, end - WINDOW)
        changes = abs(np.diff(logarithm(self._sums.rms(rows=slice(first, end))), axis=0))
        changes[max(0, row - first - 1) : row - first + 1] = np.nan
        before = row - 1 if row else 1
        pair = logarithm(self._sums.rms(rows=[before, row]))
        change = abs(pair[1] - pair[0])
        change[self._sums.non_finite[row] & ~self._sums.non_finite[before]] = np.inf
        bound = np.fmax(_DEVIATIONS * series.median(changes), 1.5 * np.fmax.reduce(changes))
        return np.where(change >= np.fmax(bound, 0.01), change, 0)

    def _roots(self, row: int, strength: Floats, symptom: int | None) -> Floats:
        """`strength`, for the values with none of the others upstream, on the way to `symptom`."""
        table, column_of = self._table(row)
        departed = np.append(strength, 0)[column_of] > 0
        if symptom is not None:
            departed &= reached(table, column_of == symptom, backwards=True)
        numbers = np.arange(len(departed))
        times = np.where(departed, numbers, NEVER)
        earliest = graph_of(table).spread(times, np.ones(len(times), bool))
        roots = np.zeros(len(strength))
        columns = column_of[departed & (earliest == numbers)]
        roots[columns] = strength[columns]
        return roots

    def _jump_behind(self, row: int, column: int) -> Onset:
        """Upstream within a step, and through the state into the step before."""
        while True:
            roots = self._roots(row, self._jumps(row), column)
            column = int(roots.argmax()) if roots.any() else column
            if (writer := self.writer(row, column)) == NONE:
                return Onset(row, column, Kind.JUMP, row)
            row, column = row - 1, writer

    def _weights_before(self, onset: Onset) -> Onset | None:
        """One bad update can take a few steps to show in a noisy loss."""
        rows = range(max(LEAST, onset.row - BLOCK), onset.row + 1)
        jumps = [np.where(self._roles.inputs, self._jumps(row), 0) for row in rows]
        largest = max((each.max() for each in jumps), default=0)
        for row, each in zip(rows, jumps, strict=True):
            if largest and each.max() >= largest / 3:
                found = self._jump_behind(row, int(each.argmax()))
                return found if found.row < onset.row else None
        return None

    def others(self, onset: Onset) -> int:
        """How many more weights the same step's update made jump."""
        is_update = self._roles.results[onset.column] and not self._roles.losses[onset.column]
        if onset.kind is not Kind.JUMP or not is_update:
            return 0
        row = min(onset.row + (not self._roles.inputs[onset.column]), len(self._history.steps) - 1)
        return max(0, int((self._jumps(row)[self._roles.inputs] > 0).sum()) - 1)

    def writer(self, row: int, column: int) -> int:
        """The result of the step before that an argument is, by its checksum; or `NONE`."""
        if not row or self._history.sites[column].origin.op != ARGUMENT:
            return NONE
        wanted = {record.checksum for record in self._history.records(row, column)}
        table, column_of = self._table(row - 1)
        part = self._history.at(row - 1)[0][0]
        made = np.isin(part.columns.site, table.results)
        made &= np.isin(part.columns.checksum, np.array(list(wanted), np.uint64))
        found = (int(column_of[i]) for i in part.columns.site[made].tolist())
        return next((each for each in found if each != column), NONE)

    def _is_from_outside(self, onset: Onset) -> bool:
        is_argument = self._history.sites[onset.column].origin.op == ARGUMENT
        given = is_argument or self._roles.schedules[onset.column]
        return bool(given and np.log(_OWN_JUMP) <= self._jumps(onset.row)[onset.column])

    def _growth_behind(self, alarm: Alarm) -> Onset | None:
        last = max(0, alarm.row - (alarm.kind is not Kind.GROWTH))
        first = max(0, last - max(_RUN_UP, 2 * (last - alarm.since)))
        least = np.log(np.where(self._roles.inputs, *_GROWN_BEFORE[alarm.kind is Kind.GROWTH]))
        schedules = self._roles.schedules
        gains, bends = np.zeros(len(self._history.sites)), dict[int, tuple[Ints, int]]()
        for rows, columns in recorded_together(self._sums, self._roles.forward | schedules):
            rows = rows[(first <= rows) & (rows <= last)]
            if len(rows) < 4:
                continue
            levels = logarithm(self._sums.rms(columns, rows))
            whole = np.isfinite(levels).all(axis=0)
            columns, levels = columns[whole], levels[:, whole]
            at, gain, noise = series.bend(self._history.steps[rows] * 1.0, levels)
            top = np.take_along_axis(np.maximum.accumulate(levels), at[None], 0)[0]
            gain = np.minimum(gain, series.median(levels[-3:]) - top)
            grown = gain >= np.maximum(least[columns], _DEVIATIONS * noise)
            # A warm-up rises from the start, and then stops.
            grown &= ~schedules[columns] | ((at >= LEAST) & (levels[-1] > levels[-2]))
            gains[columns[grown]] = gain[grown]
            bends |= {c: (rows, k) for c, k in zip(columns.tolist(), at.tolist(), strict=True)}
        roots = self._roots(last, gains, None)
        roots = np.where(self._roles.inputs | schedules, gains, roots)
        # Weights grow as they learn, so an earlier start proves nothing among those.
        roots[self._roles.inputs & (roots < roots[self._roles.inputs].max(initial=0))] = 0
        rivals = np.flatnonzero((roots > 0) & (roots >= 0.6 * roots.max(initial=0))).tolist()
        onsets = [Onset(self._refined(c, *bends[c]), c, Kind.GROWTH, last) for c in rivals]
        earliest = min((onset.row for onset in onsets), default=0)
        early = [onset for onset in onsets if onset.row <= earliest + BLOCK]
        return max(early, key=lambda onset: roots[onset.column], default=None)

    def _refined(self, column: int, rows: Ints, at: int) -> int:
        """Growth that speeds up or levels off misleads a fit of it all, so fit its first part."""
        levels = logarithm(self._sums.rms([column], rows))
        noise = series.spread(np.diff(levels, axis=0))[0]
        for _ in range(3):
            start = max(0, at - WINDOW)
            base = series.median(levels[max(0, at - BLOCK) : at + 1])[0]
            clear = levels[at:, 0] > base + max(np.log(_GROWN), _DEVIATIONS * noise)
            end = at + (int(clear.argmax()) + 2 if clear.any() else len(clear))
            start = max(0, min(start, at - (end - at)))
            times = self._history.steps[rows[start:end]] * 1.0
            if len(times) < 4 or not np.isfinite(levels[start:end]).all():
                break
            at = start + int(series.bend(times, levels[start:end]).at[0])
        return int(rows[min(at + 1, len(rows) - 1)])

    def _own_onset(self, alarm: Alarm) -> Onset:
        """Nothing upstream grew. The value may have stepped up, behind something that did too."""
        rows = np.flatnonzero(self._sums.finite[: alarm.row + 1, alarm.column])
        levels = logarithm(self._sums.rms([alarm.column], rows))[:, 0]
        risen = levels > (np.log(abs(alarm.before)) + np.log(abs(alarm.after))) / 2
        surplus = np.cumsum(np.where(risen, 1, -1)[::-1])[::-1]
        at = int(np.where(rows > alarm.since, surplus, -len(rows)).argmax())
        sudden = self._jump_behind(int(rows[at]), alarm.column)
        if sudden.column != alarm.column and self._is_from_outside(sudden):
            return sudden
        return Onset(self._refined(alarm.column, rows, at), alarm.column, Kind.GROWTH, alarm.row)

    def _schedule_before(self, onset: Onset) -> Onset | None:
        """A schedule, such as a learning rate, that has just jumped beyond all that it had been."""
        columns = np.flatnonzero(self._roles.schedules)
        sizes = self._sums.rms(columns, slice(0, min(onset.row + BLOCK, onset.clearest) + 1))
        top = np.fmax.accumulate(sizes)
        beyond = (sizes[1:] >= _SCHEDULE_JUMP * top[:-1]) & (top[:-1] > 0)
        beyond[: max(LEAST, onset.row - 2 * LEAST)] = False
        for row in (1 + np.flatnonzero(beyond.any(axis=1))[:1]).tolist():
            return Onset(row, int(columns[beyond[row - 1].argmax()]), Kind.JUMP, row)
        return None
