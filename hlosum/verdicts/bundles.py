"""Capturing a run as a bundle, and replaying a bundle or a reproducer. See docs/formats.md."""

from __future__ import annotations

import json
import math
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hlosum.analysis import arrays
from hlosum.analysis.diff.estimate import Tolerance
from hlosum.analysis.diff.results import arrays_of, observed
from hlosum.analysis.diff.traces import Diff
from hlosum.analysis.notes import Gap, Note, Remark
from hlosum.analysis.report import Report
from hlosum.dialects import compat
from hlosum.dialects.loading import checks
from hlosum.dialects.loading.read import read
from hlosum.dialects.loading.write import serialise
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import InputError, LimitError, later_version, one_line
from hlosum.formats import array_files, dtypes, limits
from hlosum.formats.files import StrPath, atomic_write
from hlosum.formats.options import Options, Patterns
from hlosum.running.plain import with_plain
from hlosum.running.subjects import Arrays, Call, Subject
from hlosum.traces.trace import Trace, load
from hlosum.verdicts import driver, reproducers
from hlosum.verdicts.audit import Audit
from hlosum.verdicts.comparison import Apart
from hlosum.verdicts.determinism import Varying
from hlosum.verdicts.nan import NonFinite
from hlosum.verdicts.stored import Stored

FORMAT, VERSION = "hlosum-bundle", 2
_MANIFEST, _MODULE, _TRACE = "manifest.json", "module.vhlo", "expected.hsum"
_MANIFEST_BYTES = 2**20
_OLDEST_STABLEHLO = "1.20.0"  # what the oldest supported jax reads
_TEXT_OPTIONS = ("xla_disable_hlo_passes", "xla_enable_hlo_passes_only", "xla_cpu_max_isa")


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
    checks.runnable(module)
    try:
        artifact = compat.serialize_artifact(mlir.clone(module), _OLDEST_STABLEHLO)
    except (jax.errors.JaxRuntimeError, ValueError):  # it has an op that came later
        artifact = serialise(module, "vhlo")
    options = _harmless(subject.compiler_options)
    # The trace is of the module as it will be read back, so that its sites are the same.
    stored = _subject(read(artifact), inputs, options, subject.platform)
    results = stored.plain() or []
    trace = with_plain(stored.observed(observing)()[1], results)
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "inputs": len(inputs),
        "results": len(results),
    }
    with tempfile.TemporaryDirectory() as scratch, atomic_write(to) as file:
        trace.save(Path(scratch, _TRACE))
        with zipfile.ZipFile(file, "w") as bundle:
            bundle.writestr(_MANIFEST, json.dumps(manifest | {"compiler_options": options}))
            bundle.writestr(_MODULE, artifact)
            bundle.write(Path(scratch, _TRACE), _TRACE)
            for folder, members in (("inputs", inputs), ("results", results)):
                for i, array in enumerate(members):
                    array_files.write_member(bundle, f"{folder}/{i}.npy", array)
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
    with _explained(bundle, "bundle"), zipfile.ZipFile(bundle) as archive:
        members = _Members(archive, os.path.getsize(bundle))
        manifest = _manifest(members.read(_MANIFEST, _MANIFEST_BYTES), VERSION)
        if manifest["format"] != FORMAT:
            raise ValueError("its manifest is another program's")
        options = _harmless(manifest["compiler_options"]) | (compiler_options or {})
        artifact = members.read(_MODULE, limits.FILE_BYTES)
        inputs = members.arrays("inputs", manifest["inputs"])
        results = (
            members.arrays("results", manifest["results"]) if manifest["version"] > 1 else None
        )
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, _TRACE).write_bytes(members.read(_TRACE))
            expected = load(Path(scratch, _TRACE))
            for part in expected.parts:  # a recording is read lazily, and the file is about to go
                part.source = partial(np.asarray, part.words)
    subject = _subject(read(artifact), inputs, options, platform)
    if results is None:
        report = _replay_version_1(subject, expected, tolerance)
    else:
        with _explained(bundle, "bundle"):
            results = _typed(results, expected)
        stored = Stored(subject, expected, tolerance, results)
        report = driver.ask(stored, stored.options)
    return report.remarking([Remark.BUNDLE_SIDES()])


def _typed(results: Arrays, trace: Trace) -> Arrays:
    """An .npy file does not name NumPy's foreign dtypes."""
    sites = (trace.tables[0].sites[i] for i in arrays_of(trace.tables[0]))
    return [
        array_files.named(x, dtypes.BY_NAME[site.dtype])
        for x, site in zip(results, sites, strict=True)
    ]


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


def _harmless(options: dict[str, Any]) -> dict[str, Any]:
    """An option whose value is text can name a file for XLA to write, so few of those travel."""
    for name, value in options.items():
        if "dump" in name or not (isinstance(value, bool | int | float) or name in _TEXT_OPTIONS):
            raise InputError(f"a bundle cannot hold the option {name!r}: give it to replay instead")
    return dict(options)


def _manifest(data: bytes, version: int) -> dict[str, Any]:
    manifest = json.loads(data)
    if manifest["version"] > version:
        raise later_version("it", manifest["version"], version)
    return dict(manifest)


@contextmanager
def _explained(path: StrPath, what: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"{os.fspath(path)}: {error}") from None
    except (FileNotFoundError, PermissionError):
        raise
    except (
        zipfile.BadZipFile, zlib.error, EOFError, OSError, KeyError, TypeError, ValueError,
        AttributeError, RuntimeError,
    ) as error:  # fmt: skip
        raise InputError(
            f"{os.fspath(path)} is not an hlosum {what}, or is damaged ({one_line(error, 120)}): "
            "copy or make it again"
        ) from None


class _Members:
    """Members are read by name into memory. No name in the archive ever becomes a path."""

    def __init__(self, archive: zipfile.ZipFile, size: int) -> None:
        self._archive = archive
        if sum(each.file_size for each in archive.infolist()) > size + limits.FILE_BYTES:
            raise LimitError(f"it grows by over {limits.FILE_BYTES} bytes when decompressed")

    def arrays(self, folder: str, count: int) -> Arrays:
        listed = [self._archive.getinfo(f"{folder}/{i}.npy") for i in range(count)]
        return array_files.read_members(self._archive, listed)

    def read(self, name: str, limit: float = math.inf) -> bytes:
        if self._archive.getinfo(name).file_size > limit:
            raise LimitError(f"its {name} is over the limit of {limit} bytes")
        with self._archive.open(name) as member:
            return member.read(self._archive.getinfo(name).file_size + 1)


def _reproduce(
    folder: Path, platform: str | None, extra: dict[str, Any], tolerance: Tolerance
) -> Report:
    if not (folder / reproducers.MANIFEST).is_file():
        raise InputError(f"{folder} has no {reproducers.MANIFEST}: name a bundle or a reproducer")
    with _explained(folder, "reproducer"):
        manifest = _manifest((folder / reproducers.MANIFEST).read_bytes(), reproducers.VERSION)
        symptom = manifest["symptom"]
        count = {"difference": 2, "non-finite": 1, "varies": 1, "inaccurate": 1}[symptom]
        rtol = float(manifest.get("rtol") or 0)
        sides = [
            (_harmless(side["compiler_options"]) | extra, platform or str(side["platform"]))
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
