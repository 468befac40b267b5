"""Totals over all the rows of each execution, whether or not the page has room for them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hlosum.exports.page.rows import FLAGS, Rows
from hlosum.exports.view import Arrays
from hlosum.formats.sites import NONE
from hlosum.traces.columns import Ints

_BITS = np.arange(len(FLAGS))
_RANGES: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("a.min", "b.min"), np.fmin.reduce),
    **dict.fromkeys(("a.max", "b.max"), np.fmax.reduce),
}
_NAMES = ("execution", "device", "rows", *FLAGS, *_RANGES, "median", "largest")


class Totals:
    """An entry for all of an execution's devices, whose `device` is `NONE`; then, if it has
    several, one for each device, with the whole arrays."""

    def __init__(self) -> None:
        self._entries: list[np.ndarray] = []

    def add(self, execution: int, rows: Rows) -> None:
        device = rows.columns["device"]
        order = np.argsort(device, kind="stable")
        devices, starts = np.unique(device[order], return_index=True)
        own = dict(zip(devices.tolist(), np.split(order, starts[1:]), strict=False))
        whole = own.pop(NONE, order[:0])
        floats = rows.having("float")
        floats |= not floats.any()
        self._add(execution, NONE, rows.columns, floats, order)
        for number, at in own.items():
            self._add(execution, number, rows.columns, floats, np.append(whole, at))

    def _add(self, execution: int, device: int, rows: Arrays, floats: np.ndarray, at: Ints) -> None:
        flags, times = np.unique(rows["flags"][at], return_counts=True)
        entry = [execution, device, len(at), *(times @ (flags[:, None] >> _BITS & 1)).tolist()]
        ranged: Ints = at[floats[at]]
        for name, extreme in _RANGES.items():
            entry.append(extreme(rows[name][ranged], initial=np.nan))
        errors = np.sort(rows["error"][at])
        errors = errors[(errors > 0) & (errors < np.inf)]
        entry += [errors[len(errors) // 2], errors[-1]] if len(errors) else [np.nan, np.nan]
        self._entries.append(np.array(entry, float))

    def columns(self) -> Arrays:
        return dict(zip(_NAMES, np.reshape(self._entries, (-1, len(_NAMES))).T, strict=True))
