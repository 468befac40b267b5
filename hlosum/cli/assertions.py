"""What the `hlosum_assert` fixture gives a test. See docs/testing.md."""

from __future__ import annotations

__lazy_modules__ = [
    "hlosum.analysis",
    "hlosum.analysis.diff.estimate",
    "hlosum.analysis.diff.traces",
    "hlosum.analysis.report",
    "hlosum.formats.options",
    "hlosum.formats.sites",
    "hlosum.running.plain",
    "hlosum.running.subjects",
    "hlosum.traces.trace",
    "hlosum.verdicts",
    "hlosum.verdicts.stored",
]

import hashlib
import re
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import pytest

import hlosum
from hlosum.analysis import executions
from hlosum.analysis.diff.estimate import Tolerance
from hlosum.analysis.diff.traces import Diff
from hlosum.analysis.report import Report
from hlosum.errors import InputError
from hlosum.formats.options import Options
from hlosum.formats.sites import Origin, SiteTable
from hlosum.running.plain import with_plain
from hlosum.running.subjects import Call, Subject
from hlosum.traces.trace import Trace
from hlosum.verdicts import driver
from hlosum.verdicts.stored import Stored

_NAME_LENGTH = 80


class Assertions:
    """Each takes a function and its arguments, a module and its inputs, or a trace.

    It returns the report, or raises `AssertionError` with it. Inconclusive is not a pass.
    """

    def __init__(self, test: pytest.Item, option: str, property: str) -> None:
        """`option` asks for golden traces to be written, and `property` reports each one."""
        self._test, self._option, self._property = test, option, property
        self._unnamed = 0
        self._updated: set[Path] = set()

    def deterministic(self, function: Any, /, *args: Any, **keywords: Any) -> Report:
        """Reruns give the same bits. The keywords are those of `hlosum.check_determinism`."""
        __tracebackhide__ = True
        return _passed(hlosum.check_determinism(function, *args, **keywords))

    def finite(self, function: Any, /, *args: Any, **keywords: Any) -> Report:
        """No NaN or inf reaches a result. The keywords are those of `hlosum.find_nan`."""
        __tracebackhide__ = True
        return _passed(hlosum.find_nan(function, *args, **keywords))

    def accurate(self, function: Any, /, *args: Any, **keywords: Any) -> Report:
        """The results are right against float64. The keywords are those of `hlosum.audit`."""
        __tracebackhide__ = True
        return _passed(hlosum.audit(function, *args, **keywords))

    def matches_golden(
        self,
        function: Any,
        /,
        *args: Any,
        golden: str | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        **keywords: Any,
    ) -> Report:
        """The run agrees with this test's stored trace: in each bit, or within a tolerance.

        `golden` names one of several in a test, which are otherwise numbered in order.
        """
        __tracebackhide__ = True
        path = self._path(golden)
        shown = _relative(path, self._test.config.rootpath)
        tolerance, run = Tolerance(rtol or 0.0, atol or 0.0), _Run(function, args, keywords)
        if self._test.config.getoption(self._option) and path not in self._updated:
            self._updated.add(path)
            trace = run.trace()
            advice = f"{shown} was not written: two runs must agree to make a golden trace."
            report = _passed(run.against(trace, tolerance), advice)
            if not _holds(path, trace):
                path.parent.mkdir(parents=True, exist_ok=True)
                _portable(trace, self._test.config.rootpath).save(path)
                self._test.user_properties.append((self._property, shown))
            return report
        command = f"pytest {self._option}"
        if not path.exists():
            raise AssertionError(f"there is no golden trace {shown}: make it with {command}")
        report = run.against(hlosum.load(path), tolerance)
        why = "If that is intended, replace it" if report.symptom else "Make it again"
        return _passed(report, f"Trace a is this run, and b is {shown}. {why} with {command}")

    def _path(self, golden: str | None) -> Path:
        # A node id would change with pytest's root folder, and with xdist's groups.
        classes = [node.name for node in self._test.listchain() if isinstance(node, pytest.Class)]
        words = [*classes, self._test.name]
        if golden is None:
            self._unnamed += 1
        suffix = f"+{_file_name(golden)}" if golden is not None else f"@{self._unnamed}"
        name = _file_name(".".join(words)) + ("" if suffix == "@1" else suffix)
        return self._test.path.parent / "goldens" / self._test.path.stem / f"{name}.hsum"


def _passed(report: Report, advice: str = "") -> Report:
    __tracebackhide__ = True
    if report.status:
        raise AssertionError(f"{report}\n\n{advice}".rstrip())
    return report


def _file_name(text: str) -> str:
    """Safe on any file system, and distinct even on one that ignores case."""
    safe = re.sub(r"[^a-z0-9_]+", "-", text.lower())[:_NAME_LENGTH].strip("-")
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:10]
    return text if safe == text else f"{safe}.{digest}"


class _Run:
    """What is held against a golden trace: a live program, or a trace of one."""

    def __init__(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._function, self._call = function, Call(function, args, dict(keywords))
        if executions.is_trace(function) and (args or keywords):
            raise InputError("a trace has run already: give its arguments and options to that run")

    @cached_property
    def _subject(self) -> Subject:
        return self._call.subject()

    def trace(self) -> Trace:
        if executions.is_trace(self._function):
            return executions.as_trace(self._function)
        trace = self._subject.observed(Options(**self._call.options))()[1]
        return with_plain(trace, self._subject.plain() or [])

    def against(self, golden: Trace, tolerance: Tolerance) -> Report:
        if executions.is_trace(self._function):
            return Diff(self.trace(), golden, tolerance).report()
        stored = Stored(self._subject, golden, tolerance)
        return driver.ask(stored, Options(**self._call.options, version=stored.options.version))


def _holds(path: Path, trace: Trace) -> bool:
    """Whether the file has just these records. Its timings would change each time it is written."""
    try:
        stored = hlosum.load(path)
        report = hlosum.diff(trace, stored)
    except (FileNotFoundError, InputError):
        return False
    ours, theirs = (
        [(part.table.fingerprint, part.table.options, part.plain is None) for part in each.parts]
        for each in (trace, stored)
    )
    return report.verdict == "same" and ours == theirs


def _portable(trace: Trace, root: Path) -> Trace:
    """Without the folders of this machine, since it goes into version control."""

    @cache
    def origin(old: Origin) -> Origin:
        return old._replace(file=_relative(Path(old.file), root)) if old.file else old

    @cache
    def table(old: SiteTable) -> SiteTable:
        sites = (
            site._replace(origin=origin(site.origin), fused=tuple(map(origin, site.fused)))
            for site in old.sites
        )
        return replace(old, sites=tuple(sites))

    parts = [replace(part, table=table(part.table), spans=[]) for part in trace.parts]
    return hlosum.Trace(parts, trace.provenance, finished=trace.finished)


def _relative(path: Path, root: Path) -> str:
    """From the project's root; of a file outside it, the last folder and the name."""
    if path.is_relative_to(root):
        return path.relative_to(root).as_posix()
    return Path(path.parent.name, path.name).as_posix() if path.is_absolute() else path.as_posix()
