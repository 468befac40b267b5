"""Totals over a trace. A recording stores them as it goes, so a summary need not read it all."""

from __future__ import annotations

import json
import weakref
from collections import Counter
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from hlosum.formats import log
from hlosum.formats.sites import SiteTable
from hlosum.traces.columns import Columns
from hlosum.traces.function import Function
from hlosum.traces.missed import Missed, Why
from hlosum.traces.part import Part

_COUNTED_WORDS = [log.TAG, log.NAN, log.NAN + 1, log.INF, log.INF + 1]


def added_by(part: Part, *, leading: bool) -> Columns:
    """Every device logs the whole arrays, so only an execution's `leading` part adds those."""
    if leading:
        return part.columns
    return part.columns.take(part.table.column("per_device")[part.columns.site] > 0)


@dataclass
class Ran:
    """One function's share."""

    records: int = 0
    steps: list[range] = field(default_factory=list)
    devices: set[int] = field(default_factory=set)

    @property
    def step_count(self) -> int:
        return sum(map(len, self.steps))

    def add_step(self, step: int) -> None:
        last = self.steps[-1] if self.steps else range(0)
        if last and step > last[-1] and (len(last) == 1 or step - last[-1] == last.step):
            self.steps[-1] = range(last[0], step + 1, step - last[-1])
        elif step not in last:
            self.steps.append(range(step, step + 1))


class _Counts(NamedTuple):
    records: int
    non_finite: dict[str, int]
    trips: list[int]


class Tally[Mark]:
    """A `Mark` finds a part again: the part itself, or its place in a file."""

    def __init__(self) -> None:
        self.ran: dict[tuple[Function, str], Ran] = {}
        """By function and level."""
        self.lost = 0
        self.trips: list[int] = []
        """The highest trip at each depth of loops."""
        self.non_finite = Counter[str]()
        """How many records have a `"nan"`, and how many an `"inf"`."""
        self.first_non_finite: dict[str, Mark] = {}
        self.missed = Counter[tuple[str, Why]]()
        self.first_missed: dict[tuple[str, Why], Missed] = {}
        self._latest: weakref.WeakKeyDictionary[SiteTable, dict[bool, tuple[bytes, _Counts]]]
        self._latest = weakref.WeakKeyDictionary()

    def add(self, part: Part, mark: Mark, *, leading: bool) -> None:
        counts = self._counts(part, leading)
        key = part.function or Function(part.table.name), part.table.level
        ran = self.ran.get(key) or self.ran.setdefault(key, Ran())
        ran.records += counts.records
        ran.add_step(part.step)
        ran.devices.add(part.device)
        self.lost += part.lost
        self._reach(counts.trips)
        for kind, number in counts.non_finite.items():
            self.non_finite[kind] += number
            self.first_non_finite.setdefault(kind, mark)

    def add_missed(self, missed: Missed, times: int = 1) -> None:
        self.missed[missed.function, missed.why] += times
        self.first_missed.setdefault((missed.function, missed.why), missed)

    def add_totals(self, other: Tally[Any]) -> None:
        """Another process's, but for its marks. A function that both ran has the same steps."""
        for key, theirs in other.ran.items():
            ours = self.ran.get(key, Ran())
            steps = max(ours, theirs, key=lambda each: each.step_count).steps
            self.ran[key] = Ran(ours.records + theirs.records, steps, ours.devices | theirs.devices)
        self.lost += other.lost
        self._reach(other.trips)
        self.non_finite += other.non_finite
        for which, missed in other.first_missed.items():
            self.add_missed(missed, other.missed[which])

    def _reach(self, trips: list[int]) -> None:
        if trips:
            self.trips = [max(two) for two in zip_longest(self.trips, trips, fillvalue=0)]

    def _counts(self, part: Part, leading: bool) -> _Counts:
        """Decoding is slow, and most steps have the sites and the NaNs of the step before."""
        latest = self._latest.setdefault(part.table, {})
        pattern = part.rows[:, _COUNTED_WORDS].tobytes()
        if leading not in latest or latest[leading][0] != pattern:
            added = added_by(part, leading=leading)
            found = {"nan": added.nan_count, "inf": added.inf_count}
            non_finite = {k: int(np.count_nonzero(v)) for k, v in found.items() if v.any()}
            trips = added.frames.iterations.max(axis=0).tolist()
            latest[leading] = pattern, _Counts(len(added), non_finite, trips)
        return latest[leading][1]

    def to_json(self) -> str:
        ran = [
            [*key, each.records, [(s.start, s.stop, s.step) for s in each.steps], [*each.devices]]
            for key, each in self.ran.items()
        ]
        missed = [[first, self.missed[key]] for key, first in self.first_missed.items()]
        totals = {"lost": self.lost, "trips": self.trips, "non_finite": self.non_finite}
        return json.dumps({"ran": ran, "missed": missed, "first": self.first_non_finite, **totals})

    @staticmethod
    def from_json(text: str) -> Tally[int]:
        stored, tally = json.loads(text), Tally[int]()
        for function, level, records, steps, devices in stored["ran"]:
            ran = Ran(records, [range(*span) for span in steps], set(devices))
            tally.ran[Function(*function), level] = ran
        for (function, step, call, why, detail), times in stored["missed"]:
            tally.add_missed(Missed(function, step, call, Why(why), detail), times)
        tally.lost, tally.trips = stored["lost"], stored["trips"]
        tally.non_finite, tally.first_non_finite = Counter(stored["non_finite"]), stored["first"]
        return tally
