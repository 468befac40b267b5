"""From a root record to a cause: whether its inputs matched, or else who it may be."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from hlosum.analysis import ops, wording
from hlosum.analysis.diff import roots
from hlosum.analysis.diff.pairs import BITS, RANGES, Pairs
from hlosum.analysis.flow import Flow, Node
from hlosum.analysis.report import Cause
from hlosum.formats import dtypes
from hlosum.formats.sites import RECOMPUTED, Kind, Origin, Site
from hlosum.traces.record import Record, record_at

_JUMP = 20
"""How many times its inputs' error, or its dtype's rounding, makes an error a jump."""
_JUMPS_TRIED = 200
_ROUNDS_DIFFERENTLY = (
    ops.SUMMING | {"custom_call", "select_and_scatter", "rng", "rng_bit_generator"},
    {"exponential", "log", "tanh", "power", "rsqrt", "logistic", "sine", "cosine", "erf", "divide"},
    {"subtract", "add"},
)


def best_line(record: Record, preferences: Sequence[Iterable[str]]) -> Record:
    """A kernel's record, placed at the first of its fused ops that is of a preferred kind."""
    for kinds in preferences:
        for origin in record.fused:
            if origin.file and ops.plain(origin.op) in kinds:
                _, name, file, line, text = origin
                return replace(record, name=name, file=file, line=line, text=text)
    return record


def _both(cause: Cause) -> tuple[Record, Record]:
    return cause.record, cause.other or cause.record


