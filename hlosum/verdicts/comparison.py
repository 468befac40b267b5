"""Running two sides, and naming the op at which they part ways."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import cache, partial
from typing import Any

import jax
from jax.extend.mlir import ir

from hlosum.analysis import arrays, executions, wording
from hlosum.analysis.diff.align import align, alike
from hlosum.analysis.diff.estimate import Tolerance
from hlosum.analysis.diff.results import Outcome
from hlosum.analysis.diff.traces import Diff
from hlosum.analysis.notes import Remark
from hlosum.analysis.report import Cause, Report
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import InputError
from hlosum.formats.options import Options, Patterns
from hlosum.formats.sites import NONE, SiteTable
from hlosum.frontends import pytorch
from hlosum.running.inputs import signature
from hlosum.running.subjects import Arrays, Call, Side, Subject
from hlosum.traces.trace import Trace
from hlosum.verdicts import driver, experiments, ports, reproducers
from hlosum.verdicts.driver import Experiment, Question, Runs
from hlosum.verdicts.stored import Stored

_EAGER_RECORDS = 200_000
"""Past this, running a loop op by op in Python takes minutes, and the stand-in goes unchecked."""
_SAVED = ".npz", ".safetensors"


def compare(
    function: Any,
    /,
    *args: Any,
    a: Any = None,
    b: Any = "eager",
    rtol: float | None = None,
    atol: float | None = None,
    level: str = "op",
    strict: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    sites: str | None = None,
    capacity: int | None = None,
    reread: bool = False,
    **keywords: Any,
) -> Report:
    """Run `function(*args)` two ways, and name the op at which they part.

    Each of `a` and `b` says how its side departs from plain `jax.jit`: `"eager"`, a device or its
    name, a dict of XLA options, a tuple of other arguments, another function, `(function, args)`,
    or a `Side` for several at once. `b` may also be a saved trace. A module can stand in for any
    function. To check a port, `b` is `(pytorch_model, args)` or `Side(values=activations)`.

    The plain results decide: with `rtol` or `atol` by their error, and else by any bit in them or
    in a value on the way. Both sides run a few times, callbacks and all.

    >>> import jax.numpy as jnp
    >>> compare(lambda x: jnp.sin(x) + 1, 2.0, b=lambda x: jnp.sin(x) - 1).first.op
    'stablehlo.add'
    """
    call, tolerance = Call(function, args, keywords), Tolerance(rtol or 0.0, atol or 0.0)
    if executions.is_trace(b):
        stored = Stored(call.subject(side_of(a)), executions.as_trace(b), tolerance)
        return driver.ask(stored, stored.options)
    options = Options(level, strict, include, exclude, sites, capacity, reread)
    return driver.ask(_question(call, side_of(a), side_of(b), tolerance), options)


def _question(call: Call, a: Side, b: Side, tolerance: Tolerance) -> Question:
    ours, theirs = a.over(call.side), b.over(call.side)
    if ours.values is not None or pytorch.is_given(ours.function, (ours.args, ours.kwargs)):
        raise InputError("side a is the JAX program: give PyTorch's, or saved values, as b")
    if theirs.values is not None:
        if b.function or b.args or b.kwargs or b.device or b.compiler_options or b.eager:
            raise InputError("a side with saved values runs nothing: give it only values")
        return ports.AgainstSaved(call.subject(a), theirs.values, tolerance)
    if b.function is not None and pytorch.is_given(b.function, (b.args, b.kwargs)):
        return ports.AgainstTorch(call.subject(a), b, tolerance)
    return Apart(call.subject(a), call.subject(b), tolerance=tolerance)


def side_of(given: Any) -> Side:
    if given is None or isinstance(given, Side):
        return given or Side()
    if isinstance(given, str) and given in ("eager", "jit"):
        return Side(eager=given == "eager")
    if isinstance(given, jax.Device) or (isinstance(given, str) and _is_device(given)):
        return Side(device=given)
    if isinstance(given, str | os.PathLike) and os.fspath(given).endswith(_SAVED):
        return Side(values=given)
    if _is_program(given):
        return Side(given)
    if isinstance(given, Mapping):
        if all(str(name).startswith("xla_") for name in given):
            return Side(compiler_options=given)
        if set(given) <= {field.name for field in fields(Side)}:
            return Side(**given)
        raise InputError(
            "a dict is XLA options, which start with xla_: for arguments, pass a tuple, "
            "or hlosum.Side(kwargs=...); for saved activations, hlosum.Side(values=...)"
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


class Apart(Question):
    """Whether two live sides differ."""

    def __init__(self, *subjects: Subject, tolerance: Tolerance) -> None:
        super().__init__(*subjects)
        self._tolerance, self._imitated = tolerance, False
        self._observed = cache(lambda subject, options: subject.observed(options)())
        self._sizes = _other_sizes(*subjects)
        self.write_reproducer = partial(reproducers.write, "difference", self.subjects)

    def _judge(self, results: Sequence[Arrays]) -> Outcome:
        return arrays.judge(results[0], results[1], self._tolerance, self._sizes)

    def run_plain(self, options: Options) -> Runs:
        results = [self._plain(subject, options) for subject in self.subjects]
        return Runs(results, self._judge(results).fails)

    def _plain(self, subject: Subject, options: Options) -> Arrays:
        parts = self._observed(subject, options)[1].parts if subject.eager else ()
        if (
            sum(part.appended for part in parts) <= _EAGER_RECORDS
            and (plain := subject.plain()) is not None
        ):
            return plain
        self._imitated = True
        return list(self._observed(subject, options)[0])

    def locate(self, options: Options, real: Runs) -> tuple[Runs, Report]:
        runs = [self._observed(subject, options) for subject in self.subjects]
        tables = [trace.tables[0] for _, trace in runs]
        if self._sizes and _have_corners(tables[0], tables[1], real):
            crops = _crops(*tables)
            runs = [
                self._observed(subject, replace(options, crop=crop))
                for subject, crop in zip(self.subjects, crops, strict=True)
            ]
        results, (ours, theirs) = zip(*runs, strict=True)
        outcome, seen = self._judge(real.results), self._judge(results)
        if options.strict:  # the observed programs are then the ones that were asked about
            outcome |= seen
        diff = partial(Diff, ours, theirs, self._tolerance, outcome)
        report = diff(results_decide=bool(self._sizes)).report()
        observing_did_it = not outcome.fails and (seen.fails or not _comparable(ours, theirs))
        if observing_did_it and not any(cause.kind == "argument" for cause in report.causes):
            report = diff(results_decide=True).report()
        return Runs(results, seen.fails), report.remarking([Remark.IMITATED()] * self._imitated)

    def repair(self, report: Report, cause: Cause, real: Runs) -> Experiment:
        assert report.a is not None and report.b is not None
        ours, theirs = cause.record, cause.other
        if cause.shows_at and not theirs:
            ours, theirs = cause.shows_at

        def judge(results: Arrays) -> tuple[bool, str]:
            fails = self._judge([results, real.results[1]]).fails
            return not fails, "the results still differ" if fails else "the results agree"

        a, b = self.subjects
        run = partial(experiments.transplanted, a, report.a, ours, b, report.b, theirs or ours)
        return experiments.attempt(f"b's value given to {wording.place(ours)}", run, judge)


def _comparable(a: Trace, b: Trace) -> bool:
    """Kernels of two compilations need not correspond, however alike they look."""
    ours, theirs = a.tables[0], b.tables[0]
    return (ours.level, ours.schedule) == (theirs.level, theirs.schedule)


def _other_sizes(*subjects: Subject) -> arrays.Sizes:
    """The sizes of the axes in which the two sides' arguments differ."""
    ours, theirs = (
        signature(mlir.signature(mlir.entry(each.lowering.stablehlo())).inputs) for each in subjects
    )
    pairs = ((a[0], b[0]) for a, b in zip(ours, theirs, strict=False))
    shapes = ((a, b) for a, b in pairs if len(a) == len(b) and sorted(a) != sorted(b))
    return {(m, n) for a, b in shapes for m, n in zip(a, b, strict=True) if m != n}


def _have_corners(a: SiteTable, b: SiteTable, real: Runs) -> bool:
    """Unlike programs with results of one shape only lay their arguments out differently."""
    ours, theirs = ([array.shape for array in results] for results in real.results)
    return ours != theirs or alike(a, b, align(a, b), shapes=False)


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
