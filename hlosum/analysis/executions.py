"""A trace as its executions, and which execution of one trace is which of another."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

from hlosum.analysis import wording
from hlosum.errors import InputError
from hlosum.formats.files import StrPath
from hlosum.traces import storage
from hlosum.traces.part import Part
from hlosum.traces.trace import Trace, load

Execution = list[Part]
"""One call of one function: a part for each device."""


def is_trace(given: object) -> bool:
    """Whether it is a trace, or names one, rather than a program."""
    if isinstance(given, Trace):
        return True
    if not isinstance(given, str | os.PathLike) or not os.path.isfile(given):
        return isinstance(given, str | os.PathLike) and os.path.isdir(given)
    with open(given, "rb") as file:
        return file.read(len(storage.MAGIC)) == storage.MAGIC or str(given).endswith(storage.SUFFIX)


def as_trace(given: Trace | StrPath) -> Trace:
    if isinstance(given, Trace):
        return given
    if not isinstance(given, str | os.PathLike):
        raise InputError(
            f"expected a trace or its path, not {type(given).__name__}: "
            "hlosum.trace and hlosum.run return it second"
        )
    return load(given)


def executions(trace: Trace) -> list[Execution]:
    return [list(parts) for _, parts in groupby(trace.parts, lambda part: (part.call, part.step))]


class Pairing(NamedTuple):
    pairs: list[tuple[Execution, Execution]]
    """In the order of `a`."""
    alone: tuple[list[Execution], list[Execution]]
    """Each side's executions that should have had a partner. They forbid an all-clear."""
    excused: tuple[list[Execution], list[Execution]]
    """Those that the other side was told to leave out, or that came before it resumed."""


def paired(a: Trace, b: Trace) -> Pairing:
    """By function and step; or in order, if the traces have no function's name in common."""
    sides = executions(a), executions(b)
    if len(sides[0]) == len(sides[1]) == 1:
        return Pairing([(sides[0][0], sides[1][0])], ([], []), ([], []))
    named = bool(set.intersection(*({each[0].table.name for each in side} for side in sides)))
    ours, theirs = (_keyed(side, named) for side in sides)
    alone = (
        [each for key, each in ours.items() if key not in theirs],
        [each for key, each in theirs.items() if key not in ours],
    )
    pairs = [(each, theirs[key]) for key, each in ours.items() if key in theirs]
    return Pairing(pairs, alone, ([], []))


def _keyed(side: list[Execution], named: bool) -> dict[tuple[str, int, int], Execution]:
    seen: Counter[tuple[str, int]] = Counter()
    keyed = {}
    for each in side:
        key = each[0].table.name if named else "", each[0].step
        keyed[*key, seen[key]] = each
        seen[key] += 1
    return keyed


def described(some: Iterable[Execution]) -> str:
    """Such as `steps 0-99 of train_step`."""
    steps = defaultdict(list)
    for each in some:
        steps[each[0].table.name].append(each[0].step)
    return wording.listed(
        f"step{'s' if len(set(numbers)) > 1 else ''} {wording.spans(numbers)} of {name}"
        for name, numbers in steps.items()
    )


@contextmanager
def visiting(trace: Trace, *parts: Part) -> Iterator[None]:
    """Let go of the parts afterwards, unless they are all that the trace has."""
    try:
        yield
    finally:
        for part in parts if len(trace.parts) > 1 else ():
            part.release()
