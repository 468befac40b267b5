"""A report: a verdict, its causes, and what it rests on."""

from __future__ import annotations

__lazy_modules__ = ["hlosum.traces.display.notebook"]

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any

from hlosum.analysis import wording
from hlosum.analysis.diff.pairs import Pairs
from hlosum.analysis.evidence import Evidence
from hlosum.analysis.links import Crossing, Links
from hlosum.analysis.notes import Note, Remark
from hlosum.errors import InputError
from hlosum.formats.files import StrPath
from hlosum.formats.sites import Origin
from hlosum.traces.display.notebook import report_html
from hlosum.traces.part import Part
from hlosum.traces.record import Record
from hlosum.traces.trace import Trace

STATUS = {"same": 0, "clean": 0, "different": 1, "found": 1, "inconclusive": 3}
"""Each verdict's exit status."""
CAUSES = 20
"""Root causes that a report lists. The others are counted."""


class Asks(Enum):
    """A kind of question, with its all-clear and its alarm."""

    SAMENESS = "same", "different"
    HEALTH = "clean", "found"


@dataclass(frozen=True)
class Cause:
    """A place where things went wrong, and not because of another such place."""

    kind: str
    """Of a difference: `op`, `argument`, `constant`, `edit`, `memory` or `replica`.
    Of a non-finite value: `invalid`, `overflow`, `pole`, `index`, `argument` or `constant`."""
    record: Record
    why: str
    """One sentence."""
    other: Record | None = None
    """The same record in the other run, or on another device."""
    function: str = ""
    inputs_matched: bool | None = None
    """None where they could not all be compared."""
    error: float | None = None
    """The estimated relative error."""
    certain: bool = False
    """Whether it was confirmed by experiment, or the records leave no other candidate."""
    suspects: tuple[Origin, ...] = ()
    """Ops just before it that were not observed or not compared."""
    chain: tuple[Record, ...] = ()
    """In program order: an inf, and the NaN that came of it."""
    entry: tuple[Record, ...] = ()
    """For a non-finite argument: the first op to compute with it, and the last to let it past."""
    element: int | None = None
    bit: int | None = None
    """Of a single flipped bit. `element` is a row-major index."""
    devices: tuple[int, ...] = ()
    """The devices at fault, or those that it could be."""
    times: int = 0
    """In how many reruns it differed."""
    remedy: str = ""
    shows_at: tuple[Record, Record] | None = None
    """The two runs' first differing records, if `record` is not one of them."""
    in_b: bool = False
    """Whether `record` is of the second trace."""


