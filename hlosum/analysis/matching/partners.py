"""For each value of one run, the nearest value of the other, and how far apart the two are.

A value is a point: its norm and its extremes, which transposes, reshapes and padding with zeros
leave alone, and which merge over the members of a stack. Neighbours come from a k-d tree. Where
the two sides also hold a value in one layout, their sketches give the error of all its elements.
"""

from __future__ import annotations

__lazy_modules__ = ["scipy.spatial"]

from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from hlosum.analysis.diff.estimate import Floats, Mask, length
from hlosum.analysis.matching.stacks import stacks
from hlosum.analysis.matching.values import Values
from hlosum.formats.sites import NONE
from hlosum.traces.columns import Ints

CORRELATED = 0.25
"""Sketches that are closer than this are of one value in one layout, right or wrong."""
_NEIGHBOURS, _LAYOUTS = 4, 4
_EQUAL = 1e-6
"""How far the order of its sum can move a norm."""


class Partners(NamedTuple):
    """Each array has an entry for each value of one side."""

    distance: Floats
    """A relative error; inf where nothing is near."""
    other: Ints
    """The partner, or the first member of the stack that is."""
    sketched: Mask
    """Whether the distance is of all elements, and not only of the statistics."""
    stacked: Mask
    contents: Ints
    """A label that the side's own values share if they are rearrangements of each other."""


def partners(a: Values, b: Values) -> tuple[Partners, Partners]:
    ours, theirs = _Index(a, b), _Index(b, a)
    return ours.nearest(theirs), theirs.nearest(ours)


def sketch_distance(a: Values, i: Any, b: Values, j: Any) -> Floats:
    ours, theirs = a.columns.sketch[i], b.columns.sketch[j]
    with np.errstate(all="ignore"):
        return length(ours - theirs) / np.maximum(length(ours), length(theirs))


def _points(norm: Floats, low: Floats, high: Floats, kind: Any) -> Floats:
    """Coordinates in which a distance is a relative error. Other kinds are far apart."""
    largest = np.maximum(np.maximum(abs(low), abs(high)), 1e-300)
    sizes = np.log(np.clip([norm, largest], 1e-300, 1e300))
    return np.stack([*sizes, low / largest, high / largest, kind], axis=1)


