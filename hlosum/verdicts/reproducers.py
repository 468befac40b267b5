"""A culprit as a folder for a bug report: a minimal module, its real inputs, and what differs."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from jax.extend.mlir import ir

from hlosum.analysis import arrays
from hlosum.analysis.diff.align import align
from hlosum.analysis.diff.estimate import Mask
from hlosum.analysis.report import Report
from hlosum.dialects.loading import checks
from hlosum.dialects.loading.write import serialise
from hlosum.errors import InputError
from hlosum.formats import array_files
from hlosum.formats.files import atomic_write
from hlosum.formats.options import Options, Point
from hlosum.formats.sites import NONE, Kind
from hlosum.rewrite.op import excerpt
from hlosum.running import xla_options
from hlosum.running.subjects import Arrays, Call, Subject
from hlosum.traces.flow import Flow
from hlosum.traces.record import Record
from hlosum.traces.trace import Trace

MANIFEST, VERSION = "reproducer.json", 2
RUNS = 20
"""How often a module that is said to vary is run."""
ELEMENTS = 10_000
"""Differing elements that are listed. The results' files have them all."""

Shows = Callable[[Sequence[Subject]], tuple[Arrays, Mask] | None]

_SCRIPT = '''"""Runs the modules beside this file again, and exits with 1 if the symptom shows."""

import pathlib
import sys

import hlosum

report = hlosum.replay(pathlib.Path(__file__).parent)
print(report)
sys.exit(report.status)
'''


class _Case(NamedTuple):
    """One side of a reproducer."""

    module: ir.Module
    inputs: Arrays
    compiler_options: dict[str, Any]
    platform: str

    def subject(self) -> Subject:
        keywords = {"compiler_options": self.compiler_options, "platform": self.platform}
        return Call(self.module, (), {"inputs": self.inputs, **keywords}).subject()


class _Culprit:
    """One side's culprit, at op level, where the module can be cut."""

    def __init__(self, subject: Subject, trace: Trace, record: Record) -> None:
        self._subject, self._device = subject, record.device
        self._module, self._inputs = subject.module()
        table = trace.tables[0]
        self.options = Options(strict=Options.from_json(table.options).strict)
        observed = subject.observed(self.options)()[1]
        self.table, self.site = observed.tables[0], record.site
        if table.level != "op":
            self.site, self._device = int(align(table, self.table)[record.site]), None
        part = next(p for p in observed.parts if self._device in (None, p.device))
        self._flow = Flow(part.columns)
        self._node = None if self.site == NONE else self._flow.at(self.site, record.iteration)

    def values(self, sites: Sequence[int]) -> Arrays | None:
        """Those sites' values as the culprit's trip saw them."""
        if self._node is None:
            return None
        nodes = [self._flow.recorded(self._flow.seen_from(i, self._node[1])) for i in sites]
        iteration = self._flow.columns.frames.iteration
        points = [Point(node[0], iteration(node[1]), self._device) for node in nodes if node]
        found = self._subject.values(points, self.table, self.options)
        whole = len(points) == len(nodes) and set(points) <= set(found)
        return [found[point] for point in points] if whole else None

    def cases(self) -> Iterator[_Case]:
        """The smallest first."""
        if self._node is None or self.table.sites[self.site].kind != Kind.VALUE:
            return
        excerpts = excerpt.Excerpts(self._module)
        for chosen in excerpts.growing(self.site):
            if (inputs := self.values(excerpts.inputs(chosen, self.site))) is not None:
                yield self._case(excerpts.module(chosen, self.site), inputs)

    def whole(self) -> _Case:
        return self._case(self._module, self._inputs)

    def _case(self, module: ir.Module, inputs: Arrays) -> _Case:
        options, strict = self._subject.compiler_options, self.options.strict
        if strict:
            module, options = excerpt.with_barriers(module), xla_options.strict(options)
        return _Case(module, inputs, options, self._subject.platform)


