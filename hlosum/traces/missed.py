"""The calls of a recorded job that ran, and left no records."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple


class Why(StrEnum):
    RAISED = "raised"
    UNOBSERVABLE = "ran unobserved"


class Missed(NamedTuple):
    """A call that the recording was asked for and lacks. It forbids an all-clear."""

    function: str
    step: int
    call: int
    """Its position in the whole run, as in `Part.call`."""
    why: Why
    detail: str = ""
    """The error's text, for people to read."""

    def described(self, calls: int = 1) -> str:
        """This call, as the first of several that were missed for the same reason."""
        more = f" and {calls - 1:,} more" if calls > 1 else ""
        return f"step {self.step}{more} of {self.function} {self.why}: {self.detail}".rstrip(": ")
