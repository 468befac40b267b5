"""Which calls a recording traces."""

from __future__ import annotations

import json
import re
import sys
from typing import NamedTuple

from hlosum.errors import InputError
from hlosum.formats import options

_ALL_STEPS = (range(sys.maxsize),)


class Selection(NamedTuple):
    functions: tuple[str, ...] = ()
    steps: tuple[range, ...] = _ALL_STEPS
    every: int = 1

    @classmethod
    def of(cls, functions: options.Patterns, steps: str | range | None, every: int) -> Selection:
        options.whole("every", every, least=1)
        if not isinstance(steps, str | range | None):
            raise InputError(f"steps are a range or text such as '100:200', not {steps!r}")
        spans = [steps] if isinstance(steps, range) else options.ranges(steps)
        return cls(options.patterns(functions), tuple(spans) or _ALL_STEPS, int(every))

    @classmethod
    def from_json(cls, text: str) -> Selection:
        try:
            functions, steps, every = json.loads(text)
            return cls.of(functions, None, every)._replace(steps=tuple(range(*s) for s in steps))
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"the stored selection cannot be read ({error})") from None

    def to_json(self) -> str:
        steps = [(span.start, span.stop, span.step) for span in self.steps]
        return json.dumps([self.functions, steps, self.every])

    @property
    def skips_steps(self) -> bool:
        return self.every > 1 or self.steps != _ALL_STEPS

    def wants_function(self, name: str) -> bool:
        return not self.functions or any(re.search(each, name) for each in self.functions)

    def wants_step(self, step: int) -> bool:
        return step % self.every == 0 and any(step in span for span in self.steps)
