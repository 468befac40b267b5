"""The values that a program's own checks test, as `equinox.error_if` and checkify do."""

from __future__ import annotations

import numpy as np

from hlosum.analysis import ops
from hlosum.formats.sites import Kind, SiteTable


def tested(table: SiteTable) -> set[int]:
    """The float sites behind a condition that guards a call of Python, or is only handed to one.

    A call with no results has no site, so what it is handed seems to have no users.
    """
    sites, used = table.sites, {*table.edges()[0].tolist(), *table.results}
    calls = np.cumsum([site.traits.calls_python for site in sites])
    pending = [i for i, site in enumerate(sites) if site.dtype == "bool" and i not in used]
    for i, site in enumerate(sites):
        if site.kind == Kind.MERGE and site.operands and calls[i] > calls[site.operands[0]]:
            pending.append(site.operands[0])
    found, seen = set(), set()
    while pending:
        if (number := pending.pop()) not in seen:
            seen.add(number)
            if sites[number].dtype and ops.epsilon(sites[number].dtype):
                found.add(number)
            else:
                pending += sites[number].operands
    return found