class _Index:
    """One side's distinct contents, and then its stacks, as points."""

    def __init__(self, values: Values, other: Values) -> None:
        self.values = v = values
        self.contents, first = _contents(values)
        self.layouts, self.row = _layouts(values, self.contents, len(first))
        kind = np.where(v.telling, v.special * v.finite, -v.size - v.special / 2)
        points = [_points(v.norm[first], v.low[first], v.high[first], kind[first])]
        self.stacks = list(stacks(values, set(other.size.tolist())))
        for members in self.stacks:
            with np.errstate(over="ignore"):
                norm = np.linalg.norm(v.norm[members], axis=1)
            low, high = v.low[members].min(axis=1), v.high[members].max(axis=1)
            telling = v.telling[members].any(axis=1) | (v.size[members[:, 0]] == 1) & (low < high)
            kind = v.special[members].any(axis=1) * v.finite[members].sum(axis=1) + ~telling / 2
            points.append(_points(norm, low, high, kind))
        self.points, self.singles = np.concatenate(points), len(first)
        self.first = np.concatenate([first, *(members[:, 0] for members in self.stacks)])

    def nearest(self, other: _Index) -> Partners:
        distinct, at = np.unique(other.points, axis=0, return_index=True)
        distance, found = KDTree(distinct).query(
            self.points, _NEIGHBOURS, p=np.inf, distance_upper_bound=CORRELATED, eps=0.5
        )
        found = np.append(at, NONE)[found]
        sketch = self._sketched(other, found)
        sketched = sketch < CORRELATED
        distance = np.where(sketched, np.maximum(distance, sketch), distance)
        # A stack's statistics would pass over an error that one member's sketch shows.
        distance[sketched.any(axis=1, keepdims=True) & (found >= other.singles)] = np.inf
        best = np.arange(len(found)), distance.argmin(axis=1)
        distance, found, sketched = distance[best], found[best], sketched[best]
        partner, own = np.append(other.first, NONE)[found], self.contents
        result = Partners(
            np.where(own == NONE, np.inf, distance[own]), np.where(own == NONE, NONE, partner[own]),
            sketched[own] & (own != NONE), found[own] >= other.singles, own,
        )  # fmt: skip
        self._share(result, distance[self.singles :], partner[self.singles :])
        return result

    def _share(self, result: Partners, distance: Floats, partner: Ints) -> None:
        """Give each stack's partner to the members that lack a better, in all their layouts."""
        best, other, start = np.full(self.singles + 1, np.inf), np.full(self.singles + 1, NONE), 0
        paired = (result.distance <= 100 * _EQUAL) & ~result.stacked
        for members in self.stacks:
            rows = start + np.flatnonzero(np.isfinite(distance[start : start + len(members)]))
            # Where most members have partners of their own, the stack would only hide the rest.
            rows = rows[paired[members[rows - start]].mean(axis=1) <= 0.5]
            labels = self.contents[members[rows - start]]
            start += len(members)
            rows, labels = np.repeat(rows, members.shape[1]), labels.reshape(-1)
            better = distance[rows] < best[labels]
            best[labels[better]], other[labels[better]] = (
                distance[rows[better]],
                partner[rows[better]],
            )
        best, other = best[self.contents], other[self.contents]
        better = (np.maximum(best, _EQUAL) < result.distance) & ~result.sketched
        result.distance[better], result.other[better] = best[better], other[better]
        result.stacked[better] = True

    def _sketched(self, other: _Index, found: Ints) -> Floats:
        """For each point and neighbour, the least distance of their sketches in any layouts."""
        least = np.full(found.shape, np.inf)
        point, k = np.nonzero(((found != NONE) & (found < other.singles))[: self.singles])
        a, b = self.values, other.values
        for ours, theirs in product(self.layouts.T, other.layouts.T):
            i, j = ours[point], theirs[found[point, k]]
            at = np.flatnonzero((i != NONE) & (j != NONE))
            at = at[(a.size[i[at]] == b.size[j[at]]) & (self.row[i[at]] == other.row[j[at]])]
            at = at[a.telling[i[at]]]
            where = point[at], k[at]
            least[where] = np.fmin(least[where], sketch_distance(a, i[at], b, j[at]))
        return least


def _contents(v: Values) -> tuple[Ints, Ints]:
    """A label for each value, and the first value with each label."""
    at = np.flatnonzero(v.recorded)
    keys = np.array([v.norm, v.low, v.high, v.size, v.special, v.telling])[:, at]
    order = np.lexsort(keys)
    keys, new = keys[:, order], np.ones(len(at), bool)
    new[1:] = (keys[1:, 1:] != keys[1:, :-1]).any(axis=0) | (
        np.diff(keys[0]) > _EQUAL * keys[0, 1:]
    )
    labels = np.full(len(v), NONE)
    labels[at[order]] = np.cumsum(new) - 1
    return labels, at[np.unique(labels[at], return_index=True)[1]]


def _layouts(v: Values, contents: Ints, count: int) -> tuple[Ints, Ints]:
    """For each label, some values that have it in different orders; and each value's row length."""
    row = v.per_site(lambda site: next((n for n in reversed(site.shape) if n != 1), 1))
    at = np.flatnonzero(v.recorded)
    keys = v.columns.checksum[at] + row[at].astype(np.uint64)
    at = np.sort(at[np.unique(keys, return_index=True)[1]])
    at = at[np.argsort(contents[at], kind="stable")]
    rank = np.arange(len(at)) - contents[at].searchsorted(contents[at])
    layouts = np.full((count, _LAYOUTS), NONE)
    layouts[contents[at], np.minimum(rank, _LAYOUTS - 1)] = at
    return layouts, row
