"""From a root record to a cause: whether its inputs matched, or else who it may be."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import numpy as np

from hlosum.analysis import ops, wording
from hlosum.analysis.diff import flips, roots
from hlosum.analysis.diff.estimate import Mask
from hlosum.analysis.diff.pairs import BITS, RANGES, Pairs
from hlosum.analysis.report import Cause
from hlosum.formats import dtypes
from hlosum.formats.sites import Kind, Origin, Site, Skip
from hlosum.traces.flow import Flow, Node
from hlosum.traces.record import Record, record_at

_JUMP = 20
"""How many times its inputs' error, or its dtype's rounding, makes an error a jump."""
_JUMPS_TRIED = 200
_ROUNDING_BITS = 4
"""How many of a float's lowest bits another compilation may change in just one element."""
_ROUNDS_DIFFERENTLY = (
    ops.SUMMING | {"custom_call", "select_and_scatter", "rng", "rng_bit_generator"},
    {"exponential", "log", "tanh", "power", "rsqrt", "logistic", "sine", "cosine", "erf"},
    {"subtract", "add"},
    {"divide"},
)


def best_line(record: Record, preferences: Sequence[Iterable[str]]) -> Record:
    """A kernel's record, placed at the first of its fused ops that is of a preferred kind."""
    for kinds in preferences:
        for origin in record.fused:
            if origin.file and ops.plain(origin.op) in kinds:
                return placed_at(record, origin)
    return record


