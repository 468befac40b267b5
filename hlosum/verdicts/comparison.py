"""Running two sides, and naming the op at which they part ways."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

import jax
from jax.extend.mlir import ir

from hlosum.analysis import arrays, executions, wording
from hlosum.analysis.diff.align import align
from hlosum.analysis.diff.pairs import Tolerance
from hlosum.analysis.diff.traces import CLOSE_RESULTS, Diff
from hlosum.analysis.report import Report
from hlosum.errors import InputError
from hlosum.formats.options import Options
from hlosum.formats.sites import NONE, SiteTable
from hlosum.running.subjects import Arrays, Call, Side, Subject
from hlosum.traces.trace import Trace
from hlosum.verdicts import reproducers
from hlosum.verdicts.driver import note_observer

_EAGER_RECORDS = 200_000
"""Past this, running a loop op by op in Python takes minutes, and the stand-in goes unchecked."""


def compare(
    function: Any,
    /,
    *args: Any,
    a: Any = None,
    b: Any = "eager",
    rtol: float | None = None,
    atol: float | None = None,
    **keywords: Any,
) -> Report:
    """Run `function(*args)` two ways, and name the op at which they part.

    Each of `a` and `b` says how its side departs from plain `jax.jit`: `"eager"`, a device or its
    name, a dict of XLA options, a tuple of other arguments, another function, `(function, args)`,
    or a `Side` for several at once. `b` may also be a saved trace. A module can stand in for any
    function.

    >>> import jax.numpy as jnp
    >>> compare(lambda x: jnp.sin(x) + 1, 2.0, b=lambda x: jnp.sin(x) - 1).first.op
    'stablehlo.add'
    """
    call, tolerance = Call(function, args, keywords), Tolerance(rtol or 0.0, atol or 0.0)
    if executions.is_trace(b):
        return against_trace(call.subject(side_of(a)), executions.as_trace(b), tolerance)
    subjects = [call.subject(side_of(side)) for side in (a, b)]
    return between(subjects, Options(**call.options), tolerance)


def side_of(given: Any) -> Side:
    if given is None or isinstance(given, Side):
        return given or Side()
    if isinstance(given, str) and given in ("eager", "jit"):
        return Side(eager=given == "eager")
    if isinstance(given, jax.Device) or (isinstance(given, str) and _is_device(given)):
        return Side(device=given)
    if _is_program(given):
        return Side(given)
    if isinstance(given, Mapping):
        if all(str(name).startswith("xla_") for name in given):
            return Side(compiler_options=given)
        if set(given) <= {field.name for field in fields(Side)}:
            return Side(**given)
        raise InputError(
            "a dict is XLA options, which start with xla_: for arguments, pass a tuple, "
            "or hlosum.Side(kwargs=...)"
        )
    if not isinstance(given, tuple | list):
        return Side(args=(given,))
    # A model can be callable too, but it has arrays in it.
    if given and _is_program(given[0]) and jax.tree_util.all_leaves([given[0]]):
        packed = len(given) == 2 and isinstance(given[1], tuple)
        return Side(given[0], given[1] if packed else given[1:] or None)
    return Side(args=tuple(given))


def _is_device(name: str) -> bool:
    return name.partition(":")[0].isalpha() and not os.path.exists(name) and "{" not in name


def _is_program(given: Any) -> bool:
    kinds = (str, bytes, os.PathLike, ir.Module, jax.stages.Lowered, jax.export.Exported)
    return callable(given) or isinstance(given, kinds)


def against_trace(subject: Subject, expected: Trace, tolerance: Tolerance) -> Report:
    """Run as the trace was made. The run is side `a`."""
    if not expected.tables:
        raise InputError("the trace is empty: there is nothing to compare with")
    options = replace(Options.from_json(expected.tables[0].options), fault=None, capture=())
    outputs, trace = subject.observed(options)()
    report = Diff(trace, expected, tolerance).report()
    if (plain := subject.plain()) is not None:
        report.observer_effect = changed = arrays.any_differ(outputs, plain)
        report.notes.append(f"Observing {'changed' if changed else 'did not change'} the results.")
    return report


def between(subjects: list[Subject], options: Options, tolerance: Tolerance) -> Report:
    seen, report = _observe(subjects, options, tolerance)
    assert report.a is not None
    long = sum(part.appended for part in report.a.parts) > _EAGER_RECORDS
    real = [None if each.eager and long else each.plain() for each in subjects]
    plain = [ours if theirs is None else theirs for ours, theirs in zip(seen, real, strict=True)]
    symptom, shown = (arrays.any_differ(a, b, tolerance) for a, b in (plain, seen))
    changed = any(map(arrays.any_differ, seen, plain))
    given_apart = any(cause.kind == "argument" for cause in report.causes)
    if symptom == shown or options.strict or given_apart:
        note_observer(report, changed)
    else:
        report = _at_kernel_level(subjects, options, tolerance, report, symptom)
    if symptom and report.verdict != "different":
        report.verdict, report.summary = "different", "the results differ, at no op that was seen"
    if symptom:  # the values themselves outrank an estimate
        report.notes = [note for note in report.notes if note != CLOSE_RESULTS]
    if any(each is None for each in real):
        report.notes.append("Eager execution was imitated, with a barrier after each op.")
    report.write_reproducer = partial(reproducers.write, report, "difference", subjects)
    return report


def _observe(
    subjects: list[Subject], options: Options, tolerance: Tolerance
) -> tuple[list[Arrays], Report]:
    outputs, traces = zip(*(each.observed(options)() for each in subjects), strict=True)
    crops = _crops(*(trace.tables[0] for trace in traces))
    if any(crops):
        outputs, traces = zip(
            *(
                each.observed(replace(options, crop=crop))() if crop else (output, trace)
                for each, crop, output, trace in zip(subjects, crops, outputs, traces, strict=True)
            ),
            strict=True,
        )
    report = Diff(traces[0], traces[1], tolerance).report()
    if any(crops):
        report.notes.append("Where shapes differ, the leading corner of each value was compared.")
    return list(outputs), report


def _crops(a: SiteTable, b: SiteTable) -> list[tuple[tuple[int, tuple[int, ...]], ...]]:
    """For each side, the sites to cut down to the shape that they share with their partners."""
    crops: list[list[tuple[int, tuple[int, ...]]]] = [[], []]
    for i, j in enumerate(align(a, b).tolist() if a.level == b.level == "op" else ()):
        ours, theirs = a.sites[i], b.sites[j]
        if j == NONE or not (ours.has_records and theirs.has_records):
            continue
        if len(ours.shape) == len(theirs.shape) and ours.per_device == theirs.per_device:
            corner = tuple(map(min, ours.shape, theirs.shape))
            crops[0] += [(i, corner)] * (corner != ours.shape)
            crops[1] += [(j, corner)] * (corner != theirs.shape)
    return [tuple(crop) for crop in crops]


def _at_kernel_level(
    subjects: list[Subject], options: Options, tolerance: Tolerance, seen: Report, symptom: bool
) -> Report:
    """Observing each op made the results differ, or made them agree."""
    report = Report("inconclusive", "the results change when they are observed", a=seen.a, b=seen.b)
    if options.level == "op" and all(each.has_kernel_level for each in subjects):
        report = _observe(subjects, replace(options, level="kernel", sites=None), tolerance)[1]
    if not symptom and report.verdict != "same":
        # Kernels of two compilations need not correspond, and the results themselves are known.
        agree = "agree within the tolerance" if tolerance else "have the same bits"
        report = Report("same", f"the results {agree}", a=report.a, b=report.b)
    report.observer_effect = True
    change = "hid the difference" if symptom else "made a difference of its own"
    report.notes.append(f"Observing each op {change}, so both sides ran again at kernel level.")
    if seen.first:
        report.notes.append(f"With each op observed, it was {wording.moment(seen.first)}.")
    return report
