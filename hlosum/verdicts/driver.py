"""Verdicts on one live program: where its NaN was born, and whether it repeats itself."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from hlosum import progress
from hlosum.analysis import arrays, determinism, executions, wording
from hlosum.analysis.diff.traces import diff
from hlosum.analysis.nan.search import nan_origin
from hlosum.analysis.report import Report
from hlosum.errors import InputError
from hlosum.formats.options import Options
from hlosum.running.subjects import Arrays, Call, Subject
from hlosum.verdicts import reproducers


def find_nan(function: Any, /, *args: Any, **keywords: Any) -> Report:
    """Name the op where the NaN or inf that reaches a result was born.

    It takes a JAX function and its arguments, a module and its inputs, or a trace or its path.
    NaNs that are masked on the way raise no alarm. The function runs a few times.

    >>> import jax.numpy as jnp
    >>> find_nan(lambda x: jnp.sqrt(x - 2) * 3, 1.0).first.op
    'stablehlo.sqrt'
    """
    if executions.is_trace(function):
        return nan_origin(function)
    call = Call(function, args, keywords)
    return nan_of(call.subject(), Options(**call.options))


def nan_of(subject: Subject, options: Options) -> Report:
    outputs, report = _search(subject, options)
    plain = subject.plain()
    assert plain is not None
    if _spoilt(outputs) != _spoilt(plain) and options.level == "op" and not options.strict:
        report = _at_kernel_level(subject, options, report, any(_spoilt(plain)))
    elif any(_spoilt(plain)) and not report.causes:
        report.verdict, report.summary = "inconclusive", "a result is not finite, from no op seen"
    else:
        note_observer(report, arrays.any_differ(outputs, plain))
    report.write_reproducer = partial(reproducers.write, report, "non-finite", [subject])
    return report


def _spoilt(outputs: Arrays) -> list[bool]:
    return [bool(arrays.non_finite(output).any()) for output in outputs]


def _search(subject: Subject, options: Options) -> tuple[Arrays, Report]:
    outputs, trace = subject.observed(options)()
    fetch = partial(subject.values, table=trace.tables[0], options=options)
    return outputs, nan_origin(trace, fetch if options.level == "op" else None)


def _at_kernel_level(subject: Subject, options: Options, seen: Report, spoilt: bool) -> Report:
    """Observing each op made or hid a non-finite result."""
    if subject.has_kernel_level:
        report = _search(subject, replace(options, level="kernel", sites=None))[1]
    else:
        report = Report("inconclusive", "the results change when they are observed", a=seen.a)
    if spoilt and not report.causes:
        report.verdict, report.summary = "inconclusive", "a result is not finite, from no op seen"
    report.observer_effect = True
    report.notes.append(
        "Observing each op changed which results are finite, so this is from kernel level, "
        "which keeps the program's own bits."
    )
    if seen.first:
        report.notes.append(f"With each op observed, it was {wording.moment(seen.first)}.")
    return report


def note_observer(report: Report, changed: bool) -> None:
    report.observer_effect = changed
    report.notes.append(
        "Observing changed the results' bits, but not the symptom."
        if changed
        else "Observing did not change the results."
    )


def check_determinism(function: Any, /, *args: Any, runs: int = 20, **keywords: Any) -> Report:
    """Run `runs` times, and name each kernel that gave different results for equal inputs.

    It takes a JAX function and its arguments, or a module and its inputs. Given a trace or a
    folder, it compares the replicas in it, and the executions that had the same inputs.

    >>> import jax.numpy as jnp
    >>> check_determinism(jnp.cumsum, jnp.ones(8), runs=3).verdict
    'same'
    """
    if executions.is_trace(function):
        return determinism.of_saved(executions.as_trace(function))
    if runs < 2:
        raise InputError(f"it takes at least 2 runs to compare, not {runs}")
    call = Call(function, args, keywords)
    return determinism_of(call.subject(), call.options, runs)


def determinism_of(subject: Subject, given: dict[str, Any], runs: int) -> Report:
    native = subject.has_kernel_level and not given.get("strict")
    options = replace(Options("kernel" if native else "op"), **given)
    outputs, report = _reruns(subject, options, runs)
    if report.verdict == "different":
        report.notes.append("The results vary, so whether observing changes them is not known.")
    else:
        first, *others = (
            subject.plain() or [] for _ in progress.shown(range(runs), "Running it plain")
        )
        if varied := sum(arrays.any_differ(first, other) for other in others):
            if options.level == "op" and native:
                report = _reruns(subject, replace(options, level="kernel", sites=None), runs)[1]
            if not report.causes:
                report.verdict = "different"
                report.summary = f"the results varied in {varied} of {runs - 1} plain reruns"
                report.notes.append("No observed rerun varied: try more runs, and no filter.")
            report.observer_effect = True
        else:
            note_observer(report, arrays.any_differ(outputs, first))
    report.write_reproducer = partial(reproducers.write, report, "varies", [subject])
    return report


def _reruns(subject: Subject, options: Options, runs: int) -> tuple[Arrays, Report]:
    run = subject.observed(options)
    outputs, first = run()
    again = progress.shown(range(runs - 1), "Rerunning")
    return outputs, determinism.across_reruns(diff(first, run()[1]) for _ in again)