class Blame:
    """Explains the roots of one device's pairs. `recompiled`: the compiler's choices may differ."""

    def __init__(self, pairs: Pairs, *, recompiled: bool) -> None:
        self.pairs, self._recompiled = pairs, recompiled
        self._flows = Flow(pairs.columns_a), Flow(pairs.columns_b)
        self._sites = pairs.alignment.a.sites

    def at(self, pair: int, kind: str, why: str, **details: Any) -> Cause:
        pairs = self.pairs
        error = float(pairs.sizes([pair])[0][0])
        return Cause(
            kind, record_at(pairs.part_a, pairs.index_a[pair]), why,
            record_at(pairs.part_b, pairs.index_b[pair]), pairs.alignment.a.name,
            error=None if math.isnan(error) else error, **details,
        )  # fmt: skip

    def explain(self, index: int) -> Cause:
        """The cause of the root at `index` of `a`'s columns."""
        pairs = self.pairs
        pair = int(pairs.index_a.searchsorted(index))
        site = self._sites[pairs.a.site[pair]]
        theirs = pairs.alignment.b.sites[pairs.b.site[pair]]
        if ops.is_argument(site):
            return self.at(pair, "argument", "The two runs were given different arguments.")
        if site.origin.op == theirs.origin.op == "stablehlo.constant":
            return self.at(pair, "constant", "The two programs have different constants here.")
        if site.kind == Kind.BEFORE and not site.operands:
            return self.at(pair, "argument", "This buffer differs before any kernel writes it.")
        if site.kind in (Kind.BEFORE, Kind.AFTER):
            why = f"Its input matched when it was written, and not just {site.kind.name.lower()} "
            return self.at(pair, "memory", why + "this kernel: memory changed in between.")
        inputs, passed = self._flows[0].upstream(self._flows[0].node(index), self._by_bits)
        if vague := [p for p in self._pairs_at(passed) if pairs.how[p] == RANGES]:
            return self._across_shapes(pair, vague)
        if not pairs.alignment.same_program and (edit := self._edit(pair)):
            return edit
        cause = self._op(pair, inputs, self._unseen(passed) + self._recomputed(site))
        if self._recompiled and cause.record.fused:
            return replace(cause, record=best_line(cause.record, _ROUNDS_DIFFERENTLY))
        return cause

    def _op(self, pair: int, inputs: list[int], unseen: tuple[Origin, ...]) -> Cause:
        pairs, number = self.pairs, int(self.pairs.a.site[pair])
        if unseen:
            why = "The nearest inputs that were compared match, so it is this op or a suspect."
            return self.at(pair, "op", why, certain=False, suspects=unseen)
        if pairs.tolerance:
            why = "Its inputs are within the tolerance, and its result is not."
            if self._cancels(pair, self._input_pairs(pair)):
                why += " Its terms cancel, so their rounding is enough: consider atol."
            return self.at(pair, "op", why, inputs_matched=True)
        if self._recompiled and len(inputs) == 1 and self._widens(number, inputs[0]):
            why = (
                "Its result is equal once stored, yet differs when widened, by "
                f"{wording.place(self._sites[number].origin)}: one run skips its rounding."
            )
            seen = self.at(pair, "op", why)
            source = int(pairs.index_a.searchsorted(inputs[0]))
            cause = self.at(source, "op", why, inputs_matched=True)
            return replace(cause, error=seen.error, shows_at=_both(seen))
        why = "Its inputs match and its result does not."
        return self.at(pair, "op", why, inputs_matched=True)

    def _by_bits(self, index: int) -> bool:
        pair = self.pairs.of_record(index)
        return pair is not None and self.pairs.how[pair] != RANGES

    def _pairs_at(self, nodes: Iterable[Node]) -> list[int]:
        indices = (self._flows[0].index(node) for node in nodes)
        pairs = (self.pairs.of_record(index) for index in indices if index is not None)
        return sorted(pair for pair in pairs if pair is not None)

    def _unseen(self, passed: Iterable[Node]) -> tuple[Origin, ...]:
        table = self.pairs.alignment.a
        numbers = sorted({number for number, _ in passed})
        return tuple(
            site.origin
            for number in numbers
            if (site := self._sites[number]).kind == Kind.VALUE
            and (site.dtype or not table.measured)
            and not ops.is_plumbing(site)
            and not ops.is_literal(table, number)
        )

    def _recomputed(self, site: Site) -> tuple[Origin, ...]:
        """Kernels that made an operand again, after it was recorded."""
        last = takewhile(lambda each: each.skip == RECOMPUTED, reversed(self._sites))
        return tuple(each.origin for each in last if set(each.operands) & set(site.operands))

    def _widens(self, number: int, operand: int) -> bool:
        site, source = self._sites[number], self._sites[self.pairs.columns_a.site[operand]]
        if site.origin.op != "stablehlo.convert" or ops.is_argument(source):
            return False
        return source.kind == Kind.VALUE and 0 < ops.epsilon(site.dtype) < ops.epsilon(source.dtype)

    def _across_shapes(self, pair: int, vague: list[int]) -> Cause:
        """Its inputs have other shapes. Rounding points to a sum, and more to the arguments."""
        seen = self.at(pair, "op", "")
        sites = {p: self._sites[self.pairs.a.site[p]] for p in vague}
        rounding = seen.error is not None and seen.error < self._floor(pair) * _JUMP
        if rounding:
            sites[pair] = self._sites[self.pairs.a.site[pair]]
            likely = [p for p, site in sites.items() if ops.SUMMING.intersection(ops.inside(site))]
            why = "Likely, since the order of its sum may depend on its shapes."
        else:
            likely = [p for p, site in sites.items() if ops.is_argument(site)]
            why = "Likely, since the two runs were given arguments of different shapes."
        known = (
            f"Shapes differ, so the first difference proven is later: {wording.place(seen.record)}."
        )
        if not likely or likely[0] == pair or not np.isfinite(seen.error or np.inf):
            likely, why, known = [pair], "Its inputs have other shapes,", "and look alike."
        return self.at(
            likely[0], "op" if rounding or likely == [pair] else "argument", f"{why} {known}",
            certain=False, suspects=self._unseen((self.pairs.a.site[p], 0) for p in vague),
            remedy="hlosum.compare reruns both, and compares what they have in common by bits",
        )  # fmt: skip

    def _edit(self, pair: int) -> Cause | None:
        """An op before it that only one program has, and whose value the other never computes."""
        pairs, alignment = self.pairs, self.pairs.alignment
        if {alignment.a.level, alignment.b.level} != {"op"}:
            return None
        parts, own = (pairs.part_a, pairs.part_b), (pairs.index_a[pair], pairs.index_b[pair])
        regions, values = [], []
        for side, flow in enumerate(self._flows):
            inputs, passed = flow.upstream(
                flow.node(own[side]),
                lambda i, side=side: pairs.of_record(i, in_b=bool(side)) is not None,  # type: ignore[misc]
            )
            region = [i for i in map(flow.index, passed) if i is not None]
            regions.append([i for i in region if not self._paired[side][flow.columns.site[i]]])
            values.append(set(flow.columns.take(inputs + region).checksum.tolist()))
        alike = pairs.how[pair] == BITS  # or rounding to another dtype is the point
        edits: dict[int, Record] = {}
        for side in (0, 1):
            columns = self._flows[side].columns
            for index in sorted(regions[side]):
                number = int(columns.site[index])
                site = columns.table.sites[number]
                changes = not ops.is_plumbing(site) or (alike and self._narrows(side, number))
                new = int(columns.take([index]).checksum[0]) not in values[1 - side]
                if changes and new and site.operands and not ops.is_literal(columns.table, number):
                    edits[side] = record_at(parts[side], index)
                    break
        if edits:
            side, seen = max(edits), self.at(pair, "edit", "")
            why = f"Only program {'ab'[side]} has this op, and what follows differs."
            if len(edits) == 2:
                side, why = 0, f"Program b has {wording.place(edits[1])} instead."
            return replace(
                seen, record=edits[side], other=None, why=why, shows_at=_both(seen), in_b=bool(side)
            )
        ours, theirs = self._sites[pairs.a.site[pair]], alignment.b.sites[pairs.b.site[pair]]
        if ours.origin.op != theirs.origin.op:
            return self.at(pair, "edit", f"Program b has {wording.place(theirs.origin)} instead.")
        if values[0] != values[1] and not any(regions) and alike:
            inputs = self._input_pairs(pair)
            if not pairs.unequal[inputs].any() and (pairs.how[inputs] == BITS).all():
                return self.at(pair, "edit", "The programs give this op different operands.")
        return None

    @cached_property
    def _paired(self) -> tuple[Any, Any]:
        sites = self.pairs.alignment.sites
        return sites >= 0, np.isin(np.arange(len(self.pairs.alignment.b.sites)), sites)

    def _narrows(self, side: int, number: int) -> bool:
        sites = self._flows[side].sites
        before, after = (dtypes.BY_NAME[sites[i].dtype] for i in (*sites[number].operands, number))
        return after.bits < before.bits or after.is_float < before.is_float

    def _input_pairs(self, pair: int) -> list[int]:
        flow = self._flows[0]
        found, _ = flow.upstream(flow.node(self.pairs.index_a[pair]), self._by_bits, limit=50)
        return [int(self.pairs.index_a.searchsorted(index)) for index in found]

    def _floor(self, pair: int) -> float:
        """The error that one rounding leaves."""
        pairs = self.pairs
        kinds = (side.table.sites[side.site[pair]].dtype for side in (pairs.a, pairs.b))
        return max(2.0**-23, *map(ops.epsilon, kinds))

    def _cancels(self, pair: int, inputs: list[int]) -> bool:
        """Whether it is a sum so much smaller than its terms that their errors explain its own."""
        names = ops.inside(self._sites[self.pairs.a.site[pair]])
        if not inputs or not ({"add", "subtract"} | ops.SUMMING).intersection(names):
            return False
        _, distances, norms = self.pairs.sizes([pair, *inputs])
        slack = np.maximum(distances[1:], self._floor(pair) * norms[1:])
        return bool(distances[0] <= _JUMP * slack.max() and 4 * norms[0] < norms[1:].max())

    def jump(self) -> Cause | None:
        pairs = self.pairs
        if not pairs.alignment.a.measured:
            return None
        tried = 0
        # The first trips of a loop settle most cases, and spare sizing millions of records.
        unequal = np.flatnonzero(pairs.unequal)
        for begin in range(0, len(unequal), 2**16):
            at = unequal[begin : begin + 2**16]
            large = np.zeros(len(pairs), bool)
            large[at] = pairs.sizes(at)[0] > _JUMP * 2.0**-20
            for index in np.sort(roots.onset(pairs, large).starts).tolist():
                pair = int(pairs.index_a.searchsorted(index))
                if self._jumps(pair):
                    return self.at(pair, "op", "Its error is far above its inputs' and rounding.")
                if (tried := tried + 1) == _JUMPS_TRIED:
                    return None
        return None

    def _jumps(self, pair: int) -> bool:
        inputs = self._input_pairs(pair)
        error, *before = self.pairs.sizes([pair, *inputs])[0]
        exact = not ops.epsilon(self._sites[self.pairs.a.site[pair]].dtype)
        if exact and any(before):  # a comparison turns any error into a large one
            return False
        floor = max(self._floor(each) for each in (pair, *inputs))
        if not error > _JUMP * max(floor, *before, 0):
            return False
        return bool(np.isinf(error)) or not self._cancels(pair, inputs)
