"""Comparing two traces: the first execution that differs, or the evidence that none does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from hlosum import progress
from hlosum.analysis import evidence, executions, wording
from hlosum.analysis.diff import results, setups
from hlosum.analysis.diff.causes import Divergence
from hlosum.analysis.diff.estimate import Tolerance
from hlosum.analysis.diff.mispairs import mispaired
from hlosum.analysis.diff.pairs import BITS, Alignment, Pairs
from hlosum.analysis.diff.results import Judge, Outcome
from hlosum.analysis.diff.setups import SetUps
from hlosum.analysis.diff.sides import Sides
from hlosum.analysis.evidence import Evidence
from hlosum.analysis.executions import Execution
from hlosum.analysis.links import Links
from hlosum.analysis.matching.review import reviewed
from hlosum.analysis.notes import Checked, Gap, Note, Remark, Symptom
from hlosum.analysis.report import Asks, Cause, Coverage, Report
from hlosum.analysis.wording import count
from hlosum.errors import InputError
from hlosum.formats.files import StrPath
from hlosum.formats.sites import SiteTable
from hlosum.traces.part import Part
from hlosum.traces.tally import added_by
from hlosum.traces.trace import Trace

_ENOUGH = 0.5
"""The share of XLA's own records that must be matched. They do not say which are results."""


def diff(
    a: Trace | StrPath, b: Trace | StrPath, *, rtol: float | None = None, atol: float | None = None
) -> Report:
    """Name the op at which two traces, or two recorded folders, first part ways.

    Without `rtol` or `atol`, any bit in any record counts. With them the results decide, by an
    estimate of their error: one within about 1.5 times the tolerance is inconclusive. Op-level
    traces from different set-ups can be "same" only if both were made with `plain=True`.

    >>> import hlosum, jax.numpy as jnp
    >>> traced = hlosum.trace(jnp.exp)
    >>> diff(traced(1.0)[1], traced(2.0)[1]).first.op
    'argument'
    """
    tolerance = Tolerance(rtol or 0.0, atol or 0.0)
    return Diff(executions.as_trace(a), executions.as_trace(b), tolerance).report()


