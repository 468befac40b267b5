"""The verdict on a live program's NaNs and infs."""

from __future__ import annotations

from functools import partial
from typing import Any

from hlosum.analysis import arrays, executions, wording
from hlosum.analysis.nan.search import behind_checks, nan_origin
from hlosum.analysis.report import Cause, Report
from hlosum.analysis.training.watched import find_saved_nan
from hlosum.formats.options import Options, Patterns
from hlosum.running.subjects import Arrays, Call, Subject
from hlosum.verdicts import driver, experiments, reproducers
from hlosum.verdicts.driver import Experiment, Question, Runs


def find_nan(
    function: Any,
    /,
    *args: Any,
    level: str = "op",
    strict: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    sites: str | None = None,
    capacity: int | None = None,
    reread: bool = False,
    **keywords: Any,
) -> Report:
    """Name the op that made the NaN or inf that reaches a result.

    It takes a JAX function and its arguments, a module and its inputs, a bundle, a trace or its
    path, or a folder that `watch` wrote. NaNs that are masked on the way raise no alarm. The
    function runs a few times, callbacks and all. Other keywords are `jax.jit`'s, or else its own.

    >>> import jax.numpy as jnp
    >>> find_nan(lambda x: jnp.sqrt(x - 2) * 3, 1.0).first.op
    'stablehlo.sqrt'
    """
    if executions.is_trace(function):
        return find_saved_nan(function)
    options = Options(level, strict, include, exclude, sites, capacity, reread)
    return driver.ask(NonFinite(Call(function, args, keywords).subject()), options)


class NonFinite(Question):
    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._subject = subject
        self.write_reproducer = partial(reproducers.write, "non-finite", self.subjects)

    def run_plain(self, options: Options) -> Runs:
        return _runs(self._subject.plain() or [])

    def locate(self, options: Options, real: Runs) -> tuple[Runs, Report]:
        results, trace = self._subject.observed(options)()
        fetch = partial(self._subject.values, table=trace.tables[0], options=options)
        report = nan_origin(trace, fetch if options.level == "op" else None, not real.symptom)
        if self._subject.raised and not report.causes:
            report = behind_checks(trace) or report
        return _runs(results), report

    def repair(self, report: Report, cause: Cause, real: Runs) -> Experiment:
        assert report.a is not None
        before = _count(real.results[0])

        def judge(results: Arrays) -> tuple[bool, str]:
            if not (after := _count(results)):
                return True, "every result is finite"
            return (
                2 * after <= before,
                f"the results have {after:,} NaNs and infs, against {before:,}",
            )

        run = partial(experiments.made_finite, self._subject, report.a, cause.record)
        return experiments.attempt(f"{wording.place(cause.record)} made finite", run, judge)


def _runs(results: Arrays) -> Runs:
    return Runs([results], [i for i, each in enumerate(results) if arrays.non_finite(each).any()])


def _count(results: Arrays) -> int:
    return sum(int(arrays.non_finite(each).sum()) for each in results)
