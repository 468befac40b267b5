"""A site table for the logs of one XLA module.

XLA reads a thunk's inputs before it, and its inputs and outputs after it. These become the sites
of a kernel: `BEFORE`, `VALUE` and `AFTER`. It logs nothing but checksums, and no dataflow.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlosum.formats import log
from hlosum.formats.sites import NONE, Kind, Origin, Site, SiteTable, Skip
from hlosum.traces.part import Part
from hlosum.traces.xla import schema as schema

_COLLECTIVE = re.compile("All|Collective|ReduceScatter|Send|Recv|PartitionId|ReplicaId|Nvshmem")


class Log(NamedTuple):
    execution: int
    entries: NDArray[Any]
    algorithm: str
    complete: bool


def _words(site: NDArray[np.int64], checksum: NDArray[np.uint32], appended: int) -> log.Words:
    words = np.zeros((log.HEAD + len(site), log.VERSION_1.words), np.uint32)
    words[log.HEAD :, log.TAG], words[log.HEAD :, log.CHECKSUM] = site + 1, checksum
    words[0, log.CURSOR] = appended
    return words


class Module:
    """One site table for all of a module's logs."""

    def __init__(
        self, name: str, logs: Sequence[Log], thunks: dict[int, tuple[str, str]], devices: int
    ) -> None:
        # A loop's own reads are of its predicate's buffer, which at first holds whatever was there.
        control = [i for i, (_, kind) in thunks.items() if kind == "kWhile"]
        choices = [i for i, (_, kind) in thunks.items() if kind == "kConditional"]

        def meant(e: NDArray[Any]) -> NDArray[Any]:
            return e[~np.isin(e["thunk"], control) & ~(np.isin(e["thunk"], choices) & e["after"])]

        self._logs = [each._replace(entries=meant(each.entries)) for each in logs]
        self._devices = devices
        entries = np.concatenate([each.entries for each in self._logs])
        self._ids = np.unique(entries["thunk"])
        present = set(self._ids.tolist())
        self._order = [i for i in thunks if i in present] + sorted(present - set(thunks))
        self._rank = np.argsort(np.array(self._order, np.uint64))
        self._buffers = np.unique(entries["buffer"])
        self._loops = self._find_loops()
        self._site_of: dict[int, int] = {}
        self._enter: list[int] = []
        sites = self._sites(thunks, entries)
        self._keys = np.array(sorted(self._site_of), np.int64)
        self._site = np.array([self._site_of[key] for key in self._keys.tolist()], np.int64)
        capacity = 3 * max(schema.CAPACITY, *(len(each.entries) for each in logs))  # with markers
        digest = hashlib.sha256(repr((name, thunks, sites)).encode()).hexdigest()[:32]
        self.table = SiteTable(
            name, "kernel", tuple(sites), (), capacity, False, digest, digest,
            algorithm=logs[0].algorithm,
        )  # fmt: skip
        self._table_of_size = cache(lambda rows: replace(self.table, capacity=rows))

    def executions(self) -> list[tuple[int, list[Log]]]:
        """Each device dumps a log of its own, in no fixed order and without its name. Sorting
        them by their contents pairs the same device's logs in two runs that start alike."""

        def contents(each: Log) -> list[int]:
            return self._rows(each)[1].tolist() if self._devices > 1 else []

        ordered = sorted(self._logs, key=lambda each: each.execution)
        once = {each.execution: each for each in ordered}.values()  # as text, and in binary
        groups = groupby(once, lambda each: each.execution // self._devices)
        return [(step, sorted(group, key=contents)) for step, group in groups]

    def part(self, each: Log, device: int, step: int, call: int) -> Part:
        site, checksum = self._rows(each)
        table = self.table if each.complete else self._table_of_size(len(site))
        # XLA does not count what it drops. One row stands for all of it.
        appended = len(site) + (not each.complete)
        return Part(table, partial(_words, site, checksum, appended), device, step, call)

    def _ranks(self, entries: NDArray[Any]) -> NDArray[np.int64]:
        """Twice the thunk's position in the program, plus one for a read after it."""
        return 2 * self._rank[np.searchsorted(self._ids, entries["thunk"])] + entries["after"]

    def _keys_of(self, entries: NDArray[Any]) -> NDArray[np.int64]:
        buffer = np.searchsorted(self._buffers, entries["buffer"])
        return self._ranks(entries) * len(self._buffers) + buffer

    def _jumps(self, entries: NDArray[Any]) -> NDArray[np.intp]:
        """The entries at which the program goes back to a thunk that has run already."""
        rank, run = self._ranks(entries), entries["run"]
        back = (rank[1:] < rank[:-1]) | ((rank[1:] == rank[:-1]) & (run[1:] != run[:-1]))
        again = np.ones(len(entries), bool)
        again[np.unique(self._keys_of(entries), return_index=True)[1]] = False
        return np.flatnonzero(back & again[1:]) + 1

    def _find_loops(self) -> NDArray[np.int64]:
        """The loop of each thunk, or `NONE`. XLA does not log loops, so they are inferred from
        the jumps, and nested ones count as one."""
        edges = np.zeros(2 * len(self._order) + 1, np.int64)
        for each in self._logs:
            rank, at = self._ranks(each.entries), self._jumps(each.entries)
            np.add.at(edges, rank[at] & ~1, 1)
            np.add.at(edges, rank[at - 1] | 1, -1)
        open_loops = np.cumsum(edges)
        inside, continued = open_loops[:-1:2] > 0, np.append(False, open_loops[1:-2:2] > 0)
        return np.where(inside, np.cumsum(inside & ~continued[: len(inside)]) - 1, NONE)

    def _sites(self, thunks: dict[int, tuple[str, str]], entries: NDArray[Any]) -> list[Site]:
        keys, width = self._keys_of(entries), len(self._buffers)
        present, inverse = np.unique(keys, return_inverse=True)
        totals = np.zeros(len(present), np.uint64)
        np.add.at(totals, inverse, entries["checksum"].astype(np.uint64))
        total_of = dict(zip(present.tolist(), totals.tolist(), strict=True))
        sites: list[Site] = []
        for rank, group in groupby(present.tolist(), lambda key: key // (2 * width)):
            name, kind = thunks.get(self._order[rank], ("", ""))
            origin = Origin(name or f"thunk {self._order[rank]}", f"thunk {self._order[rank]}")
            if self._loops[rank] == len(self._enter):
                self._enter.append(len(sites))
                sites += [Site(Kind.ENTER, Origin("while"))]
                sites += [Site(Kind.NEXT, Origin("while"), loop=self._enter[-1])]
            base = Site(
                Kind.VALUE, origin, attributes=kind, per_device=self._devices > 1, conditional=True,
                loop=NONE if self._loops[rank] == NONE else self._enter[-1],
                collective=bool(_COLLECTIVE.search(kind)),
            )  # fmt: skip
            mine = list(group)
            before = [key for key in mine if key // width % 2 == 0]
            read_before = set(before)
            later = [key for key in mine if key not in read_before]
            again = [key for key in later if key - width in read_before]
            written = [key for key in later if key - width not in read_before]
            for key in before:
                self._add(sites, key, base._replace(kind=Kind.BEFORE))
            inputs = [self._site_of[key] for key in before]
            # An input that shares its memory with an output is listed as a second output.
            if len({total_of[key] for key in written}) < len(written):
                inputs.append(len(sites))
                sites.append(base._replace(skip=Skip.UNREAD_BY_XLA))
            for key in written:
                self._add(sites, key, base._replace(operands=tuple(inputs)))
            for key in again:
                read = (self._site_of[key - width],)
                self._add(sites, key, base._replace(kind=Kind.AFTER, operands=read))
        return sites

    def _add(self, sites: list[Site], key: int, site: Site) -> None:
        self._site_of[key] = len(sites)
        sites.append(site._replace(result=int(self._buffers[key % len(self._buffers)]) % 2**31))

    def _rows(self, each: Log) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
        """The sites and checksums of a log's rows, with the loops' markers, in program order."""
        entries = each.entries
        site = self._site[np.searchsorted(self._keys, self._keys_of(entries))]
        loop, enter = self._loops[self._ranks(entries) // 2], np.array(self._enter, np.int64)
        at = self._jumps(entries)
        jumped = np.zeros(len(entries), np.int64)
        jumped[at] = 1
        trip = np.zeros(len(entries), np.int64)
        entered = np.unique(loop[loop != NONE])
        for each_loop in entered:
            trip[loop == each_loop] = np.cumsum(jumped[loop == each_loop])
        start = site.copy()
        start[loop != NONE] = enter[loop[loop != NONE]]
        markers = np.concatenate([enter[entered], start[at] + 1])
        start = np.concatenate([start, enter[entered], start[at]])
        trip = np.concatenate([trip, np.zeros_like(entered), trip[at]])
        site = np.concatenate([site, markers])
        order = np.lexsort((site, trip, start))
        return site[order], np.append(entries["checksum"], np.zeros(len(markers), "u4"))[order]
