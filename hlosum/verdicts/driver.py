"""The steps of every live verdict: run plain, observe, fall back to the kernel level, confirm.

The plain program decides whether anything is wrong. Traces only say where, and an experiment on
the plain program checks that.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hlosum.analysis import arrays, wording
from hlosum.analysis.notes import Gap, Note, Remark
from hlosum.analysis.report import Cause, Report
from hlosum.formats.options import Options
from hlosum.running.subjects import Arrays, Subject

_EXPERIMENTS = 4
"""How many candidates are tried, each of which takes a compilation or two."""


class Runs(NamedTuple):
    results: Sequence[Arrays]
    """Of each subject. Empty where they vary from run to run."""
    symptom: object
    """False if nothing is wrong. Equal for the plain and the observed runs if both show it."""


class Experiment(NamedTuple):
    cured: bool | None
    """None if it could not be made."""
    note: Note


class Question(ABC):
    """What is particular to one verdict."""

    can_fall_back = True
    write_reproducer: Callable[[Report, Path], None] | None = None

    def __init__(self, *subjects: Subject) -> None:
        self.subjects = subjects

    @abstractmethod
    def run_plain(self, options: Options) -> Runs: ...

    @abstractmethod
    def locate(self, options: Options, real: Runs) -> tuple[Runs, Report]:
        """The observed runs, and a report whose verdict goes by the `real` ones."""

    def repair(self, report: Report, cause: Cause, real: Runs) -> Experiment | None:
        """Run the real program with that one value put right. None if the verdict has no way."""
        return None


def ask(question: Question, options: Options) -> Report:
    real = question.run_plain(options)
    seen, report = question.locate(options, real)
    changed = any(
        arrays.judge(*pair).fails for pair in zip(real.results, seen.results, strict=False)
    )
    hidden = bool(real.symptom) and (seen.symptom != real.symptom or not report.causes)
    if hidden and _has_kernel_level(question, options):
        report = _at_kernel_level(question, options, real, report)
    elif real.results and seen.results:
        report = report.remarking(
            [Remark.OBSERVING_CHANGED() if changed else Remark.OBSERVING_HARMLESS()]
        )
    if real.symptom:
        report = _confirmed(question, report, real)
    raised = dict.fromkeys(subject.raised for subject in question.subjects if subject.raised)
    report = report.lacking(Gap.CHECK_FAILED(message=message) for message in raised)
    known = bool(real.results and seen.results) or hidden
    return replace(
        report,
        observer_effect=(changed or hidden) if known else None,
        write_reproducer=question.write_reproducer,
    )


def _has_kernel_level(question: Question, options: Options) -> bool:
    native = all(subject.has_kernel_level for subject in question.subjects)
    return question.can_fall_back and native and options.level == "op" and not options.strict


def _at_kernel_level(question: Question, options: Options, real: Runs, seen: Report) -> Report:
    """Site ids are of one level, so they are dropped as a filter."""
    report = question.locate(replace(options, level="kernel", sites=None), real)[1]
    if seen.first and not report.causes:
        return seen
    earlier = [Remark.WITH_EACH_OP(where=wording.moment(seen.first))] if seen.first else []
    return report.remarking([Remark.FELL_BACK(), *earlier])


def _confirmed(question: Question, report: Report, real: Runs) -> Report:
    """The first candidate whose repair cures the symptom becomes the culprit."""
    notes = []
    for cause in [*report.causes, *report.alternatives][:_EXPERIMENTS]:
        if (tried := question.repair(report, cause, real)) is None:
            break
        notes.append(tried.note)
        if tried.cured:
            # Repairing what comes just after an op that was not seen would cure it too.
            sure = replace(cause, certain=cause.certain or not cause.suspects)
            others = [each for each in report.causes if each is not cause and each.certain]
            first = report.causes[0] if report.causes else cause
            if first is not cause and _overflow_alike(first, cause):  # the last hides the first
                report = report.blaming([first, sure, *(x for x in others if x is not first)])
            else:
                report = report.blaming([sure, *others])
        if tried.cured is not False or cause.certain:
            break
    return report.remarking(notes)


def _overflow_alike(*causes: Cause) -> bool:
    """Whether they are one op on one line, such as each layer's, and not finite on some side."""
    places = {(each.record.op, each.record.file, each.record.line) for each in causes}
    return len(places) == 1 and all(each.error == math.inf for each in causes)
