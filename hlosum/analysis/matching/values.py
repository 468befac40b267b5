"""One run as a graph of values, each with statistics that no rearrangement changes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np

from hlosum.analysis import ops
from hlosum.analysis.diff.estimate import Floats, Mask
from hlosum.analysis.diff.results import arrays_of
from hlosum.formats import dtypes
from hlosum.formats.sites import NONE, Kind, Site
from hlosum.traces.columns import Columns, Ints
from hlosum.traces.flow import Flow
from hlosum.traces.part import Part
from hlosum.traces.record import Record, record_at


def _names(text: str) -> frozenset[str]:
    """StableHLO's ops and ATen's."""
    return frozenset(text.split())


_REARRANGING = ops.PLUMBING | _names(
    "transpose reverse view _unsafe_view _reshape_alias permute t expand squeeze unsqueeze clone "
    "alias detach _to_copy flip roll lift_fresh"
)
_PICKING = _names(
    "slice dynamic_slice gather split split_with_sizes unbind index index_select embedding "
    "as_strided"
)
_JOINING = _names(
    "concatenate dynamic_update_slice scatter pad iota constant cat stack constant_pad_nd copy_ "
    "index_put_ index_copy_ repeat"
)
_DISCARDING = _PICKING | _names(
    "reduce reduce_window sort top_k maximum minimum clamp compare amax amin max min argmax topk "
    "sum mean relu relu_ max_pool2d_with_indices"
)
_FLAT, _FILL = 1e-3, 1e4


class Values:
    """Arrays have an entry for each value, operands first. Some values have no record."""

    def __init__(self, part: Part) -> None:
        self.part, self.table, records = part, part.table, part.columns
        self.site, self.record, self.operands, self.results = _graph(records)
        self.recorded = self.record != NONE
        self.columns = own = records.take(np.maximum(self.record, 0))
        self.size = self.table.column("size")[self.site]
        self.special = own.nan_count + own.inf_count > 0
        self.low, self.high = np.nan_to_num(own.min), np.nan_to_num(own.max)
        self.finite = finite = own.size - own.nan_count - own.inf_count
        self.norm: Floats = np.nan_to_num(own.rms) * np.sqrt(finite)
        self.is_float = self.where(lambda s: bool(s.dtype) and dtypes.BY_NAME[s.dtype].is_float)
        self.is_mask = self.where(lambda site: site.dtype == "bool")
        # One program's mask may be true where the other's is false.
        fewer = np.minimum(own.zero_count, own.size - own.zero_count)
        self.norm = np.where(self.is_mask, np.sqrt(fewer), self.norm)
        with np.errstate(all="ignore"):
            flat = self.high - self.low <= _FLAT * own.largest
            flat |= self.norm >= (1 - 1e-6) * own.largest * np.sqrt(finite - own.zero_count)
            filled = -self.low >= np.maximum(_FILL, abs(self.high) / _FLAT)
        self.telling: Mask = self.recorded & self.is_float & ~flat & ~filled
        """Whether equal statistics are more than a coincidence: not for zeros, masks or scalars."""

    def __len__(self) -> int:
        return len(self.site)

    def per_site(self, describe: Callable[[Site], int]) -> Ints:
        return np.fromiter(map(describe, self.table.sites), np.int64)[self.site]

    def where(self, test: Callable[[Site], bool]) -> Mask:
        return self.per_site(test) > 0

    def _among(self, names: frozenset[str]) -> Mask:
        return self.where(lambda site: ops.plain(site.origin.op) in names)

    def site_of(self, value: int) -> Site:
        return self.table.sites[self.site[value]]

    def record_of(self, value: int) -> Record:
        return record_at(self.part, int(self.record[value]))

    def shape(self, value: int) -> tuple[int, ...]:
        """Without axes of size 1."""
        return tuple(size for size in self.site_of(value).shape if size != 1)

    @cached_property
    def given(self) -> Mask:
        """Inputs and weights, including those that a function closes over."""
        return self.where(ops.is_argument) | (self._among(frozenset({"constant"})) & self.telling)

    @cached_property
    def rearranges(self) -> Mask:
        return self._among(_REARRANGING) | self.where(lambda site: site.kind != Kind.VALUE)

    @cached_property
    def computes(self) -> Mask:
        """Whether it makes new numbers, rather than moving its operands' about."""
        indexing = self.where(lambda site: site.origin.op == "aten.select")
        return ~(self.rearranges | self.given | indexing | self._among(_PICKING | _JOINING))

    @cached_property
    def discards(self) -> Mask:
        """Whether it can be right though an operand is wrong."""
        return self._among(_DISCARDING) | (self.table.column("result")[self.site] > 0)

    @cached_property
    def derived(self) -> Mask:
        """Whether it depends on the data or the weights, as masks and counters do not."""
        derived = (self.given & self.is_float).tolist()
        for value, operands in enumerate(self.operands):
            derived[value] = derived[value] or any(derived[each] for each in operands)
        return np.array(derived, bool)

    @cached_property
    def rounding(self) -> float:
        """The relative spacing of the coarsest type in which much is computed."""
        spacing = np.array([ops.epsilon(dtype.name) for dtype in dtypes.ALL])
        used = spacing[self.columns.dtype[self.telling & self.computes]]
        return float(np.quantile(used, 0.8, method="higher")) if len(used) else 0.0

    def behind(self, values: Iterable[int], through: Mask) -> Iterator[int]:
        """The operands of `values`, and theirs for as long as they are in `through`."""
        pending, seen = list(values), set()
        for value in pending:
            for operand in self.operands[value]:
                if operand not in seen:
                    seen.add(operand)
                    yield operand
                    pending += [operand] * bool(through[operand])


def _graph(records: Columns) -> tuple[Ints, Ints, list[list[int]], list[int]]:
    """Each value's site, record and operands, and the values that the program returns."""
    flow, width = Flow(records), len(records.table.sites)
    keys = (records.frame * width + records.site).tolist()
    edges: dict[int, list[int]] = {}
    results = arrays_of(records.table)
    pending = list({*keys, *results})
    while pending:
        edges |= {key: [] for key in pending}
        frame, site = np.divmod(np.array(pending, np.int64), width)
        user, site, frame = flow.back(site, frame)
        found = (frame * width + site).tolist()
        for i, operand in zip(user.tolist(), found, strict=True):
            edges[pending[i]].append(operand)
        pending = [key for key in set(found) if key not in edges]

    place: dict[int, int] = {}
    entered = set()
    for key in (*keys, *results):
        stack = [key]
        while stack:
            if (top := stack[-1]) in entered:
                place.setdefault(stack.pop(), len(place))
            else:
                entered.add(top)
                stack += [each for each in edges[top] if each not in entered]
    record = np.full(len(place), NONE)
    record[[place[key] for key in keys]] = np.arange(len(keys))
    operands = [[place[each] for each in edges[key]] for key in place]
    return np.array(list(place), np.int64) % width, record, operands, [place[i] for i in results]
