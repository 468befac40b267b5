"""Verdicts on what a job left: a recording, or a folder that `watch` wrote, with its incidents."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hlosum.analysis import determinism, replicas
from hlosum.analysis.executions import as_trace
from hlosum.analysis.nan.search import nan_origin
from hlosum.analysis.notes import Checked, Remark
from hlosum.analysis.report import Report
from hlosum.analysis.training import incidents
from hlosum.analysis.training.incidents import Trouble
from hlosum.analysis.training.replays import Replayed
from hlosum.analysis.training.spike import spike_origin
from hlosum.formats.files import StrPath, atomic_write
from hlosum.traces.trace import Trace


def find_spike(recording: Trace | StrPath) -> Report:
    """Name the value that left its usual range first, in a run that went wrong with no NaN.

    It takes a recording, or a folder that `record` or `watch` wrote. `report.first.step` is the
    step in which the departure began. Warm-up, schedules and noisy batches raise no alarm.

    >>> import tempfile, jax, numpy as np, hlosum
    >>> step, rng = jax.jit(lambda w, x: ((x @ w) ** 2).mean()), np.random.default_rng(0)
    >>> with hlosum.record(folder := tempfile.mkdtemp()):
    ...     for i in range(40):
    ...         _ = step(np.ones(8), rng.normal(size=(64, 8)) * (100 if i == 30 else 1))
    >>> first = find_spike(folder).first
    >>> first.name, first.step
    ('x', 30)
    """
    return _verdict(recording, (Trouble.SPIKE,), spike_origin)


def find_saved_nan(recording: Trace | StrPath) -> Report:
    return _verdict(recording, (Trouble.NAN, Trouble.INF), nan_origin)


def check_replicas(given: Trace | StrPath) -> Report:
    """Name the device that disagrees with its replicas, in a trace or a recorded folder."""
    return _verdict(given, (Trouble.REPLICAS,), replicas.odd_replica)


def check_saved(given: Trace | StrPath) -> Report:
    """Replicas that disagree, and steps that had the same inputs and do."""
    return _verdict(given, (Trouble.REPLICAS,), determinism.of_saved)


def _verdict(
    given: Trace | StrPath, troubles: tuple[Trouble, ...], of_trace: Callable[[Trace], Report]
) -> Report:
    run = Path(given) if isinstance(given, str | os.PathLike) and os.path.isdir(given) else None
    if run and (own := incidents.read(run)):
        return Replayed(run, own).report()
    found = incidents.of_run(run) if run else []
    reports = {
        folder: (incident, report)
        for folder, incident in found
        if incident.trouble in troubles and (report := Replayed(folder, incident).report()).symptom
    }
    chosen = _most_telling(reports)
    if chosen:
        report = reports[chosen][1]
    else:
        report = of_trace(trace := as_trace(given))
        report = _of_a_watched_run(report) if trace.watched else report
    others = [folder for folder, _ in found if folder != chosen]
    return report.remarking(Remark.INCIDENT(path=folder) for folder in others)


def _of_a_watched_run(report: Report) -> Report:
    if report.evidence and report.evidence.checked.kind is Checked.FINITE:
        report = replace(
            report, evidence=report.evidence._replace(checked=Checked.MEASURED_FINITE())
        )
    return report.remarking([Remark.WATCHED()])


def _most_telling(reports: dict[Path, tuple[incidents.Incident, Report]]) -> Path | None:
    """An inf may be meant, as under a loss scale. It counts first only if a NaN came in by it."""
    earlier = None
    for folder, (incident, report) in reports.items():
        if incident.trouble is not Trouble.INF:
            cause = report.causes[0] if report.causes else None
            came_in = cause and cause.kind == "argument" and not cause.record.nan_count
            return earlier if earlier and came_in else folder
        earlier = folder
    return next(iter(reports), None)


def conclude(folder: Path) -> str:
    """Write an incident's verdict into its folder, and make all private. Returns its headline."""
    report = _verdict(folder, (), nan_origin)
    for suffix, text in (".txt", str(report)), (".json", report.to_json()):
        with atomic_write(folder / (incidents.REPORT + suffix)) as file:
            file.write(f"{text}\n".encode(errors="replace"))
    for path in folder.rglob("*"):
        path.chmod(path.stat().st_mode & 0o700)
    return str(report).partition("\n")[0]
