"""One device's paired records, with both runs' dataflow: what a cause is worked out from."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from hlosum.analysis import ops
from hlosum.analysis.diff.pairs import RANGES, Pairs
from hlosum.analysis.report import Cause
from hlosum.formats.sites import Origin
from hlosum.traces.flow import Flow
from hlosum.traces.record import Record, record_at


class Sides:
    def __init__(self, pairs: Pairs) -> None:
        self.pairs, self.sites = pairs, pairs.alignment.a.sites
        self.flows = Flow(pairs.columns_a), Flow(pairs.columns_b)

    def at(self, pair: int, kind: str, why: str, **details: Any) -> Cause:
        pairs = self.pairs
        error = float(pairs.estimate([pair]).error[0])
        return Cause(
            kind, record_at(pairs.part_a, pairs.index_a[pair]), why,
            record_at(pairs.part_b, pairs.index_b[pair]), pairs.alignment.a.name,
            error=None if math.isnan(error) else error, **details,
        )  # fmt: skip

    def is_paired(self, side: int, index: int) -> bool:
        return self.pairs.of_record(index, in_b=bool(side)) is not None

    def is_compared(self, index: int) -> bool:
        """Whether a record of `a` has a partner of its own shape."""
        pair = self.pairs.of_record(index)
        return pair is not None and self.pairs.how[pair] != RANGES

    def inputs(self, pair: int) -> list[int]:
        """The nearest pairs upstream that were compared."""
        flow = self.flows[0]
        found, _ = flow.upstream(flow.node(self.pairs.index_a[pair]), self.is_compared, limit=50)
        return self.pairs.index_a.searchsorted(found).tolist()


def best_line(record: Record, preferences: Sequence[Iterable[str]]) -> Record:
    """A kernel's record, placed at the first of its fused ops that is of a preferred kind."""
    for kinds in preferences:
        for origin in record.fused:
            if origin.file and ops.plain(origin.op) in kinds:
                return placed_at(record, origin)
    return record


def placed_at(record: Record, origin: Origin) -> Record:
    _, name, file, line, text = origin
    return replace(record, name=name, file=file, line=line, text=text) if file else record


def both(cause: Cause) -> tuple[Record, Record]:
    return cause.record, cause.other or cause.record