@dataclass(frozen=True)
class Coverage:
    """What was compared, up to and including the first execution that differs."""

    records: int = 0
    unmatched: float = 0.0
    """The share of both traces' records that had no partner."""
    by_statistics: int = 0
    differing: int = 0
    executions: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The answer. Print it.

    Its verdict is never set. A `symptom` makes it an alarm, `evidence` that suffices makes it an
    all-clear, and anything else is inconclusive.
    """

    asks: Asks
    symptom: Note | None = None
    evidence: Evidence | None = None
    causes: list[Cause] = field(default_factory=list)
    """Independent root causes, the culprit first."""
    remarks: tuple[Note, ...] = ()
    alternatives: Sequence[Cause] = ()
    """What to try next, if an experiment does not confirm the culprit."""
    fix: dict[str, Any] | None = None
    """From `bisect`: compiler options that were seen to cure it."""
    more_causes: int = 0
    """Root causes left off the list."""
    following: int = 0
    """Records that differ, or are not finite, as a consequence."""
    first_difference: Cause | None = None
    """With a tolerance: the first record whose bits differ."""
    jump: Cause | None = None
    """The first record whose error is far above both its inputs' and rounding."""
    coverage: Coverage | None = None
    observer_effect: bool | None = None
    """Whether observing changed the outputs; None if the plain program did not run."""
    a: Trace | None = None
    b: Trace | None = None
    sides: tuple[str, str] = ("", "")
    """What `a` and `b` are, where the reader did not choose them."""
    links: Callable[[Part], Links | None] | None = None
    """Compares a log of either trace with its counterpart. Without `b`, that is a replica's."""
    crossing: Crossing | None = None
    in_full: Callable[[Report], Report] | None = None
    """Adds the traces that a view needs, and that the verdict did not."""
    culprit_pairs: Callable[[], Pairs | None] = lambda: None
    """The matched records of the culprit's execution and device, or else of the first."""
    write_reproducer: Callable[[Report, Path], None] | None = None

    @property
    def verdict(self) -> str:
        clear, alarm = self.asks.value
        if self.symptom:
            return alarm
        return clear if self.evidence and self.evidence.suffices else "inconclusive"

    @property
    def summary(self) -> str:
        seeded = ", on seeded inputs" * (self.seed is not None)
        if self.symptom:
            return f"{self.symptom}{seeded}"
        if self.evidence and self.evidence.suffices:
            return f"{self.evidence.checked}{seeded}"
        return "what was observed does not settle it"

    @property
    def notes(self) -> list[str]:
        """What was not observed, then the remarks, in words."""
        gaps = self.evidence.gaps if self.evidence else ()
        seeded = [Remark.SEEDED(seed=self.seed)] * (self.seed is not None and bool(self.symptom))
        return list(dict.fromkeys(map(str, (*gaps, *seeded, *self.remarks))))

    @property
    def seed(self) -> str | None:
        """Where a module ran on made-up inputs."""
        seeds = (trace.provenance.get("seed") for trace in (self.a, self.b) if trace)
        return next((seed for seed in seeds if seed is not None), None)

    def blaming(self, causes: list[Cause]) -> Report:
        """A copy with other causes, whose summary names the first."""
        where = wording.moment(causes[0].record)
        symptom = self.symptom and self.symptom.kind(**dict(self.symptom.facts, where=where))
        return replace(self, symptom=symptom, causes=causes)

    def lacking(self, gaps: Iterable[Note]) -> Report:
        """A copy with more gaps, any of which forbids an all-clear."""
        if self.evidence is None:
            return self.remarking(gaps)
        return replace(self, evidence=self.evidence._replace(gaps=(*self.evidence.gaps, *gaps)))

    def remarking(self, remarks: Iterable[Note]) -> Report:
        """A copy with more remarks."""
        return replace(self, remarks=(*self.remarks, *remarks))

    @property
    def first(self) -> Record | None:
        """The culprit."""
        return self.causes[0].record if self.causes else None

    @property
    def status(self) -> int:
        return STATUS[self.verdict]

    def to_dict(self) -> dict[str, Any]:
        names = "verdict first summary causes more_causes following first_difference jump"
        names += " coverage observer_effect notes fix"
        return {name: _jsonable(getattr(self, name)) for name in names.split()}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False)

    def reproducer(self, directory: StrPath) -> Path:
        """Rerun to fetch the culprit's operands, and write them with a minimal module."""
        if not self.causes:
            raise InputError(f"there is no culprit to reproduce: the verdict is {self.verdict!r}")
        if self.write_reproducer is None:
            raise InputError(
                "a reproducer needs the program, and a trace does not hold it: "
                "use compare, find_nan or check_determinism on the function or the module"
            )
        self.write_reproducer(self, Path(directory))
        return Path(directory)

    def __str__(self) -> str:
        return wording.report(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return report_html(self.verdict, str(self), self.first)


def _jsonable(value: Any) -> Any:
    if isinstance(value, Record):
        return value.to_dict()
    if isinstance(value, Origin):
        return value._asdict()
    if is_dataclass(value):
        return {each.name: _jsonable(getattr(value, each.name)) for each in fields(value)}
    if isinstance(value, list | tuple):
        return list(map(_jsonable, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
