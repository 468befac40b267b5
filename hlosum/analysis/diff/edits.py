"""Causes that are edits: an op that only one of two programs has."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from hlosum.analysis import ops, wording
from hlosum.analysis.diff.pairs import BITS
from hlosum.analysis.diff.sides import Sides, both, placed_at
from hlosum.analysis.report import Cause
from hlosum.formats import dtypes
from hlosum.formats.sites import Site, SiteTable
from hlosum.traces.flow import Flow
from hlosum.traces.record import Record, record_at


def among_ops(sides: Sides, pair: int) -> Cause | None:
    """An op before it that only one program has, and whose value the other never computes."""
    pairs, alignment = sides.pairs, sides.pairs.alignment
    if {alignment.a.level, alignment.b.level} != {"op"}:
        return None
    parts, own = (pairs.part_a, pairs.part_b), (pairs.index_a[pair], pairs.index_b[pair])
    regions, values, shared = [], [], []
    paired = alignment.sites >= 0, np.isin(np.arange(len(alignment.b.sites)), alignment.sites)
    for side, flow in enumerate(sides.flows):
        inputs, passed = flow.upstream(flow.node(own[side]), partial(sides.is_paired, side))
        region = [i for i in map(flow.index, passed) if i is not None]
        regions.append([i for i in region if not paired[side][flow.columns.site[i]]])
        values.append(set(flow.columns.take(inputs + region).checksum.tolist()))
        shared.append(inputs)
    alike = pairs.how[pair] == BITS  # or rounding to another dtype is the point
    edits: dict[int, Record] = {}
    for side in (0, 1):
        columns = sides.flows[side].columns
        # The last op to take what the other program passes on is the edit. What only feeds that
        # op, such as a whole residual branch, the other program drops as unused.
        passed_on = {i for i in shared[side] if int(columns.checksum[i]) in values[1 - side]}
        for index in sorted(regions[side], key=partial(_nearest, sides.flows[side], passed_on)):
            number = int(columns.site[index])
            site = columns.table.sites[number]
            changes = not ops.is_plumbing(site) or (alike and _narrows(sides, side, number))
            new = int(columns.take([index]).checksum[0]) not in values[1 - side]
            if changes and new and site.operands and not ops.is_literal(columns.table, number):
                edits[side] = record_at(parts[side], index)
                break
    if edits:
        side, seen = max(edits), sides.at(pair, "edit", "")
        why = f"Only program {'ab'[side]} has this op, and what follows differs."
        if len(edits) == 2:
            side, why = 0, f"Program b has {wording.place(edits[1])} instead."
        return replace(
            seen,
            record=edits[side],
            other=edits.get(1 - side),
            why=why,
            shows_at=both(seen),
            in_b=bool(side),
        )
    ours, theirs = sides.sites[pairs.a.site[pair]], alignment.b.sites[pairs.b.site[pair]]
    if ours.origin.op != theirs.origin.op:
        return sides.at(pair, "edit", f"Program b has {wording.place(theirs.origin)} instead.")
    if (
        alike
        and not any(regions)
        and _constants(alignment.a, ours) != _constants(alignment.b, theirs)
    ):
        return sides.at(pair, "edit", "The programs give this op different constants.")
    if values[0] != values[1] and not any(regions) and alike:
        inputs = sides.inputs(pair)
        if not pairs.unequal[inputs].any() and (pairs.how[inputs] == BITS).all():
            return sides.at(pair, "edit", "The programs give this op different operands.")
    return None


def _constants(table: SiteTable, site: Site) -> list[str]:
    """As they are spelled, which a filter does not hide."""
    sources = (ops.source(table, i) for i in site.operands)
    return [table.sites[i].attributes for i in sources if ops.is_literal(table, i)]


def _nearest(flow: Flow, passed_on: set[int], index: int) -> tuple[bool, int]:
    operands = (flow.recorded(node) for node in flow.operands(flow.node(index)))
    joins = any(node and flow.index(node) in passed_on for node in operands)
    return not joins, -index if joins else index


def in_kernels(sides: Sides, pair: int, cause: Cause) -> Cause | None:
    """An op that only one program has, in this kernel or in unmatched ones just before it."""
    pairs = sides.pairs
    a, b = pairs.alignment.a, pairs.alignment.b
    if a.fingerprint == b.fingerprint or a.level != b.level or cause.other is None:
        return None
    inside = []
    for side, index in enumerate((pairs.index_a[pair], pairs.index_b[pair])):
        flow = sides.flows[side]
        node = flow.node(index)
        passed = flow.upstream(node, partial(sides.is_paired, side))[1]
        origins = (op for n, _ in sorted([node, *passed]) for op in flow.sites[n].fused)
        inside.append(
            {(op.op, op.text, op.name.partition("/")[2]): op for op in origins if op.file}
        )
    for side, record in ((1, cause.other), (0, cause.record)):
        only = [op for key, op in inside[side].items() if key not in inside[1 - side]]
        if only := [op for op in only if ops.plain(op.op) not in ops.MOVING]:
            why = f"Only program {'ab'[side]} has this {only[0].op}, in or before this kernel."
            return replace(
                cause, kind="edit", record=placed_at(record, only[0]), other=None, why=why,
                certain=False, suspects=(*only[1:], *cause.suspects), in_b=bool(side),
                shows_at=both(cause),
            )  # fmt: skip
    return None


def _narrows(sides: Sides, side: int, number: int) -> bool:
    sites = sides.flows[side].sites
    before, after = (dtypes.BY_NAME[sites[i].dtype] for i in (*sites[number].operands, number))
    return after.bits < before.bits or after.is_float < before.is_float
