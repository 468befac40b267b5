"""From a root record to a cause: whether its inputs matched, or else who it may be."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np

from hlosum.analysis import ops, wording
from hlosum.analysis.diff import edits, flips, rounding
from hlosum.analysis.diff.pairs import BITS, RANGES, Pairs
from hlosum.analysis.diff.sides import Sides, best_line, both
from hlosum.analysis.report import Cause
from hlosum.formats import dtypes
from hlosum.formats.sites import Kind, Origin, Site, Skip
from hlosum.traces.flow import Node

_ROUNDING_BITS = 4
"""How many of a float's lowest bits another compilation may change in just one element."""
_ROUNDS_DIFFERENTLY = (
    ops.SUMMING | {"custom_call", "select_and_scatter", "rng", "rng_bit_generator"},
    {"exponential", "log", "tanh", "power", "rsqrt", "logistic", "sine", "cosine", "erf"},
    {"subtract", "add"},
    {"divide"},
)


class Blame(Sides):
    """Explains the roots of one device's pairs. `recompiled`: the compiler's choices may differ."""

    def __init__(self, pairs: Pairs, *, recompiled: bool) -> None:
        super().__init__(pairs)
        self._recompiled = recompiled

    def is_rounding(self, pair: int) -> bool:
        return rounding.explains(self, pair, recompiled=self._recompiled)

    def explain(self, index: int, *, decode: bool = True) -> Cause:
        """The cause of the root at `index` of `a`'s columns. `decode` looks for a flipped bit."""
        pair = int(self.pairs.index_a.searchsorted(index))
        flip = self._flip(pair) if decode else None
        cause = self._explained(pair, flipped=flip is not None)
        if flip is None or cause.kind in ("edit", "constant"):
            return cause
        why = f"{cause.why} Only bit {flip.bit} of element {flip.element} differs"
        site = self.sites[self.pairs.a.site[pair]]
        if cause.kind != "argument" and cause.certain and not ops.may_vary(site):
            why += ", which points to hardware and not to rounding"
        return replace(cause, why=why + ".", element=flip.element, bit=flip.bit)

    def _flip(self, pair: int) -> flips.Flip | None:
        """Not one that another compilation's rounding could have made."""
        pairs, site = self.pairs, self.sites[self.pairs.a.site[pair]]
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
        site = self.sites[pairs.a.site[pair]]
        theirs = pairs.alignment.b.sites[pairs.b.site[pair]]
        proved = partial(self.at, pair, certain=True)
        if ops.is_argument(site):
            return proved("argument", "The two runs were given different arguments.")
        if site.origin.op == theirs.origin.op == "stablehlo.constant":
            if not pairs.alignment.same_program:
                return proved("constant", "The two programs have different constants here.")
        elif ops.inside(site) == ["copy"] and not (site.operands or pairs.alignment.same_program):
            return self.at(
                pair, "constant", "XLA worked out a different constant for each program."
            )
        elif site.kind == Kind.BEFORE and not site.operands:
            return proved("argument", "This buffer differs before any kernel writes it.")
        elif site.kind in (Kind.BEFORE, Kind.AFTER):
            why = f"Its input matched when it was written, and not just {site.kind.name.lower()} "
            return proved("memory", why + "this kernel: memory changed in between.")
        flow = self.flows[0]
        found, passed = flow.upstream(flow.node(pairs.index_a[pair]), self.is_compared)
        inputs = pairs.index_a.searchsorted(found).tolist()
        if vague := [p for p in self._pairs_at(passed) if pairs.how[p] == RANGES]:
            return self._across_shapes(pair, vague)
        equal = (pairs.how[inputs] == BITS).all() and not pairs.unequal[inputs].any()
        equal = bool(equal) and not pairs.alignment.cropped
        if not pairs.alignment.same_program and (edit := edits.among_ops(self, pair)):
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
        if cause.record.fused and (edit := edits.in_kernels(self, pair, cause)):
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
        if rounding.cancels(self, pair, inputs):
            why += " Its terms cancel, so their rounding is enough: consider atol."
        return why

    def _skips_rounding(self, pair: int, inputs: list[int]) -> bool:
        """Whether it widens a computed value, and is off by no more than that value's rounding."""
        widens = ops.widens(self.pairs.alignment.a, self.pairs.a.site[pair])
        if not (self._recompiled and widens and len(inputs) == 1):
            return False
        source = self.sites[self.pairs.a.site[inputs[0]]]
        computed = source.kind == Kind.VALUE and not ops.is_argument(source)
        return computed and self.pairs.estimate([pair]).error[0] <= ops.epsilon(source.dtype)

    def _skipped_rounding(self, pair: int, source: int) -> Cause:
        seen, convert = self.at(pair, "op", ""), self.sites[self.pairs.a.site[pair]].origin
        why = (
            "Its result is equal once stored, yet differs by its own rounding when widened, by "
            f"{wording.place(convert)}: one run seems to skip that rounding."
        )
        cause = self.at(source, "op", why, inputs_matched=True, suspects=(convert,))
        return replace(cause, error=seen.error, shows_at=both(seen))

    def _pairs_at(self, nodes: Iterable[Node]) -> list[int]:
        indices = (self.flows[0].index(node) for node in nodes)
        pairs = (self.pairs.of_record(index) for index in indices if index is not None)
        return sorted(pair for pair in pairs if pair is not None)

    def _unseen(self, passed: Iterable[Node]) -> tuple[Origin, ...]:
        table = self.pairs.alignment.a
        numbers = sorted({number for number, _ in passed})
        return tuple(
            origin
            for number in numbers
            if (site := self.sites[number]).kind == Kind.VALUE
            and (site.dtype or not table.measured)
            and not ops.is_plumbing(site)
            and not ops.is_literal(table, number)
            for origin in site.fused or (site.origin,)
        )

    def _recomputed(self, site: Site) -> tuple[Origin, ...]:
        """Kernels that made an operand again, after it was recorded."""
        last = takewhile(lambda each: each.skip == Skip.RECOMPUTED, reversed(self.sites))
        return tuple(each.origin for each in last if set(each.operands) & set(site.operands))

    def _across_shapes(self, pair: int, vague: list[int]) -> Cause:
        """Its inputs have other shapes. Rounding points to a sum, and more to the arguments."""
        seen = self.at(pair, "op", "")
        sites = {p: self.sites[self.pairs.a.site[p]] for p in vague}
        small = seen.error is not None and seen.error < rounding.floor(self, pair) * rounding.JUMP
        if small:
            sites[pair] = self.sites[self.pairs.a.site[pair]]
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
            likely[0], "op" if small or likely == [pair] else "argument", f"{why} {known}",
            suspects=self._unseen((self.pairs.a.site[p], 0) for p in vague),
            remedy="hlosum.compare reruns both, and compares what they have in common by bits",
        )  # fmt: skip
