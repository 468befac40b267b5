"""Kernels that give different results for equal inputs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile

from hlosum import progress
from hlosum.analysis import evidence, executions, ops, wording
from hlosum.analysis.diff.sides import best_line
from hlosum.analysis.diff.traces import diff
from hlosum.analysis.evidence import Evidence
from hlosum.analysis.executions import Execution
from hlosum.analysis.notes import Checked, Gap, Remark, Symptom
from hlosum.analysis.replicas import odd_replica
from hlosum.analysis.report import CAUSES, Asks, Cause, Report
from hlosum.formats.sites import Kind, Site, Skip
from hlosum.traces.part import Part
from hlosum.traces.trace import Trace

_FLAG = "set XLA_FLAGS=--xla_gpu_deterministic_ops=true"
_REMEDIES = {
    "callback": "the Python callback keeps state, or draws random numbers: pass them in instead",
    "rng": "this op has hidden state: use jax.random with an explicit key",
    "scatter": f"colliding updates are added in any order: {_FLAG}, or make the indices unique",
    "select_and_scatter": f"overlapping windows are added in any order: {_FLAG}",
    "all_reduce": "fix the order of the sum, with NCCL_ALGO=Ring and NCCL_PROTO=Simple",
    "convolution": f"cuDNN may have chosen an algorithm that uses atomics: {_FLAG}",
    "custom_call": f"a library or a custom kernel may use atomics or read unset memory: {_FLAG}",
}
_HARDWARE = "nothing in this op is known to vary: suspect the device, or a race in the runtime"
_SUSPECTS = [{op} for op in _REMEDIES]


def remedy(site: Site, platform: str) -> str:
    names = set(ops.inside(site))
    if site.traits.calls_python:
        return _REMEDIES["callback"]
    if not site.dtype:  # XLA's logs have only the kernel's name to go by
        names = {op for op in _REMEDIES if op in site.origin.op.replace("-", "_")} or {
            "custom_call"
        }
    known = _REMEDIES if platform != "cpu" else ["rng"]
    if platform == "cpu" and "custom_call" in names:
        return "this custom call may keep state, race, or read unset memory"
    return next((_REMEDIES[op] for op in known if op in names), _HARDWARE)


def across_reruns(reruns: Iterable[Report]) -> Report:
    """Sum up the diffs between runs of one executable and their reruns."""
    report = Report(Asks.SAMENESS)
    seen: dict[tuple[str, int], list[Cause]] = defaultdict(list)
    total = differing = agreeing = 0
    for total, found in enumerate(reruns, 1):
        differing += found.verdict == "different"
        agreeing += found.verdict == "same"
        if total == 1 or _weight(found) > _weight(report):
            report = found
        for cause in found.causes:
            if cause.kind == "op" and found.a:
                site = found.a.tables[0].sites[cause.record.site]
                advice = remedy(site, found.a.provenance.get("platform", ""))
                cause = replace(cause, record=best_line(cause.record, _SUSPECTS), remedy=advice)
            seen[cause.function, cause.record.site].append(replace(cause, times=total))
    causes = sorted(map(_merged, seen.values()), key=lambda c: (not c.certain, c.record.site))
    reruns_text, symptom = wording.count(total, "rerun"), None
    if causes:
        where = wording.moment(causes[0].record)
        symptom = Symptom.VARIED(where=where, times=causes[0].times, reruns=reruns_text)
    elif differing:
        symptom = Symptom.RERUNS_DIFFER(symptom=report.symptom, times=differing, reruns=reruns_text)
    each = report.evidence or Evidence(Gap.NO_RERUNS(), 0, 0, (Gap.NO_RERUNS(),))
    checked = Checked.RERUNS_AGREE(reruns=reruns_text, checked=each.checked)
    return replace(
        report, symptom=symptom, evidence=Evidence(checked, total, agreeing, each.gaps), jump=None,
        causes=causes[:CAUSES], more_causes=len(causes[CAUSES:]),
    )  # fmt: skip


def _weight(report: Report) -> tuple[bool, bool, bool]:
    return bool(report.causes), report.verdict == "different", report.verdict == "inconclusive"


def _merged(causes: list[Cause]) -> Cause:
    """One site's causes, whose `times` so far number their reruns."""
    earliest = min(causes, key=lambda cause: cause.record.iteration)
    devices = Counter(device for cause in causes for device in cause.devices)
    times = len({cause.times for cause in causes})
    return replace(earliest, times=times, devices=tuple(sorted(devices)))


