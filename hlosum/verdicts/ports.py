"""A port against its original: a PyTorch program, or activations that any framework saved."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

from hlosum.analysis import wording
from hlosum.analysis.arrays import Array
from hlosum.analysis.diff.estimate import Tolerance
from hlosum.analysis.diff.pairs import same_shape
from hlosum.analysis.evidence import Evidence
from hlosum.analysis.matching import layouts, review, saved
from hlosum.analysis.matching.explanation import Match, Parting, named
from hlosum.analysis.matching.notes import Matching
from hlosum.analysis.notes import Checked, Gap, Symptom
from hlosum.analysis.report import Asks, Cause, Report
from hlosum.errors import InputError
from hlosum.formats import array_files, dtypes, limits
from hlosum.formats.options import Options, Point
from hlosum.frontends import pytorch
from hlosum.rewrite.op import repairs
from hlosum.running.subjects import Arrays, Call, Side, Subject
from hlosum.traces.record import Record
from hlosum.traces.trace import Trace
from hlosum.verdicts import experiments
from hlosum.verdicts.driver import Experiment, Question, Runs

_SWAPS = 3


class _Port(Question):
    """Values are matched op by op, so there is no falling back to kernels."""

    can_fall_back = False

    def __init__(self, subject: Subject, tolerance: Tolerance) -> None:
        super().__init__(subject)
        self._subject, self._tolerance = subject, tolerance

    def _plain(self, options: Options) -> Arrays:
        if options.level != "op":
            raise InputError("values are matched op by op: leave out level='kernel'")
        plain = self._subject.plain()
        return list(self._subject.observed(options)()[0]) if plain is None else plain


class AgainstSaved(_Port):
    def __init__(self, subject: Subject, values: Any, tolerance: Tolerance) -> None:
        super().__init__(subject, tolerance)
        self._values = _arrays(values)

    def run_plain(self, options: Options) -> Runs:
        return Runs([self._plain(options)], False)

    def locate(self, options: Options, real: Runs) -> tuple[Runs, Report]:
        seen, trace = self._subject.observed(options)()
        if trace.lost:
            raise InputError(str(Gap.LOST()))
        report = saved.compared(trace, real.results[0], self._values, self._tolerance)
        rounding = [Matching.ROUNDING()] * (report.verdict != "same" and not self._tolerance)
        return Runs([seen], False), report.remarking(rounding)


def _arrays(values: Any) -> dict[str, Array]:
    if isinstance(values, str | os.PathLike):
        values = array_files.load_named(values)
    if not isinstance(values, Mapping):
        raise InputError(
            f"values is a dict of arrays or the path of their file, not {type(values).__name__}"
        )
    arrays = {}
    for key, tree in values.items():
        for name, value in pytorch.leaves(tree, str(key)):
            if value is None:
                continue
            array = pytorch.as_array(value)
            if array.dtype.name not in dtypes.BY_NAME:
                raise InputError(
                    f"saved value {name!r} is {array.dtype}, not numbers of a known type"
                )
            arrays[name] = array
    if not arrays:
        raise InputError("there are no saved values to compare with")
    return arrays


class AgainstTorch(_Port):
    """Observing an eager run changes none of its ops, so one run is both plain and observed."""

    def __init__(self, subject: Subject, original: Side, tolerance: Tolerance) -> None:
        super().__init__(subject, tolerance)
        if original.device or original.compiler_options:
            raise InputError("a PyTorch side runs where its tensors are: leave out XLA's settings")
        if original.args is None and original.kwargs is None:
            raise InputError("a PyTorch side needs its own arguments: pass b=(model, (x,))")
        self._original = original
        self._parting: Parting | None = None

    @cached_property
    def _run(self) -> Any:
        return self._ran()

    def _ran(self, keep: int | None = None) -> Any:
        call = self._original.function, self._original.args or (), self._original.kwargs or {}
        return pytorch.eager_run(*call, restore=True, keep=keep)

    def run_plain(self, options: Options) -> Runs:
        plain = self._plain(options)
        self._outcome, self._notes = layouts.judge(plain, self._run.results, self._tolerance)
        return Runs([plain], self._outcome.fails)

    def locate(self, options: Options, real: Runs) -> tuple[Runs, Report]:
        seen, trace = self._subject.observed(options)()
        outcome, theirs = self._outcome, self._run.trace
        checked = Checked.RESULTS_AGREE(within=" within the tolerance" * bool(self._tolerance))
        evidence = Evidence(checked, 1, int(not outcome.gaps), outcome.gaps)
        report = Report(Asks.SAMENESS, None, evidence, remarks=(*self._notes,), a=trace, b=theirs)
        match = cache(partial(Match, trace.parts[0], theirs.parts[0], self._tolerance))
        report = replace(report, sides=("JAX", "PyTorch"))
        report = report if trace.lost else review.linked(report, match)
        if not outcome.fails:
            return Runs([seen], False), report
        symptom = Symptom.RESULTS_DIFFER(when="")
        if outcome.unlike:
            symptom = Symptom.RESULTS_UNLIKE(
                ours=outcome.unlike[0], theirs=outcome.unlike[1], when=""
            )
        notes = [Matching.ROUNDING()] * (not self._tolerance) + [Gap.LOST()] * bool(trace.lost)
        if random := self._run.random:
            notes.append(Matching.RANDOM(where=random.name or wording.place(random)))
        report = replace(report, symptom=symptom).remarking(notes)
        if not trace.lost:
            self._match = match()
            self._parting = review.at_results(self._match, outcome.differing)
            report = review.blamed(report, self._match, self._parting)
        return Runs([seen], True), report

    def repair(self, report: Report, cause: Cause, real: Runs) -> Experiment | None:
        """A square weight is tried transposed, and then the value is replaced with b's."""
        assert self._parting is not None and report.a is not None and cause.other is not None
        ours, theirs, trace = cause.record, cause.other, report.a
        for i, axes in self._parting.square_weights()[:_SWAPS] if cause.kind == "op" else ():
            weight, name = self._match.a.record_of(i), named(self._match.a, i)
            swapped = partial(self._swapped, trace, weight, axes)
            words = f"axes {axes[0]} and {axes[1]} of {name} swapped"
            if (tried := self._attempt(words, weight, swapped, theirs)).cured:
                return tried
        given = partial(self._given, ours, theirs)
        return self._attempt(f"b's value given to {wording.place(ours)}", ours, given, theirs)

    def _swapped(self, trace: Trace, weight: Record, axes: tuple[int, int]) -> Array:
        point = Point(weight.site)
        values = self._subject.values([point], trace.tables[0], Options(sites=str(weight.site)))
        return values[point].swapaxes(*axes)

    def _given(self, ours: Record, theirs: Record) -> Array:
        shape = ours.shape or ()
        if ours.iteration:
            raise InputError("it is inside a loop")
        again = self._ran(keep=theirs.site)
        if again.trace.tables[0].fingerprint != self._run.trace.tables[0].fingerprint:
            raise InputError("side b runs other ops each time")
        array: Array = again.kept
        if array.size != math.prod(shape):
            raise InputError("the two sides' values do not correspond")
        others = () if same_shape(array.shape, shape) else layouts.transposes(array, shape)
        return next(iter(others), array.reshape(shape))

    def _attempt(
        self, words: str, record: Record, value: Callable[[], Array], theirs: Record
    ) -> Experiment:
        """A line that every layer runs is wrong many times, so getting further counts as a cure."""

        @cache
        def module() -> Any:
            if math.prod(record.shape or ()) * 4 > limits.REPAIR_BYTES:
                raise InputError(f"{wording.place(record)} has over {limits.REPAIR_BYTES:,} bytes")
            return repairs.taking(self._subject.lowering.stablehlo(), record.site, value())

        def judge(results: Arrays) -> tuple[bool, str]:
            if not layouts.judge(results, self._run.results, self._tolerance)[0].fails:
                return True, "the results agree"
            assert self._parting is not None
            inputs = {"inputs": self._subject.module()[1], "platform": self._subject.platform}
            trace = Call(module(), (), inputs).subject().observed(Options())()[1]
            again = Match(trace.parts[0], self._run.trace.parts[0], self._tolerance)
            gained = self._parting.gained(again, theirs.site)
            further = f"a goes on to reproduce {wording.count(gained, 'more value')} of b"
            return (True, further) if gained else (False, "the results still differ")

        return experiments.attempt(words, lambda: self._subject.edited(module()), judge)
