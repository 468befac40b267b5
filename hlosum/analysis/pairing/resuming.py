"""Lining up a run that was resumed from a checkpoint with the run that it came from.

Both count their steps from 0. The main function is the heaviest one that carries state from call
to call, and the runs line up where its states agree. Other calls follow it.
"""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from hlosum.analysis.pairing import states
from hlosum.analysis.pairing.counterparts import Execution, Match, Pair, function_of
from hlosum.analysis.pairing.states import State
from hlosum.traces.selection import Selection

_CANDIDATES, _SAMPLES = 8, 4
_Two = tuple[list[Execution], list[Execution]]
_Score = tuple[int, int]


class Start(NamedTuple):
    match: Match
    """The main function."""
    side: int
    """The run that was resumed."""
    offset: int
    """The other run's step that is its step 0."""
    warm_up: int
    """How many steps it took on throwaway state before it went on from the checkpoint."""
    stateful: bool

    @property
    def step(self) -> int:
        """The other run's step at which it went on."""
        return self.offset + self.warm_up


class Lined(NamedTuple):
    pairs: list[Pair]
    excused: set[int]
    """The `id` of each execution that needs no partner."""
    shifts: dict[int, int]
    """By `id`, what to add to an execution's step to get the other run's."""


def start(matches: Sequence[Match]) -> Start | None:
    """None if the runs agree no better anywhere else than step by step."""
    ordered = [each for each in matches if not each.unordered]
    ordered.sort(key=lambda each: -(len(each.a) + len(each.b)) * len(each.a[0][0].table.sites))
    if not (ordered and all(each[0][0].table.measured for each in (ordered[0].a, ordered[0].b))):
        return None
    with_state = ((each, _carried(each)) for each in ordered[:_CANDIDATES])
    match, carried = next((each for each in with_state if each[1]), (ordered[0], []))
    leads = _warm_up(match.a, carried), _warm_up(match.b, carried)
    best, found = (0, 0), None
    for pair in islice((x for x in match.by_step() if x[0][0].step >= max(leads)), 1):
        ours, theirs = map(states.of, pair)
        if ours.arguments == theirs.arguments:
            return None
        best = _score(ours, theirs, carried)
    if carried:  # a batch that turns up in another step is no evidence
        best = best[0], sys.maxsize
    # A window of steps may begin after the other run was resumed, so each is sought in the other.
    for k, first, others in ((1, match.b[leads[1]], match.a), (0, match.a[leads[0]], match.b)):
        for score, step in _likenesses(states.of(first), others, carried):
            if (offset := step - first[0].step) and score > best:
                side = k if offset > 0 else 1 - k
                best, found = score, Start(match, side, abs(offset), leads[side], bool(carried))
    return found


def _carried(match: Match) -> list[int]:
    carried: set[int] = set()
    for calls in (match.a, match.b):
        neighbours = ((x, y) for x, y in pairwise(calls) if y[0].step == x[0].step + 1)
        for before, after in islice(neighbours, _SAMPLES):
            carried.update(states.carried(states.of(before), states.of(after)))
    return sorted(carried)


def _warm_up(calls: list[Execution], carried: list[int]) -> int:
    """The last of the first few steps that took over nothing from the step before, or 0."""
    first = [states.of(x) for i, x in enumerate(calls[:_SAMPLES]) if carried and x[0].step == i]
    neighbours = enumerate(pairwise(first), 1)
    return max((i for i, two in neighbours if not states.carried(*two)), default=0)


def _score(ours: State, theirs: State, carried: list[int]) -> _Score:
    """How many carried arguments agree, then how many in all. With none carried, most must."""
    if len(ours.arguments) != len(theirs.arguments):
        return 0, 0
    equal = [x == y for x, y in zip(ours.arguments, theirs.arguments, strict=True)]
    if not carried:
        return 0, sum(equal) if 2 * sum(equal) > len(equal) else 0
    return sum(equal[i] for i in carried if i < len(equal)), sum(equal)


