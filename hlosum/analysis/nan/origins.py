"""What one op does with non-finite values, as far as its record and its operands' can tell."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from hlosum.analysis import ops
from hlosum.formats import dtypes
from hlosum.formats.sites import Kind, Site

NAN, INF = "NaN", "inf"

_HIDES_INF = frozenset({"maximum", "minimum", "clamp", "exponential", "reduce", "reduce_window"})
_POLES = frozenset({"log", "log_plus_one", "rsqrt", "atanh", "erf_inv", "lgamma", "digamma"})
_DOMAIN = frozenset({"sqrt", "rsqrt", "log", "power"})
_GROWS = frozenset({"exponential", "exponential_minus_one", "power", "cosh", "sinh"})

LIKELY = {
    NAN: (_DOMAIN | _POLES | {"acos", "asin", "acosh"}, {"divide"}, {"subtract"}, {"multiply"}),
    INF: (_GROWS, _POLES, {"divide"}, {"dot", "convolution"}, {"multiply"}, {"convert"}),
}
"""Which of a kernel's ops to suspect, best first."""


class Stats(NamedTuple):
    """What a record says of a value. `low` and `high` are NaN if no element is finite."""

    site: Site
    nan: int
    inf: int
    zero: int
    low: float
    high: float

    def count(self, what: str) -> int:
        return self.nan if what == NAN else self.inf


Operands = Sequence[Stats | None]
"""None for an operand that was not observed."""


def hides(site: Site, what: str) -> bool:
    """Whether some of an operand's NaNs or infs may leave no mark on the result."""
    names = ops.inside(site)
    if site.kind == Kind.MERGE:
        return len(site.operands) > 2 and bool(site.skip)
    return not ops.SELECTING.isdisjoint(names) or (what == INF and not _HIDES_INF.isdisjoint(names))


def shares(value: Stats, operands: Operands, what: str) -> list[tuple[int, int]]:
    """For each operand, the least and the most of its NaNs or infs that can be in the result."""
    site, total = value.site, value.count(what)
    counts = [total if each is None else each.count(what) for each in operands]
    op = "" if site.fused else ops.plain(site.origin.op)
    if op == "divide" and what == INF:
        return [(counts[0], counts[0]), (0, 0)]
    if not hides(site, what):
        return [(count, count) for count in counts]
    least, most = [0] * len(counts), [min(count, total) for count in counts]
    if op == "select" and (chooser := operands[0]) is not None:
        false = chooser.zero * site.size // chooser.site.size
        for i, room in ((1, site.size - false), (2, false)):
            least[i] = max(0, counts[i] - (site.size - room)) if operands[i] else 0
            most[i] = min(most[i], room)
    elif op == "dynamic_update_slice" and operands[1]:
        least[1] = counts[1]
    if op and op in ops.MOVING:
        least = [max(low, total - sum(most) + high) for low, high in zip(least, most, strict=True)]
        most = [min(high, total - sum(least) + low) for low, high in zip(least, most, strict=True)]
    return list(zip(least, most, strict=True))


def adds(value: Stats, operands: Operands, what: str) -> bool:
    """Whether it surely makes some of its own, although an operand has some too."""
    site, seen = value.site, [each for each in operands if each is not None]
    op = ops.plain(site.origin.op)
    if site.fused or op not in ops.ELEMENTWISE or len(seen) < len(operands):
        return False
    if (
        what == INF
        and op in _GROWS - {"power"}
        and seen[0].high > math.log(ops.largest(site.dtype))
    ):
        return True
    if what == INF and op == "divide":
        return value.inf > seen[0].inf
    return value.count(what) > sum(x.count(what) * site.size // x.site.size for x in seen)


def needs_inf(site: Site, operands: Operands) -> bool:
    """Whether an operand's inf, and nothing else, can explain a new NaN."""
    op, seen = ops.plain(site.origin.op), [each for each in operands if each is not None]
    if site.fused or len(seen) < len(operands):
        return True
    if op in _DOMAIN:
        return not seen[0].low < 0
    if op in ("add", "subtract", "divide"):
        return all(each.inf for each in seen)
    return True


def kind_of(site: Site, operands: Operands, what: str) -> str:
    """`invalid`, `overflow`, `pole` or `constant`, for an op that made what it has."""
    names = set(ops.inside(site))
    if what == NAN and _overflows_to_nan(site, operands):
        return "overflow"
    if site.fused and names <= ops.MOVING - {"convert"} | {"and", "or", "not"}:
        return "constant"  # a kernel's constants are inside it
    if what == NAN:
        return "invalid"
    if site.fused:
        if names & _GROWS or not names & (_POLES | {"divide", "select", "pad"}):
            return "overflow"
        return "pole" if names & (_POLES | {"divide"}) else "constant"
    zeros = [each is None or each.zero > 0 for each in operands]
    pole = names & _POLES or (names == {"divide"} and zeros[1]) or (names == {"power"} and zeros[0])
    return "pole" if pole else "overflow"


def _overflows_to_nan(site: Site, operands: Operands) -> bool:
    """A type with no inf has only a NaN for what is too large."""
    seen, op = [each for each in operands if each is not None], ops.plain(site.origin.op)
    if any(each.inf for each in seen):
        return False
    if site.fused:
        return bool(site.traits.narrow_dtype)
    if not dtypes.BY_NAME[site.dtype].overflows_to_nan:
        return False
    undefined = op in LIKELY[NAN][0] and any(each.low <= 0 for each in seen[:1])
    return not (undefined or (op == "divide" and any(each.zero for each in seen[1:])))


def why(kind: str, site: Site, operands: Operands, what: str) -> str:
    op, seen = ops.plain(site.origin.op), [each for each in operands if each is not None]
    if kind == "argument":
        return f"The {what} was already in this argument."
    if kind == "constant":
        return f"The {what} is a constant of the program, and this op lets it through."
    if kind == "pole":
        return "It makes an inf from finite inputs, by dividing by zero or at another pole."
    if kind == "overflow":
        tops = [top for x in seen if not math.isnan(top := max(abs(x.low), abs(x.high)))]
        reach = f", from inputs that reach {max(tops):.4g}" if tops else ""
        if what == INF:
            return f"It overflows {site.dtype}{reach}."
        narrow = site.traits.narrow_dtype or site.dtype
        limit = f"its largest number is {ops.largest(narrow):g}, and it has no inf"
        return f"It overflows {narrow}{reach}, and gives a NaN: {limit}."
    if op in _DOMAIN and seen and seen[0].low < 0:
        return f"It makes a NaN of a negative input, which goes down to {seen[0].low:.7g}."
    if any(each.inf for each in seen) and needs_inf(site, operands):
        if dtypes.BY_NAME[site.dtype].overflows_to_nan:
            return f"It makes a NaN of an inf, which {site.dtype} does not have."
        how = {"multiply": "0 * inf", "divide": "inf / inf", "add": "inf - inf"}
        how["subtract"] = how["add"]
        return f"It makes a NaN of an inf{f': {how[op]}' if op in how else ''}."
    if op == "divide":
        return "It makes a NaN of 0 / 0."
    return "It makes a NaN from inputs that have none."
