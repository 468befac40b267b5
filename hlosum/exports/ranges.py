"""`hlosum ranges`: a line for each layer, with a strip of its range over the steps."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator

import numpy as np

from hlosum.analysis.training.history import Floats
from hlosum.analysis.training.ranges import MEASURES, Ranges, by_layer
from hlosum.errors import InputError
from hlosum.exports.terminal import BOLD, DIM, RED, YELLOW, Screen
from hlosum.formats.options import Patterns, patterns
from hlosum.traces.display import words
from hlosum.traces.text import printable
from hlosum.traces.trace import Trace

_BARS, _STRIP, _NAME, _NUMBER = "▁▂▃▄▅▆▇█", 40, 48, 10
_NEAR = 0.5


def show(trace: Trace, measure: str = "rms", layers: Patterns = None) -> None:
    screen = Screen()
    for found, chosen in _chosen(trace, measure, layers):
        names = [printable(found.layers[i]) for i in chosen]
        width, steps = min(_NAME, max(map(len, names))), found.steps
        strip = min(_STRIP, len(steps))
        title = f"{printable(found.function)}, steps {steps[0]:,} to {steps[-1]:,}"
        heads = ("first rms", "last rms", "largest", "zeros", "of limit")
        head = f"{'layer':<{width}}  {measure:<{strip}}" + "".join(f"{h:>{_NUMBER}}" for h in heads)
        screen.print(screen.styled(title, BOLD), screen.styled(head, DIM))
        for i, name in zip(chosen, names, strict=True):
            rms, zeros = (row[~np.isnan(row)] for row in (found.rms[i], found.zeros[i]))
            near = np.fmax.reduce(found.of_limit[i])
            sizes = [*rms[[0, -1][: 2 * len(rms)]], np.nan, np.nan][:2]
            cells = [_number(x) for x in (*sizes, np.fmax.reduce(found.largest[i]))]
            cells += [_share(zeros[-1] if len(zeros) else np.nan), _share(near)]
            bars = _strip(getattr(found, measure)[i], strip, is_share=measure in MEASURES[2:])
            line = f"{name:<{width}}  {bars:<{max(strip, len(measure))}}"
            line += "".join(f"{cell:>{_NUMBER}}" for cell in cells)
            screen.print(
                screen.styled(line, RED if near >= 1 else YELLOW if near >= _NEAR else None)
            )
        screen.print("")


def show_json(trace: Trace, measure: str = "rms", layers: Patterns = None) -> None:
    """Every measure in every step. What was not recorded is null, and an overflow is "inf"."""

    def numbers(row: Floats) -> list[float | str | None]:
        return [None if math.isnan(x) else str(x) if math.isinf(x) else x for x in row.tolist()]

    functions = [
        {
            "function": found.function,
            "steps": found.steps.tolist(),
            "layers": {
                found.layers[i]: {name: numbers(getattr(found, name)[i]) for name in MEASURES}
                for i in chosen
            },
        }
        for found, chosen in _chosen(trace, measure, layers)
    ]
    print(json.dumps(functions, allow_nan=False))


def _chosen(trace: Trace, measure: str, layers: Patterns) -> Iterator[tuple[Ranges, list[int]]]:
    if measure not in MEASURES:
        raise InputError(f"unknown measure {measure!r}: choose from {', '.join(MEASURES)}")
    wanted, functions = patterns(layers) or ("",), by_layer(trace)
    if not any(found.layers for found in functions):
        raise InputError("no function has floats in several steps: record a run with hlosum record")
    chosen = [
        [i for i, name in enumerate(found.layers) if any(re.search(p, name) for p in wanted)]
        for found in functions
    ]
    if not any(chosen):
        raise InputError("no layer matches: leave out --layer to list them")
    return (each for each in zip(functions, chosen, strict=True) if each[1])


def _strip(values: Floats, width: int, *, is_share: bool) -> str:
    """Each bar is the largest of its steps. A share goes from 0 to 1. A size is on a logarithmic
    scale of its own, which spans a factor of 4 or more, so that noise stays flat."""
    peaks = np.fmax.reduceat(values, np.arange(width) * len(values) // width)
    heights = peaks
    if not is_share and (peaks > 0).any():
        low = peaks[peaks > 0].min()
        span = max(np.log(np.fmax.reduce(peaks) / low), np.log(4))
        heights = np.log(np.maximum(peaks, low) / low) / span
    heights = np.nan_to_num(np.clip(heights, 0, 1) * (len(_BARS) - 1), nan=-1).round()
    return "".join((_BARS + " ")[int(height)] for height in heights)


def _number(value: float) -> str:
    return words.number(None if math.isnan(value) else float(value))


def _share(value: float) -> str:
    return "-" if math.isnan(value) else "past it" if math.isinf(value) else f"{value:.1%}"
