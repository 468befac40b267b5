"""How every view spells an op, a type, a place and a number."""

from __future__ import annotations

import os
import re

from hlosum.formats.sites import Kind, Origin, Site
from hlosum.traces.record import Record

_READS = {Kind.BEFORE: "input", Kind.AFTER: "input, after"}
_SCOPE = re.compile(r"(?:\([^()]*(?:\([^()]*\)[^()]*)*\)|[^/])+")


def op_of(site: Site) -> str:
    """The op or the kernel, and which of its buffers it is, if it is not a result."""
    op = site.origin.op.removeprefix("stablehlo.")
    return f"{op} ({_READS[site.kind]} {site.result})" if site.kind in _READS else op


def type_of(site: Site) -> str:
    return f"{site.dtype}[{','.join(map(str, site.shape))}]" if site.dtype else ""


def source_of(origin: Origin | Record) -> str:
    """The file's own name and the line."""
    return f"{os.path.basename(origin.file)}:{origin.line}" if origin.file else ""


def scopes_of(name: str) -> list[str]:
    """The parts of a name stack. A slash inside a transformation's brackets does not end one."""
    return _SCOPE.findall(name[:2000])


def trips(iteration: tuple[int, ...]) -> str:
    return "/".join(map(str, iteration))


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def located(record: Record) -> str:
    """A record in a few words, such as `#14 log at model.py:9, trip 4, step 2`."""
    where = f" at {source_of(record)}" if record.file else ""
    words = [f"#{record.site} {record.op.removeprefix('stablehlo.')}{where}"]
    words += [f"trip {trips(record.iteration)}"] if record.iteration else []
    words += [f"step {record.step}"] if record.step else []
    words += [] if record.device is None else [f"device {record.device}"]
    return ", ".join(words)