class Diff:
    """`real` is the outcome for the plain results, where someone has compared the arrays.
    With `results_decide`, as under a tolerance, other records only locate the cause."""

    def __init__(
        self,
        a: Trace,
        b: Trace,
        tolerance: Tolerance,
        real: Outcome | None = None,
        *,
        results_decide: bool = False,
    ) -> None:
        self.a, self.b, self.tolerance, self._real = a, b, tolerance, real
        self._results_decide = results_decide or bool(tolerance)
        self._pairing, self._setups = executions.paired(a, b), SetUps(a, b)
        self._alignments: dict[tuple[SiteTable, SiteTable, bool], Alignment] = {}
        self._all_recorded = cache(results.all_recorded)
        self._tally: Counter[str] = Counter()
        self._differing_before = 0
        self._first_bits: Cause | None = None
        self._shown: tuple[Alignment, Part, Part] | None = None
        self._latest: Pairs | None = None

    def report(self) -> Report:
        report, compared, gaps, examined = Report(Asks.SAMENESS), [], list(self._absent()), 0
        outcome = Outcome()
        for ours, theirs in progress.shown(self._pairing.pairs, "Comparing"):
            compared.append(ours)
            report, outcome = self._compare(ours, theirs)
            gaps += [gap for gap in outcome.gaps if gap not in gaps][: max(0, 8 - len(gaps))]
            examined += not outcome.gaps
            if report.symptom:
                break
        tally, self._latest = self._tally, None
        calls = len(self._pairing.pairs) + sum(map(len, self._pairing.alone))
        calls += len(self.a.missed) + len(self.b.missed)
        checked = Checked.RECORDS_AGREE(records=count(tally["pairs"], "record"))
        if self._results_decide or tally["statistics"] or tally["differing"]:
            checked = Checked.RESULTS_AGREE(within=" within the tolerance" * bool(self.tolerance))
        if report.symptom:  # an all-clear is not in question
            gaps = [gap for gap in gaps if gap.kind != Gap.NO_PLAIN]
        if not calls and not gaps:
            gaps.append(Gap.NO_COMMON_STEP())
        unmatched = 1 - 2 * tally["pairs"] / max(tally["a"] + tally["b"], 1)
        counts = tally["pairs"], unmatched, tally["statistics"], tally["differing"], len(compared)
        report = replace(
            report, evidence=Evidence(checked, calls, examined, tuple(gaps)), a=self.a, b=self.b,
            coverage=Coverage(*counts), first_difference=self._first_bits,
            links=self._links, culprit_pairs=self._culprit_pairs,
        )  # fmt: skip
        alike = self._shown is None or self._shown[0].same_program
        report = report.remarking(self._scope(report, compared))
        return reviewed(report, () if alike else outcome.differing)

    def _absent(self) -> Iterator[Note]:
        for side, trace, alone in zip("ab", (self.a, self.b), self._pairing.alone, strict=True):
            yield from evidence.unrecorded(trace)
            if alone:
                yield Gap.NO_PARTNER(side=side, calls=executions.described(alone))

    def _devices(
        self, ours: Execution, theirs: Execution
    ) -> tuple[Alignment, list[tuple[Part, Part]]]:
        """Programs on different numbers of devices have only their whole arrays in common."""
        sizes = [trace.provenance.get("devices") for trace in (self.a, self.b)]
        several = min(len(ours), len(theirs)) > 1 or ours[0].table.schedule
        pieces = len(ours) == len(theirs) or bool(several and sizes[0] == sizes[1])
        key = ours[0].table, theirs[0].table, pieces
        if key not in self._alignments:
            self._alignments[key] = alignment = Alignment(key[0], key[1], pieces=pieces)
            if self.tolerance and not alignment.a.measured:
                raise InputError("these traces hold only checksums: compare with no tolerance")
        by_device = {part.device: part for part in theirs}
        both = [(part, by_device[part.device]) for part in ours if part.device in by_device]
        return self._alignments[key], both if pieces else [(ours[0], theirs[0])]

    @contextmanager
    def _visiting(self, a: Part, b: Part) -> Iterator[None]:
        with executions.visiting(self.a, a), executions.visiting(self.b, b):
            yield

    @cached_property
    def _counterparts(self) -> dict[Part, tuple[Alignment, Part, Part]]:
        devices = (self._devices(ours, theirs) for ours, theirs in self._pairing.pairs)
        found = [(alignment, a, b) for alignment, parts in devices for a, b in parts]
        return {each[2]: each for each in found} | {each[1]: each for each in found}

    def _links(self, part: Part) -> Links | None:
        found = self._counterparts.get(part)
        return found and Links.of(Pairs(*found, self.tolerance))

    def _culprit_pairs(self) -> Pairs | None:
        return self._shown and Pairs(*self._shown, self.tolerance)

    def _compare(self, ours: Execution, theirs: Execution) -> tuple[Report, Outcome]:
        """One execution. Only one device's records are held at a time."""
        alignment, parts = self._devices(ours, theirs)

        @contextmanager
        def visit(a: Part, b: Part) -> Iterator[Pairs]:
            with self._visiting(a, b):
                yield self._pairs(alignment, a, b)

        judge = Judge(alignment, self.tolerance, self._setups.own_kernels)
        divergence = Divergence(visit, recompiled=self._setups.recompiled(alignment))
        observed, inner, unplaced = Outcome(), Outcome(), None
        self._differing_before = self._tally["differing"]
        if alignment.pieces and len(parts) < max(len(ours), len(theirs)):
            observed = Outcome(gaps=(Gap.DEVICES(),))
        for a, b in parts:
            self._shown = self._shown or (alignment, a, b)
            with self._visiting(a, b):
                seen, pairs = self._device(judge, a, b, leading=a is parts[0][0])
                observed |= seen
                inner |= Outcome(gaps=tuple(_inner_gaps(alignment, a, b, pairs)))
                if not (a.table.watched or b.table.watched):
                    unplaced = unplaced or _unplaced(alignment, a, b, pairs)
                if pairs is not None and pairs.unequal.any():
                    divergence.add(pairs)
        real = self._real or self._plain(judge, ours[0], theirs[0])
        outcome = self._real or self._setups.judged(
            alignment, real, observed, results_decide=self._results_decide
        )
        fails = outcome.fails
        if not (self._results_decide or alignment.other_sizes):
            outcome, fails = outcome | inner, bool(fails or divergence.parts or unplaced)
        if not fails:
            return Report(Asks.SAMENESS), outcome
        report = self._explain(alignment, ours, divergence, outcome, observed, unplaced)
        if (
            report.first
            and self._setups.observed_apart(alignment)
            and _may_be_observing(report, real)
        ):
            gap = Gap.OBSERVED_APART(where=wording.moment(report.first))
            return Report(Asks.SAMENESS), real or Outcome(gaps=(gap,))
        return report, outcome

    def _pairs(self, alignment: Alignment, a: Part, b: Part) -> Pairs:
        if not self._latest or (self._latest.part_a, self._latest.part_b) != (a, b):
            self._latest = Pairs(alignment, a, b, self.tolerance)
        return self._latest

    def _device(
        self, judge: Judge, a: Part, b: Part, *, leading: bool
    ) -> tuple[Outcome, Pairs | None]:
        """The outcome for the observed results; and the pairs, unless the logs are equal.

        Every device logs the whole arrays, so only the `leading` one counts those.
        """
        alignment, lost = judge.alignment, (Gap.LOST(),) * bool(a.lost or b.lost)
        unseen = (Gap.RESULT_UNSEEN(),) * (not all(map(self._all_recorded, (a.table, b.table))))
        unseen += (Gap.UNMEASURED(),) * any(map(results.lacks_some, (a, b)))
        if (equal := alignment.equal_records(a, b, leading=leading)) is not None:
            self._tally.update(dict.fromkeys(("pairs", "a", "b"), equal))
            return Outcome(gaps=lost or unseen), None
        pairs = Pairs(alignment, a, b, self.tolerance)
        if (wrong := mispaired(pairs)).any():
            alignment.unmatch(wrong)
            pairs = Pairs(alignment, a, b, self.tolerance)
        self._latest = pairs
        own = (a.table.column("per_device")[pairs.a.site] > 0) | leading
        self._tally.update(
            a=len(added_by(a, leading=leading)), b=len(added_by(b, leading=leading)),
            pairs=int(own.sum()), statistics=int(np.count_nonzero(pairs.how[own] != BITS)),
            differing=int(np.count_nonzero(pairs.differs[own])),
        )  # fmt: skip
        if self.tolerance and not self._first_bits and pairs.unequal.any():
            self._first_bits = Sides(pairs).at(
                int(pairs.unequal.argmax()), "op", "Its bits differ."
            )
        if lost or not a.table.measured:
            return Outcome(gaps=lost), pairs
        return judge(results.observed(a), results.observed(b)) | Outcome(gaps=unseen), pairs

    def _plain(self, judge: Judge, a: Part, b: Part) -> Outcome | None:
        if a.plain is None and b.plain is None:
            return None
        with self._visiting(a, b):
            ours, theirs = results.plain(a), results.plain(b)
            return ours and theirs and judge(ours, theirs)

    def _explain(
        self,
        alignment: Alignment,
        ours: Execution,
        divergence: Divergence,
        outcome: Outcome,
        observed: Outcome,
        unplaced: Symptom | None,
    ) -> Report:
        when, sites = (
            f", in {executions.described([ours])}" * self._several,
            results.arrays_of(alignment.a),
        )
        failing = [sites[i] for i in outcome.differing if i < len(sites)]
        found = divergence.causes(failing) if divergence.parts else None
        if found and found.listed:
            self._shown = alignment, *found.parts
            beyond = " beyond the tolerance" * bool(self.tolerance)
            where = wording.moment(found.listed[0].record)
            remarks = [Remark.ROUNDING()] * (found.look_like_rounding and not self.tolerance)
            remarks += [Remark.EQUAL_RESULTS()] * (outcome == Outcome() and alignment.a.measured)
            differing = self._tally["differing"] - self._differing_before
            return Report(
                Asks.SAMENESS, Symptom.PARTED(beyond=beyond, where=where, when=when), None,
                found.listed, tuple(remarks), found.alternatives, more_causes=found.more,
                following=max(0, differing - len(found.listed) - found.more),
                jump=found.jump,
            )  # fmt: skip
        if outcome.unlike:
            ours_words, theirs_words = outcome.unlike
            symptom = Symptom.RESULTS_UNLIKE(ours=ours_words, theirs=theirs_words, when=when)
            return Report(Asks.SAMENESS, symptom)
        if outcome.fails:
            hidden = [Remark.HIDDEN()] * (not observed.fails and alignment.a.level == "op")
            return Report(Asks.SAMENESS, Symptom.RESULTS_DIFFER(when=when)).remarking(hidden)
        return Report(Asks.SAMENESS, (unplaced or Symptom.RECORDS_DIFFER)(when=when))

    @property
    def _several(self) -> bool:
        return len(self._pairing.pairs) > 1 or any((*self._pairing.alone, *self._pairing.excused))

    def _scope(self, report: Report, compared: list[Execution]) -> Iterator[Note]:
        """What was compared, and what was not."""
        tally, cause = self._tally, report.causes[0] if report.causes else None
        if cause and cause.kind == "argument" and (self._several or cause.record.step):
            yield Remark.FROM_OUTSIDE()
        if cause and len({(op.file, op.line) for op in cause.record.fused if op.file}) > 1:
            yield Remark.LIKELIEST_OP()
        if resumed := self._pairing.resumed:
            yield Remark.RESUMED(
                side="ab"[resumed.side], step=resumed.step, function=resumed.function
            )
        if self._several and compared:
            yield Remark.COMPARED(calls=executions.described(compared))
        for side, excused in zip("ab", self._pairing.excused, strict=True):
            if excused:
                yield Remark.LEFT_OUT(side=side, calls=executions.described(excused))
        if self.tolerance and tally["differing"] and report.verdict == "same":
            yield Remark.INNER_ERRORS(records=count(tally["differing"], "record"))
        if report.coverage and report.coverage.unmatched > 0 and tally["a"] + tally["b"]:
            yield Remark.UNMATCHED(
                pairs=tally["pairs"], ours=count(tally["a"], "record"), theirs=tally["b"],
                share=report.coverage.unmatched,
            )  # fmt: skip
        if tally["statistics"]:
            yield Remark.BY_STATISTICS(records=count(tally["statistics"], "record"))
        for each in self._alignments.values():
            yield from setups.remarks(each.a, each.b)
            yield from [Remark.CORNERS()] * each.other_sizes
        if self._setups.changes:
            yield Remark.SET_UPS(changes="; ".join(self._setups.changes))


