"""What both walkers produce: numbered sites, and the steps that an emitter has to take."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hlosum.errors import InputError
from hlosum.formats import dtypes, limits, log
from hlosum.formats.options import Options, Point
from hlosum.formats.sites import NONE, Capture, Kind, Origin, Site, SiteTable, Skip

_GUESSED_TRIPS, _GUESSED_ROWS = 64, 4096


class Tap(NamedTuple):
    """A site to log, and how its level's emitter finds the value."""

    site: int
    value: Any
    after: Any = None


class Loop(NamedTuple):
    op: Any
    enter: int
    next: int
    trips: int | None
    condition: list[Step]
    body: list[Step]


class Branches(NamedTuple):
    """An op that runs one of its blocks, once."""

    op: Any
    arms: list[list[Step]]


Step = Tap | Loop | Branches


def taps(steps: Sequence[Step]) -> Iterator[Tap]:
    for step in steps:
        if isinstance(step, Loop):
            yield from taps([*step.condition, *step.body])
        elif isinstance(step, Branches):
            yield from taps([inner for arm in step.arms for inner in arm])
        else:
            yield step


def is_small_update(size: int, update: int) -> bool:
    """Whether reading a whole array on each trip would make a loop quadratic."""
    return size > 4096 and size >= 8 * update


@dataclass
class Survey:
    """Hands out site ids in program order. Filters do not move them."""

    options: Options
    sites: list[Site] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._selects = self.options.selector()
        fault = self.options.fault
        self.points: tuple[Point, ...] = (*self.options.capture, *([fault] if fault else []))

    def add(self, site: Site, *, returned: bool = False) -> int:
        """What the program returns is recorded whatever the filters say."""
        number = len(self.sites)
        if site.has_records and not (returned or self._selects(number, (site.origin, *site.fused))):
            site = site._replace(skip=Skip.FILTERED)
        self.sites.append(site)
        return number

    def change(self, number: int, **fields: Any) -> None:
        self.sites[number] = self.sites[number]._replace(**fields)

    def open_loop(self, origin: Origin, outer: int, **fields: Any) -> tuple[int, int]:
        enter = self.add(Site(Kind.ENTER, origin, loop=outer, **fields))
        return enter, self.add(Site(Kind.NEXT, origin, loop=enter))

    def close_loop(self, loop: Loop) -> list[Step]:
        """The loop as a step, or nothing if it has nothing to log."""
        if loop.condition or loop.body:
            return [loop]
        for marker in (loop.enter, loop.next):
            self.change(marker, skip=Skip.FILTERED)
        return []

    def loops_around(self, number: int) -> list[int]:
        """Outermost first."""
        loops = []
        while (number := self.sites[number].loop) != NONE:
            loops.append(number)
        return loops[::-1]

    def table(
        self, steps: Sequence[Step], stored: dict[int, Capture], capacity: int | None, **fields: Any
    ) -> SiteTable:
        """`stored` says how each captured site's elements are laid out; its words are set here."""
        needed, exact = rows(steps)
        if capacity is None:
            capacity = min(needed, limits.LOG_ROWS)
        words = self.options.rows.words
        captures, word = [], log.total_rows(capacity) * words
        for point in self.options.capture:
            site, capture = self.sites[point.site], stored[point.site]
            captures.append(capture._replace(word=word))
            bits = site.size * dtypes.BY_NAME[site.dtype].parts * capture.stored_bits
            word += -(-bits // 64) * 2
        return SiteTable(
            level=self.options.level,
            sites=tuple(self.sites),
            capacity=capacity,
            exact=exact and needed <= capacity,
            options=self.options.to_json(),
            algorithm=self.options.rows.algorithm,
            captures=tuple(captures),
            capture_rows=-(-word // words) - log.total_rows(capacity),
            **fields,
        )

    def check_points(self, devices: int) -> None:
        """A fault that could never happen would pass for a clean run."""
        for point in self.points:
            if not 0 <= point.site < len(self.sites) or not self.sites[point.site].has_records:
                raise InputError(f"site {point.site} has no records: take `site` from a record")
            site, depth = self.sites[point.site], len(self.loops_around(point.site))
            if len(point.iteration) != depth or depth > log.PROBE_DEPTH:
                raise InputError(
                    f"site {point.site} is inside {depth} loops, so its iteration needs {depth} "
                    f"trip numbers (at most {log.PROBE_DEPTH}), not {point.iteration}"
                )
            if point.device is not None and not 0 <= point.device < devices:
                raise InputError(f"device {point.device} is not among the program's {devices}")
            if point.device is not None and devices > 1 and not site.per_device:
                raise InputError(f"site {point.site} is a whole array: use level 'kernel'")
        if fault := self.options.fault:
            site = self.sites[fault.site]
            dtype = dtypes.BY_NAME[site.dtype]
            if not (0 <= fault.element < site.size and 0 <= fault.bit < dtype.bits * dtype.parts):
                raise InputError(
                    f"site {fault.site} is {site.dtype}{list(site.shape)}, which has no "
                    f"bit {fault.bit} of element {fault.element}"
                )


def rows(steps: Sequence[Step]) -> tuple[int, bool]:
    """The rows that a log needs, and whether that is a bound rather than a guess."""
    needed, exact = _rows(steps)
    return (needed if exact else max(needed, _GUESSED_ROWS)), exact


def _rows(steps: Sequence[Step], guess: int = _GUESSED_TRIPS) -> tuple[int, bool]:
    total, exact = 0, True
    for step in steps:
        if isinstance(step, Tap):
            total += 1
            continue
        if isinstance(step, Loop):
            inner = guess if step.trips is not None else max(1, guess // 8)
            counts = [_rows(step.condition, inner), _rows(step.body, inner)]
            trips = guess if step.trips is None else step.trips
            total += (trips + 1) * (1 + counts[0][0]) + trips * counts[1][0]
            exact &= step.trips is not None
        else:
            counts = [_rows(arm, guess) for arm in step.arms]
            total += max(count for count, _ in counts)
        exact &= all(known for _, known in counts)
    return total, exact
