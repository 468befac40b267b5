"""The verdict on whether a live program repeats itself."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from hlosum import progress
from hlosum.analysis import arrays, determinism, executions, wording
from hlosum.analysis.diff.estimate import EXACT
from hlosum.analysis.diff.traces import Diff
from hlosum.analysis.notes import Remark, Symptom
from hlosum.analysis.report import Report
from hlosum.errors import InputError
from hlosum.formats.options import Options, Patterns
from hlosum.running.subjects import Call, Subject
from hlosum.verdicts import driver, reproducers
from hlosum.verdicts.driver import Question, Runs


def check_determinism(
    function: Any,
    /,
    *args: Any,
    runs: int = 20,
    level: str | None = None,
    strict: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    sites: str | None = None,
    capacity: int | None = None,
    reread: bool = False,
    **keywords: Any,
) -> Report:
    """Run `runs` times, and name each kernel that gave different results for equal inputs.

    It takes a JAX function and its arguments, or a module and its inputs. Given a trace or a
    folder, it compares the replicas in it, and the executions that had the same inputs. "Same"
    covers only the runs that were made. The level is "kernel" wherever that exists.

    >>> import jax.numpy as jnp
    >>> check_determinism(jnp.cumsum, jnp.ones(8), runs=3).verdict
    'same'
    """
    if executions.is_trace(function):
        return determinism.of_saved(executions.as_trace(function))
    if runs < 2:
        raise InputError(f"it takes at least 2 runs to compare, not {runs}")
    question = Varying(Call(function, args, keywords).subject(), runs)
    level = level or ("op" if strict else question.level)
    return driver.ask(question, Options(level, strict, include, exclude, sites, capacity, reread))


class Varying(Question):
    """It needs no experiment: equal inputs that give other bits are the proof."""

    def __init__(self, subject: Subject, runs: int) -> None:
        super().__init__(subject)
        self._subject, self._reruns, self._varied = subject, range(runs - 1), 0
        self.level = "kernel" if subject.has_kernel_level else "op"
        self.write_reproducer = partial(reproducers.write, "varies", self.subjects)

    def run_plain(self, options: Options) -> Runs:
        first = self._subject.plain() or []
        again = (
            self._subject.plain() or [] for _ in progress.shown(self._reruns, "Running it plain")
        )
        self._varied = sum(arrays.judge(first, other).fails for other in again)
        return Runs([] if self._varied else [first], bool(self._varied))

    def locate(self, options: Options, real: Runs) -> tuple[Runs, Report]:
        run = self._subject.observed(options)
        results, first = run()

        def rerun() -> Report:
            others, trace = run()
            return Diff(first, trace, EXACT, arrays.judge(results, others)).report()

        report = determinism.across_reruns(
            rerun() for _ in progress.shown(self._reruns, "Rerunning")
        )
        seen = Runs([] if report.symptom else [results], bool(report.symptom))
        if real.symptom and not report.symptom:
            reruns = wording.count(len(self._reruns), "plain rerun")
            symptom = Symptom.VARIED_UNOBSERVED(times=self._varied, reruns=reruns)
            report = replace(report, symptom=symptom).remarking([Remark.NO_OBSERVED_VARIED()])
        return seen, report
