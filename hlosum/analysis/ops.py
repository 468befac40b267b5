"""What the verdicts know about ops, under one name for StableHLO's and HLO's spellings."""

from __future__ import annotations

from functools import cache

import ml_dtypes

from hlosum.formats import dtypes
from hlosum.formats.sites import ARGUMENT, Kind, Site, SiteTable


def _set(names: str) -> frozenset[str]:
    return frozenset(names.split())


PLUMBING = _set("convert broadcast reshape copy sharding_constraint reshard optimization_barrier")
"""Ops that come and go with dtypes, shardings and releases, and leave the numbers as they are."""
SELECTING = _set(
    "select slice dynamic_slice dynamic_update_slice gather scatter select_and_scatter pad top_k"
)
"""Ops that may leave out some of their operands' elements."""
MOVING = (PLUMBING | SELECTING | _set("transpose concatenate reverse iota constant compare")) - {
    "scatter",
    "select_and_scatter",
}
"""Ops that do no arithmetic."""
SUMMING = _set("dot convolution reduce reduce_window all_reduce reduce_scatter scatter fft")
"""Ops whose rounding depends on the order of a sum, which the compiler chooses."""
ELEMENTWISE = _set(
    "abs add atan2 cbrt ceil clamp convert cosine divide exponential exponential_minus_one floor "
    "log log_plus_one logistic maximum minimum multiply negate power remainder rsqrt select sign "
    "sine sqrt square subtract tan tanh acos acosh asin atanh cosh sinh erf erf_inv lgamma digamma "
    "copy sharding_constraint reshard optimization_barrier reduce_precision"
)

_UNREPEATABLE = _set("custom_call rng infeed recv scatter select_and_scatter all_reduce")
_SPELLINGS = {"broadcast_in_dim": "broadcast", "dot_general": "dot"}


@cache
def plain(op: str) -> str:
    name = op.rpartition(".")[2].replace("-", "_")
    return _SPELLINGS.get(name, name)


def inside(site: Site) -> list[str]:
    """The ops that make a site's value: a kernel has several."""
    return [plain(origin.op) for origin in site.fused or (site.origin,)]


def may_vary(site: Site) -> bool:
    """Whether sound hardware can give it other results for the same inputs."""
    names = inside(site) + ([] if site.dtype else ["custom_call"])
    return site.traits.calls_python or not _UNREPEATABLE.isdisjoint(names)


def is_argument(site: Site) -> bool:
    return site.origin.op == ARGUMENT


def is_plumbing(site: Site) -> bool:
    return site.kind == Kind.VALUE and len(site.operands) == 1 and PLUMBING.issuperset(inside(site))


def source(table: SiteTable, number: int) -> int:
    """The site that a chain of plumbing starts from."""
    while is_plumbing(table.sites[number]):
        number = table.sites[number].operands[0]
    return number


def widens(table: SiteTable, number: int) -> bool:
    """Whether it converts a float to a type with more digits and no less range."""
    site = table.sites[number]
    if site.origin.op != "stablehlo.convert":
        return False
    narrow = table.sites[site.operands[0]].dtype
    return 0 < epsilon(site.dtype) < epsilon(narrow) and largest(site.dtype) >= largest(narrow)


def is_literal(table: SiteTable, number: int) -> bool:
    """Whether it is a constant, perhaps converted or broadcast."""
    return table.sites[source(table, number)].origin.op == "stablehlo.constant"


@cache
def epsilon(dtype: str) -> float:
    described = dtypes.BY_NAME[dtype]
    return 0.0 if described.mantissa is None else 2.0**-described.mantissa


@cache
def largest(dtype: str) -> float:
    return float(ml_dtypes.finfo(dtypes.BY_NAME[dtype].numpy).max)
