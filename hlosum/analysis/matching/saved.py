"""Saved activations as a side: which of them a run reproduces, and where it first fails to."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from hlosum.analysis import wording
from hlosum.analysis.arrays import Array
from hlosum.analysis.diff.estimate import Tolerance
from hlosum.analysis.evidence import Evidence
from hlosum.analysis.matching import layouts
from hlosum.analysis.matching.explanation import Match, Parting
from hlosum.analysis.matching.frontier import Frontier
from hlosum.analysis.matching.notes import Matching, Reproduction, Unmatched
from hlosum.analysis.matching.partners import sketch_distance
from hlosum.analysis.matching.review import linked
from hlosum.analysis.notes import Checked, Note
from hlosum.analysis.report import Asks, Cause, Report
from hlosum.formats.sites import Origin
from hlosum.traces.builder import Builder
from hlosum.traces.columns import Ints
from hlosum.traces.trace import Trace

_SAVED, _LISTED = "saved", 12
_RELATED = 0.7
"""A sketch distance that unrelated values, at about 1.4, seldom reach."""


def compared(
    trace: Trace, results: Sequence[Array], saved: Mapping[str, Array], tolerance: Tolerance
) -> Report:
    """`results` are the plain program's. They decide, if they are all among the saved values."""
    theirs = _as_trace(saved, {site.shape for site in trace.tables[0].sites})
    match = Match(trace.parts[0], theirs.parts[0], tolerance)
    search = _Search(match, list(saved))
    lacking = []
    for position, result in enumerate(results):
        names = [name for name in saved if layouts.agree(result, saved[name], tolerance)]
        search.judge(position, names, [n for n in saved if layouts.fit(result, saved[n])])
        lacking += [position] * (not names)
    gaps = tuple(Unmatched.RESULT_NOT_SAVED(position=position) for position in lacking)
    checked = Checked.RESULTS_AGREE(within=" within the tolerance" * bool(tolerance))
    evidence = Evidence(checked, 1, int(bool(results)), gaps[:_LISTED])
    report = Report(Asks.SAMENESS, None, evidence, remarks=tuple(search.lists()), a=trace, b=theirs)
    report = linked(replace(report, sides=("", "saved values")), lambda: match)
    if not (lacking and (failure := search.first_failure(lacking))):
        return report
    name, parting = failure
    report = replace(report, evidence=None, symptom=Reproduction.FAILS(name=name))
    if (cause := search.cause(parting)) is None:
        return report
    symptom = Reproduction.FAILS_AT(name=name, where=wording.moment(cause.record))
    report = replace(report, symptom=symptom, causes=[cause], crossing=parting.crossing(cause))
    return linked(report, lambda: match, parting.ours.threshold).remarking(parting.remarks(cause))


def _as_trace(saved: Mapping[str, Array], shapes: set[tuple[int, ...]]) -> Trace:
    """Each array, and then each again in the layouts that the other side's values have."""
    builder = Builder()
    for name, array in saved.items():
        builder.add(array, Origin(_SAVED, name))
    for number, (name, array) in enumerate(saved.items()):
        for shape in (shape for shape in shapes if math.prod(shape) == array.size):
            for other in layouts.transposes(array, shape):
                builder.add(other, Origin("transpose", name), (number,))
    return builder.finish(_SAVED, range(len(saved)), {})


class _Search:
    """Value `j` of side b is the saved array `names[j]`."""

    def __init__(self, match: Match, names: list[str]) -> None:
        self._match, self._names = match, names
        self._threshold = match.threshold
        self._reproduced = match.of_b.distance[: len(names)] <= self._threshold

    def judge(self, position: int, agreeing: list[str], fitting: list[str]) -> None:
        """The arrays overrule the records, on a saved value that looks like a result."""
        a, found = self._match.a, self._match.of_b
        result = a.results[position]
        for j in map(self._names.index, fitting):
            labels = self._match.of_a.contents[[found.other[j], result]]
            if self._names[j] in agreeing:
                self._reproduced[j] = True
            elif not agreeing and self._reproduced[j] and labels[0] == labels[1]:
                self._reproduced[j] = False

    def lists(self) -> Iterator[Note]:
        for kind, wanted in ((Matching.REPRODUCED, True), (Matching.NOT_REPRODUCED, False)):
            if names := [self._names[j] for j in np.flatnonzero(self._reproduced == wanted)]:
                yield kind(names=wording.listed(names, _LISTED))

    def first_failure(self, lacking: list[int]) -> tuple[str, Parting] | None:
        """A value that is not reproduced says nothing if the run has none of its size to offer."""
        match, a = self._match, self._match.a
        results = [a.results[position] for position in lacking]
        whole = Frontier(a, match.of_a, self._threshold, results)
        astray = np.flatnonzero(whole.astray & a.recorded & (a.derived | a.telling))
        astray = np.union1d(astray[~a.given[astray]], [i for i in results if a.recorded[i]])
        failures = []
        for j in np.flatnonzero(~self._reproduced).tolist():
            if (counterpart := self._counterpart(j, astray.astype(int))) is not None:
                failures.append((*counterpart, j))
        if not failures:
            return None
        _, end, j = min(failures)
        ours = Frontier(a, match.of_a, self._threshold, [end])
        # An error within the tolerance at one saved value may be what grows beyond it at the next.
        steady = match.parting([end], [j])
        earlier = steady.ours.threshold < self._threshold and self._jumps(steady.ours, ours)
        theirs = Frontier(match.b, match.of_b, self._threshold, [j])
        return self._names[j], steady if earlier else Parting(ours, theirs)

    def _jumps(self, tight: Frontier, loose: Frontier) -> bool:
        distances = self._match.of_a.distance
        before, after = (distances[f.inputs(f.candidates[0])] for f in (tight, loose))
        return bool(len(before) and len(after) and after.max() > 10 * before.max())

    def _counterpart(self, j: int, astray: Ints) -> tuple[bool, int] | None:
        """The run's attempt at a saved value: the most similar, or else the last of its size."""
        a, b = self._match.a, self._match.b
        sized = astray[a.size[astray] == b.size[j]]
        if not len(sized):
            stacked = astray[(a.size[astray] > 1) & (b.size[j] % a.size[astray].clip(1) == 0)]
            looped = stacked[a.table.depth[a.site[stacked]] > 0]
            return (True, int(looped[-1])) if len(looped) else None
        copies = [j, *(k for k, operands in enumerate(b.operands) if operands == [j])]
        distance = np.nan_to_num([sketch_distance(a, sized, b, k) for k in copies], nan=2).min(0)
        if distance.min() < _RELATED:
            return False, int(sized[distance.argmin()])
        return True, int(sized[-1])

    def cause(self, parting: Parting) -> Cause | None:
        """A saved weight that is not reproduced comes first, if the gap uses one of its shape."""
        a, b = self._match.a, self._match.b
        most = 2 * (a.given & parting.ours.agrees).sum() > (a.given & a.telling).sum()
        gap = a.behind(parting.ours.wrong, parting.ours.astray)
        lone = sorted(i for i in gap if a.given[i] and parting.ours.astray[i])
        for i, j in product(lone, np.flatnonzero(~self._reproduced).tolist()):
            # An activation may have a weight's shape, so there must be some sign that it is one.
            keys = re.findall(r"[\w./]+", a.site_of(i).origin.name)
            is_weight = j not in parting.theirs.wrong and (most or self._names[j] in keys)
            if is_weight and sorted(a.shape(i)) == sorted(b.shape(j)) and parting.ours.candidates:
                return parting.at_weight(i, j)
        return parting.cause()