def _likenesses(
    sought: State, calls: list[Execution], carried: list[int]
) -> Iterator[tuple[_Score, int]]:
    """For each step; and for one that was not recorded, by the results of the step before it."""
    steps = {each[0].step for each in calls}
    for each in calls:
        state, step = states.of(each), each[0].step
        yield _score(sought, state, carried), step
        if step + 1 not in steps and len(state.arguments) == len(sought.arguments):
            handed = set(states.carried(state, sought)).intersection(
                carried or range(len(sought.arguments))
            )
            yield (len(handed) if carried else 0, len(handed)), step + 1


def from_start(
    begun: Start, matches: Sequence[Match], sides: _Two, selections: Sequence[Selection]
) -> Lined:
    k, main, offset = begun.side, begun.match, begun.offset
    resumed, whole = (main.b, main.a) if k else (main.a, main.b)
    shifts = {id(each): offset for each in resumed} | {id(each): -offset for each in whole}
    pairs = [x for x in main.by_step(offset if k else -offset) if x[k][0].step >= begun.warm_up]
    lined = Lined(pairs, set(), shifts)
    clocks = [_Clock(whole, 0), _Clock(resumed[begun.warm_up :], offset)][:: 1 if k else -1]
    sampled = any(each.skips_steps for each in selections)
    for match in matches:
        if match is not main:
            lined.pairs.extend(_following(match, clocks, begun.step, by_position=not sampled))
    matched = {id(each) for match in matches for each in (*match.a, *match.b)}
    for j, side in enumerate(sides):
        other = selections[1 - j]
        for each in side:
            if id(each) in shifts:
                early = each[0].step < (begun.warm_up if j == k else begun.step)
            elif other.skips_steps and (id(each) in matched or not other.wants_step(0)):
                early = True  # its number in the other run is unknown
            elif j == k:  # what the resumed run did to get its state is moot only if it has one
                early = clocks[j].step_at(each) is None and (
                    begun.stateful or id(each) not in matched
                )
            else:
                early = clocks[j].is_before(each, begun.step)
            if early:
                lined.excused.add(id(each))
    return lined


class _Clock:
    """The main function's steps, as the original run numbers them, as a time for other calls."""

    def __init__(self, calls: list[Execution], offset: int) -> None:
        self._calls = [each[0].call for each in calls]
        self._steps = [each[0].step + offset for each in calls]
        self.pid = function_of(calls[0]).pid

    def step_at(self, execution: Execution) -> int | None:
        """The latest that had begun."""
        begun = bisect_right(self._calls, execution[0].call)
        return self._steps[begun - 1] if begun else None

    def is_before(self, execution: Execution, step: int) -> bool:
        latest = self.step_at(execution)
        return latest is None or latest < step


def _following(
    match: Match, clocks: list[_Clock], step: int, *, by_position: bool
) -> Iterator[Pair]:
    """By their arguments, first after the start and then before it. The rest, by their places
    between the main function's steps."""
    late, early = (
        [
            [each for each in calls if clock.is_before(each, step) == before]
            for calls, clock in zip((match.a, match.b), clocks, strict=True)
        ]
        for before in (False, True)
    )
    pairs = states.by_arguments(*late)
    taken = {id(each) for pair in pairs for each in pair}
    # A loader runs ahead, by more in one run than in the other.
    rest = [[x for x in (*e, *n) if id(x) not in taken] for e, n in zip(early, late, strict=True)]
    pairs += states.by_arguments(*(calls[::-1] for calls in rest))
    yield from pairs
    taken = {id(each) for pair in pairs for each in pair}
    own = all(
        function_of(x[0]).pid == c.pid for x, c in zip((match.a, match.b), clocks, strict=True)
    )
    if by_position and own and not match.unordered:
        ours, theirs = (_placed(calls, clock) for calls, clock in zip(late, clocks, strict=True))
        for place, each in ours.items():
            if place in theirs and taken.isdisjoint((id(each), id(theirs[place]))):
                yield each, theirs[place]


def _placed(calls: list[Execution], clock: _Clock) -> dict[tuple[int | None, int], Execution]:
    seen, placed = Counter[int | None](), {}
    for each in calls:
        step = clock.step_at(each)
        placed[step, seen[step]] = each
        seen[step] += 1
    return placed
