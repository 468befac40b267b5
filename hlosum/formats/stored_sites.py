"""Sites as the columns that they were stored in. A `Site` is made when someone looks at it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlosum.formats import dtypes, log
from hlosum.formats.sites import NONE, UNRECORDED, Kind, Origin, Site, Sites


class StoredOrigins:
    """`columns` has a row for each field of `Origin`: lines, and indices into `strings`."""

    def __init__(self, columns: NDArray[Any], strings: Sequence[str]) -> None:
        self._columns, self._strings, self._made = columns, strings, dict[int, Origin]()
        named = np.delete(columns, Origin._fields.index("line"), axis=0)
        if ((named < 0) | (named >= len(strings))).any():
            raise ValueError("an op's name is missing")

    def __len__(self) -> int:
        return int(self._columns.shape[1])

    def __getitem__(self, index: int) -> Origin:
        if (origin := self._made.get(index)) is None:
            op, name, file, line, text = self._columns[:, index].tolist()
            words = self._strings
            origin = self._made[index] = Origin(
                words[op], words[name], words[file], line, words[text]
            )
        return origin


class StoredSites(Sites):
    """`columns` has a row for each field of `Site`. A field with a pool holds indices into it,
    and `operands` holds how many of `edges` are the site's."""

    def __init__(
        self, columns: NDArray[Any], pools: Mapping[str, Sequence[Any]], edges: NDArray[Any]
    ) -> None:
        self._columns, self._pools = dict(zip(Site._fields, columns, strict=True)), pools
        self._edges = edges
        self._starts = np.append(0, np.cumsum(self._columns["operands"], dtype=np.int64))
        self._made: dict[int, Site] = {}

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._all[index]
        if (site := self._made.get(index)) is None:
            if len(self._made) > len(self) // 16:  # one by one costs far more than all at once
                return self._all[index]
            number = range(len(self))[index]
            site = self._made[index] = self._make(number, number + 1)[0]
        return site

    def __iter__(self) -> Iterator[Site]:
        return iter(self._all)

    @cached_property
    def _all(self) -> tuple[Site, ...]:
        return self._make(0, len(self))

    def _make(self, begin: int, end: int) -> tuple[Site, ...]:
        fields = {name: column[begin:end].tolist() for name, column in self._columns.items()}
        for name in fields.keys() & self._pools.keys():
            fields[name] = map(self._pools[name].__getitem__, fields[name])
        edges = tuple(self._edges[self._starts[begin] : self._starts[end]].tolist())
        bounds = (self._starts[begin : end + 1] - self._starts[begin]).tolist()
        fields["operands"] = map(edges.__getitem__, map(slice, bounds, bounds[1:]))
        return tuple(map(Site._make, zip(*fields.values(), strict=True)))

    def _each(self, name: str, function: Callable[[Any], int]) -> NDArray[np.int64]:
        return np.array(list(map(function, self._pools[name])), np.int64)[self._columns[name]]

    def column(self, name: str) -> NDArray[np.int64]:
        kind = self._columns["kind"]
        if name == "has_records":
            found = (self._each("skip", bool) == 0) & ~np.isin(kind, UNRECORDED)
        elif name == "dtype_number":
            found = self._each("dtype", lambda dtype: dtypes.NUMBERS.get(dtype, NONE))
        else:
            found = self._each("shape", math.prod) if name == "size" else self._columns[name]
        return found.astype(np.int64)

    def edges(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        users = np.repeat(np.arange(len(self)), self._columns["operands"])
        return self._edges.astype(np.int64), users

    def check(self, rows: log.RowFormat, *, measured: bool) -> None:
        """Refuse references that would send a reader in circles or off the table."""
        columns, number = self._columns, np.arange(len(self))
        for name in columns.keys() & self._pools.keys():
            if ((columns[name] < 0) | (columns[name] >= len(self._pools[name]))).any():
                raise ValueError(f"a site's {name} is missing")
        if (columns["operands"] < 0).any() or self._starts[-1] != len(self._edges):
            raise ValueError("its operands do not add up")
        shapes = (self._pools["shape"][i] for i in np.unique(columns["shape"]).tolist())
        if any(min(shape, default=0) < 0 or math.prod(shape) >= 2**63 for shape in shapes):
            raise ValueError("a shape is impossible")
        kind, loop, follows = columns["kind"], columns["loop"], columns["follows"]
        wrong = (loop < NONE) | (loop >= number) | (follows < NONE) | (follows >= number)
        wrong |= (loop != NONE) & (kind.take(loop, mode="clip") != Kind.ENTER)
        wrong |= (loop == NONE) & np.isin(kind, [Kind.NEXT, Kind.CARRY])
        wrong |= self._each("known", lambda row: len(row) not in (0, 4 * rows.words)) > 0
        unknown = self._each("dtype", lambda name: name not in dtypes.BY_NAME) > 0
        wrong |= unknown & (self._each("dtype", bool) + measured * self.column("has_records") > 0)
        operands, users = self.edges()
        reach = np.where(kind == Kind.CARRY, len(self), number)[users]
        wrong[users[(operands < 0) | (operands >= reach)]] = True
        if wrong.any():
            raise ValueError(f"site {wrong.argmax()} is inconsistent")
