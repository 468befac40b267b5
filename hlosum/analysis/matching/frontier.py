"""The frontier: where, on the way to a wrong result, one side's values stop having partners.

A value with no partner is innocent if a later one has, since two programs take different steps to
one end. What is left are the values that reach a wrong result without passing any that agrees.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby

import numpy as np

from hlosum.analysis.diff.estimate import Mask
from hlosum.analysis.matching.partners import Partners
from hlosum.analysis.matching.values import Values
from hlosum.formats.sites import NONE

_SLACK = 12
"""How many ops nearer to the result than the furthest one the first value may be. It keeps out
what is computed early and used late, such as the scales of later layers."""
_LOOSEST, _LEVELS = 0.1, 12
_STEADY = 4
"""A frontier that stays over this many doublings of the threshold is a jump, and not rounding."""


class Frontier:
    """Of one side, where values within `threshold` of their partners agree."""

    def __init__(
        self, values: Values, partners: Partners, threshold: float, wrong: Sequence[int]
    ) -> None:
        self.values, self.partners, self.threshold, self.wrong = values, partners, threshold, wrong
        self.near: Mask = partners.distance <= threshold
        self.agrees: Mask = self.near & (values.telling | partners.stacked & values.derived)
        self.agrees[list(wrong)] = False
        sound, discards = self.agrees.tolist(), values.discards.tolist()
        for value in reversed(range(len(values))):
            if sound[value] and not discards[value]:
                for operand in values.operands[value]:
                    sound[operand] = True
        self.sound: Mask = np.array(sound, bool)
        """Whether it agrees, or all of it goes into a value that does."""
        stops = (self.sound | (self.near & ~values.derived)).tolist()
        heights, computes = [NONE] * len(values), values.computes.tolist()
        for value in wrong:
            heights[value] = 0
        for value in reversed(range(len(values))):
            if heights[value] != NONE:
                height = heights[value] + computes[value]
                for operand in values.operands[value]:
                    if not stops[operand] and heights[operand] < height:
                        heights[operand] = height
        self._heights = np.array(heights)
        self.astray: Mask = self._heights != NONE
        """Whether it has no partner, and leads to a wrong result."""
        self.rivals: list[int] = []
        """Where other thresholds put the frontier, if there is no clear jump."""

    @cached_property
    def candidates(self) -> list[int]:
        """The values astray that could be to blame, from the first on."""
        v = self.values
        able = self.astray & v.recorded & v.computes & ~self.near & (v.derived | v.telling)
        if not able.any():
            return self._ends()
        first = (able & (self._heights >= self._heights[able].max() - _SLACK)).argmax()
        return (first + np.flatnonzero(able[first:])).tolist()

    def _ends(self) -> list[int]:
        """Where nothing is computed wrongly, it is what was returned, or how."""
        v = self.values
        ends = [*self.wrong, *v.behind(self.wrong, ~v.recorded)]
        return [value for value in ends if v.recorded[value]][:1]

    def feeding(self, values: Sequence[int]) -> list[int]:
        """The masks, indices, pieces and weights with no partner that go into `values`."""
        plain = self.astray.copy()
        plain[self.candidates] = False
        return sorted(each for each in self.values.behind(values, plain) if plain[each])

    def inputs(self, value: int) -> list[int]:
        """The nearest values behind it that agree."""
        return sorted(
            each for each in self.values.behind([value], self.astray) if self.agrees[each]
        )


def steadiest(values: Values, partners: Partners, least: float, wrong: Sequence[int]) -> Frontier:
    """The frontier at the first jump in the error above `least`.

    As the threshold rises, rounding moves the frontier on bit by bit, and a bug holds it in place.
    """
    # Past the error of the results themselves, everything agrees.
    errors = partners.distance[list(wrong)]
    most = min(_LOOSEST, errors.max(initial=0) / 4)
    tried: list[Frontier] = []
    runs: list[list[Frontier]] = []
    for level in range(_LEVELS):
        if level and least * 2**level > most:
            break
        tried.append(Frontier(values, partners, least * 2**level, wrong))
        runs = [list(run) for _, run in groupby(tried, lambda each: each.candidates[:1])]
        if len(runs[-1]) == _STEADY:
            break
    run = max(runs, key=len)
    chosen = run[len(run) // 2]
    if len(run) < _STEADY:
        chosen.rivals = [value for each in tried for value in each.candidates[:1]]
    return chosen
