"""Which devices must hold the same bits, from the shardings that XLA settled on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hlosum.dialects import compat
from hlosum.formats.sites import ARGUMENT, NONE, SiteTable


def labelled(
    table: SiteTable, executable: compat.Executable, devices: Sequence[Any], trailing: int
) -> SiteTable:
    """A kernel-level table with `Site.replicas` set on its arguments and results."""
    sites, (arguments, results) = list(table.sites), compat.placements(executable)
    del arguments[-1 - trailing]  # the log
    taken = [i for i, site in enumerate(sites) if site.origin.op == ARGUMENT]
    for numbers, placements in ((taken, arguments), (table.results, results[:-1])):
        for number, (aval, sharding) in zip(reversed(numbers), reversed(placements), strict=False):
            if number != NONE and sites[number].dtype:
                sites[number] = sites[number]._replace(replicas=labels(aval, sharding, devices))
    return replace(table, sites=tuple(sites))


def labels(aval: Any, sharding: Any, devices: Sequence[Any]) -> tuple[int, ...]:
    if getattr(getattr(sharding, "spec", None), "unreduced", None):
        return ()
    pieces, seen = sharding.devices_indices_map(aval.shape), dict[str, int]()
    found = tuple(seen.setdefault(str(pieces[device]), len(seen)) for device in devices)
    return found if len(seen) < len(devices) else ()
