"""The smallest module around a culprit in which an audit still finds the fault."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hlosum.analysis.diff.estimate import Mask
from hlosum.analysis.report import Report
from hlosum.running.copies import Copy
from hlosum.running.subjects import Arrays, Subject
from hlosum.verdicts import reproducers
from hlosum.verdicts.auditing import silent
from hlosum.verdicts.auditing.reference import Reference

SYMPTOM = "inaccurate"


def write(subject: Subject, rtol: float | None, report: Report, directory: Path) -> None:
    """Side b's result is the reference's. With a fix, the module is one that the fix cures."""

    def shows(subjects: Sequence[Subject]) -> tuple[Arrays, Mask] | None:
        reference = Reference(subjects[0], rtol, lambda _: None)
        exact = [each.values for each in reference.exact]
        if report.causes[0].kind in ("index", "wrap"):
            other, result = silent.changed(reference)
            return None if result is None else (
                [reference.real[result], other[result]], np.asarray(exact[result] != other[result])
            )  # fmt: skip
        if not reference.failing:
            return None
        fixed = report.fix is not None and Copy(subjects[0], reference.module, report.fix)
        if fixed and reference.excess(fixed.results()) > 1:
            return None
        result = reference.failing[0]
        real, allowed = reference.real[result], reference.allowed[result]
        scale = allowed * reference.exact[result].rms
        close = np.isclose(
            real.astype(exact[result].dtype), exact[result], 0, scale, equal_nan=True
        )
        return [real, exact[result]], np.asarray(~close)

    stated = {"rtol": rtol, "fix": report.fix}
    reproducers.write(SYMPTOM, [subject], report, directory, shows=shows, stated=stated)
