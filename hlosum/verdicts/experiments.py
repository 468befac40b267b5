"""Running the real program with one value repaired, to see whether the symptom goes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from jax.extend.mlir import ir
from numpy.typing import NDArray

from hlosum.analysis import wording
from hlosum.analysis.diff.align import align
from hlosum.analysis.notes import Remark
from hlosum.dialects.loading import checks
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import HlosumError, InputError
from hlosum.formats import dtypes, limits
from hlosum.formats.options import Options
from hlosum.formats.sites import NONE
from hlosum.rewrite.op import calls, excerpt, repairs
from hlosum.running import xla_options
from hlosum.running.subjects import Arrays, Call, Subject
from hlosum.traces.record import Record
from hlosum.traces.trace import Trace
from hlosum.verdicts.driver import Experiment


def attempt(
    repair: str, run: Callable[[], Arrays], judge: Callable[[Arrays], tuple[bool, str]]
) -> Experiment:
    """`judge` says whether the repaired results are cured, and how they are, in words."""
    try:
        cured, outcome = judge(run())
    except HlosumError as error:
        return Experiment(None, Remark.NOT_TRIED(reason=str(error)))
    return Experiment(
        cured, (Remark.CURED if cured else Remark.NOT_CURED)(repair=repair, outcome=outcome)
    )


def made_finite(subject: Subject, trace: Trace, record: Record) -> Arrays:
    site = _op_site(subject, trace, record)
    return subject.edited(repairs.made_finite(subject.lowering.stablehlo(), site))


def transplanted(
    subject: Subject, trace: Trace, record: Record, donor: Subject, its: Trace, other: Record
) -> Arrays:
    """The results of `subject` with the donor's value of `other`, on every trip."""
    site, stack = _op_site(subject, trace, record), _stack(donor, its, other)
    depth, shape = len(other.iteration), record.shape or ()
    if trace.tables[0].level != "op" and depth:
        raise InputError("a kernel in a loop has no op that can be given a value")
    if math.prod(shape) == math.prod(stack.shape[depth:]) and len(shape) != stack.ndim - depth:
        stack = stack.reshape(*stack.shape[:depth], *shape)
    if len(record.iteration) != depth or len(shape) != stack.ndim - depth:
        raise InputError("the two sides' values do not correspond")
    corner: Any = (*[slice(None)] * depth, *map(slice, shape), ...)
    module = repairs.taking(subject.lowering.stablehlo(), site, stack[corner])
    return _run(subject, module) if subject.eager else subject.edited(module)


def _stack(subject: Subject, trace: Trace, record: Record) -> NDArray[Any]:
    columns = trace.parts[0].columns
    frames = columns.frame[columns.site == record.site]
    trips = columns.frames.iterations[frames, : len(record.iteration)].max(axis=0) + 1
    size = math.prod(trips.tolist()) * math.prod(record.shape or ())
    if size * dtypes.BY_NAME[record.dtype or ""].lane_bits // 8 > limits.REPAIR_BYTES:
        raise InputError(f"{wording.place(record)} has over {limits.REPAIR_BYTES:,} bytes")
    site = _op_site(subject, trace, record)
    return _run(
        subject, repairs.returning(subject.lowering.stablehlo(), site, tuple(trips.tolist()))
    )[-1]


def _run(subject: Subject, module: ir.Module) -> Arrays:
    """A module with the subject's arguments, and results of its own."""
    try:
        checks.runnable(module)
    except InputError:
        raise InputError("the other side calls Python, so its value cannot be taken out") from None
    options = subject.compiler_options
    if subject.eager:
        module, options = excerpt.with_barriers(module), xla_options.strict(options)
    keywords = {"compiler_options": options, "platform": subject.platform}
    return Call(module, (), {"inputs": subject.module()[1], **keywords}).subject().plain() or []


def _op_site(subject: Subject, trace: Trace, record: Record) -> int:
    table = trace.tables[0]
    if record.device is not None:
        raise InputError("it is one device's piece")
    if table.level == "op":
        return record.site
    ops = calls.instrument(mlir.clone(subject.lowering.stablehlo()), Options(), table.name)
    if (site := int(align(table, ops)[record.site])) == NONE:
        raise InputError("the kernel's result is no single op's")
    return site
