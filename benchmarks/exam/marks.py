"""Marking the answers."""

import contextlib
import io
import json
from collections import Counter
from typing import Any, NamedTuple

from hlosum.cli.main import run

Answer = dict[str, Any]
"""A report as JSON."""


class Truth(NamedTuple):
    wrong: bool
    """Whether an alarm is due."""
    line: tuple[str, int] | None = None
    """Of the fault. None for an argument."""
    bit: tuple[int, int] | None = None
    """The element and the bit of a flip."""


def command(*words: object) -> Answer:
    with contextlib.redirect_stdout(io.StringIO()) as out:
        run([*map(str, words), "--json"])
    return json.loads(out.getvalue())


class Marks:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.mistakes: list[str] = []
        self.case = ""

    def mark(self, question: str, report: Any, truth: Truth) -> None:
        answer = report if isinstance(report, dict) else report.to_dict()
        grade = _grade(answer, truth)
        self.counts.update(["questions", grade])
        if grade not in ("right", "right line", "among the named"):
            said = answer["summary"], *answer["notes"][:1]
            self.mistakes.append(f"{grade}: {self.case}, {question}, {truth}: {said}")
            print(self.mistakes[-1], flush=True)
        if cause := next(iter(answer["causes"]), None):
            found = None if cause["bit"] is None else (cause["element"], cause["bit"])
            self.counts["certain, and wrong"] += grade == "wrong line" and cause["certain"]
            if truth.bit and grade == "right line":
                self.counts["flips decoded" if found == truth.bit else "flips not decoded"] += 1

    def passes(self) -> bool:
        counts = self.counts
        named = counts["right line"] + counts["among the named"]
        return (
            not (counts["false all-clear"] or counts["false alarm"])
            and named >= 0.98 * (named + counts["wrong line"])
            and counts["inconclusive"] <= 0.02 * counts["questions"]
        )


def _grade(answer: Answer, truth: Truth) -> str:
    if answer["verdict"] == "inconclusive":
        return "inconclusive"
    if answer["verdict"] in ("same", "clean"):
        return "false all-clear" if truth.wrong else "right"
    if not truth.wrong:
        return "false alarm"
    if not (cause := next(iter(answer["causes"]), None)):
        return "wrong line"

    def is_it(place: dict[str, Any] | None) -> bool:
        if not place or truth.line is None or place["op"] == "argument":
            return bool(place) and truth.line is None and place["op"] == "argument"
        return (place["file"], place["line"]) == truth.line

    if is_it(cause["record"]):
        return "right line"
    # A kernel has many lines, and a filter can hide the right one: then it has to be listed.
    sides = [cause["record"], cause["other"] or cause["record"]]
    listed = [*cause["suspects"], *sides[1:], *(op for side in sides for op in side["fused"])]
    return "among the named" if any(map(is_it, listed)) else "wrong line"