def shown(symptom: str, subjects: Sequence[Subject]) -> tuple[Arrays, Mask] | None:
    """The result that shows the symptom, from each side or run, and the elements that do."""
    first = subjects[0].plain() or []
    if symptom == "non-finite":
        masks = ((result, arrays.non_finite(result)) for result in first)
        return next((([result], mask) for result, mask in masks if mask.any()), None)
    for _ in range(RUNS if symptom == "varies" else 1):
        for pair in zip(first, subjects[-1].plain() or [], strict=False):
            if (common := arrays.corners(*pair)) and (mask := arrays.unequal(*common)).any():
                return list(common), mask
    return None


def write(
    symptom: str,
    subjects: Sequence[Subject],
    report: Report,
    directory: Path,
    *,
    shows: Shows | None = None,
    stated: Mapping[str, Any] | None = None,
) -> None:
    """`shows` tests for a symptom that `shown` does not know, and `stated` joins the manifest."""
    cause = report.causes[0]
    records = cause.shows_at or (cause.record, cause.other or cause.record)
    traces = [trace for trace in (report.a, report.b) if trace]
    culprits = [_Culprit(*each) for each in zip(subjects, traces, records, strict=False)]
    files: dict[str, bytes | Arrays] = {"report.txt": f"{report}\n".encode()}
    for name, culprit in zip("ab", culprits, strict=False):
        operands = () if culprit.site == NONE else culprit.table.sites[culprit.site].operands
        wanted = [i for i in operands if culprit.table.sites[i].dtype]
        if culprit.site != NONE and (values := culprit.values([*wanted, culprit.site])):
            files |= {f"{name}.operands.npz": values[:-1], f"{name}.culprit.npz": values[-1:]}
    # A kernel is cut from its last op backwards, and the NaN may be made further up.
    made_inside = symptom == "non-finite" and len(cause.record.fused) > 1
    for cases in _attempts(culprits, finite_inputs=made_inside):
        if found := (shows or partial(shown, symptom))([case.subject() for case in cases]):
            _save(directory, files | _files({"symptom": symptom, **(stated or {})}, cases, *found))
            return
    _save(directory, files)
    raise InputError(
        f"no module shows this on its own, so {directory} has only the report and the culprit's "
        "values: the cause needs this process, as a Python callback does, or shows only rarely"
    )


def _attempts(culprits: Sequence[_Culprit], *, finite_inputs: bool) -> Iterator[list[_Case]]:
    latest: list[Any] = [None] * len(culprits)
    for cases in zip_longest(*(culprit.cases() for culprit in culprits)):
        latest = [new or old for new, old in zip(cases, latest, strict=True)]
        if all(latest) and not (
            finite_inputs and any(arrays.non_finite(x).any() for x in latest[0].inputs)
        ):
            yield latest
    whole = [culprit.whole() for culprit in culprits]
    try:
        for case in whole:
            checks.runnable(case.module)
    except InputError:
        return
    yield whole


def _files(
    stated: dict[str, Any], cases: Sequence[_Case], results: Arrays, mask: Mask
) -> dict[str, bytes | Arrays]:
    sides = [{"compiler_options": c.compiler_options, "platform": c.platform} for c in cases]
    manifest = {"version": VERSION, **stated, "sides": sides}
    table = io.StringIO()
    rows = islice(arrays.differences(results[0], results[-1], mask), ELEMENTS)
    writer, width = csv.writer(table), 4 if len(results) > 1 else 2
    writer.writerow(("index", "a", "b", "ulps")[:width])
    writer.writerows((list(row.at), *row[1:width]) for row in rows)
    files: dict[str, bytes | Arrays] = {
        f"{name}.result.npz": [result] for name, result in zip("ab", results, strict=False)
    }
    for name, case in zip("ab", cases, strict=False):
        files |= {f"{name}.mlir": serialise(case.module, "text"), f"{name}.inputs.npz": case.inputs}
    return files | {
        "differences.csv": table.getvalue().encode(),
        "run.py": _SCRIPT.encode(),
        MANIFEST: json.dumps(manifest, indent=2, default=str).encode(),
    }


def _save(directory: Path, files: dict[str, bytes | Arrays]) -> None:
    if taken := [name for name in files if (directory / name).exists()]:
        raise InputError(f"{directory / taken[0]} exists already: choose a new folder")
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if isinstance(content, bytes):
            with atomic_write(directory / name) as file:
                file.write(content)
        else:
            array_files.save(directory / name, content)
