"""The verdict on a live program against a stored run: a trace, a golden trace or a bundle."""

from __future__ import annotations

from dataclasses import replace

from hlosum.analysis import arrays
from hlosum.analysis.diff.estimate import Tolerance
from hlosum.analysis.diff.traces import Diff
from hlosum.analysis.report import Report
from hlosum.errors import InputError
from hlosum.formats.options import Options
from hlosum.running.plain import with_plain
from hlosum.running.subjects import Arrays, Subject
from hlosum.traces.trace import Trace
from hlosum.verdicts.driver import Question, Runs


class Stored(Question):
    """The live run is side `a`. `results` are the stored run's plain ones, if they were kept."""

    can_fall_back = False

    def __init__(
        self, subject: Subject, expected: Trace, tolerance: Tolerance, results: Arrays | None = None
    ) -> None:
        if not expected.tables:
            raise InputError("the trace is empty: there is nothing to compare with")
        super().__init__(subject)
        self._subject, self._expected = subject, expected
        self._tolerance, self._results = tolerance, results
        self.options = replace(
            Options.from_json(expected.tables[0].options), fault=None, capture=()
        )
        """Those that the trace was made with."""

    def run_plain(self, options: Options) -> Runs:
        plain = self._subject.plain()
        return Runs([] if plain is None else [plain], False)

    def locate(self, options: Options, real: Runs) -> tuple[Runs, Report]:
        seen, trace = self._subject.observed(options)()
        outcome = None
        if real.results and self._results is not None:
            outcome = arrays.judge(real.results[0], self._results, self._tolerance)
        elif real.results and options.level == "op":
            trace = with_plain(trace, real.results[0])
        return Runs([seen], False), Diff(trace, self._expected, self._tolerance, outcome).report()
