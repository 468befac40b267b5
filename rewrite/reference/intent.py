"""What a program does on purpose: wrapping in a hash, rounding in a bit trick, dropping padding."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING

from jax.extend.mlir import ir

from hlosum.rewrite.reference import roles
from hlosum.rewrite.reference.roles import Role

if TYPE_CHECKING:
    from hlosum.rewrite.reference.listing import Listing

_MIXING = roles.named("xor rng_bit_generator")
_PLAIN = 16
"""No hash multiplies by so little."""
_MODES = {"drop", "clip", "fill", "CLIP", "FILL_OR_DROP"}
_DROPPING = {
    *("nonzero", "flatnonzero", "argwhere", "repeat", "bincount", "compress", "extract", "place"),
    *("unique", "unique_all", "unique_counts", "unique_inverse", "unique_values", "delete"),
    *("histogram", "histogram2d", "histogramdd", "setdiff1d", "setxor1d", "union1d", "intersect1d"),
}
"""Functions of `jax.numpy` that pad or cut their result by indexing past its end."""


def hashes(listing: Listing) -> list[int]:
    """The integer ops whose wrap is meant.

    A wrap that only feeds bitwise ops needs no rule: those keep their width, and so hide it.
    """

    def same_type(source: int, user: int) -> bool:
        return listing.sites[source].dtype == listing.sites[user].dtype

    def multiplier(site: int) -> int:
        """The odd constant that a site multiplies by, or else 0."""
        own = listing.sites[site]
        factors = map(listing.splat, own.operands if own.origin.op == "stablehlo.multiply" else ())
        return next((abs(f) for f in factors if f and abs(f) > _PLAIN and f % 2), 0)

    def folds(site: int) -> bool:
        """Rounding a quotient down takes a remainder too, but only to compare it with zero."""
        name = listing.sites[site].origin.op
        is_used = len(listing.downstream([site], same_type)) > 1 or site in listing.results
        return name == "stablehlo.shift_right_arithmetic" or (
            name == "stablehlo.remainder" and is_used
        )

    def multiplies_to_mix(site: int) -> bool:
        if not (factor := multiplier(site)):
            return False
        after = listing.downstream([site], same_type)
        return (
            factor > (2**24 if listing.dtype(site).signed else 2**16)
            or any(operand in after for operand in listing.sites[site].operands)
            or any(multiplier(i) == factor or folds(i) for i in after - {site})
        )

    sources = [
        site
        for site, op in listing.ops.items()
        if listing.sites[site].dtype in ("uint32", "int32")
        and (op.name in _MIXING or multiplies_to_mix(site))
    ]

    def still_bits(source: int, user: int) -> bool:
        """A signed remainder is a bucket or an index, and counts again."""
        reduced = listing.sites[source].origin.op == "stablehlo.remainder"
        return same_type(source, user) and not (reduced and listing.dtype(source).signed)

    mixed = listing.downstream(sources, still_bits)
    return [site for site in mixed if listing.roles.get(site) is Role.WRAPS]


def bit_tricks(listing: Listing) -> list[int]:
    """Float ops that count on how they round.

    JAX writes some special functions as many ops with one location, which read a float's bits and
    would not be right in another type. Adding 2**23 is a way to round to a whole number.
    """
    tricky = {
        op.location.attr
        for op in listing.ops.values()
        if op.name == "stablehlo.bitcast_convert" and not isinstance(op.location, ir.UnknownLoc)
    }

    def adds_magic(site: int) -> bool:
        operands = listing.sites[site].operands
        return listing.sites[site].dtype == "float32" and any(
            abs(listing.splat(operand) or 0) in (2**23, 3 * 2**22) for operand in operands
        )

    return [
        site
        for site, op in listing.ops.items()
        if (
            (op.location.attr in tricky and op.name != "stablehlo.convert")
            and listing.roles[site] in (Role.ROUNDS, Role.WRAPS)
        )
        or (op.name in roles.ADDITIONS and adds_magic(site))
    ]


def goes_out_of_bounds(listing: Listing, site: int) -> bool:
    """Whether the source asks to clip, fill or drop. The module is the same either way."""
    origin = listing.sites[site].origin
    places = {(origin.file, origin.line), innermost(listing.ops[site].location)[:2]}
    return any(
        line in _lines_that_ask("".join(linecache.getlines(file)))
        for file, line in places
        if file.endswith(".py") or file in linecache.cache
    )


def innermost(location: ir.Location) -> tuple[str, int, int]:
    """The file, line and column of the last frame, be it the user's or a library's."""
    while isinstance(location, ir.NameLoc | ir.CallSiteLoc):
        location = location.child_loc if isinstance(location, ir.NameLoc) else location.callee
    if isinstance(location, ir.FileLineColLoc):
        return location.filename, location.start_line, location.start_col
    return "", 0, 0


@lru_cache(maxsize=64)
def _lines_that_ask(source: str) -> frozenset[int]:
    try:
        calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    except (SyntaxError, ValueError):
        return frozenset()
    return frozenset(line for call in calls if _asks(call) for line in _lines(call))


def _asks(call: ast.Call) -> bool:
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    return (
        _word(keywords.get("mode")) in _MODES
        or _word(call.func) in _DROPPING
        or ("fill_value" in keywords and _word(call.func) not in ("full", "full_like"))
        or (_word(call.func) == "where" and "size" in keywords)
    )


def _word(node: ast.expr | None) -> object:
    fields = {ast.Constant: "value", ast.Attribute: "attr", ast.Name: "id"}
    return getattr(node, fields.get(type(node), ""), None)  # type: ignore[arg-type]


def _lines(call: ast.Call) -> Iterator[int]:
    yield from range(call.lineno, (call.end_lineno or call.lineno) + 1)
