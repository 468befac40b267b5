"""Whether one run's results are right, and if not, which line is to blame."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from hlosum import progress
from hlosum.analysis import wording
from hlosum.analysis.evidence import Evidence
from hlosum.analysis.notes import Note
from hlosum.analysis.report import Asks, Cause, Report
from hlosum.dialects import compat
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import InputError
from hlosum.formats.options import Options
from hlosum.rewrite.reference.roles import Role
from hlosum.running.subjects import Call, Subject
from hlosum.traces.trace import Trace
from hlosum.verdicts import driver
from hlosum.verdicts.auditing import isolation, reproducer, rounding, silent, statements, tracing
from hlosum.verdicts.auditing.observations import Finding, records_at
from hlosum.verdicts.auditing.reference import Reference
from hlosum.verdicts.auditing.statements import Detail, Right, Unknown, Wrong
from hlosum.verdicts.driver import Question, Runs

_LISTED, _SPARED = 3, 4


def audit(
    function: Any,
    /,
    *args: Any,
    rtol: float | None = None,
    compiler_options: Mapping[str, Any] | None = None,
    device: Any = None,
    **keywords: Any,
) -> Report:
    """Check one run against a float64 reference, and name the line to change.

    It takes a JAX function and its arguments, or a module and its inputs. It finds digits lost to
    rounding, overflow and underflow, indices out of bounds, integers that wrap, and miscompiled
    ops. Without `rtol`, a result may lose half the digits of the narrowest type that it comes from.

    The reference starts from the arguments and constants as they are: what they lost before the
    program ran is not seen.

    >>> import jax.numpy as jnp
    >>> audit(lambda x: jnp.log(1 + x), jnp.float32(1e-7)).first.op
    'stablehlo.add'
    """
    subject = subject_of(function, args, compiler_options, device, keywords)
    with progress.working("Auditing") as say:
        return driver.ask(Audit(subject, rtol, say), Options())


class Audit(Question):
    """Its experiments edit the real program and observe nothing, so no fusion is hidden."""

    can_fall_back = False

    def __init__(self, subject: Subject, rtol: float | None, say: Callable[[str], None]) -> None:
        super().__init__(subject)
        self.reference = Reference(subject, rtol, say)
        self.write_reproducer = partial(reproducer.write, subject, rtol)

    def run_plain(self, options: Options) -> Runs:
        reference = self.reference
        return Runs([reference.real], bool(reference.failing) and reference.is_firm)

    def locate(self, options: Options, real: Runs) -> tuple[Runs, Report]:
        return Runs([], real.symptom), self.answer(inaccurate=bool(real.symptom))

    def answer(self, *, inaccurate: bool) -> Report:
        reference = self.reference
        findings = silent.findings(reference) if reference.is_firm else []
        if inaccurate and (found := rounding.finding(reference) or isolation.finding(reference)):
            findings.append(found)
        if findings:
            return reported(reference, findings)
        if inaccurate:
            return cleared(reference, [Unknown.UNLOCATED(**facts(reference, reference.failing[0]))])
        return cleared(reference).remarking(_spared(reference))


def subject_of(
    function: Any,
    args: tuple[Any, ...],
    compiler_options: Mapping[str, Any] | None,
    device: Any,
    keywords: Mapping[str, Any],
) -> Subject:
    call = Call(
        function, args, {"compiler_options": compiler_options, "device": device, **keywords}
    )
    if call.options:
        raise InputError(f"{min(call.options)!r} is for tracing, and this checks every op: drop it")
    return call.subject()


def cleared(reference: Reference, gaps: Sequence[Note] = ()) -> Report:
    """Clean, unless something leaves the reference itself in doubt."""
    rtol = reference.rtol
    checked = Right.AS_DTYPES_ALLOW() if rtol is None else Right.WITHIN(rtol=rtol)
    evidence = Evidence(checked, 1, 1, (*gaps, *_doubts(reference)))
    remarks, seed = tuple(_remarks(reference)), reference.subject.seed
    seeded = {} if seed is None else {"seed": str(seed)}
    return _report(reference, evidence=evidence, remarks=remarks, a=Trace([], seeded))


def reported(reference: Reference, findings: Sequence[Finding]) -> Report:
    records, trace = records_at(reference, [finding.point for finding in findings])
    causes = [
        Cause(
            finding.kind, record, str(finding.why), error=finding.error,
            function=compat.name_of(reference.subject.lowering), certain=finding.confirmed,
            remedy=str(finding.remedy or ""),
            suspects=tuple(reference.listing.sites[site].origin for site in finding.others),
        )
        for finding, record in zip(findings, records, strict=True)
        if record
    ]  # fmt: skip
    first = findings[0]
    where = wording.place(reference.listing.sites[first.point.site].origin)
    symptom = Wrong[first.kind.upper()](where=where, **facts(reference, first.result))
    remarks = tuple(_remarks(reference, errors=bool(reference.failing)))
    return _report(reference, symptom=symptom, causes=causes, remarks=remarks, a=trace)


def _report(reference: Reference, **fields: Any) -> Report:
    in_full = partial(tracing.in_full, reference.subject, reference.fuel)
    return Report(Asks.HEALTH, in_full=in_full, **fields)


def facts(reference: Reference, result: int) -> dict[str, str]:
    name = reference.name(result)
    return {
        "result": f"the change in {name}" if result in reference.updates else name,
        "off": statements.off(reference.errors[result], reference.allowed[result]),
    }


def _doubts(reference: Reference) -> Iterator[Note]:
    if not reference.is_firm:
        yield Unknown.ENDLESS() if reference.has_open_loops else Unknown.VARIES()
    for i in [i for i, exact in enumerate(reference.exact) if exact.has_nans][:1]:
        yield Unknown.NAN(result=reference.name(i))
    for i, size in list(reference.shaky.items())[:1]:
        yield Unknown.SENSITIVE(result=reference.name(i), error=statements.number(size))


def _spared(reference: Reference) -> Iterator[Note]:
    """XLA may keep more digits than a narrow type has, and need not do so on another device."""
    every = reference.switches.rounding
    if reference.failing or all(reference.listing.dtype(s.sites[0]).bits > 16 for s in every):
        return
    results = reference.run(rounding=every)
    excess, worst = max((reference.excess(results, [i]), i) for i in range(len(results)))
    error = reference.exact[worst].error(results[worst])
    if excess > _SPARED and worst not in reference.zeros:
        yield Detail.SPARED(result=reference.name(worst), error=statements.number(error.rms))


def _remarks(reference: Reference, *, errors: bool = True) -> Iterator[Note]:
    listing = reference.listing
    if errors and reference.errors:
        yield from _errors(reference)
    given = [
        wording.place(listing.sites[site].origin._replace(op=target or listing.ops[site].name))
        for site in listing.with_role(Role.GIVEN)
        for target in [mlir.call_target(listing.ops[site])]
    ]
    if given:
        yield Detail.GIVEN(ops=wording.listed(given))
    if reference.in_float64:
        yield Detail.FLOAT64()


def _errors(reference: Reference) -> Iterator[Note]:
    errors, failing = reference.errors, reference.failing
    failing = [i for i in failing if i not in reference.zeros]
    sized = [i for i in range(len(errors)) if i not in reference.zeros]
    rest = sorted(sized, key=lambda i: -errors[i].size)
    yield Detail.ERRORS(results=wording.count(len(errors), "result"))
    for i in list(dict.fromkeys([*failing, *rest]))[:_LISTED]:
        error = errors[i]
        yield Detail.ERROR(
            result=facts(reference, i)["result"],
            error=statements.number(error.rms),
            worst=f" ({statements.number(error.worst)} in one element)" * (error.size > error.rms),
            allowed=statements.number(reference.allowed[i]),
            why=", since any rounding moves it that far" * (i in reference.excused),
        )
    if reference.zeros:
        yield Detail.ZEROS(results=wording.listed(map(reference.name, reference.zeros), _LISTED))
