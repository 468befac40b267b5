"""Which line loses the digits? The reference searches, and the real program confirms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from itertools import islice

from hlosum.analysis.notes import Note
from hlosum.formats.dtypes import DType
from hlosum.formats.options import Point
from hlosum.rewrite.reference import numbers, remedies
from hlosum.rewrite.reference.measurements import Measure
from hlosum.rewrite.reference.simulation import Switch
from hlosum.rewrite.reference.widening import FLOAT32, FLOAT64
from hlosum.running.subjects import Arrays
from hlosum.verdicts.auditing import explanations, lines, search, statements
from hlosum.verdicts.auditing.observations import Finding, Observation, observe
from hlosum.verdicts.auditing.reference import Reference
from hlosum.verdicts.auditing.statements import Why

EXPLAINS = 5
"""Simulated rounding explains a real error that is at most this many times larger."""

_MARGIN = 0.7
_FEW = 4
"""Lines that are weighed one by one. Past these an error is spread out, and groups will do."""

Line = tuple[Switch, ...]


def explains(simulated: float, real: float) -> bool:
    return simulated > 1 if math.isinf(real) else simulated * EXPLAINS >= real


def finding(reference: Reference) -> Finding | None:
    """None if rounding each op's result does not give the error, or the remedy is no cure."""
    return _Search(reference).finding()


class _Search:
    def __init__(self, reference: Reference) -> None:
        self._reference, self._listing = reference, reference.listing
        self._failing = reference.failing
        narrow = [s for s in reference.switches.rounding if self._dtype(s).bits < 64]
        self._lines = [*map(tuple, lines.by_line(reference, narrow, lambda s: s.sites[0]))]
        self._excess = cache(self._run)
        self._tried = cache(self._try)

    def _dtype(self, switch: Switch) -> DType:
        return self._listing.dtype(switch.sites[0])

    def _run(self, rounding: frozenset[Switch]) -> float:
        return self._reference.excess(self._reference.run(rounding=rounding), self._failing)

    def _only(self, some: Sequence[Sequence[Switch]]) -> float:
        return self._excess(frozenset(lines.flat(some)))

    def _without(self, some: Sequence[Line]) -> float:
        return self._only([line for line in self._lines if line not in some])

    def finding(self) -> Finding | None:
        real = self._reference.excess(self._reference.real, self._failing)
        if not self._lines or not explains(simulated := self._only(self._lines), real):
            return None
        goal = _MARGIN * (min(1, simulated / real) if math.isfinite(real) else 1)
        weights = self._weighed(goal)
        chosen = list(weights)
        if len(chosen) <= _FEW:  # XLA rounds less often than the reference, so fewer may do
            for line in reversed(chosen[1:]):
                fewer = [each for each in chosen if each != line]
                if self._without(fewer) <= goal or self._tried(tuple(fewer))[0]:
                    chosen = fewer
        if not self._tried(tuple(chosen))[0]:
            return None
        heavy = [line for line in chosen[:_FEW] if weights[line] >= weights[chosen[0]] / 2]
        top, switch = min(
            ((line, self._heaviest_op(line)) for line in heavy), key=lambda p: p[1].sites
        )
        return self._explained(switch, [top, *(x for x in chosen if x != top)], tuple(chosen))

    def _weighed(self, goal: float) -> dict[Line, float]:
        """The fewest of the heaviest lines whose repair meets the goal, with each one's error."""
        ranking, weights = search.heaviest(self._lines, self._only, _FEW), dict[Line, float]()
        for line, weight in islice(ranking, _FEW):
            weights[line] = weight
            if self._without(list(weights)) <= goal:
                return weights
        rest, known = list(ranking), list(weights)
        last = search.first_needed(rest, lambda s: self._without([*known, *dict(s)]) <= goal)
        return weights | dict(rest[: last + 1])

    def _try(self, chosen: tuple[Line, ...]) -> tuple[bool, DType, tuple[float, float]]:
        """Whether the real program is cured with those lines in a wider type, the nearest first."""
        reference, switches = self._reference, lines.flat(chosen)
        narrow = any(self._dtype(switch).bits < 32 for switch in switches)
        for floats in (FLOAT32, FLOAT64)[not narrow :]:
            module = remedies.widened(reference.module, _sites(switches), floats)
            results = reference.copy(module, f"trying {floats.name}").results()
            if cured := reference.excess(results) <= 1:
                break
        return cured, floats, lines.before_and_after(reference, results)

    def _explained(self, switch: Switch, chosen: list[Line], tried: tuple[Line, ...]) -> Finding:
        reference, (_, floats, errors) = self._reference, self._tried(tried)
        subtractions = explanations.subtractions(
            self._listing, [_sites(line) for line in chosen[:_FEW]]
        )
        seen = observe(reference, {*_sites(chosen[0]), *subtractions})
        own = [each for each in seen if each.point.site in switch.sites]
        kind, culprit, why = self._out_of_range(tried, own, errors[0]) or (
            "rounding",
            *(
                explanations.cancellation(seen, subtractions)
                or explanations.described(reference, switch.sites[0], own)
            ),
        )
        firsts = [culprit.site, *(line[0].sites[0] for line in chosen)]
        remedy = lines.remedy(reference, firsts, f"in {floats.name}", errors, cured=True)
        groups = lines.by_line(reference, firsts, int)
        others = tuple(group[0] for group in groups[1:])
        return Finding(kind, culprit, why, self._failing[0], errors[0], remedy, others=others)

    def _heaviest_op(self, line: Line) -> Switch:
        """Of two that lose about as much, the later only shows what the earlier lost."""
        ranked = search.heaviest(line, lambda some: self._only([some]), 2)
        best = list(islice(ranked, 2))
        return min((s for s, weight in best if weight >= best[0][1] / 2), key=lambda s: s.sites)

    def _out_of_range(
        self, chosen: tuple[Line, ...], seen: Sequence[Observation], before: float
    ) -> tuple[str, Point, Note] | None:
        """It is the range, and not the digits, if more of the one alone cures most of the error."""
        reference = self._reference
        over = next((each for each in seen if each[Measure.OUTSIDE]), None)
        under = max(seen, key=lambda each: each.share(Measure.TINY), default=None)
        if not (culprit := over or (under if under and under[Measure.TINY] else None)):
            return None
        module = remedies.unbounded(reference.module, _sites(lines.flat(chosen)))
        results: Arrays = reference.copy(module, "trying a wider range").results()
        if not lines.before_and_after(reference, results)[1] < before / 2:
            return None
        dtype, total = self._listing.dtype(culprit.point.site), culprit[Measure.ELEMENTS]
        if over:
            return "overflow", over.point, Why.OVERFLOWS(
                share=statements.share(over[Measure.OUTSIDE], total), dtype=dtype.name,
                extreme=statements.number(over[Measure.EXTREME]),
                limit=statements.number(numbers.largest(dtype)),
            )  # fmt: skip
        return "underflow", culprit.point, Why.UNDERFLOWS(
            share=statements.share(culprit[Measure.TINY], total), dtype=dtype.name,
            limit=statements.number(numbers.smallest_normal(dtype)),
            flushed=statements.share(culprit[Measure.FLUSHED], total),
        )  # fmt: skip


def _sites(switches: Sequence[Switch]) -> list[int]:
    return lines.flat(switch.sites for switch in switches)
