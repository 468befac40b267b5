"""Sites that were aligned, and that the records show not to be the same value.

Two releases of JAX may spell one derivative with different ops, some of which look alike. Their
values then differ grossly, and agree again by the end of the line. A bug does not heal like that.
"""

from __future__ import annotations

import numpy as np

from hlosum.analysis import ops
from hlosum.analysis.diff import roots
from hlosum.analysis.diff.estimate import Mask
from hlosum.analysis.diff.pairs import Alignment, Pairs
from hlosum.formats.sites import NONE, SiteTable

_GROSS = 1e-4
"""A relative error that float32 rounding seldom gives. For narrower types, 16 roundings."""


def mispaired(pairs: Pairs) -> Mask:
    """For each site of `a`, whether it is better left unmatched."""
    alignment, table = pairs.alignment, pairs.alignment.a
    gross = np.zeros(len(table.sites), bool)
    if alignment.same_program or not table.measured:
        return gross
    worst = np.zeros(len(gross))
    np.fmax.at(worst, pairs.a.site, pairs.error)
    for i in np.flatnonzero(worst > _GROSS).tolist():
        kinds = table.sites[i].dtype, alignment.b.sites[alignment.sites[i]].dtype
        gross[i] = worst[i] > 16 * max(map(ops.epsilon, kinds))
    if not gross.any():
        return gross
    candidates = gross.copy()
    # Any two kernels may hold different ops, and any two corners different data.
    if table.level == alignment.b.level == "op" and not alignment.cropped:
        taken = np.isin(np.arange(len(alignment.b.sites)), alignment.sites)
        reworked = _lines(table, alignment.sites == NONE) | _lines(alignment.b, ~taken)
        at = np.flatnonzero(gross).tolist()
        reworked |= {table.sites[i].origin.text for i in at if _rewired(alignment, i)}
        for i in at:
            candidates[i] = table.sites[i].origin.text in reworked
    candidates[[i for i, site in enumerate(table.sites) if ops.is_argument(site)]] = False
    unseen = alignment.observed == NONE
    results = [i for i in table.results if i != NONE and (gross[i] or unseen[i])]
    lasting = np.where(gross & ~candidates, 0, roots.NEVER)
    lasting[results] = 0
    lasting = roots.graph_of(table).spread(lasting, candidates | unseen, backwards=True)
    return candidates & (lasting != 0)


def _rewired(alignment: Alignment, number: int) -> bool:
    theirs = alignment.b.sites[alignment.sites[number]].operands
    return tuple(alignment.sites[list(alignment.a.sites[number].operands)]) != theirs


def _lines(table: SiteTable, unmatched: Mask) -> set[str]:
    sites = (table.sites[i] for i in np.flatnonzero(unmatched).tolist())
    return {site.origin.text for site in sites if site.operands and not ops.is_plumbing(site)}
