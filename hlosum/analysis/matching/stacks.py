"""Values that the other program may hold as one array: a loop's trips, a batch's members, the
layers' weights, or the parts of a fused projection."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from hlosum.analysis.matching.values import Values
from hlosum.formats.sites import NONE, Site
from hlosum.traces.columns import Ints

_STRIDES = 12
"""How many distances between the members of a stack are tried, at each end of the range."""


def stacks(values: Values, sizes: set[int]) -> Iterator[Ints]:
    """Tables with a row for each stack of one of those `sizes`, which lists its members."""
    for family in _families(values):
        size = int(values.size[family[0]])
        for length in _divisors(len(family))[1:]:
            if length * size not in sizes and length != len(family):
                continue
            strides = _divisors(len(family) // length)
            for stride in {*strides[:_STRIDES], *strides[-_STRIDES:]}:
                yield family.reshape(-1, length, stride).transpose(0, 2, 1).reshape(-1, length)


def _families(values: Values) -> Iterator[Ints]:
    """The executions of one site, and those of alike ops on one line, in order."""
    labels: dict[Hashable, int] = defaultdict(lambda: len(labels))

    def label(site: Site) -> int:
        return labels[site.origin.op, site.origin.file, site.origin.line, site.shape, site.dtype]

    usable = values.recorded & values.is_float & ~values.rearranges
    in_loop = values.table.column("loop")[values.site] != NONE
    # Any way of cutting an array up would stack into it again, the wrong ones too.
    whole = usable & (values.computes | values.given)
    for keys, among in ((values.site, usable & in_loop), (values.per_site(label), whole)):
        at = np.flatnonzero(among)
        at = at[np.argsort(keys[at], kind="stable")]
        for family in np.split(at, np.flatnonzero(np.diff(keys[at])) + 1):
            one_site = len(family) > 1 and (values.site[family] == values.site[family[0]]).all()
            if len(family) > 1 and one_site == (keys is values.site):
                yield family


def _divisors(number: int) -> list[int]:
    small = [i for i in range(1, math.isqrt(number) + 1) if number % i == 0]
    return sorted({*small, *(number // i for i in small)})
