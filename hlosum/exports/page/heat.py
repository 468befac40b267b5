"""The heat maps of layers by steps."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from hlosum.analysis.training.ranges import MEASURES, by_layer
from hlosum.exports.page import packing
from hlosum.exports.view import View
from hlosum.traces.text import printable

CELLS = 200_000
"""The most in one map. Past that, a column has the largest value of several steps."""


def maps(view: View) -> Iterator[dict[str, Any]]:
    for side, trace in (("a", view.a), ("b", view.b)):
        measured = trace is not None and all(table.measured for table in trace.tables)
        for ranges in by_layer(trace) if trace and measured else ():
            if not ranges.layers:
                continue
            pooled = -(-len(ranges.steps) * len(ranges.layers) // CELLS)
            starts = np.arange(0, len(ranges.steps), pooled)
            columns = {
                name: packing.rounded(np.fmax.reduceat(getattr(ranges, name), starts, 1).ravel())
                for name in MEASURES
            }
            yield {
                "side": side,
                "function": printable(ranges.function),
                "layers": list(map(printable, ranges.layers)),
                "pooled": pooled,
                "columns": packing.packed(columns | {"steps": ranges.steps}),
            }
