"""Telling an error that rounding explains from a jump."""

from __future__ import annotations

import numpy as np

from hlosum.analysis import ops
from hlosum.analysis.diff import roots
from hlosum.analysis.diff.estimate import Mask
from hlosum.analysis.diff.sides import Sides
from hlosum.formats import dtypes

JUMP = 20
"""How many times its inputs' error, or its dtype's rounding, makes an error a jump."""
_JUMPS_TRIED = 200
_ROUNDING = np.array([ops.epsilon(dtype.name) for dtype in dtypes.ALL])


def explains(sides: Sides, pair: int, *, recompiled: bool) -> bool:
    """Whether rounding, of this op or of its terms, is enough to explain its error."""
    error = sides.pairs.estimate([pair]).error[0]
    if ops.is_argument(sides.sites[sides.pairs.a.site[pair]]):
        return bool(error <= 2 * floor(sides, pair))
    if not (recompiled and np.isfinite(error)):
        return False
    return bool(error <= JUMP * floor(sides, pair)) or cancels(sides, pair, sides.inputs(pair))


def floor(sides: Sides, pair: int) -> float:
    """The error that one rounding leaves."""
    pairs = sides.pairs
    kinds = (side.table.sites[side.site[pair]].dtype for side in (pairs.a, pairs.b))
    return max(2.0**-23, *map(ops.epsilon, kinds))


def cancels(sides: Sides, pair: int, inputs: list[int]) -> bool:
    """Whether it is a sum so much smaller than its terms that their errors explain its own."""
    names = ops.inside(sides.sites[sides.pairs.a.site[pair]])
    if not inputs or not ({"add", "subtract"} | ops.SUMMING).intersection(names):
        return False
    distances, _, _, norms = sides.pairs.estimate([pair, *inputs])
    slack = np.maximum(distances[1:], floor(sides, pair) * norms[1:])
    return bool(distances[0] <= JUMP * slack.max() and 4 * norms[0] < norms[1:].max())


def jump(sides: Sides, among: Mask) -> int | None:
    """The first record of those sites whose error is far above its inputs' and rounding."""
    pairs, tried = sides.pairs, 0
    if not pairs.alignment.a.measured:
        return None
    # The first trips of a loop settle most cases, and spare sizing millions of records.
    unequal = np.flatnonzero(pairs.unequal & among[pairs.a.site])
    for begin in range(0, len(unequal), 2**16):
        at = unequal[begin : begin + 2**16]
        large = np.zeros(len(pairs), bool)
        least = np.maximum(_ROUNDING[pairs.a.take(at).dtype], _ROUNDING[pairs.b.take(at).dtype])
        large[at] = pairs.estimate(at).error > JUMP * np.maximum(least, 2.0**-20)
        for index in np.sort(roots.onset(pairs, large).starts).tolist():
            pair = int(pairs.index_a.searchsorted(index))
            if _jumps(sides, pair):
                return int(index)
            if (tried := tried + 1) == _JUMPS_TRIED:
                return None
    return None


def _jumps(sides: Sides, pair: int) -> bool:
    inputs = sides.inputs(pair)
    error, *before = sides.pairs.estimate([pair, *inputs]).error
    before = np.nan_to_num(before, posinf=np.inf).tolist()
    exact = not ops.epsilon(sides.sites[sides.pairs.a.site[pair]].dtype)
    if exact and any(before):  # a comparison turns any error into a large one
        return False
    least = max(floor(sides, each) for each in (pair, *inputs))
    if not error > JUMP * max(least, *before, 0):
        return False
    return bool(np.isinf(error)) or not cancels(sides, pair, inputs)
