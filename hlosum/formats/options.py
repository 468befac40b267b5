"""The one options object that the API, the command line and replay share."""

from __future__ import annotations

import json
import numbers
import os
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from typing import Any

from hlosum.errors import InputError
from hlosum.formats import limits, log
from hlosum.formats.sites import Origin

LEVELS = ("op", "kernel")
Patterns = str | re.Pattern[str] | Iterable[str | re.Pattern[str]] | None


@dataclass(frozen=True)
class Point:
    """One execution of a site: a record's `site`, `iteration` and `device`.

    With `device=None` it is that execution on every device.
    """

    site: int
    iteration: tuple[int, ...] = ()
    device: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.iteration, Iterable):
            raise InputError(f"iteration is a tuple of trips such as (3,), not {self.iteration!r}")
        trips = tuple(whole("a trip", trip) for trip in self.iteration)
        object.__setattr__(self, "iteration", trips)
        for name, value in vars(self).items():
            if name != "iteration" and not (value is None and name in ("device", "step")):
                object.__setattr__(self, name, whole(name, value))


@dataclass(frozen=True)
class Fault(Point):
    """Flip `bit` of the row-major `element` at a point. The value's consumers see the change.

    >>> Fault(site=12, iteration=(3,), bit=22).element
    0
    """

    element: int = 0
    bit: int = 0
    step: int | None = None
    """Which call of the function to spoil. By default, every one."""


@dataclass(frozen=True)
class Options:
    """What to observe. docs/api.md describes each field."""

    level: str = "op"
    strict: bool = False
    include: Any = ()
    exclude: Any = ()
    sites: str | None = None
    capacity: int | None = None
    reread: bool = False
    fault: Fault | None = None
    capture: tuple[Point, ...] = ()
    crop: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """At op level: sites of which only the leading corner of the given shape is observed."""
    version: int = log.CURRENT.version
    """Of the rows. A run that is to be compared with a stored trace takes that trace's."""

    def __new__(cls, *_: Any, **given: Any) -> Options:
        known = [field.name for field in fields(cls)]
        if unknown := given.keys() - known:
            raise InputError(
                f"unknown option {min(unknown)!r}: choose from {', '.join(known[:-3])}"
            )
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name in ("strict", "reread"):
            if getattr(self, name) not in (False, True):
                raise InputError(f"{name} is True or False, not {getattr(self, name)!r}")
        if not isinstance(self.fault, Fault | None):
            raise InputError(f"fault is an hlosum.Fault, not {self.fault!r}")
        for name in ("include", "exclude"):
            object.__setattr__(self, name, patterns(getattr(self, name)))
        ranges(self.sites)
        if self.version not in log.FORMATS:
            raise InputError(f"there is no format version {self.version!r}")
        if self.level not in LEVELS:
            raise InputError(f"unknown level {self.level!r}: choose from {', '.join(LEVELS)}")
        if self.level == "kernel" and (self.strict or self.crop):
            raise InputError("strict and crop change the program, so they need level 'op'")
        if self.level == "op" and self.reread:
            raise InputError("reread observes kernels' inputs, so it needs level 'kernel'")
        if self.capacity is not None and whole("capacity", self.capacity) > limits.LOG_ROWS:
            raise InputError(f"capacity must be from 0 to {limits.LOG_ROWS}, not {self.capacity}")

    @property
    def rows(self) -> log.RowFormat:
        return log.FORMATS[self.version]

    def selector(self) -> Callable[[int, tuple[Origin, ...]], bool]:
        """A test of whether the filters keep a site, given its id and its origins."""
        spans = ranges(self.sites)

        @cache
        def wanted(origins: tuple[Origin, ...]) -> bool:
            def hit(given: tuple[str, ...]) -> bool:
                return any(_matches(p, origin) for p in given for origin in origins)

            return (not self.include or hit(self.include)) and not hit(self.exclude)

        if not (spans or self.include or self.exclude):
            return lambda site, origins: True
        return lambda site, origins: (
            (not spans or any(site in span for span in spans)) and wanted(origins)
        )

    def at_step(self, step: int) -> Options:
        """Without a fault that is meant for another step."""
        return (
            replace(self, fault=None)
            if self.fault and self.fault.step not in (None, step)
            else self
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self), sort_keys=True, default=int)

    @classmethod
    def from_json(cls, text: str) -> Options:
        try:
            given = {"version": 1} | json.loads(text)
            given["fault"] = Fault(**given["fault"]) if given.get("fault") else None
            given["capture"] = tuple(Point(**point) for point in given.get("capture", ()))
            given["crop"] = tuple((site, tuple(shape)) for site, shape in given.get("crop", ()))
            return cls(**given)
        except (TypeError, ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"the stored options cannot be read ({error})") from None


def whole(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be {least} or more, as a whole number, not {value!r}")
    return int(value)


def patterns(given: Patterns) -> tuple[str, ...]:
    one = isinstance(given, str | bytes) or not isinstance(given, Iterable | None)
    listed: Any = [given] if one else given or ()
    spelled = tuple(_spelled(p) if isinstance(p, re.Pattern) else p for p in listed)
    for pattern in spelled:
        if not isinstance(pattern, str):
            raise InputError(f"a filter is a regular expression or a list of them, not {pattern!r}")
        try:
            re.compile(_split(pattern)[1])
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(f"filter {pattern!r} is not a regular expression: {error}") from None
    return spelled


def _spelled(pattern: re.Pattern[str]) -> str:
    flags = "".join(c for c in "imsx" if pattern.flags & getattr(re, c.upper()))
    return f"(?{flags}){pattern.pattern}" if flags else pattern.pattern


def _split(pattern: str) -> tuple[str, str]:
    subject, colon, rest = pattern.partition(":")
    return (subject, rest) if colon and subject in ("op", "name", "source") else ("", pattern)


def _matches(pattern: str, origin: Origin) -> bool:
    subject, regex = _split(pattern)
    # Folder names would match by accident, so a bare pattern sees them only if it has a slash.
    path = origin.file if subject or "/" in regex else os.path.basename(origin.file)
    texts = {"op": origin.op, "name": origin.name, "source": path and f"{path}:{origin.line}"}
    return any(re.search(regex, text) for key, text in texts.items() if subject in ("", key))


def ranges(text: str | None) -> list[range]:
    """Site ids or steps such as `7`, `3:9`, `3:` or `:9`, inclusive and separated by commas."""
    if not isinstance(text, str | None):
        raise InputError(f"ranges are text such as '7,10:20', not {text!r}")
    spans = []
    for item in text.split(",") if text else ():
        match = re.fullmatch(r"\s*(\d{0,18}+)(?:(:)(\d{0,18}))?\s*", item)
        if not match or not item.strip():
            raise InputError(f"bad range {item!r}: write N, A:B, A: or :B")
        first, colon, last = match.groups()
        spans.append(range(int(first or 0), int((last or sys.maxsize - 1) if colon else first) + 1))
        if not spans[-1]:
            raise InputError(f"bad range {item!r}: put the smaller number first")
    return spans