def _may_be_observing(report: Report, real: Outcome | None) -> bool:
    """Whether other fusions can explain all that differs."""
    if any(cause.kind != "op" or cause.bit is not None for cause in report.causes):
        return False
    if real is not None:
        return not real.fails
    return Remark.ROUNDING() in report.remarks or not any(x.certain for x in report.causes)


def _inner_gaps(alignment: Alignment, a: Part, b: Part, pairs: Pairs | None) -> Iterator[Note]:
    """What matters only where every record counts."""
    if a.lost or b.lost:
        yield Gap.LOST()
    if alignment.a.rows is not alignment.b.rows:
        yield results.other_versions(alignment.a, alignment.b)
    if not alignment.a.measured:
        size = len(a.rows) if pairs is None else max(len(pairs.columns_a), len(pairs.columns_b))
        if not size or (pairs is not None and (len(pairs) < _ENOUGH * size or pairs.one_sided)):
            yield Gap.FEW_MATCHED()


def _unplaced(alignment: Alignment, a: Part, b: Part, pairs: Pairs | None) -> Symptom | None:
    """Proof of a difference that no record need show."""
    if not (a.lost or b.lost):
        strayed = pairs is not None and alignment.same_program and pairs.one_sided
        return Symptom.OTHER_PATH if strayed else None
    comparable = alignment.same_layout and a.table.capacity == b.table.capacity and a.table.measured
    differ = comparable and (a.lost, a.lost_digest) != (b.lost, b.lost_digest)
    return Symptom.LOST_RECORDS_DIFFER if differ else None
