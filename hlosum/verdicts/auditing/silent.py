"""Faults that are no loss of accuracy: an index out of bounds, and an integer that wraps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from hlosum.analysis import wording
from hlosum.analysis.accuracy import Exact
from hlosum.formats.options import Point
from hlosum.rewrite.reference import remedies
from hlosum.rewrite.reference.measurements import Measure
from hlosum.rewrite.reference.roles import Role
from hlosum.rewrite.reference.simulation import Switch
from hlosum.rewrite.reference.widening import FLOAT32
from hlosum.running.subjects import Arrays
from hlosum.verdicts.auditing import lines, search, statements
from hlosum.verdicts.auditing.observations import Finding, Observation, observe
from hlosum.verdicts.auditing.reference import Reference
from hlosum.verdicts.auditing.statements import Remedy, Why

_LISTED = 3
_NOTICED = 1e-9
"""Far above what the order of a GPU's atomic additions does to a float64."""


def findings(reference: Reference) -> list[Finding]:
    """One run clears a program that has neither."""
    switches = reference.switches
    if not (switches.wrapping or switches.indexing) or changed(reference)[1] is None:
        return []
    return [*_wraps(reference), *_indices(reference)]


def changed(reference: Reference) -> tuple[Arrays, int | None]:
    """The results with no wrap and other values out of bounds, and the one that shows it most."""
    switches = reference.switches
    results = reference.run(unwrapped=switches.wrapping, disturbed=switches.indexing)
    return results, _reached(reference, reference.exact, results)


def _reached(reference: Reference, exact: Sequence[Exact], results: Arrays) -> int | None:
    """The result that changed most, if any did. One that is only noise changes for no reason."""
    sizes = [
        (own.error(each).worst, -i)
        for i, (own, each) in enumerate(zip(exact, results, strict=True))
        if i not in reference.zeros
    ]
    size, negated = max(sizes, default=(0, 0))
    return -negated if size > _NOTICED else None


def _culprits(
    reference: Reference, switches: Sequence[Switch], reaches: Callable[[Sequence[Switch]], bool]
) -> Iterator[list[Switch]]:
    """Each line that reaches a result by itself, from its first op that does."""
    remaining = lines.by_line(reference, switches, lambda switch: switch.sites[0])
    for _ in range(_LISTED):
        if not remaining or not reaches(lines.flat(remaining)):
            return
        at = search.first_needed(remaining, lambda prefix: reaches(lines.flat(prefix)))
        before, line = lines.flat(remaining[:at]), remaining[at]
        yield line[search.first_needed(line, lambda some, b=before: reaches([*b, *some])) :]  # type: ignore[misc]
        remaining = remaining[at + 1 :]


def _first_outside(seen: Sequence[Observation], switch: Switch) -> Observation:
    own = (each for each in seen if each.point.site in switch.sites and each[Measure.OUTSIDE])
    return next(own, Observation(Point(switch.sites[0])))


def _wraps(reference: Reference) -> Iterator[Finding]:
    listing, every = reference.listing, reference.switches.wrapping
    exact = [Exact(each) for each in reference.run(unwrapped=every)]
    if (result := _reached(reference, exact, [each.values for each in reference.exact])) is None:
        return

    def reaches(wrapping: Sequence[Switch]) -> bool:
        others = set(every) - set(wrapping)
        return _reached(reference, exact, reference.run(unwrapped=others)) is not None

    # An op after the first sees numbers that the real program never has, so only that one counts.
    line = next(_culprits(reference, every, reaches))
    seen = _first_outside(observe(reference, line[0].sites), line[0])
    site = seen.point.site
    onward = listing.downstream(line[0].sites, lambda _, user: _is_integer(reference, user))
    wide = remedies.widened(reference.module, onward & {*listing.with_role(Role.WRAPS)}, FLOAT32)
    cured = reference.copy(wide, "trying int64").results()
    before, after = (exact[result].error(each[result]).rms for each in (reference.real, cured))
    errors = before, after
    works = errors[1] < errors[0] / 2
    why = Why.WRAPS(
        count=f"{seen[Measure.OUTSIDE]:,.0f}",
        total=wording.count(int(seen[Measure.ELEMENTS]), "element"),
        dtype=listing.sites[site].dtype,
        extreme=statements.number(seen[Measure.EXTREME]),
    )
    remedy = lines.remedy(reference, [site], "and the integers after it in int64", errors, works)
    yield Finding(
        "wrap", seen.point, why if seen.values else Why.UNMEASURED(), result, errors[0], remedy,
        confirmed=works or bool(seen.values),
    )  # fmt: skip


def _is_integer(reference: Reference, site: int) -> bool:
    return bool(reference.listing.sites[site].dtype) and not reference.listing.dtype(site).is_float


def _indices(reference: Reference) -> Iterator[Finding]:
    def reached(switches: Sequence[Switch]) -> int | None:
        return _reached(reference, reference.exact, reference.run(disturbed=switches))

    every = reference.switches.indexing
    found = [line[0] for line in _culprits(reference, every, lambda s: reached(s) is not None)]
    if not found:
        return
    observed = observe(reference, indexing=lines.flat(switch.sites for switch in found))
    for switch in found:
        seen, result = _first_outside(observed, switch), reached([switch]) or 0
        drops = reference.listing.sites[seen.point.site].origin.op == "stablehlo.scatter"
        is_nan = math.isnan(reference.exact[result].values.real.max(initial=0))
        extreme, size = seen[Measure.EXTREME], seen[Measure.LIMIT]
        why = Why.CLAMPED(
            count=f"{seen[Measure.OUTSIDE]:,.0f}",
            total=wording.count(int(seen[Measure.ELEMENTS]), "position"),
            reach=f", starting at up to {extreme:,.0f} in an axis of {size:,.0f}" * bool(extreme),
            fate="dropped" if drops else "filled with NaN" if is_nan else "clamped",
        )
        yield Finding(
            "index", seen.point, why if seen.values else Why.UNMEASURED(), result,
            remedy=Remedy.IN_BOUNDS(), confirmed=bool(seen.values),
        )  # fmt: skip
