"""How an op loses digits to rounding, told from what it did on its real inputs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import islice

from hlosum.analysis.notes import Note
from hlosum.formats.options import Point
from hlosum.rewrite.reference import numbers, roles
from hlosum.rewrite.reference.listing import Listing
from hlosum.rewrite.reference.measurements import Measure
from hlosum.rewrite.reference.roles import Role
from hlosum.verdicts.auditing import statements
from hlosum.verdicts.auditing.observations import Observation
from hlosum.verdicts.auditing.reference import Reference
from hlosum.verdicts.auditing.statements import Why

_CANCELS = 16
_MOST_CANDIDATES = 64


def subtractions(listing: Listing, lines: Sequence[Sequence[int]]) -> set[int]:
    """Where the first line's error could be magnified: on it, or where it meets another's."""
    own, (first, *others) = set(lines[0]), map(listing.downstream, lines)

    def could_cancel(site: int) -> bool:
        operands = set(listing.sites[site].operands)
        adds = listing.sites[site].origin.op in roles.ADDITIONS
        meets = site in own or any(operands & reached for reached in others)
        return adds and listing.roles.get(site) is Role.ROUNDS and meets and bool(operands & first)

    return set(islice(filter(could_cancel, sorted(first)), _MOST_CANDIDATES))


def cancellation(seen: Sequence[Observation], sites: Collection[int]) -> tuple[Point, Note] | None:
    """The first of those sites whose result is far smaller than its operands, if any."""
    times = {each.point: each[Measure.CANCELLATION] for each in seen if each.point.site in sites}
    least = max(max(times.values(), default=0) / 4, _CANCELS)
    point = next((point for point in times if times[point] >= least), None)
    return None if point is None else (point, Why.CANCELS(times=statements.number(times[point])))


def described(reference: Reference, site: int, seen: Sequence[Observation]) -> tuple[Point, Note]:
    """The execution of an op that loses most to rounding, and how."""
    listing = reference.listing
    dtype = listing.dtype(site)
    if not seen:
        return Point(site), Why.UNMEASURED()
    stalled = max(seen, key=lambda each: each.share(Measure.ABSORBED))
    if stalled.share(Measure.ABSORBED) > 0.25:
        share = statements.share(stalled[Measure.ABSORBED], stalled[Measure.ELEMENTS])
        return stalled.point, Why.ABSORBS(share=share, dtype=dtype.name)
    worst = max(seen, key=lambda each: each[Measure.ERROR])
    if worst[Measure.ERROR] > 4 * 2.0 ** -(dtype.mantissa or 0) and worst[Measure.SLACK]:
        error = statements.number(worst[Measure.ERROR])
        return worst.point, Why.ACCUMULATES(dtype=dtype.name, error=error)
    largest = max(seen, key=lambda each: each[Measure.EXTREME])
    return largest.point, Why.CASTS(
        dtype=dtype.name,
        bits=numbers.digits(listing, site, reference.subject.platform) + 1,
        extreme=statements.number(largest[Measure.EXTREME]),
    )
