"""A trace as its executions, and which execution of one trace is which of another."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

from hlosum.analysis import wording
from hlosum.analysis.pairing import counterparts, resuming, states
from hlosum.errors import InputError
from hlosum.formats.files import StrPath
from hlosum.traces import storage
from hlosum.traces.part import Part
from hlosum.traces.trace import Trace, load

Execution = counterparts.Execution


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


class Resumed(NamedTuple):
    side: int
    """0 if `a` is the run that was resumed, and 1 if `b` is."""
    function: str
    step: int
    """The other run's step that is this run's first."""


class Pairing(NamedTuple):
    pairs: list[tuple[Execution, Execution]]
    """In the order of `a`."""
    alone: tuple[list[Execution], list[Execution]]
    """Each side's executions that should have had a partner. They forbid an all-clear."""
    excused: tuple[list[Execution], list[Execution]]
    """Those that the other side was told to leave out, or that came before it resumed."""
    resumed: Resumed | None = None


def paired(a: Trace, b: Trace) -> Pairing:
    """Functions pair by what they are, and their calls by step, from where the states agree."""
    sides = executions(a), executions(b)
    if len(sides[0]) == len(sides[1]) == 1:
        return Pairing([(sides[0][0], sides[1][0])], ([], []), ([], []))
    selections = a.selection, b.selection
    matches = counterparts.matches(*sides)
    start = resuming.start(matches)
    lined = resuming.from_start(start, matches, sides, selections) if start else _from_zero(matches)
    pairs = sorted(lined.pairs, key=lambda pair: pair[0][0].call)
    partnered = {id(each) for pair in pairs for each in pair}
    pairing = Pairing(pairs, ([], []), ([], []))
    for k, side in enumerate(sides):
        other = selections[1 - k]
        for each in side:
            if id(each) not in partnered:
                step = each[0].step + lined.shifts.get(id(each), 0)
                wanted = other.wants_function(each[0].table.name) and other.wants_step(step)
                excused = id(each) in lined.excused or not wanted
                (pairing.excused if excused else pairing.alone)[k].append(each)
    if start:
        name = counterparts.function_of(start.match.a[0]).label
        return pairing._replace(resumed=Resumed(start.side, name, start.step))
    return pairing


def _from_zero(matches: list[counterparts.Match]) -> resuming.Lined:
    pairs = []
    for match in matches:
        pairs += states.by_arguments(match.a, match.b) if match.unordered else match.by_step()
    return resuming.Lined(pairs, set(), {})


def described(some: Iterable[Execution]) -> str:
    """Such as `steps 0-99 of train_step`."""
    steps = defaultdict(list)
    for each in some:
        steps[counterparts.function_of(each).label].append(each[0].step)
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
