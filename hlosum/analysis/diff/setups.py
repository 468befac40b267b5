"""What differs in how two traces were made, and what follows for their comparison."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from hlosum.analysis.diff.pairs import Alignment
from hlosum.analysis.diff.results import Outcome
from hlosum.analysis.notes import Gap, Note, Remark
from hlosum.formats.options import Options
from hlosum.formats.sites import SiteTable
from hlosum.traces.trace import Trace

_SETTINGS = ("jax", "platform", "device", "processor", "devices", "xla_flags", "compiler_options")


class SetUps:
    def __init__(self, a: Trace, b: Trace) -> None:
        self.changes = _changes(a, b)
        self.own_kernels = all(
            x.provenance.get("lowering", "portable") != "portable" for x in (a, b)
        )
        self._options, self._fuse_alike = cache(Options.from_json), cache(_fuse_alike)

    def judged(
        self, alignment: Alignment, real: Outcome | None, observed: Outcome, *, results_decide: bool
    ) -> Outcome:
        """The real programs are the judge. A planted fault is only in the observed one."""
        a, b = alignment.a, alignment.b
        if real is None:
            hidden = "op" in (a.level, b.level) and (self.changes or not self._fuse_alike(a, b))
            return observed | Outcome(gaps=(Gap.NO_PLAIN(),) * bool(hidden))
        ours, theirs = self._options(a.options), self._options(b.options)
        faithful = not (ours.fault or theirs.fault) and ours.strict == theirs.strict
        return real if faithful and results_decide else real | observed

    def recompiled(self, alignment: Alignment) -> bool:
        """Whether the compiler may have made other choices."""
        strict = {self._options(table.options).strict for table in (alignment.a, alignment.b)}
        other = bool(self.changes) or len(strict) > 1 or not alignment.same_program
        return other or self.observed_apart(alignment)

    def observed_apart(self, alignment: Alignment) -> bool:
        """Whether one program ran in one set-up, and was observed in two ways that fuse apart."""
        a, b = alignment.a, alignment.b
        ours, theirs = self._options(a.options), self._options(b.options)
        ways = [(x.level, x.include, x.exclude, x.sites) for x in (ours, theirs)]
        alike = a.fingerprint == b.fingerprint and not (
            self.changes or ours.strict or theirs.strict
        )
        return alike and ways[0] != ways[1] and "op" in (a.level, b.level)


def _changes(a: Trace, b: Trace) -> list[str]:
    """The settings in which they differ, in words. Another runtime's are unknown."""
    ours, theirs = a.provenance, b.provenance
    changed = [k for k in _SETTINGS if k in ours and k in theirs and ours[k] != theirs[k]]
    if ours.get("platform") == theirs.get("platform") == "external" and a is not b:
        return ["each ran in a runtime that hlosum cannot see"]
    return [f"{key} {ours[key] or 'none'} against {theirs[key] or 'none'}" for key in changed]


def _fuse_alike(a: SiteTable, b: SiteTable) -> bool:
    """Whether the programs give the compiler the same barriers."""
    if a.fingerprint == b.fingerprint:
        return True
    ours, theirs = (
        sum(site.origin.op == "stablehlo.optimization_barrier" for site in table.sites)
        for table in (a, b)
    )
    return ours == theirs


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
