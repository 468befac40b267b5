"""An error that rounding each result does not give: search the real program for its op.

It may still be rounding, inside a long sum or in a fused multiply-add. Otherwise XLA is wrong.
Nothing is observed while searching, so the faulty fusion stays as it is until its op is isolated.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from hlosum.analysis.diff.traces import diff
from hlosum.analysis.notes import Note
from hlosum.dialects import compat
from hlosum.formats.dtypes import DType
from hlosum.formats.options import Options, Point
from hlosum.rewrite.reference import numbers, remedies, roles
from hlosum.rewrite.reference.measurements import Measure
from hlosum.rewrite.reference.roles import Role
from hlosum.rewrite.reference.widening import FLOAT32, FLOAT64
from hlosum.running import xla_options
from hlosum.verdicts.auditing import changes, explanations, lines, rounding, search
from hlosum.verdicts.auditing.observations import Finding, Observation, observe
from hlosum.verdicts.auditing.reference import Reference
from hlosum.verdicts.auditing.statements import Why

_LIBRARY_SUMS = roles.named("fft cholesky triangular_solve custom_call")


def finding(reference: Reference, cure: Mapping[str, Any] | None = None) -> Finding | None:
    """None if nothing cures it. `cure` is a set of compiler options that is known to."""
    listing, worst = reference.listing, reference.failing[0]
    options = xla_options.strict(reference.subject.compiler_options)

    @cache
    def tried(sites: frozenset[int], floats: DType | None) -> tuple[bool, tuple[float, float]]:
        module = remedies.isolated(reference.module, sites, floats)
        results = reference.copy(module, "isolating ops", options).results()
        return reference.excess(results) <= 1, lines.before_and_after(reference, results)

    def cures(groups: Sequence[Sequence[int]]) -> bool:
        return tried(frozenset(lines.flat(groups)), FLOAT64)[0]

    # The last op of a faulty pattern is the first whose result is wrong.
    computed = [site for site in listing.ops if listing.splat(site) is None]
    every = lines.by_line(reference, computed, int)[::-1]
    before = reference.errors[worst].rms
    if not (every and cures(every)):
        if is_sensitive(reference):
            return _at_result(reference, "rounding", Why.CHAOTIC())
        given, cautious = (
            reference.subject.compiler_options,
            changes.cautious(reference.subject.platform),
        )
        return _by_options(reference, cure or changes.applied(cautious, given))
    line, *others = search.fewest(every, cures)
    kinds: dict[object, list[int]] = {}
    for site in line:
        key = listing.sites[site].origin.op, listing.is_backward(site)
        kinds.setdefault(key, []).append(site)
    ops = list(kinds.values())[::-1]
    sites = ops[search.first_needed(ops, lambda some: cures([*others, *some]))]
    whole = frozenset(lines.flat([line, *others]))
    subtractions = explanations.subtractions(listing, [line, *others[:3]])
    every_seen = observe(
        reference, {*(i for i in sites if listing.roles[i] is Role.ROUNDS), *subtractions}
    )
    seen = [each for each in every_seen if each.point.site in sites]
    narrow = listing.dtype(sites[0]).bits < 32
    floats = next((each for each in (None, *[FLOAT32] * narrow) if tried(whole, each)[0]), FLOAT64)
    apart, errors = floats is None, tried(whole, floats)[1]
    how = f"in {floats.name}" if floats else "compiled apart"
    kind, (point, why) = "rounding", explanations.described(reference, sites[0], seen)
    if (not apart and _within_bounds(reference, sites[0], seen)) or is_sensitive(reference):
        cancels = explanations.cancellation(every_seen, subtractions)
        point, why = (point, Why.FUSED()) if apart else cancels or (point, why)
    else:
        kind, dtype = "miscompile", listing.sites[sites[0]].dtype
        point = max(seen, key=lambda each: each[Measure.ERROR]).point if seen else point
        why = Why.COMBINED() if apart else Why.ALONE(dtype=dtype)
    firsts = [group[0] for group in lines.by_line(reference, [point.site, *sorted(whole)], int)]
    remedy = lines.remedy(reference, firsts, how, errors, cured=True)
    return Finding(kind, point, why, worst, before, remedy, others=tuple(firsts[1:]))


def _by_options(reference: Reference, options: Mapping[str, Any]) -> Finding | None:
    """An op that is wrong on its own and in any type differs when compiled another way."""
    other = reference.copy(reference.module, "trying other options", options)
    if reference.excess(results := other.results()) > 1:
        return None
    remedy, worst = lines.with_options(reference, options, results), reference.failing[0]
    ours, theirs = reference.subject.observed(Options())()[1], other.trace(Options())
    found = _at_result(reference, "miscompile", Why.UPSTREAM())._replace(remedy=remedy)
    if (first := diff(ours, theirs, rtol=reference.allowed[worst] or None).first) is None:
        return found
    point = Point(first.site, first.iteration, first.device)
    return found._replace(point=point, why=Why.ALONE(dtype=first.dtype), confirmed=True)


def _at_result(reference: Reference, kind: str, why: Note) -> Finding:
    worst = reference.failing[0]
    error = reference.errors[worst].rms
    return Finding(kind, Point(reference.sites[worst]), why, worst, error, confirmed=False)


def is_sensitive(reference: Reference) -> bool:
    """Whether some legal way to round gives an error as large as the real one."""
    failing, every = reference.failing, reference.switches.rounding
    real = reference.excess(reference.real, failing)
    if rounding.explains(reference.excess(reference.run(rounding=every), failing), real):
        return True
    return any(
        rounding.explains(reference.excess(r, failing), real) for r in reference.jitters(every)
    )


def _within_bounds(reference: Reference, site: int, seen: Sequence[Observation]) -> bool:
    """Whether it is a long sum whose error any order of additions could give."""
    listing = reference.listing
    own = listing.sites[site]
    if not seen or own.origin.op not in roles.PRODUCTS | roles.SUMS | _LIBRARY_SUMS:
        return False
    unit = 2.0 ** -numbers.digits(listing, site, reference.subject.platform)
    if own.origin.op in _LIBRARY_SUMS:  # their error follows the matrix's condition
        return own.origin.op != "stablehlo.fft" or all(
            each[Measure.ERROR] < math.sqrt(unit) for each in seen
        )
    terms = max(listing.sites[operand].size for operand in own.operands)
    if own.origin.op == "stablehlo.reduce":
        terms //= max(own.size, 1)
    elif own.origin.op == "stablehlo.dot_general":
        terms = max(listing.sites[own.operands[0]].shape, default=1)
    terms *= len(compat.devices_of(reference.subject.lowering))
    return all(each[Measure.SLACK] <= (terms + 2) * unit for each in seen)
