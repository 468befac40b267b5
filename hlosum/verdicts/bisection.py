"""Which XLA pass or option makes a jitted function's results wrong."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from hlosum import progress
from hlosum.analysis import wording
from hlosum.analysis.report import Report
from hlosum.errors import CompileError
from hlosum.formats.options import Options
from hlosum.verdicts import driver
from hlosum.verdicts.audit import Audit, cleared, facts, reported, subject_of
from hlosum.verdicts.auditing import changes, isolation, lines, search
from hlosum.verdicts.auditing.changes import Change
from hlosum.verdicts.auditing.reference import Reference
from hlosum.verdicts.auditing.statements import Detail, Unknown, Wrong
from hlosum.verdicts.auditing.trials import Trials

_WORSE = 4
"""A trial whose error is this many times the program's has broken something else."""


def bisect(
    function: Any,
    /,
    *args: Any,
    rtol: float | None = None,
    compiler_options: Mapping[str, Any] | None = None,
    device: Any = None,
    **keywords: Any,
) -> Report:
    """Find the XLA pass or option that makes jit's results wrong.

    It takes what `audit` takes, and judges results as that does. `report.fix` is a dict for
    `jax.jit(compiler_options=...)` that was seen to cure them. Trials run in another process, so
    one that aborts XLA costs nothing. Where the program itself loses the digits, no option helps,
    and the verdict is inconclusive: ask `audit`.

    >>> import jax.numpy as jnp
    >>> bisect(jnp.tanh, jnp.ones(3)).verdict
    'clean'
    """
    subject = subject_of(function, args, compiler_options, device, keywords)
    with progress.working("Bisecting") as say:
        return driver.ask(_Bisect(subject, rtol, say), Options())


class _Bisect(Audit):
    def answer(self, *, inaccurate: bool) -> Report:
        if not inaccurate:
            return cleared(self.reference)
        with Trials(self.subjects[0]) as trials:
            return _Bisection(self.reference, trials).report()


class _Bisection:
    def __init__(self, reference: Reference, trials: Trials) -> None:
        self._reference, self._trials = reference, trials
        self._given = reference.subject.compiler_options
        self._excess = cache(self._try)
        self._splits = 0

    def _try(self, chosen: frozenset[Change]) -> float | None:
        """None where XLA fails."""
        self._reference.say(f"trial {self._trials.count}")
        try:
            results = self._trials.results(changes.applied(sorted(chosen, key=str), self._given))
        except CompileError:
            return None
        return self._reference.excess(results)

    def _cures(self, chosen: Sequence[Change]) -> bool:
        excess = self._excess(frozenset(chosen))
        return excess is not None and excess <= 1

    def _among(self, group: Sequence[Change]) -> list[Change] | None:
        """The fewest that cure it. A group that breaks the program is tried by halves."""
        if not group:
            return None
        if self._cures(group):
            return search.fewest(group, self._cures)
        excess, real = self._excess(frozenset(group)), self._reference.excess(self._reference.real)
        if (excess is not None and excess <= _WORSE * real) or len(group) == 1 or not self._splits:
            return None
        self._splits, middle = self._splits - 1, len(group) // 2
        return self._among(group[:middle]) or self._among(group[middle:])

    def report(self) -> Report:
        reference, trials = self._reference, self._trials
        symptom = facts(reference, reference.failing[0])
        with tempfile.TemporaryDirectory() as folder:
            try:
                repeated = trials.results(self._given | changes.dumping(folder))
            except CompileError as error:
                return cleared(reference, [Unknown.NEEDS_PROCESS(reason=error)])
            optional, needed = changes.passes(folder)
        if reference.excess(repeated) <= 1:
            return cleared(reference, [Unknown.NOT_REPEATED(**symptom)])
        own, cautious = changes.undoing(self._given), changes.cautious(reference.subject.platform)
        found = None
        for group in (own, optional, cautious, needed):
            self._splits = math.ceil(math.log2(len(group) + 1)) * (1 if group is needed else 2)
            if found := self._among(group):
                break
        passes = f"{len(optional) + len(needed)} passes"
        options = wording.count(len(own) + len(cautious), "option")
        remarks = [
            Detail.TRIALS(
                trials=wording.count(trials.count, "trial"), passes=passes, options=options
            )
        ]
        remarks += [Detail.ABORTED(trials=wording.count(trials.failed, "trial"))] * bool(
            trials.failed
        )
        fix = changes.applied(sorted(found or (), key=str), self._given)
        if not found or reference.excess(cured := trials.here(fix)) > 1:
            return cleared(reference, [Unknown.NOT_THE_COMPILER(**symptom)]).remarking(remarks)
        finding = isolation.finding(reference, fix)
        assert finding is not None  # the fix has just cured it
        remedy = lines.with_options(reference, fix, cured)
        remarks += [Detail.LEGAL()] * (finding.kind == "rounding")
        report = reported(reference, [finding._replace(remedy=remedy)]).remarking(remarks)
        return replace(report, symptom=Wrong.COMPILER(fix=fix, **symptom), fix=fix)
