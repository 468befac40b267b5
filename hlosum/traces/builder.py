"""Traces that come from no device log: each array is measured as it is added, and not kept."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlosum.formats import dtypes, log, reference
from hlosum.formats.options import Options
from hlosum.formats.sites import Kind, Origin, Site, SiteTable
from hlosum.traces.part import Part
from hlosum.traces.trace import Trace

EAGER = "eager:"
"""How the fingerprint of such a trace starts."""


class Builder:
    def __init__(self, keep: int | None = None) -> None:
        self._keep = keep
        self.kept: NDArray[Any] | None = None
        """The array of site `keep`. A run that is made to fetch one measures nothing."""
        self.sites: list[Site] = []
        self._rows: list[log.Words] = []

    def add(
        self,
        array: NDArray[Any],
        origin: Origin,
        operands: tuple[int, ...] = (),
        result: int = 0,
        like: int | None = None,
    ) -> int:
        """The new site's id. `like` is a site known to have the same elements in the same order."""
        if len(self.sites) == self._keep:
            self.kept = array.copy()
        dtype = dtypes.of(array.dtype).name
        self.sites.append(Site(Kind.VALUE, origin, array.shape, dtype, operands, result=result))
        if self._keep is not None:
            self._rows.append(np.zeros(log.CURRENT.words, np.uint32))
        else:
            self._rows.append(reference.measure(array) if like is None else self._rows[like])
        return len(self.sites) - 1

    def finish(self, name: str, results: Iterable[int], provenance: Mapping[str, str]) -> Trace:
        """Nothing was compiled, so the observed results are the plain ones."""
        count, results = len(self.sites), tuple(results)
        outline = [(site.origin.op, site.shape, site.dtype, site.operands) for site in self.sites]
        table = SiteTable(
            name, "op", tuple(self.sites), results, count, exact=True, options=Options().to_json(),
            fingerprint=EAGER + hashlib.sha256(repr((outline, results)).encode()).hexdigest()[:32],
        )  # fmt: skip
        words = np.zeros((table.log_rows, table.rows.words), np.uint32)
        rows = words[log.HEAD : log.HEAD + count]
        rows[:] = np.reshape(self._rows, rows.shape)
        plain = rows[list(results)]
        rows[:, log.TAG], words[0, log.CURSOR] = np.arange(1, count + 1), count
        return Trace([Part(table, lambda: words, plain=plain)], provenance)
