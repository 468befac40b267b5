"""Running a program again with a larger log, until its run fits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hlosum.running.program import Program
from hlosum.traces.trace import Trace

Outcome = tuple[list[Any], Trace]


@dataclass
class Growing:
    """A program that keeps the largest log that a run has needed."""

    program: Program
    on_copies: bool = False
    """Whether each run has its own arguments and may repeat its effects, so any can be rerun."""

    def run(self, execute: Callable[[Program], Outcome]) -> Outcome:
        while True:
            results, trace = execute(program := self.program)
            if (larger := program.grown(trace, must_be_safe=not self.on_copies)) is None:
                return results, trace
            self.program = larger