def of_saved(trace: Trace) -> Report:
    """What one trace can show: replicas that disagree, and reruns that do."""
    reports = [odd_replica(trace)] if len(executions.executions(trace)) < len(trace.parts) else []
    if reports and reports[0].causes:
        return reports[0]
    repeated: set[int] = set()
    reruns = across_reruns(_reruns(trace, repeated))
    if repeated and (once := [x for x in executions.executions(trace) if id(x[0]) not in repeated]):
        reruns = reruns.lacking([Gap.NOT_REPEATED(calls=executions.described(once))])
    reports.append(reruns)
    report = max(reports, key=lambda each: (each.verdict == "different", each.verdict == "same"))
    report = report.remarking(
        Remark.ALSO(note=note)
        for other in reports
        if other is not report
        for note in other.notes[:1]
    )
    return report.lacking(evidence.unrecorded(trace))


def _reruns(trace: Trace, repeated: set[int]) -> Iterator[Report]:
    """Each execution against the first one that had the same inputs. Both join `repeated`."""
    firsts: dict[object, Execution] = {}
    outputs: dict[object, tuple[int, Execution]] = {}
    for execution in progress.shown(executions.executions(trace), "Looking for reruns"):
        with executions.visiting(trace, *execution):
            if execution[0].table.measured:
                key = execution[0].table, *map(_arguments, execution)
                first, conflict = firsts.setdefault(key, execution), True
            else:
                first, conflict = _closest(execution, outputs)
        if first is execution:
            continue
        with executions.visiting(trace, *first, *execution):
            report = diff(Trace(first, trace.provenance), Trace(execution, trace.provenance))
        if report.verdict == "different" and not conflict:
            continue  # the inputs differ, so it is no rerun
        if report.causes and not execution[0].table.measured:
            causes = [c for c in report.causes if c.kind != "argument" and c.certain]
            report = replace(report, causes=causes, following=0)
        repeated |= {id(first[0]), id(execution[0])}
        yield report


def _arguments(part: Part) -> object:
    """Their checksums; or a key of its own, if some were not observed."""
    given = list(takewhile(ops.is_argument, part.table.sites))
    if any(site.skip == Skip.FILTERED for site in given):
        return part
    key = part.columns.checksum[part.columns.site < len(given)].tobytes()
    part.release()
    return key


def _closest(
    execution: Execution, outputs: dict[object, tuple[int, Execution]]
) -> tuple[Execution, bool]:
    """XLA's logs do not say what the arguments are, so the search is kernel by kernel: an earlier
    execution in which one had the same inputs, and whether its result was another."""
    found, conflict = execution, False
    for part in execution:
        table, columns, latest = part.table, part.columns, {}
        rows = (x.tolist() for x in (columns.site, columns.frame, columns.checksum))
        for number, frame, checksum in zip(*rows, strict=True):
            latest[number], site = checksum, table.sites[number]
            inputs = tuple(map(latest.get, site.operands))
            if site.kind == Kind.BEFORE or site.collective:
                continue
            key = table.fingerprint, part.device, number, frame, inputs
            before, other = outputs.setdefault(key, (checksum, execution))
            differs = before != checksum and None not in inputs
            if not conflict and (differs or found is execution):
                found, conflict = other, differs
    return found, conflict
