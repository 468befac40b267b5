"""The one way in to every export."""

from __future__ import annotations

__lazy_modules__ = ["hlosum.exports", "hlosum.exports.page"]

import os
from collections.abc import Callable
from pathlib import Path

from hlosum.analysis.report import Report
from hlosum.errors import InputError
from hlosum.exports import model_explorer, perfetto, spreadsheet, xla_dump
from hlosum.exports.page import document
from hlosum.exports.view import View
from hlosum.formats.files import StrPath
from hlosum.traces.trace import Trace

# Each writer is named inside a lambda, so that only the one in use is imported.
_WRITERS: dict[str, Callable[[], Callable[[View, StrPath], None]]] = {
    "html": lambda: document.write,
    "perfetto": lambda: perfetto.write,
    "model-explorer": lambda: model_explorer.write,
    "csv": lambda: spreadsheet.write,
    "xla": lambda: xla_dump.write_text,
    "xla-binary": lambda: xla_dump.write_binary,
}
_BY_SUFFIX = {".html": "html", ".json": "perfetto", ".csv": "csv", ".pbtxt": "xla", ".pb": "xla"}


def export(
    subject: Trace | Report | StrPath,
    path: StrPath,
    format: str | None = None,
    *,
    against: Trace | StrPath | None = None,
) -> None:
    """Write a trace or a report as `html`, `perfetto`, `model-explorer`, `csv`, `xla` or
    `xla-binary`. Without `format`, the suffix of `path` decides.

    A report's culprit is marked. A trace's is where it parts from `against`; or without that, the
    origin of a NaN or an inf that reaches a result.
    """
    format = format or _BY_SUFFIX.get(Path(path).suffix.lower())
    if format not in _WRITERS:
        cause = f"unknown format {format!r}" if format else f"{os.fspath(path)} implies no format"
        raise InputError(f"{cause}: choose from {', '.join(_WRITERS)}")
    _WRITERS[format]()(View.of(subject, against), path)
