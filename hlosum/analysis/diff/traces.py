"""Comparing two traces: the first execution that differs, then its root causes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np

from hlosum import progress
from hlosum.analysis import executions, ops, wording
from hlosum.analysis.diff import roots
from hlosum.analysis.diff.blame import Blame
from hlosum.analysis.diff.mispairs import mispaired
from hlosum.analysis.diff.pairs import BITS, RANGES, Alignment, Pairs, Tolerance
from hlosum.analysis.executions import Execution
from hlosum.analysis.report import Cause, Coverage, Report
from hlosum.analysis.wording import count
from hlosum.errors import InputError
from hlosum.formats.files import StrPath
from hlosum.formats.options import Options
from hlosum.formats.sites import FILTERED, NONE, SiteTable
from hlosum.traces.part import Part
from hlosum.traces.record import Record
from hlosum.traces.trace import Trace

CAUSES = 20
"""Root causes that a report lists. The others are counted."""
EQUAL_RESULTS = "The difference does not reach the results."
CLOSE_RESULTS = "The results' estimated error is within the tolerance."
_ENOUGH = 0.5
"""The share of the records that must have been compared for a verdict of "same"."""
_SETTINGS = ("jax", "platform", "device", "devices", "xla_flags", "compiler_options")


def diff(
    a: Trace | StrPath, b: Trace | StrPath, *, rtol: float | None = None, atol: float | None = None
) -> Report:
    """Name the op at which two traces, or two recorded folders, first part ways.

    Without `rtol` or `atol`, any bit counts. With them, a record's error is estimated, to within
    about a factor of three, so leave that much room.
    """
    tolerance = Tolerance(rtol or 0.0, atol or 0.0)
    return Diff(executions.as_trace(a), executions.as_trace(b), tolerance).report()


class Diff:
    def __init__(self, a: Trace, b: Trace, tolerance: Tolerance) -> None:
        self.a, self.b, self.tolerance = a, b, tolerance
        self._sides = executions.executions(a), executions.executions(b)
        self._paired = executions.paired(a, b).pairs
        self._alignments: dict[tuple[SiteTable, SiteTable, bool], Alignment] = {}
        self._tally: Counter[str] = Counter()
        self._doubts: dict[str, None] = {}
        """Why the verdict cannot be "same"."""
        self._unplaced = ""
        """Proof of a difference that no record shows."""
        self._first_bits: Cause | None = None
        self._shown: tuple[Alignment, Part, Part] | None = None

    def report(self) -> Report:
        report, compared = Report("same", "", a=self.a, b=self.b), []
        for ours, theirs in progress.shown(self._paired, "Comparing"):
            compared.append(ours)
            if self._compare(ours, theirs, report):
                break
        tally = self._tally
        unmatched = 1 - 2 * tally["pairs"] / max(tally["a"] + tally["b"], 1)
        report.coverage = Coverage(
            tally["pairs"], unmatched, tally["statistics"], tally["differing"], len(compared)
        )
        report.first_difference = self._first_bits
        report.all_pairs, report.culprit_pairs = self._all_pairs, self._culprit_pairs
        self._conclude(report, compared)
        return report

    def _devices(self, ours: Execution, theirs: Execution) -> list[tuple[Alignment, Part, Part]]:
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
        if pieces and len(both) < max(len(ours), len(theirs)):
            self._doubts["Some devices' logs are in one trace only."] = None
        return [(self._alignments[key], *x) for x in (both if pieces else [(ours[0], theirs[0])])]

    @contextmanager
    def _visiting(self, a: Part, b: Part) -> Iterator[None]:
        with executions.visiting(self.a, a), executions.visiting(self.b, b):
            yield

    def _all_pairs(self) -> Iterator[Pairs]:
        for ours, theirs in self._paired:
            for alignment, a, b in self._devices(ours, theirs):
                with self._visiting(a, b):
                    yield Pairs(alignment, a, b, self.tolerance)

    def _culprit_pairs(self) -> Pairs | None:
        return self._shown and Pairs(*self._shown, self.tolerance)

    def _compare(self, ours: Execution, theirs: Execution, report: Report) -> bool:
        """Whether the execution differs. Only one device's records are held at a time."""
        differing, onsets, pairs = [], [], None
        for alignment, a, b in self._devices(ours, theirs):
            self._shown = self._shown or (alignment, a, b)
            with self._visiting(a, b):
                self._check_losses(alignment, a, b)
                if (equal := alignment.equal_records(a, b)) is not None:
                    self._tally.update(dict.fromkeys(("pairs", "a", "b"), equal))
                    continue
                found = Pairs(alignment, a, b, self.tolerance)
                if (wrong := mispaired(found)).any():
                    alignment.unmatch(wrong)
                    found = Pairs(alignment, a, b, self.tolerance)
                self._count(found)
                if found.differs.any():
                    differing.append((a, b))
                    onsets.append(roots.onset(found, found.differs))
                    pairs = found
        if pairs is None:
            return bool(self._unplaced)
        self._explain(pairs, differing, roots.Roots(pairs, onsets), report)
        return True

    def _check_losses(self, alignment: Alignment, a: Part, b: Part) -> None:
        if not (a.lost or b.lost):
            return
        self._doubts["A log overflowed and lost records: give it a larger capacity."] = None
        comparable = alignment.same_layout and a.table.capacity == b.table.capacity
        comparable &= a.table.measured and not self.tolerance
        if comparable and (a.lost, a.lost_digest) != (b.lost, b.lost_digest):
            self._unplaced = "the records that were kept agree, but those that were lost do not"

    def _count(self, pairs: Pairs) -> None:
        self._tally.update(
            pairs=len(pairs), a=len(pairs.columns_a), b=len(pairs.columns_b),
            statistics=int(np.count_nonzero(pairs.how != BITS)),
            differing=int(np.count_nonzero(pairs.differs)),
        )  # fmt: skip
        whole = not (pairs.part_a.lost or pairs.part_b.lost)
        if whole and pairs.alignment.same_program and pairs.one_sided:
            self._unplaced = "the runs took different branches or trips, for no reason on record"
        elif whole and pairs.one_sided:
            self._doubts["The programs took different branches or trips."] = None
        if self.tolerance and not self._first_bits and pairs.unequal.any():
            blame = Blame(pairs, recompiled=False)
            self._first_bits = blame.at(int(pairs.unequal.argmax()), "op", "Its bits differ.")

    @cached_property
    def _settings(self) -> list[str]:
        """What differs between the two set-ups."""
        ours, theirs = self.a.provenance, self.b.provenance
        changed = [k for k in _SETTINGS if k in ours and k in theirs and ours[k] != theirs[k]]
        return [f"{key} {ours[key] or 'none'} against {theirs[key] or 'none'}" for key in changed]

    def _explain(
        self, pairs: Pairs, differing: list[tuple[Part, Part]], found: roots.Roots, report: Report
    ) -> None:
        alignment = pairs.alignment
        strict = {Options.from_json(table.options).strict for table in (alignment.a, alignment.b)}
        recompiled = bool(self._settings) or len(strict) > 1 or not alignment.same_program
        ranked, total = [], 0
        for device, (a, b) in enumerate(differing):
            if not len(indices := found.on(device)):
                continue
            with self._visiting(a, b):
                own = pairs if a is pairs.part_a else Pairs(alignment, a, b, self.tolerance)
                sites = own.columns_a.site[indices]
                # Between compilations, some differences come to nothing. The others go first.
                idle = ~found.reach_results[sites] if recompiled else np.zeros(len(sites), bool)
                blame = Blame(own, recompiled=recompiled)
                order = np.argsort(idle, kind="stable")[:CAUSES]
                ranked += [((idle[i], indices[i]), blame.explain(indices[i]), a, b) for i in order]
                total += len(indices) - len(order)
        ranked.sort(key=lambda each: each[0])
        distinct: dict[Record, Cause] = {}  # every device logs the whole arrays
        for _, cause, _, _ in ranked:
            distinct.setdefault(cause.record, cause)
        causes = list(distinct.values())
        report.causes = [
            c if c.record.device is None else replace(c, devices=(c.record.device,))
            for c in causes[:CAUSES]
        ]
        report.more_causes = total + len(causes[CAUSES:])
        report.following = max(0, self._tally["differing"] - len(ranked) - total)
        a, b = ranked[0][2:] if ranked else differing[0]
        self._shown = alignment, a, b
        with self._visiting(a, b):
            own = pairs if a is pairs.part_a else Pairs(alignment, a, b, self.tolerance)
            report.jump = Blame(own, recompiled=recompiled).jump()
            results = np.isin(own.a.site, alignment.a.results)
            complete = len(differing) == 1 and not self._results_doubt(alignment)
            if complete and results.any() and not own.differs[results].any():
                report.notes.append(CLOSE_RESULTS if self.tolerance else EQUAL_RESULTS)

    def _results_doubt(self, alignment: Alignment) -> str:
        a, b = alignment.a, alignment.b
        if len(a.results) != len(b.results):
            return f"One program has {count(len(a.results), 'result')}, the other {len(b.results)}."
        for i, j in zip(a.results, b.results, strict=True):
            if NONE in (i, j) or not (a.sites[i].dtype and b.sites[j].dtype):
                continue
            if alignment.sites[i] != j or FILTERED in (a.sites[i].skip, b.sites[j].skip):
                return "Some results were not compared."
            if alignment.how[i] == RANGES or (alignment.how[i] != BITS and not self.tolerance):
                return "Some results have other shapes or dtypes, and were not compared by bits."
        return ""

    def _conclude(self, report: Report, compared: list[Execution]) -> None:
        tally, doubts, notes = self._tally, self._doubts, report.notes
        if not (self.a.finished and self.b.finished):
            doubts["A recording was cut off, or is still running."] = None
        for alignment in self._alignments.values():
            doubt = self._results_doubt(alignment)
            if doubt and alignment.same_program and not tally["statistics"]:
                notes.append(f"{doubt} Filters left them out.")
            elif doubt:
                doubts[doubt] = None
        alike = all(each.same_program for each in self._alignments.values())
        if tally["pairs"] < _ENOUGH * (min if alike else max)(tally["a"], tally["b"]):
            doubts["Too few records could be matched."] = None
        if not tally["pairs"] or not any(map(_computes, self._alignments.values())):
            doubts["The traces have no computed value in common."] = None
        within = " within the tolerance" if self.tolerance else ""
        agree = f"{count(tally['pairs'], 'record')} compared, and all agree{within}"
        if report.first:
            report.verdict = "different"
            beyond = "beyond the tolerance " if self.tolerance else ""
            report.summary = f"the runs part ways {beyond}at {wording.moment(report.first)}"
            report.summary += f", in {executions.described(compared[-1:])}" * self._several
        elif self._unplaced or tally["differing"]:
            report.verdict = "different"
            report.summary = self._unplaced or "records differ, and none can be named as the cause"
            report.summary += f", in {executions.described(compared[-1:])}" * self._several
        else:
            report.verdict = "inconclusive" if doubts else "same"
            report.summary = f"{agree}, but that is not enough" if doubts else agree
        report.notes = list(dict.fromkeys([*doubts, *notes, *self._scope(report, compared)]))

    @property
    def _several(self) -> bool:
        return max(map(len, self._sides)) > 1

    def _scope(self, report: Report, compared: list[Execution]) -> Iterator[str]:
        """What was compared, and what was not."""
        tally, cause = self._tally, report.causes[0] if report.causes else None
        if cause and cause.kind == "argument" and (self._several or cause.record.step):
            yield "It came in as an argument: the cause is on the host, or in an unrecorded step."
        if cause and not report.jump and cause.error is not None and not self.tolerance:
            yield "No error jumps far above its inputs': this looks like rounding."
        if self._several and compared:
            yield f"Compared {executions.described(compared)}."
        for k, side in enumerate(self._sides):
            both = {id(pair[k]) for pair in self._paired}
            if alone := [each for each in side if id(each) not in both]:
                yield f"Only {'ab'[k]} has {executions.described(alone)}."
        if report.coverage and report.coverage.unmatched > 0 and tally["a"] + tally["b"]:
            yield (
                f"Matched {tally['pairs']:,} of a's {count(tally['a'], 'record')} and b's "
                f"{tally['b']:,}: {report.coverage.unmatched:.1%} are unmatched."
            )
        if tally["statistics"]:
            yield (
                f"{count(tally['statistics'], 'record')} could be compared by statistics only: "
                "by estimated distance across dtypes, and by range across shapes."
            )
        for each in self._alignments.values():
            filters = [_filters(table) for table in (each.a, each.b)]
            if any(filters):
                ours, theirs = (text or "no filter" for text in filters)
                yield f"Only sites that both traces keep were compared: a has {ours}; b, {theirs}."
            for name, table in zip("ab", (each.a, each.b), strict=True):
                if fault := Options.from_json(table.options).fault:
                    inert = table.level == "kernel" or Options.from_json(table.options).strict
                    caveat = "" if inert else ", which can also change how its neighbours round"
                    yield f"Trace {name} has a fault planted at site {fault.site}{caveat}."
            if each.a.level != each.b.level:
                yield f"Trace a is at {each.a.level} level, and b at {each.b.level} level."
            elif each.a.schedule != each.b.schedule:
                yield "The two runs were compiled to different kernels."
        if self._settings:
            yield f"The set-ups differ: {'; '.join(self._settings)}."


def _computes(alignment: Alignment) -> bool:
    """Whether more than the arguments was compared, or there is no more."""
    sites = alignment.a.sites
    compared = (sites[i] for i in np.flatnonzero(alignment.observed != NONE).tolist())
    return not all(map(ops.is_argument, compared)) or all(map(ops.is_argument, sites))


def _filters(table: SiteTable) -> str:
    options = Options.from_json(table.options)
    given = {"include": options.include, "exclude": options.exclude}
    words = [f"{name} {' or '.join(patterns)}" for name, patterns in given.items() if patterns]
    return " and ".join(words + ([f"sites {options.sites}"] if options.sites else []))
