"""From two sides' frontiers to a cause: the weights first, then masks and layouts, then the op."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations

import numpy as np

from hlosum.analysis import ops, wording
from hlosum.analysis.diff.estimate import Tolerance, length
from hlosum.analysis.links import Crossing
from hlosum.analysis.matching.frontier import Frontier, steadiest
from hlosum.analysis.matching.notes import Matching, Why
from hlosum.analysis.matching.partners import CORRELATED, partners, sketch_distance
from hlosum.analysis.matching.values import Values
from hlosum.analysis.notes import Note
from hlosum.analysis.report import Cause
from hlosum.formats import reference
from hlosum.formats.sites import ARGUMENT, Origin
from hlosum.traces.part import Part
from hlosum.traces.record import Record

_NEXT, _SUSPECTS, _NEARBY = 16, 64, 40
"""How many of b's first values may be the counterpart; of a's, suspects; and how many values back
a weight that was never loaded is looked for."""
_SHOWN = 3
"""How many values are named on each side of the frontier."""
_CLOSE = 0.02
"""A value this near to one of b's is an attempt at it."""
_ARITHMETIC = {"add", "subtract", "multiply", "divide", "power", "sub", "mul", "div", "pow"}


class Match:
    """Two runs, with their values paired."""

    def __init__(self, a: Part, b: Part, tolerance: Tolerance) -> None:
        self.a, self.b = Values(a), Values(b)
        self.of_a, self.of_b = partners(self.a, self.b)
        rounding = max(self.a.rounding, self.b.rounding)
        sizes = [size for size in self.a.columns.rms[self.a.results] if size > 0]
        self.allowed = tolerance.rtol + tolerance.atol / max(sizes, default=1)
        """The tolerance, as a relative error."""
        self.least = max(self.allowed / 100, min(4 * rounding, 1e-6), rounding / 4, 1e-15)
        """Distances below this are taken for rounding."""
        self.threshold = max(self.allowed, self.least)
        """Within which two values agree, where no frontier says otherwise."""
        self._noise = max(4 * rounding, min(64 * rounding, 1e-5))

    def only_rounds(self, wrong: Sequence[int]) -> bool:
        """Whether those values of `a` fail only because the tolerance leaves rounding no room."""
        labels, at = self.of_b.contents, list(wrong)
        # A network that dies returns its last bias, which has a partner too.
        paired = np.isin(labels[self.of_a.other[at]], labels[self.b.results]).all()
        return bool(paired and max(self.allowed, *self.of_a.distance[at], 0) < self._noise)

    def parting(self, ours: Sequence[int], theirs: Sequence[int]) -> Parting:
        """From the values of each side that are known to be wrong."""
        a = steadiest(self.a, self.of_a, self.least, ours)
        return Parting(a, Frontier(self.b, self.of_b, a.threshold, theirs))

    def remarks(self, threshold: float) -> Iterator[Note]:
        able = self.a.telling & self.a.computes
        found = able & (self.of_a.distance <= threshold)
        yield Matching.BY_VALUE(ours=int(found.sum()), all=int(able.sum()))
        for side, v, others in (("a", self.a, self.of_a), ("b", self.b, self.of_b)):
            lone = np.flatnonzero(v.given & v.telling & (others.distance > threshold))
            if len(lone):
                names = wording.listed(named(v, each) for each in lone.tolist())
                yield Matching.WEIGHTS(side=side, names=names)


def named(values: Values, value: int) -> str:
    """An argument's name; or else the op, its line and its module."""
    origin = values.site_of(value).origin
    if origin.name and (origin.op == ARGUMENT or not origin.file):
        return origin.name
    return wording.place(origin) + (f" ({origin.name})" if origin.name else "")


def _made_before(frontier: Frontier, value: int) -> list[int]:
    v = frontier.values
    return [i for i in v.behind([value], ~v.computes) if v.computes[i] and frontier.agrees[i]]


def _is_idle(frontier: Frontier, value: int) -> bool:
    """Whether it is arithmetic that changes nothing, such as a scale of 1."""
    v, labels = frontier.values, frontier.partners.contents
    is_arithmetic = ops.plain(v.site_of(value).origin.op) in _ARITHMETIC
    return is_arithmetic and labels[value] in labels[v.operands[value]]


def _starting_at(first: Record, rest: list[Record]) -> list[Record]:
    return [first, *(x for x in rest if (x.site, x.iteration) != (first.site, first.iteration))]


