"""Capturing a run as a bundle, and replaying a bundle or a reproducer."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from hlosum.analysis import arrays
from hlosum.analysis.diff.estimate import Tolerance
from hlosum.analysis.diff.results import arrays_of, observed
from hlosum.analysis.diff.traces import Diff
from hlosum.analysis.notes import Gap, Note, Remark
from hlosum.analysis.report import Report
from hlosum.dialects import compat
from hlosum.dialects.loading.read import read
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import InputError
from hlosum.formats.files import StrPath
from hlosum.formats.options import Options, Patterns
from hlosum.running import bundle_files
from hlosum.running.plain import with_plain
from hlosum.running.subjects import Call, Subject
from hlosum.traces.trace import Trace
from hlosum.verdicts import driver, reproducers
from hlosum.verdicts.audit import Audit
from hlosum.verdicts.comparison import Apart
from hlosum.verdicts.determinism import Varying
from hlosum.verdicts.nan import NonFinite
from hlosum.verdicts.stored import Stored


def capture(
    function: Any,
    /,
    *args: Any,
    to: StrPath,
    level: str = "op",
    strict: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    sites: str | None = None,
    capacity: int | None = None,
    reread: bool = False,
    **keywords: Any,
) -> Trace:
    """Write a bundle: the module, its inputs, the options, and what they give here.

    It takes a JAX function and its arguments, or a module and its inputs. Returns the trace.
    The bundle holds your weights and data.
    """
    observing = Options(level, strict, include, exclude, sites, capacity, reread)
    subject = Call(function, args, keywords).subject()
    module, inputs = subject.module()
    options = subject.compiler_options
    # The trace is of the module as it will be read back, so that its sites are the same.
    stored = _subject(
        read(bundle_files.serialised(module)),
        inputs,
        bundle_files.harmless(options),
        subject.platform,
    )
    results = stored.plain() or []
    trace = with_plain(stored.observed(observing)()[1], results)
    bundle_files.write(to, module, inputs, results, trace, options)
    return trace


def replay(
    bundle: StrPath,
    *,
    platform: str | None = None,
    compiler_options: dict[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Run a bundle here, and compare with its trace; or run the folder of a reproducer."""
    tolerance = Tolerance(rtol or 0.0, atol or 0.0)
    if os.path.isdir(bundle):
        return _reproduce(Path(bundle), platform, compiler_options or {}, tolerance)
    module, inputs, options, expected, results = bundle_files.opened(bundle)
    subject = _subject(module, inputs, options | (compiler_options or {}), platform)
    if results is None:
        report = _replay_version_1(subject, expected, tolerance)
    else:
        stored = Stored(subject, expected, tolerance, results)
        report = driver.ask(stored, stored.options)
    return report.remarking([Remark.BUNDLE_SIDES()])


def _replay_version_1(subject: Subject, expected: Trace, tolerance: Tolerance) -> Report:
    """It has no plain results, so where they are needed its recorded ones stand in."""
    stored = Stored(subject, expected, tolerance)
    report = driver.ask(stored, stored.options).remarking([Remark.STAND_IN()])
    if (
        not (report.a and report.evidence and Gap.NO_PLAIN() in report.evidence.gaps)
        or report.symptom
    ):
        return report
    part = expected.parts[0]
    recorded = observed(part)
    part.plain = np.zeros((len(part.table.results), part.table.rows.words), np.uint32)
    places = np.flatnonzero(np.isin(part.table.results, arrays_of(part.table)))
    if None in recorded.at:
        return report
    part.plain[places] = recorded.records.take(list(recorded.at)).rows
    judged = Diff(report.a, expected, tolerance).report()
    if judged.symptom or not judged.evidence:
        return replace(report, evidence=report.evidence._replace(gaps=(Gap.STAND_IN_DIFFERS(),)))
    return replace(report, evidence=judged.evidence)


def _subject(module: Any, inputs: Any, options: dict[str, Any], platform: str | None) -> Subject:
    compat.request_cpu_devices(mlir.partitions(module))
    keywords = {"inputs": inputs, "compiler_options": options, "platform": platform}
    return Call(module, (), keywords).subject()


def _reproduce(
    folder: Path, platform: str | None, extra: dict[str, Any], tolerance: Tolerance
) -> Report:
    if not (folder / reproducers.MANIFEST).is_file():
        raise InputError(f"{folder} has no {reproducers.MANIFEST}: name a bundle or a reproducer")
    with bundle_files.explained(folder, "reproducer"):
        manifest = bundle_files.manifest_in(
            (folder / reproducers.MANIFEST).read_bytes(), reproducers.VERSION
        )
        symptom = manifest["symptom"]
        count = {"difference": 2, "non-finite": 1, "varies": 1, "inaccurate": 1}[symptom]
        rtol = float(manifest.get("rtol") or 0)
        sides = [
            (
                bundle_files.harmless(side["compiler_options"]) | extra,
                platform or str(side["platform"]),
            )
            for side in (manifest["sides"][i] for i in range(count))
        ]
    modules = [read(folder / f"{name}.mlir") for name in "ab"[:count]]
    compat.request_cpu_devices(max(map(mlir.partitions, modules)))
    subjects = [
        _subject(module, folder / f"{name}.inputs.npz", *side)
        for name, module, side in zip("ab", modules, sides, strict=False)
    ]
    if symptom == "inaccurate":
        return driver.ask(
            Audit(subjects[0], tolerance.rtol or rtol or None, lambda _: None), Options()
        )
    if symptom == "difference":
        report = driver.ask(Apart(*subjects, tolerance=tolerance), Options())
    elif symptom == "varies":
        varying = Varying(subjects[0], reproducers.RUNS)
        report = driver.ask(varying, Options(varying.level))
    else:
        report = driver.ask(NonFinite(subjects[0]), Options())
    return report.remarking(_elements(symptom, subjects))


def _elements(symptom: str, subjects: list[Subject]) -> Iterator[Note]:
    if found := reproducers.shown(symptom, subjects):
        results, mask = found
        yield Remark.SHOWS_IN(count=int(mask.sum()), size=mask.size)
        for at, a, b, ulps in islice(arrays.differences(results[0], results[-1], mask), 5):
            other = f" against {b!r}" * (len(results) > 1) + (f", {ulps:,} ULPs" if ulps else "")
            yield Remark.ELEMENT(index=str(list(at)), values=f"{a!r}{other}")
