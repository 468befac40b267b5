"""The range of each layer's values, step by step."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

import numpy as np

from hlosum.analysis import ops
from hlosum.analysis.training.history import Floats, History, histories
from hlosum.formats import dtypes
from hlosum.formats.sites import ARGUMENT, RESULT, Site
from hlosum.traces.columns import Ints
from hlosum.traces.trace import Trace

_NARROW = 2.0**16
"""A float type whose largest number is below this overflows in ordinary work."""
_PARAMETER = re.compile(
    r"""(\.|\[['"]|/)(kernel|weight|bias|scale|embedding)(['"]\])?(\.value)?$"""
)
_TRANSFORM = re.compile(r"\b(jit|pjit)\([^()]*\)|\b\w+\(|\)")
_CONTROL_FLOW = re.compile(
    r"while|body|cond|scan|closed_call|checkpoint|remat\w*|branch_\w+|shard_map"
)


class Ranges(NamedTuple):
    """Of one function's floats. Each array has a row for each layer and a column for each step,
    and NaN where nothing was recorded."""

    function: str
    layers: list[str]
    steps: Ints
    rms: Floats
    largest: Floats
    """The largest finite magnitude."""
    zeros: Floats
    """The share of the elements that are zero."""
    of_limit: Floats
    """The largest magnitude of a 16-, 8- or 4-bit float of narrow range, over its type's largest.
    Infinite where such a value has a NaN or an inf."""


MEASURES = Ranges._fields[3:]


def by_layer(trace: Trace) -> list[Ranges]:
    """For each function that has several steps."""
    return [_ranges(each) for each in histories(trace) if len(each.steps) > 1]


def layer_of(site: Site) -> str:
    """An argument's path, without the last name of a parameter; an op's module, or its line."""
    op, name, file, line, _ = site.origin
    if op in (ARGUMENT, RESULT):
        return RESULT * name.startswith("[") + _PARAMETER.sub("", name) or f"{op} {site.result}"
    stack = re.split("[;:]", name)[0].replace("/(", "/")  # XLA joins those of ops that it merges
    scopes = _TRANSFORM.sub("", stack).split("/")[:-1]
    modules = "/".join(s for s in scopes if s and not _CONTROL_FLOW.fullmatch(s))
    place = modules or (f"{os.path.basename(file)}:{line}" if file else "no line")
    return place + ", backward" * ("transpose(" in stack)


def _ranges(history: History) -> Ranges:
    members: dict[str, list[int]] = {}
    for column in np.flatnonzero(history.is_float).tolist():
        members.setdefault(layer_of(history.sites[column]), []).append(column)
    sums, found = history.sums, np.full((len(MEASURES), len(members), len(history.steps)), np.nan)
    for i, own in enumerate(members.values()):
        finite = sums.finite[:, own].sum(axis=1, dtype=float)
        finite[finite == 0] = np.nan
        found[0, i] = np.sqrt(sums.squares[:, own].sum(axis=1) / finite)
        found[1, i] = np.where(finite > 0, sums.largest[:, own].max(axis=1), np.nan)
        found[2, i] = sums.zeros[:, own].sum(axis=1, dtype=float) / finite
        for column in own:
            limit = ops.largest(dtypes.BY_NAME[history.sites[column].dtype].part.name)
            if limit < _NARROW:
                share = np.where(sums.finite[:, column], sums.largest[:, column] / limit, np.nan)
                share[sums.non_finite[:, column]] = np.inf
                found[3, i] = np.fmax(found[3, i], share)
    return Ranges(history.function.label, list(members), history.steps, *found)
