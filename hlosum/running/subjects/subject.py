"""What a verdict can ask of a program."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jax.extend.mlir import ir
from numpy.typing import NDArray

from hlosum.dialects import compat
from hlosum.formats import dtypes
from hlosum.formats.options import Options, Point
from hlosum.formats.sites import SiteTable
from hlosum.gpu_runtime import platforms
from hlosum.running.growth import Growing
from hlosum.running.program import Program
from hlosum.running.state import Arrays
from hlosum.running.subjects.side import Side
from hlosum.traces.trace import Trace

_CAPTURE_RUNS, _CAPTURE_BYTES = 8, 2**29


class Subject(ABC):
    """Each run starts from the same state, and leaves the caller's alone. Its arrays are the
    module's results but for tokens, which include the final values of state updated in place."""

    lowering: compat.Lowering
    seed: int | None = None
    """Where the arguments were made from a seed."""
    raised: str | None = None
    """The message of a check in the program, such as `equinox.error_if`, that a run failed."""

    def __init__(self, side: Side) -> None:
        self.eager, self._given = side.eager, dict(side.compiler_options or {})

    @property
    def compiler_options(self) -> dict[str, Any]:
        return compat.compiler_options_of(self.lowering) | self._given

    @property
    def platform(self) -> str:
        return platforms.platform_of(compat.devices_of(self.lowering)[0])

    @property
    def has_kernel_level(self) -> bool:
        return self.platform in platforms.NATIVE

    @abstractmethod
    def plain(self) -> Arrays | None:
        """The results with nothing observed; None if there is no way to run it so."""

    @abstractmethod
    def edited(self, module: ir.Module) -> Arrays:
        """The plain results of an edited copy of its module, which has the same signature."""

    @abstractmethod
    def module(self) -> tuple[ir.Module, Arrays]:
        """The module, which is not to be changed, and its arguments."""

    @abstractmethod
    def _execute(self, program: Program) -> tuple[Arrays, Trace]: ...

    def observed(self, options: Options) -> Callable[[], tuple[Arrays, Trace]]:
        """Compiles once, or again for a larger log, and returns what runs it."""
        if self.eager:  # a barrier after each op stands in for running them one by one
            options = replace(options, level="op", strict=True, reread=False)
        growing = Growing(Program(self.lowering, options, self._given), on_copies=True)
        return partial(growing.run, self._execute)

    def values(
        self, points: Sequence[Point], table: SiteTable, options: Options
    ) -> dict[Point, NDArray[Any]]:
        """The values at as many points as a few reruns fetch: each takes one trip of a site."""
        rounds: list[dict[int, Point]] = [{} for _ in range(_CAPTURE_RUNS)]
        room = _CAPTURE_BYTES
        for point in dict.fromkeys(points):
            site = table.sites[point.site]
            size = site.size * dtypes.BY_NAME[site.dtype].lane_bits // 4
            free = next((each for each in rounds if point.site not in each), None)
            if free is not None and size <= room:
                free[point.site], room = point, room - size
        values: dict[Point, NDArray[Any]] = {}
        for chosen in filter(None, rounds):
            # Each device copies its own piece, so the device is chosen when the log is read.
            wanted = tuple(Point(point.site, point.iteration) for point in chosen.values())
            _, trace = self.observed(replace(options, capture=wanted))()
            for device in {point.device for point in chosen.values()}:
                part = next(p for p in trace.parts if device in (None, p.device))
                found = part.captured()
                values |= {p: found[p.site] for p in chosen.values() if p.device == device}
        return values
