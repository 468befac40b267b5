"""The sites of every table on a page, under one numbering, with what the scripts show of each."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hlosum.analysis.diff.align import align
from hlosum.analysis.training.ranges import layer_of
from hlosum.exports.query import BY_SITE
from hlosum.exports.view import Arrays
from hlosum.formats.sites import NONE, Origin, Site, SiteTable
from hlosum.traces.columns import Ints
from hlosum.traces.display import words
from hlosum.traces.text import printable


class Sites:
    """Number 0 stands for no site, where a run lacks a row's record."""

    def __init__(self, tables: Iterable[SiteTable]) -> None:
        self._tables = list(dict.fromkeys(tables))
        self._starts = np.cumsum([1, *(len(table.sites) for table in self._tables)])
        self.first = dict(zip(self._tables, self._starts.tolist(), strict=False))
        """The number of each table's site 0."""
        self._tracks = np.arange(self._starts[-1])

    def follow(self, tables: Sequence[SiteTable]) -> None:
        """Give a site one track through all the programs that a function was compiled to."""
        for n, table in enumerate(tables[1:]):
            tracks = self._tracks[self.first[table] :][: len(table.sites)]
            for earlier in dict.fromkeys((tables[n], tables[0])):
                found = align(table, earlier)
                tracks[found != NONE] = self._tracks[self.first[earlier] + found[found != NONE]]

    def described(self, numbers: Ints) -> tuple[Arrays, list[str]]:
        """A column for each field of those sites; and the texts, which columns give by position."""
        owners = (self._starts.searchsorted(numbers, side="right") - 1).tolist()
        texts: dict[str, int] = {"": 0}
        fields: dict[str, list[Any]] = {name: [0] for name in ("id", "size", *_TEXTS)}
        keys: dict[str, list[Any]] = {name: [] for name in BY_SITE}
        for number, owner in zip(numbers[1:].tolist(), owners[1:], strict=True):
            table = self._tables[owner]
            site = table.sites[number - self.first[table]]
            fields["id"].append(number - self.first[table])
            fields["size"].append(site.size)
            for name, text in zip(_TEXTS, _texts(table, site), strict=True):
                fields[name].append(texts.setdefault(text, len(texts)))
            for name, key in BY_SITE.items():
                keys[name].append(key(site))
        for name, values in keys.items():
            rank = {value: n for n, value in enumerate(sorted(set(values)))}
            fields[f"{name}Rank"] = [0, *map(rank.__getitem__, values)]
        columns = {name: np.array(values) for name, values in fields.items()}
        return columns | {"track": self._tracks[numbers]}, list(map(printable, texts))


_TEXTS = ("op", "type", "source", "name", "place", "stack", "code", "fused", "layer")


def _texts(table: SiteTable, site: Site) -> tuple[str, ...]:
    """The first four are short forms, for the table."""
    origin = site.origin
    fused = (f"{each.op} {words.source_of(each)}".strip() for each in site.fused)
    return (
        words.op_of(site), words.type_of(site), words.source_of(origin),
        origin.name.removeprefix(f"jit({table.name})/"), _place(origin), origin.name, origin.text,
        ", ".join(dict.fromkeys(fused)), layer_of(site),
    )  # fmt: skip


def _place(origin: Origin) -> str:
    return f"{origin.op} at {origin.file}:{origin.line}" if origin.file else origin.op
