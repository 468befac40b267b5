"""The NaN that JAX fills in for an index that is out of bounds."""

from __future__ import annotations

from collections.abc import Callable

from hlosum.analysis import ops
from hlosum.analysis.nan.origins import Operands, Stats
from hlosum.formats.sites import Site
from hlosum.traces.flow import Flow, Node

_NUMBER_KEEPING = ops.PLUMBING | {"transpose"}


def gather_behind(flow: Flow, node: Node) -> Node | None:
    """The gather whose elements this select replaces with its constant."""
    if ops.inside(flow.sites[node[0]]) != ["select"] or flow.sites[node[0]].fused:
        return None
    arms = flow.operands(node)[1:]
    return next((arm for arm in arms if ops.inside(flow.sites[arm[0]]) == ["gather"]), None)


def fills(site: Site, operands: Operands) -> bool:
    """Whether a kernel has a gather with a check of its bounds, and no other way to a NaN."""
    names, seen = set(ops.inside(site)), [each for each in operands if each]
    other = any(each.inf for each in seen) or (
        "divide" in names and any(x.zero for x in seen if "float" in x.site.dtype)
    )
    return {"select", "gather"} <= names and not other


def why(flow: Flow, node: Node, stats: Callable[[Node], Stats | None]) -> str:
    """The index and the size, as far as the records tell."""
    if (gather := gather_behind(flow, node)) is None:
        given = [
            each for each in map(stats, flow.operands(node)) if each and "int" in each.site.dtype
        ]
        reach = "".join(f": its indices run from {x.low:.0f} to {x.high:.0f}" for x in given[:1])
        return f"An index seems to be out of bounds, which JAX fills with NaN{reach}."
    source, indices = flow.operands(gather)
    axes, shape = flow.sites[gather[0]].traits.axes, flow.sites[source[0]].shape
    sizes = [shape[axis] for axis in axes[0]] if axes else list(shape)
    columns = flow.operands(indices) if _is(flow, indices, "concatenate") else [indices]
    if len(columns) != len(sizes):
        columns, sizes = [indices] * len(sizes), sorted(sizes, reverse=True)
    for column, size in zip(columns, sizes, strict=True):
        if (
            found := stats(_as_written(flow, column))
        ) and not -size <= found.low <= found.high < size:
            index = found.high if found.high >= size else found.low
            return f"Index {index:.0f} is out of bounds for size {size}, so JAX fills in a NaN."
    return f"An index is out of bounds for shape {list(shape)}, so JAX fills in a NaN."


def _is(flow: Flow, node: Node, op: str) -> bool:
    return ops.inside(flow.sites[node[0]]) == [op]


def _as_written(flow: Flow, node: Node) -> Node:
    """Before JAX reshapes it, and adds the size to what is negative."""
    while operands := flow.operands(node):
        wraps = _is(flow, node, "select") and _is(flow, operands[1], "add")
        if wraps and operands[2] in flow.operands(operands[1]):
            node = operands[2]
        elif _NUMBER_KEEPING.issuperset(ops.inside(flow.sites[node[0]])):
            node = operands[0]
        else:
            break
    return node
