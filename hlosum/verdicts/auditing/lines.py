"""The lines of a program: what a user can change, and so what is searched."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from hlosum.analysis.notes import Note
from hlosum.running.subjects import Arrays
from hlosum.verdicts.auditing import statements
from hlosum.verdicts.auditing.reference import Reference
from hlosum.verdicts.auditing.statements import Remedy


def by_line[T](reference: Reference, items: Iterable[T], site: Callable[[T], int]) -> list[list[T]]:
    """In program order. Where a module has no locations, each op is a line of its own."""
    lines: dict[object, list[T]] = {}
    for item in items:
        origin = reference.listing.sites[site(item)].origin
        lines.setdefault((origin.file, origin.line) if origin.file else site(item), []).append(item)
    return list(lines.values())


def flat[T](groups: Iterable[Iterable[T]]) -> list[T]:
    return [item for group in groups for item in group]


def remedy(
    reference: Reference, sites: Sequence[int], how: str, errors: tuple[float, float], cured: bool
) -> Note:
    origins = [reference.listing.sites[site].origin for site in sites]
    before, after = map(statements.number, errors)
    return (Remedy.FALLS if cured else Remedy.FAILS)(
        lines=statements.lines(origins, origins[0].file), how=how, before=before, after=after
    )


def before_and_after(reference: Reference, results: Arrays) -> tuple[float, float]:
    """The error of the result that was worst."""
    worst = reference.failing[0]
    before, after = reference.errors[worst], reference.exact[worst].error(results[worst])
    if before.rms > reference.allowed[worst]:
        return before.rms, after.rms
    return before.worst, after.worst


def with_options(reference: Reference, options: Mapping[str, Any], results: Arrays) -> Note:
    before, after = map(statements.number, before_and_after(reference, results))
    return Remedy.OPTIONS(options=options, before=before, after=after)