class Parting:
    """`first` is the first value that `a` computes past the frontier."""

    def __init__(self, a: Frontier, b: Frontier) -> None:
        self.ours, self.theirs, self.a, self.b = a, b, a.values, b.values

    @property
    def first(self) -> int:
        return self.ours.candidates[0]

    @cached_property
    def _inputs(self) -> list[int]:
        return self.ours.inputs(self.first)

    def _shared(self, other: int) -> int:
        """How many of `first`'s inputs a value of b is computed from too."""
        labels = self.theirs.partners.contents
        inputs = set(labels[self.theirs.inputs(other)].tolist())
        return len(inputs.intersection(labels[self.ours.partners.other[self._inputs]].tolist()))

    @cached_property
    def other(self) -> int:
        """The value of b that is likeliest to play `first`'s part."""
        found, labels = self.ours.partners, self.theirs.partners.contents
        if found.sketched[self.first] and found.distance[self.first] < _CLOSE:
            j = int(found.other[self.first])
            if self.b.computes[j] and labels[j] not in labels[found.other[self._inputs]]:
                return j
        return max(
            self.theirs.candidates[:_NEXT],
            key=lambda j: (min(self._shared(j), 1), self.b.size[j] == self.a.size[self.first]),
        )

    @cached_property
    def _feeding(self) -> tuple[list[int], list[int]]:
        theirs = self.theirs.feeding([self.other, *self.theirs.candidates[:2]])
        return self.ours.feeding([self.first]), theirs

    def weights(self, frontier: Frontier, value: int) -> list[int]:
        """The inputs and weights that reach a value unchanged, but for their layout."""
        v = frontier.values
        return [
            each for each in v.behind([value], ~v.computes) if v.given[each] and v.telling[each]
        ]

    def square_weights(self) -> list[tuple[int, tuple[int, int]]]:
        """Those of `first` that would fit with two axes swapped, and the axes."""
        return [
            (i, (first, second))
            for i in self.weights(self.ours, self.first)
            for (first, m), (second, n) in combinations(enumerate(self.a.site_of(i).shape), 2)
            if m == n > 1
        ]

    def gained(self, again: Match, given: int) -> int:
        """How many more of b's values a repaired run reproduces, besides the one it was given."""
        labels, agree = again.of_b.contents, again.of_b.distance <= self.ours.threshold
        agree &= self.theirs.astray & self.b.telling & self.b.computes
        return len(set(labels[agree].tolist()) - {labels[given]})

    def cause(self) -> Cause | None:
        if not (self.ours.candidates and self.theirs.candidates):
            return None
        steps = self._weight, self._piece, self._order, self._out_of_step, self._skipped, self._op
        return next(filter(None, (step() for step in steps)))

    def _cause(self, kind: str, i: int, j: int, why: Iterable[Note], others: list[int]) -> Cause:
        record, found = self.a.record_of(i), self.ours.partners
        lines: dict[tuple[str, int], Origin] = {}
        for origin in (self.a.site_of(each).origin for each in (*others, *self.ours.rivals)):
            if origin.file and (origin.file, origin.line) != (record.file, record.line):
                lines.setdefault((origin.file, origin.line), origin)
        error = float(found.distance[i]) if found.sketched[i] and not self.ours.near[i] else None
        return Cause(
            kind, record, " ".join(map(str, why)), self.b.record_of(j), self.a.table.name,
            error=error, suspects=tuple(lines.values())[:_SUSPECTS],
        )  # fmt: skip

    def _weight(self) -> Cause | None:
        """One that b uses here and a lacks, if a has another in its place."""
        theirs = next((j for j in self._feeding[1] if self.b.given[j]), None)
        if theirs is None:
            return None
        lone = self.a.given & ~self.ours.agrees
        ours = [i for i in self._feeding[0] if lone[i]]
        ours.sort(key=lambda i: self.a.size[i] != self.b.size[theirs])
        # Zeros or ones that were never overwritten leave no trace in the values after them.
        behind = zip(self.a.behind([self.first], ~self.a.given), range(_NEARBY), strict=False)
        ours += [i for i, _ in behind if lone[i] and self.a.size[i] == self.b.size[theirs]]
        return self.at_weight(ours[0], theirs) if ours else None

    def at_weight(self, i: int, j: int) -> Cause:
        """An argument has no line of its own, so it takes that of the op that uses it."""
        why = Why.WEIGHT_DIFFERS(ours=named(self.a, i), theirs=named(self.b, j))
        cause, reached, user = self._cause("argument", i, j, [why], []), {i}, self.first
        for user in range(i, self.first + 1):
            if not reached.isdisjoint(self.a.operands[user]):
                if self.a.computes[user]:
                    break
                reached.add(user)
        _, _, file, line, text = self.a.site_of(user).origin
        record = replace(cause.record, file=file or None, line=line or None, text=text)
        return replace(cause, record=record)

    def _piece(self) -> Cause | None:
        """A mask, a slice or a padded array, where b has another of that size."""
        a, b = self.a, self.b

        def pieces(v: Values, feeding: list[int]) -> list[int]:
            made = [i for i in feeding if v.recorded[i] and not (v.rearranges[i] or v.given[i])]
            return [i for i in reversed(made) if v.size[i] > 1 and (v.is_mask[i] or v.telling[i])]

        for i in pieces(a, self._feeding[0]):
            for j in pieces(b, self._feeding[1]):
                if (a.size[i], a.is_mask[i]) == (b.size[j], b.is_mask[j]):
                    others = [*self.ours.feeding([i]), self.first]
                    return self._cause("op", i, j, [Why.OTHER_PIECE()], others)
        return None

    @cached_property
    def _rearranged(self) -> list[int]:
        """What moved the elements of `first`'s inputs about, since they were computed."""
        moved = ~self.a.computes & ~self.a.given
        return sorted(i for i in self.a.behind([self.first], moved) if moved[i])

    def _layouts(self, i: int) -> dict[int, bool]:
        """The values of b with its contents and its shape, and whether the order is the same."""
        if not self.ours.agrees[i] or self.ours.partners.stacked[i]:
            return {}
        labels = self.theirs.partners.contents
        alike = np.flatnonzero(labels == labels[self.ours.partners.other[i]])[:_NEARBY]
        close = sketch_distance(self.a, i, self.b, alike) < CORRELATED
        shaped = zip(alike.tolist(), close.tolist(), strict=True)
        return {j: same for j, same in shaped if self.b.shape(j) == self.a.shape(i)}

    def _order(self) -> Cause | None:
        """A reshape where a transpose was needed. Two axes of one size leave it open."""
        for i in [*self._rearranged[-_NEARBY:], self.first]:
            shape, layouts = self.a.shape(i), self._layouts(i)
            moved = self.a.rearranges[i] and self.ours.partners.sketched[i]
            if moved and layouts and not any(layouts.values()) and len(set(shape)) == len(shape):
                others = [*self._rearranged[-_NEARBY:], self.first]
                return self._cause("op", i, min(layouts), [Why.OTHER_ORDER()], others)
        return None

    def _out_of_step(self) -> Cause | None:
        """Of an elementwise op's inputs, one in another order than b's while another is not."""
        a, b, found = self.a, self.b, self.ours.partners
        if ops.plain(a.site_of(self.first).origin.op) not in ops.ELEMENTWISE:
            return None
        labels, order = self.theirs.partners.contents, {}
        theirs = list(b.behind([self.other], self.theirs.astray))
        for i in a.behind([self.first], self.ours.astray):
            if self.ours.near[i] and (a.telling[i] or a.is_mask[i]) and len(a.shape(i)) > 1:
                for j in theirs:
                    if labels[j] == labels[found.other[i]] and a.shape(i) == b.shape(j):
                        order[i] = j, self._in_order(i, j)
        if not any(same for _, same in order.values()):
            return None
        for i, (j, same) in order.items():
            if not same:
                start = self._first_out_of_order(i)
                return self._cause("op", start, j, [Why.OTHER_ORDER()], [i, self.first])
        return None

    def _in_order(self, i: int, j: int) -> bool:
        if self.a.is_mask[i]:
            whole = reference.sketch_of(np.ones(self.a.size[i], bool))
            both = self.a.columns.sketch[i] + self.b.columns.sketch[j]
            opposite = length(both - whole) <= 1e-4 * length(whole)
            return bool(opposite or self.a.columns.checksum[i] == self.b.columns.checksum[j])
        return bool(sketch_distance(self.a, i, self.b, j) < CORRELATED)

    def _first_out_of_order(self, i: int) -> int:
        """Back through the ops that keep the order of their operand's elements."""
        a = self.a
        while ops.plain(a.site_of(i).origin.op) in ops.ELEMENTWISE | ops.PLUMBING:
            before = [k for k in a.operands[i] if a.size[k] == a.size[i] and self.ours.agrees[k]]
            if len(before) != 1 or any(self._layouts(before[0]).values()):
                break
            (i,) = before
        return i

    def _skipped(self) -> Cause | None:
        """A step of b's that is idle in a, or a layer that lacks one of b's weights."""
        j, labels = self.theirs.candidates[0], self.theirs.partners.contents
        inputs = self.theirs.inputs(j)
        # A fused op lists the operands of its inner steps too.
        earlier = labels[list(self.b.behind(inputs[-1:], ~self.b.computes))]
        needed = set(labels[inputs].tolist()) - set(earlier.tolist()) | {*labels[inputs[-1:]]}
        if any(_is_idle(self.theirs, each) for each in _made_before(self.theirs, j)):
            return None
        lacking = [each for each in self.b.operands[j] if each in self._feeding[1]]
        lacking = [each for each in lacking if self.b.given[each]]
        missing = [Why.WEIGHT_MISSING(theirs=named(self.b, each)) for each in lacking[:1]]
        for i in _made_before(self.ours, self.first):
            if needed == {labels[self.ours.partners.other[i]]}:
                same_layer = self.b.site_of(inputs[-1]).origin[1:] == self.b.site_of(j).origin[1:]
                alone = missing * (same_layer and not self.weights(self.ours, self.first))
                if why := [Why.IDLE(), *missing] if _is_idle(self.ours, i) else alone:
                    return self._cause("op", i, j, why, [self.first])
        return None

    def _op(self) -> Cause:
        first, other, gap = self.first, self.other, self._gap()
        why = [Why.NO_PARTNER() if self.a.computes[first] else Why.RETURNED(), *self._on_weights()]
        checked = [i for i in self._rearranged[-_NEARBY:] if any(self._layouts(i).values())]
        cleared = {*checked, *self.a.behind(checked, ~self.a.computes)}
        moved = [i for i in self._rearranged if i not in cleared and self.a.telling[i]]
        feeding = [i for i in self._feeding[0] if self.a.computes[i] and self.a.size[i] > 1]
        wide = self._cause("op", first, other, why, gap).suspects
        why += [Why.WIDE()] * bool(wide)
        return self._cause("op", first, other, why, gap + feeding + moved)

    def _gap(self) -> list[int]:
        """The values up to the first that is seen to differ from a counterpart in b."""
        inputs = len(set(self.ours.partners.contents[self._inputs].tolist()))
        alike = self.a.size[self.first] == self.b.size[self.other] and self.b.computes[self.other]
        if alike and 0 < self._shared(self.other) == inputs:
            return []
        found, gap, near = self.ours.partners, [], self.theirs.candidates[:_NEXT]
        for value in self.ours.candidates:
            gap.append(value)
            if found.sketched[value] and found.other[value] in near:
                break
        return gap

    def _on_weights(self) -> Iterator[Note]:
        a, b = self.a, self.b
        for j in [j for j in self._feeding[1] if b.given[j]][:1]:
            yield Why.WEIGHT_MISSING(theirs=named(b, j))
        labels, held = self.theirs.partners.contents, self.ours.partners.other
        theirs = self.weights(self.theirs, self.other)
        for i in self.weights(self.ours, self.first):
            alike = [j for j in theirs if b.size[j] == a.size[i]]
            if not (alike and self.ours.agrees[i]) or self.ours.partners.stacked[i]:
                continue
            same = [j for j in alike if labels[j] == labels[held[i]]]
            if not same:
                names = named(a, i), named(b, held[i]), named(b, alike[0])
                yield Why.OTHER_WEIGHT(ours=names[0], held=names[1], theirs=names[2])
            elif len(set(a.shape(i))) < len(a.shape(i)):
                yield Why.SAME_WEIGHT(ours=named(a, i), theirs=named(b, same[0]))

    def _source(self, i: int) -> int:
        """The value that it is a rearrangement of."""
        labels, operands = self.ours.partners.contents, self.a.operands
        while self.a.rearranges[i] and operands[i] and labels[operands[i][0]] == labels[i]:
            i = operands[i][0]
        return i

    @cached_property
    def _last_shared(self) -> list[int]:
        return sorted(set(map(self._source, self._inputs)))[-_SHOWN:]

    def crossing(self, cause: Cause) -> Crossing:
        a, b, other = self.a, self.b, self.ours.partners.other
        ours = [a.record_of(i) for i in self.ours.candidates[:_SHOWN]]
        theirs = [
            *map(b.record_of, [j for j in self.theirs.candidates if j >= self.other][:_SHOWN])
        ]
        return Crossing(
            [(a.record_of(i), b.record_of(other[i])) for i in self._last_shared],
            _starting_at(cause.record, ours),
            _starting_at(cause.other, theirs) if cause.other else theirs,
        )

    def remarks(self, cause: Cause) -> Iterator[Note]:
        """The frontier on both sides."""
        found = self.ours.partners
        for i in reversed(self._last_shared):
            yield Matching.LAST(ours=named(self.a, i), theirs=named(self.b, found.other[i]))
        if cause.kind == "argument" and cause.record.file:
            yield Matching.USED(file=cause.record.file, line=cause.record.line)
        if cause.other and cause.other.file and cause.kind == "op":
            module = f" ({cause.other.name})" if cause.other.name else ""
            yield Matching.OTHER(theirs=wording.moment(cause.other) + module)
        if cause.record.iteration and found.stacked[self._inputs].any():
            yield Matching.STACKED()
