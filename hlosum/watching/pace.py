"""How often the state is measured and copied, so that watching stays under 1% of a job's time.

The costs are estimates from sizes, and the job's speed is measured. Between two plans, all the
processes of a job decide alike.
"""

from __future__ import annotations

from typing import NamedTuple

from hlosum.watching.journal import Window
from hlosum.watching.programs import Watched

OUTSIDE_BYTES = 2**30
"""What a window may hold besides the state."""
FEWEST_CALLS, MOST_CALLS, _MOST_LINKS = 64, 1024, 2**19

_MEASURING_SHARE, _COPYING_SHARE, _FREE_SECONDS = 0.002, 0.002, 15e-6
_READ_SPEEDS, _COPY_SPEED, _TURN_SECONDS = {"cpu": 8e9}, 2e9, 0.01
_ACCELERATOR_READ_SPEED, _SECONDS_TO_PASS, _SECONDS_TO_COPY = 5e11, 1.5e-6, 60e-6
_SECONDS_TO_LAUNCH, _BRISK_SECONDS = 100e-6, 5e-3
_EARLY_CALLS, _EARLY_SECONDS = 256, 400e-6
"""The first steps show what is usual, and get more time."""


class Pace(NamedTuple):
    seconds: float = 0.0
    """From one call to the next. Zero until it is known."""
    every: int | None = None
    """The user's choice of how often the state is measured."""

    @property
    def is_brisk(self) -> bool:
        """Whether a launch in each step would show."""
        return 0 < self.seconds < _BRISK_SECONDS

    def stride(self, program: Watched, calls: int) -> int:
        """The state is measured in each step that is a multiple of this, after so many calls."""
        if self.every or not self.seconds:
            return self.every or 1
        speed = _READ_SPEEDS.get(program.devices[0].platform)
        size = sum(program.bytes[program.inputs + i] for i in program.state)
        cost = size / (speed or _ACCELERATOR_READ_SPEED * len(program.local))
        cost += _SECONDS_TO_PASS * len(program.state) * len(program.local)
        cost += _SECONDS_TO_LAUNCH * (program.is_on_one_cpu and self.is_brisk)
        free = _EARLY_SECONDS if calls < _EARLY_CALLS else _FREE_SECONDS
        return max(1, int(cost / max(free, _MEASURING_SHARE * self.seconds)))

    def is_over(self, window: Window) -> bool:
        calls = len(window.calls)
        if window.outside_bytes >= OUTSIDE_BYTES or calls >= MOST_CALLS:
            return True
        if calls < FEWEST_CALLS:
            return False
        if not self.seconds or calls * len(window.calls[0].links) >= _MOST_LINKS:
            return True
        cost = window.copied_bytes / _COPY_SPEED + window.copies * _SECONDS_TO_COPY + _TURN_SECONDS
        return cost <= calls * max(_FREE_SECONDS / 2, _COPYING_SHARE * self.seconds)
