"""Which calls a recording traces."""

from __future__ import annotations

import re
import sys
from typing import NamedTuple

from hlosum.errors import InputError
from hlosum.formats import options


class Selection(NamedTuple):
    functions: tuple[str, ...]
    steps: tuple[range, ...]
    every: int

    @classmethod
    def of(cls, functions: options.Patterns, steps: str | range | None, every: int) -> Selection:
        options.whole("every", every, least=1)
        if not isinstance(steps, str | range | None):
            raise InputError(f"steps are a range or text such as '100:200', not {steps!r}")
        spans = [steps] if isinstance(steps, range) else options.ranges(steps)
        return cls(options.patterns(functions), tuple(spans or [range(sys.maxsize)]), every)

    def wants_function(self, name: str) -> bool:
        return not self.functions or any(re.search(each, name) for each in self.functions)

    def wants_step(self, step: int) -> bool:
        return step % self.every == 0 and any(step in span for span in self.steps)
