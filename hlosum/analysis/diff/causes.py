"""From one execution's differing records, on all its devices, to its causes in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hlosum.analysis.diff import roots, rounding
from hlosum.analysis.diff.blame import Blame
from hlosum.analysis.diff.estimate import Mask
from hlosum.analysis.diff.pairs import Pairs
from hlosum.analysis.report import CAUSES, Cause
from hlosum.formats.sites import Origin
from hlosum.traces.part import Part

Visit = Callable[[Part, Part], AbstractContextManager[Pairs]]

_DECODED = 3
"""How many causes on a device are searched for a flipped bit."""
BOTH, ORIGIN, JUMP, CROSSING, ROUNDING, IDLE = range(6)
"""Ranks of a candidate under a tolerance, best first. An *origin* differs in bits though its inputs
do not. A *crossing* is where the error that reaches a result goes beyond the tolerance."""


class Candidate(NamedTuple):
    rank: int
    position: int
    cause: Cause
    device: int
    """A position among the devices that differ."""
    is_rounding: bool


class Causes(NamedTuple):
    listed: list[Cause]
    more: int
    alternatives: list[Cause]
    jump: Cause | None
    parts: tuple[Part, Part]
    """The culprit's."""
    look_like_rounding: bool


class Divergence:
    """It keeps little of each device, and visits their records again to explain them."""

    def __init__(self, visit: Visit, *, recompiled: bool) -> None:
        self._visit, self._recompiled = visit, recompiled
        self.parts: list[tuple[Part, Part]] = []
        self._bits: list[roots.Onset] = []
        self._errors: list[roots.Onset] = []

    def add(self, pairs: Pairs) -> None:
        self._alignment, self._tolerance = pairs.alignment, pairs.tolerance
        self.parts.append((pairs.part_a, pairs.part_b))
        self._bits.append(roots.onset(pairs, pairs.unequal))
        self._errors += [roots.onset(pairs, pairs.differs)] if pairs.tolerance else []

    def causes(self, failing: Sequence[int]) -> Causes:
        """`failing` has the sites of the results that differ."""
        origins = roots.Roots(self._alignment, self._bits)
        crossings = roots.Roots(self._alignment, self._errors, by_estimate=True)
        upstream, loud = origins.reaching(failing), crossings.reaching(failing)
        found, jumps, more = list[Candidate](), list[Cause | None](), 0
        for device, parts in enumerate(self.parts):
            if not len(own := origins.on(device)) and not self._tolerance:
                jumps.append(None)
                continue
            with self._visit(*parts) as pairs:
                blame, site = Blame(pairs, recompiled=self._recompiled), pairs.columns_a.site
                jump = rounding.jump(blame, upstream if self._tolerance else np.ones_like(upstream))
                if self._tolerance:
                    crossed = [i for i in crossings.on(device).tolist() if loud[site[i]]]
                    ranks = self._ranks(blame, own.tolist(), crossed, jump, upstream)
                else:
                    # Between compilations, some differences come to nothing. The others go first.
                    idle = ~upstream[site[own]] & self._recompiled
                    ranks = dict(zip(own.tolist(), (IDLE * idle).tolist(), strict=True))
                best = sorted(ranks, key=lambda index: (ranks[index], index))
                found += _explained(blame, {i: ranks[i] for i in best[:CAUSES]}, device)
                more += sum(
                    ranks[i] == ranks[best[0]] or not self._tolerance for i in best[CAUSES:]
                )
                jumps.append(None if jump is None else _jump(blame, jump))
        return self._chosen(sorted(found, key=lambda each: each[:2]), more, jumps)

    def _ranks(
        self, blame: Blame, own: list[int], crossed: list[int], jump: int | None, upstream: Mask
    ) -> dict[int, int]:
        pairs, ranks = blame.pairs, dict.fromkeys(crossed, CROSSING)
        if jump is not None:
            ranks[jump] = JUMP
        both = set(own) & set(crossed)
        reaching = [i for i in own if upstream[pairs.columns_a.site[i]] and i not in both]
        for index in reaching[: 10 * CAUSES]:
            if not blame.is_rounding(int(pairs.index_a.searchsorted(index))):
                ranks[index] = ORIGIN
            else:  # if the programs round alike, it is the only cause that there is
                ranks.setdefault(index, ROUNDING if self._recompiled else CROSSING)
        return ranks | dict.fromkeys(both, BOTH)

    def _chosen(self, found: list[Candidate], more: int, jumps: list[Cause | None]) -> Causes:
        distinct: dict[object, Candidate] = {}  # every device logs the whole arrays
        for each in found:
            distinct.setdefault(each.cause.record, each)
        found, device = list(distinct.values()), found[0].device if found else 0
        best = [each for each in found if each.rank == found[0].rank or not self._tolerance]
        causes, jump = [each.cause for each in best], jumps[device]
        if self._tolerance and found and found[0].rank == ORIGIN and jump:
            causes = [_or_else(cause, jump) for cause in causes]
        slight = bool(best) and jump is None and all(each.is_rounding for each in best)
        others = [each.cause for each in found[len(best) :]]
        more += len(causes[CAUSES:])
        return Causes(causes[:CAUSES], more, others, jump, self.parts[device], slight)


def _explained(blame: Blame, ranks: dict[int, int], device: int) -> Iterator[Candidate]:
    for n, (index, rank) in enumerate(ranks.items()):
        cause = blame.explain(index, decode=n < _DECODED)
        if cause.record.device is not None:
            cause = replace(cause, devices=(cause.record.device,))
        slight = cause.bit is None and cause.kind == "op"
        slight = slight and blame.is_rounding(int(blame.pairs.index_a.searchsorted(index)))
        yield Candidate(rank, index, cause, device, slight)


def _jump(blame: Blame, index: int) -> Cause:
    pair = int(blame.pairs.index_a.searchsorted(index))
    return blame.at(pair, "op", "Its error is far above its inputs' and rounding.")


def _or_else(cause: Cause, jump: Cause) -> Cause:
    """A small edit, or a changed argument, may be harmless beside a later jump."""
    later = jump.record
    if cause.kind in ("op", "memory") or (later.file, later.line) == (
        cause.record.file,
        cause.record.line,
    ):
        return cause
    suspect = Origin(later.op, later.name, later.file or "", later.line or 0, later.text)
    return replace(cause, certain=False, suspects=(*cause.suspects, suspect))
