"""What differs in how two traces were made."""

from __future__ import annotations

from collections.abc import Iterator

from hlosum.analysis.notes import Note, Remark
from hlosum.formats.options import Options
from hlosum.formats.sites import SiteTable
from hlosum.traces.trace import Trace

_SETTINGS = ("jax", "platform", "device", "processor", "devices", "xla_flags", "compiler_options")


def changes(a: Trace, b: Trace) -> list[str]:
    """The settings in which they differ, in words. Another runtime's are unknown."""
    ours, theirs = a.provenance, b.provenance
    changed = [k for k in _SETTINGS if k in ours and k in theirs and ours[k] != theirs[k]]
    if ours.get("platform") == theirs.get("platform") == "external" and a is not b:
        return ["each ran in a runtime that hlosum cannot see"]
    return [f"{key} {ours[key] or 'none'} against {theirs[key] or 'none'}" for key in changed]


def fuse_alike(a: SiteTable, b: SiteTable) -> bool:
    """Whether the programs give the compiler the same barriers."""
    if a.fingerprint == b.fingerprint:
        return True
    ours, theirs = (
        sum(site.origin.op == "stablehlo.optimization_barrier" for site in table.sites)
        for table in (a, b)
    )
    return ours == theirs


def own_kernels(*traces: Trace) -> bool:
    return all(trace.provenance.get("lowering", "portable") != "portable" for trace in traces)


def remarks(a: SiteTable, b: SiteTable) -> Iterator[Note]:
    options = Options.from_json(a.options), Options.from_json(b.options)
    if any(filters := list(map(_filters, options))):
        ours, theirs = (text or "no filter" for text in filters)
        yield Remark.FILTERS(ours=ours, theirs=theirs)
    for side, each in zip("ab", options, strict=True):
        if each.fault:
            inert = each.level == "kernel" or each.strict
            yield (Remark.FAULT if inert else Remark.ROUNDING_FAULT)(
                side=side, site=each.fault.site
            )
    if a.level != b.level:
        yield Remark.LEVELS(ours=a.level, theirs=b.level)
    elif a.schedule != b.schedule:
        yield Remark.OTHER_KERNELS()


def _filters(options: Options) -> str:
    given = {"include": options.include, "exclude": options.exclude}
    words = [f"{name} {' or '.join(patterns)}" for name, patterns in given.items() if patterns]
    return " and ".join(words + ([f"sites {options.sites}"] if options.sites else []))