def placed_at(record: Record, origin: Origin) -> Record:
    _, name, file, line, text = origin
    return replace(record, name=name, file=file, line=line, text=text) if file else record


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
        error = float(pairs.estimate([pair]).error[0])
        return Cause(
            kind, record_at(pairs.part_a, pairs.index_a[pair]), why,
            record_at(pairs.part_b, pairs.index_b[pair]), pairs.alignment.a.name,
            error=None if math.isnan(error) else error, **details,
        )  # fmt: skip

    def explain(self, index: int, *, decode: bool = True) -> Cause:
        """The cause of the root at `index` of `a`'s columns. `decode` looks for a flipped bit."""
        pair = int(self.pairs.index_a.searchsorted(index))
        flip = self._flip(pair) if decode else None
        cause = self._explained(pair, flipped=flip is not None)
        if flip is None or cause.kind in ("edit", "constant"):
            return cause
        why = f"{cause.why} Only bit {flip.bit} of element {flip.element} differs"
        site = self._sites[self.pairs.a.site[pair]]
        if cause.kind != "argument" and cause.certain and not ops.may_vary(site):
            why += ", which points to hardware and not to rounding"
        return replace(cause, why=why + ".", element=flip.element, bit=flip.bit)

    def _flip(self, pair: int) -> flips.Flip | None:
        """Not one that another compilation's rounding could have made."""
        pairs, site = self.pairs, self._sites[self.pairs.a.site[pair]]
        if pairs.how[pair] != BITS or pairs.alignment.cropped or not site.dtype:
            return None
        flip = flips.flipped(pairs.a.take([pair]), pairs.b.take([pair]))
        if flip is None or not self._recompiled or ops.is_argument(site):
            return flip
        dtype = dtypes.BY_NAME[site.dtype]
        low = flip.bit % dtype.bits < _ROUNDING_BITS
        return None if low or (site.size < 16 and self.is_rounding(pair)) else flip

    def _explained(self, pair: int, *, flipped: bool) -> Cause:
        pairs = self.pairs
        site = self._sites[pairs.a.site[pair]]
        theirs = pairs.alignment.b.sites[pairs.b.site[pair]]
        proved = partial(self.at, pair, certain=True)
        if ops.is_argument(site):
            return proved("argument", "The two runs were given different arguments.")
        if site.origin.op == theirs.origin.op == "stablehlo.constant":
            if not pairs.alignment.same_program:
                return proved("constant", "The two programs have different constants here.")
        elif site.kind == Kind.BEFORE and not site.operands:
            return proved("argument", "This buffer differs before any kernel writes it.")
        elif site.kind in (Kind.BEFORE, Kind.AFTER):
            why = f"Its input matched when it was written, and not just {site.kind.name.lower()} "
            return proved("memory", why + "this kernel: memory changed in between.")
        flow = self._flows[0]
        found, passed = flow.upstream(flow.node(pairs.index_a[pair]), self._by_bits)
        inputs = pairs.index_a.searchsorted(found).tolist()
        if vague := [p for p in self._pairs_at(passed) if pairs.how[p] == RANGES]:
            return self._across_shapes(pair, vague)
        equal = (pairs.how[inputs] == BITS).all() and not pairs.unequal[inputs].any()
        equal = bool(equal) and not pairs.alignment.cropped
        if not pairs.alignment.same_program and (edit := self._edit(pair)):
            return replace(edit, certain=equal and edit.kind == "edit")
        if unseen := self._unseen(passed) + self._recomputed(site):
            why = "The nearest inputs that were compared agree, so it is this op or a suspect."
            cause = self.at(pair, "op", why, suspects=unseen)
        elif not equal:
            cause = self.at(pair, "op", self._by_estimate(pair, inputs), inputs_matched=True)
        elif not flipped and self._skips_rounding(pair, inputs):
            cause = self._skipped_rounding(pair, inputs[0])
        else:
            cause = proved("op", "Its inputs match and its result does not.", inputs_matched=True)
        if cause.record.fused and (edit := self._kernel_edit(pair, cause)):
            return edit
        if self._recompiled and cause.record.fused and not flipped:
            return replace(cause, record=best_line(cause.record, _ROUNDS_DIFFERENTLY))
        return cause

    def _by_estimate(self, pair: int, inputs: list[int]) -> str:
        if not self.pairs.tolerance:
            return "Its inputs agree as far as they can be compared, and its result does not."
        why = "Its error is far above its inputs'."
        if self.pairs.differs[pair] and not self.pairs.differs[inputs].any():
            why = "Its inputs are within the tolerance, and its result is not."
        if self._cancels(pair, inputs):
            why += " Its terms cancel, so their rounding is enough: consider atol."
        return why

    def _skips_rounding(self, pair: int, inputs: list[int]) -> bool:
        """Whether it widens a computed value, and is off by no more than that value's rounding."""
        widens = ops.widens(self.pairs.alignment.a, self.pairs.a.site[pair])
        if not (self._recompiled and widens and len(inputs) == 1):
            return False
        source = self._sites[self.pairs.a.site[inputs[0]]]
        computed = source.kind == Kind.VALUE and not ops.is_argument(source)
        return computed and self.pairs.estimate([pair]).error[0] <= ops.epsilon(source.dtype)

    def _skipped_rounding(self, pair: int, source: int) -> Cause:
        seen, convert = self.at(pair, "op", ""), self._sites[self.pairs.a.site[pair]].origin
        why = (
            "Its result is equal once stored, yet differs by its own rounding when widened, by "
            f"{wording.place(convert)}: one run seems to skip that rounding."
        )
        cause = self.at(source, "op", why, inputs_matched=True, suspects=(convert,))
        return replace(cause, error=seen.error, shows_at=_both(seen))

    def is_rounding(self, pair: int) -> bool:
        """Whether rounding, of this op or of its terms, is enough to explain its error."""
        error = self.pairs.estimate([pair]).error[0]
        if ops.is_argument(self._sites[self.pairs.a.site[pair]]):
            return bool(error <= 2 * self._floor(pair))
        if not (self._recompiled and np.isfinite(error)):
            return False
        return bool(error <= _JUMP * self._floor(pair)) or self._cancels(
            pair, self._input_pairs(pair)
        )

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
            origin
            for number in numbers
            if (site := self._sites[number]).kind == Kind.VALUE
            and (site.dtype or not table.measured)
            and not ops.is_plumbing(site)
            and not ops.is_literal(table, number)
            for origin in site.fused or (site.origin,)
        )

    def _recomputed(self, site: Site) -> tuple[Origin, ...]:
        """Kernels that made an operand again, after it was recorded."""
        last = takewhile(lambda each: each.skip == Skip.RECOMPUTED, reversed(self._sites))
        return tuple(each.origin for each in last if set(each.operands) & set(site.operands))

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
            suspects=self._unseen((self.pairs.a.site[p], 0) for p in vague),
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
            inputs, passed = flow.upstream(flow.node(own[side]), partial(self._is_paired, side))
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
                seen,
                record=edits[side],
                other=edits.get(1 - side),
                why=why,
                shows_at=_both(seen),
                in_b=bool(side),
            )
        ours, theirs = self._sites[pairs.a.site[pair]], alignment.b.sites[pairs.b.site[pair]]
        if ours.origin.op != theirs.origin.op:
            return self.at(pair, "edit", f"Program b has {wording.place(theirs.origin)} instead.")
        if values[0] != values[1] and not any(regions) and alike:
            inputs = self._input_pairs(pair)
            if not pairs.unequal[inputs].any() and (pairs.how[inputs] == BITS).all():
                return self.at(pair, "edit", "The programs give this op different operands.")
        return None

    def _kernel_edit(self, pair: int, cause: Cause) -> Cause | None:
        """An op that only one program has, in this kernel or in unmatched ones just before it."""
        pairs = self.pairs
        a, b = pairs.alignment.a, pairs.alignment.b
        if a.fingerprint == b.fingerprint or a.level != b.level or cause.other is None:
            return None
        inside = []
        for side, index in enumerate((pairs.index_a[pair], pairs.index_b[pair])):
            flow = self._flows[side]
            node = flow.node(index)
            passed = flow.upstream(node, partial(self._is_paired, side))[1]
            origins = (op for n, _ in sorted([node, *passed]) for op in flow.sites[n].fused)
            inside.append({(op.op, op.text, op.name.partition("/")[2]): op for op in origins if op.file})
        for side, record in ((1, cause.other), (0, cause.record)):
            only = [op for key, op in inside[side].items() if key not in inside[1 - side]]
            if only := [op for op in only if ops.plain(op.op) not in ops.MOVING]:
                why = f"Only program {'ab'[side]} has this {only[0].op}, in or before this kernel."
                return replace(
                    cause, kind="edit", record=placed_at(record, only[0]), other=None, why=why,
                    certain=False, suspects=(*only[1:], *cause.suspects), in_b=bool(side),
                    shows_at=_both(cause),
                )  # fmt: skip
        return None

    def _is_paired(self, side: int, index: int) -> bool:
        return self.pairs.of_record(index, in_b=bool(side)) is not None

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
        distances, _, _, norms = self.pairs.estimate([pair, *inputs])
        slack = np.maximum(distances[1:], self._floor(pair) * norms[1:])
        return bool(distances[0] <= _JUMP * slack.max() and 4 * norms[0] < norms[1:].max())

    def jump(self, among: Mask) -> int | None:
        """The first record of those sites whose error is far above its inputs' and rounding."""
        pairs, tried = self.pairs, 0
        if not pairs.alignment.a.measured:
            return None
        # The first trips of a loop settle most cases, and spare sizing millions of records.
        unequal = np.flatnonzero(pairs.unequal & among[pairs.a.site])
        for begin in range(0, len(unequal), 2**16):
            at = unequal[begin : begin + 2**16]
            large = np.zeros(len(pairs), bool)
            large[at] = pairs.estimate(at).error > _JUMP * 2.0**-20
            for index in np.sort(roots.onset(pairs, large).starts).tolist():
                pair = int(pairs.index_a.searchsorted(index))
                if self._jumps(pair):
                    return int(index)
                if (tried := tried + 1) == _JUMPS_TRIED:
                    return None
        return None

    def _jumps(self, pair: int) -> bool:
        inputs = self._input_pairs(pair)
        error, *before = self.pairs.estimate([pair, *inputs]).error
        before = np.nan_to_num(before, posinf=np.inf).tolist()
        exact = not ops.epsilon(self._sites[self.pairs.a.site[pair]].dtype)
        if exact and any(before):  # a comparison turns any error into a large one
            return False
        floor = max(self._floor(each) for each in (pair, *inputs))
        if not error > _JUMP * max(floor, *before, 0):
            return False
        return bool(np.isinf(error)) or not self._cancels(pair, inputs)
