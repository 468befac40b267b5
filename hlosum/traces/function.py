"""Which function of a recorded job an execution belongs to."""

from __future__ import annotations

import os
from typing import NamedTuple

EVERY_RANK = -1


class Function(NamedTuple):
    """What has a count of steps of its own. Names repeat, so a name is not enough."""

    name: str
    file: str = ""
    line: int = 0
    """Where it is defined."""
    program: str = ""
    """A digest of the first module that it ran, which leaves out names and locations."""
    number: int = 0
    """How many functions of this name its process had called before."""
    rank: int = EVERY_RANK
    """The `jax.process_index()` that ran it, unless several ran it together."""
    pid: int = 0
    """Tells apart the processes of one rank: workers, and other subprocesses."""

    @property
    def label(self) -> str:
        """Its name, and its place where the name could mean another function."""
        if not (self.number or self.name == "<lambda>"):
            return self.name
        place = [f"{os.path.basename(self.file)}:{self.line}"] if self.file else []
        words = [*place, *([f"no. {self.number + 1}"] if self.number else [])]
        return f"{self.name} ({', '.join(words)})" if words else self.name
