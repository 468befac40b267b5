"""An audit's report with every op traced, in the real program and in the float64 reference."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from hlosum.analysis.diff.pairs import Alignment, Pairs
from hlosum.analysis.links import CLOSE, DIFFERS, SAME, Links
from hlosum.analysis.report import Cause, Report
from hlosum.errors import HlosumError
from hlosum.formats import dtypes
from hlosum.formats.options import Options
from hlosum.formats.sites import NONE, RESULT, Origin, SiteTable
from hlosum.rewrite.reference import simulation
from hlosum.rewrite.reference.listing import Listing
from hlosum.running.copies import Copy
from hlosum.running.subjects import Subject
from hlosum.traces.columns import Ints
from hlosum.traces.flow import Flow
from hlosum.traces.part import Part
from hlosum.traces.record import record_at
from hlosum.traces.trace import Trace
from hlosum.verdicts.auditing.statements import Detail

_HALF_THE_DIGITS = np.array([2 ** (-((each.part.mantissa or 0) + 1) / 2) for each in dtypes.ALL])


def in_full(subject: Subject, fuel: int, report: Report) -> Report:
    """It takes two more compilations, so it waits until someone exports the report."""
    try:
        real, exact = subject.observed(Options())()[1], _exact(subject, fuel)
    except HlosumError as error:
        return report.remarking([Detail.NOT_TRACED(reason=error)])
    table, sites = _as_in(real.tables[0], exact.tables[0])
    others = {part.device: replace(part, table=table) for part in exact.parts}
    alignment = Alignment(real.tables[0], table)
    alignment.sites = sites

    def links(part: Part) -> Links | None:
        if part.device not in others:
            return None
        found = Links.of(pairs := Pairs(alignment, part, others[part.device]))
        lost = found.error > _HALF_THE_DIGITS[pairs.a.dtype]
        close = np.where(found.status == SAME, SAME, CLOSE)
        return found._replace(status=np.where(lost, DIFFERS, close))

    return replace(
        report.remarking([Detail.TRACED()]), a=real, b=Trace([*others.values()], exact.provenance),
        causes=[_found_in(real, cause) for cause in report.causes], links=links,
        sides=("the program", "its float64 reference"),
    )  # fmt: skip


def _exact(subject: Subject, fuel: int) -> Trace:
    module = subject.lowering.stablehlo()
    switches = simulation.Switches(listing := Listing(module))
    edited = simulation.simulated(module, switches, subject.platform, labelled=True)
    copy = Copy(subject, edited, simulation.compiler_options(listing, subject.platform))
    return copy.trace(Options(include=f"name:{simulation.LABEL}"), switches.controls(fuel=fuel))


def _as_in(real: SiteTable, exact: SiteTable) -> tuple[SiteTable, Ints]:
    """The reference's table with the real ops' names, and for each real site its site there."""
    sites, own = list(exact.sites), np.full(len(real.sites), NONE)
    for i, site in enumerate(exact.sites):
        if (number := simulation.site_of(site.origin.name)) is not None:
            sites[i], own[number] = site._replace(origin=real.sites[number].origin), i
        elif i in exact.results:  # which no filter leaves out
            sites[i] = site._replace(origin=Origin(RESULT))
    return replace(exact, name=real.name, sites=tuple(sites)), own


def _found_in(trace: Trace, cause: Cause) -> Cause:
    """Observing every op can change the last bits of the culprit's value."""
    record = cause.record
    for part in (part for part in trace.parts if record.device in (None, part.device)):
        flow = Flow(part.columns)
        node = flow.at(record.site, record.iteration)
        if node and (index := flow.index(node)) is not None:
            return replace(cause, record=record_at(part, index))
    return cause
