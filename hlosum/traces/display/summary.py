"""What ran, where, what was skipped or missed, and anything non-finite."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hlosum.traces.display import words
from hlosum.traces.record import Record, record_at
from hlosum.traces.text import count

if TYPE_CHECKING:
    from hlosum.traces.trace import Trace

_LISTED = 20


@dataclass
class Function:
    name: str
    label: str
    level: str
    records: int
    steps: list[range]
    devices: set[int]

    def __str__(self) -> str:
        text = f"{self.label} at {self.level} level: {count(self.records, 'record')}"
        first, last = min(span[0] for span in self.steps), max(span[-1] for span in self.steps)
        if first < last:
            text += f", {sum(map(len, self.steps)):,} steps from {first} to {last}"
        elif last:
            text += f", step {last}"
        return text + (f", {len(self.devices)} devices" if len(self.devices) > 1 else "")


class NonFinite(NamedTuple):
    records: int = 0
    first: Record | None = None


class Summary:
    def __init__(self, trace: Trace) -> None:
        self.trace, tally = trace, trace.tally
        self.measured = all(table.measured for table in trace.tables)
        self.nan, self.inf = map(self._non_finite, ("nan", "inf"))
        self.lost = tally.lost
        self.longest_iteration = len(words.trips(tuple(tally.trips)))
        """In characters."""
        self.functions = [
            Function(function.name, function.label, level, ran.records, ran.steps, ran.devices)
            for (function, level), ran in tally.ran.items()
        ]
        self.records = sum(function.records for function in self.functions)
        self.skipped = Counter(each.reason for each in trace.skipped)
        self.missed = [(tally.missed[key], first) for key, first in tally.first_missed.items()]
        """For each function and reason: how many calls, and the first."""

    def _non_finite(self, kind: str) -> NonFinite:
        if (part := self.trace.tally.first_non_finite.get(kind)) is None:
            return NonFinite()
        at = np.flatnonzero(getattr(part.columns, f"{kind}_count"))[0]
        first = record_at(part, int(at))
        return NonFinite(self.trace.tally.non_finite[kind], first)

    @property
    def complete(self) -> bool:
        return self.trace.finished and not self.lost and not self.missed

    def facts(self) -> list[tuple[str, str]]:
        """Labels and sentences. They hold users' names as they are."""
        facts = _labelled("ran", list(map(str, self.functions)) or ["nothing"])
        facts.append(("on", self.place))
        if self.lost and self.measured:
            advice = "give a larger capacity, or filter the sites"
            facts.append(("incomplete", f"{count(self.lost, 'row')} did not fit: {advice}"))
        elif self.lost:
            facts.append(("incomplete", "a log is full, so what came later is missing"))
        if not self.trace.finished:
            facts.append(("incomplete", "the recording is still running, or was cut off"))
        facts += _labelled("missed", [first.described(times) for times, first in self.missed])
        facts += [("skipped", f"{count(n, 'site')}: {why}") for why, n in self.skipped.items()]
        if not self.measured:
            return [*facts, ("non-finite", "unknown: XLA's format holds checksums only")]
        for label, found in (("NaN", self.nan), ("inf", self.inf)):
            if found.first:
                where = words.located(found.first)
                facts.append((label, f"in {count(found.records, 'record')}, first {where}"))
        if not (self.nan.first or self.inf.first):
            facts.append(("non-finite", "none in the records"))
        return facts

    @property
    def place(self) -> str:
        said = self.trace.provenance
        platform, device = said.get("platform", ""), said.get("device", "")
        parts = [platform, "" if device == platform else device]
        parts += [f"{said['devices']} devices"] if said.get("devices", "1") != "1" else []
        parts += [f"{name} {said[name]}" for name in ("jax", "hlosum") if name in said]
        parts += [f"{said['algorithm']} checksums"] if "algorithm" in said else []
        parts += [f"XLA_FLAGS={said['xla_flags']}"] if said.get("xla_flags") else []
        return ", ".join(filter(None, parts)) or "unknown"

    def to_dict(self) -> dict[str, Any]:
        functions = [
            vars(each)
            | {"steps": sorted(set().union(*each.steps)), "devices": sorted(each.devices)}
            for each in self.functions
        ]
        non_finite = {
            name: {"records": found.records, "first": found.first and found.first.to_dict()}
            for name, found in (("nan", self.nan), ("inf", self.inf))
        }
        return {
            "functions": functions,
            "provenance": dict(self.trace.provenance),
            "complete": self.complete,
            "lost": self.lost if self.measured or not self.lost else None,
            "missed": [first._asdict() | {"calls": times} for times, first in self.missed],
            "skipped": [each._asdict() for each in self.trace.skipped],
            "non_finite": non_finite if self.measured else None,
        }


def _labelled(label: str, texts: list[str]) -> list[tuple[str, str]]:
    more = [f"and {len(texts) - _LISTED:,} more"] if len(texts) > _LISTED else []
    return [(label, text) for text in texts[:_LISTED] + more]
