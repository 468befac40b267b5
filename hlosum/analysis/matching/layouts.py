"""Comparing arrays from two frameworks, which may order the axes differently."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice, permutations

import numpy as np

from hlosum.analysis import arrays
from hlosum.analysis.arrays import Array
from hlosum.analysis.diff.estimate import Tolerance
from hlosum.analysis.diff.pairs import same_shape
from hlosum.analysis.diff.results import Outcome
from hlosum.analysis.matching.notes import Matching, Unmatched
from hlosum.analysis.notes import Gap, Note
from hlosum.analysis.wording import count

_RANK, _TRIED = 7, 6


def transposes(array: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """The array with its axes in each other order that gives that shape."""
    array, wanted = np.squeeze(array), tuple(size for size in shape if size != 1)
    if sorted(array.shape) == sorted(wanted) and array.ndim <= _RANK:
        others = map(array.transpose, islice(permutations(range(array.ndim)), 1, None))
        fitting = (other for other in others if other.shape == wanted)
        yield from (other.reshape(shape) for other in islice(fitting, _TRIED))


def fit(ours: Array, theirs: Array) -> bool:
    return ours.size == theirs.size


def _arrangements(ours: Array, theirs: Array) -> list[Array]:
    """Results of one shape must agree as they stand."""
    if not fit(ours, theirs):
        return []
    others = () if same_shape(ours.shape, theirs.shape) else transposes(theirs, ours.shape)
    return [*others, theirs.reshape(ours.shape)]


def agree(ours: Array, theirs: Array, tolerance: Tolerance) -> bool:
    return any(
        not arrays.judge([ours], [each], tolerance).fails for each in _arrangements(ours, theirs)
    )


def judge(
    a: Sequence[Array], b: Sequence[Array], tolerance: Tolerance
) -> tuple[Outcome, list[Note]]:
    """By position; or if one side returns more, each of a's results against any of b's."""
    if not b:
        return Outcome(gaps=(Unmatched.NO_RESULTS(),)), []
    if len(a) != len(b):
        gap = Gap.RESULT_COUNT(ours=count(len(a), "result"), theirs=len(b))
        lone = [i for i, x in enumerate(a) if not any(agree(x, y, tolerance) for y in b)]
        missed = [y for y in b if not any(agree(x, y, tolerance) for x in a)]
        wrong = frozenset(i for i in lone if any(fit(a[i], y) for y in missed))
        return Outcome(wrong, () if wrong else (gap,)), []
    arranged, notes = list(b), []
    for position, (ours, theirs) in enumerate(zip(a, b, strict=True)):
        if fit(ours, theirs) and not same_shape(ours.shape, theirs.shape):
            tried = _arrangements(ours, theirs)
            arranged[position] = next((x for x in tried if agree(ours, x, tolerance)), tried[0])
            shapes = {"ours": list(ours.shape), "theirs": list(theirs.shape)}
            notes.append(Matching.REARRANGED(position=position, **shapes))
    return arrays.judge(a, arranged, tolerance), notes
