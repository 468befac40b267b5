"""What each value of a step is for, from the dataflow: a loss, a weight or a batch, a schedule."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from hlosum.analysis.diff.roots import NEVER, graph_of
from hlosum.analysis.training.history import Mask, Values
from hlosum.formats import dtypes
from hlosum.formats.sites import ARGUMENT, NONE, RESULT, SiteTable


def reached(table: SiteTable, starts: Mask, *, backwards: bool = False) -> Mask:
    """The sites that depend on `starts`, or that those depend on; and `starts` themselves."""
    times, anywhere = np.where(starts, 0, NEVER), np.ones(len(starts), bool)
    return graph_of(table).spread(times, anywhere, backwards=backwards) == 0


class Dataflow:
    """Of one program. Each mask has a place for each site."""

    def __init__(self, table: SiteTable) -> None:
        sites = table.sites
        floats = np.array([bool(s.dtype) and dtypes.BY_NAME[s.dtype].is_float for s in sites], bool)
        scalars = floats & (table.column("size") == 1)
        self.arguments = np.array([site.origin.op == ARGUMENT for site in sites], bool)
        self.results = np.zeros(len(sites), bool)
        self.results[[i for i in table.results if i != NONE]] = True
        arrays = self.arguments & (table.column("size") > 1)
        of_data = reached(table, arrays)
        stacks = [
            sites[s.operands[0] if s.origin.op == RESULT else i].origin.name
            for i, s in enumerate(sites)
        ]
        transposed = _mask("transpose(" in name for name in stacks)
        # XLA computes once what both passes need, such as indices, under either's name.
        backward = transposed & floats & reached(table, arrays & floats)
        self.trains, before_backward = bool(backward.any()), ~reached(table, backward)
        before_backward |= _mask("jvp(" in name for name in stacks) & ~transposed
        self.schedules = scalars & ~of_data
        self.losses = self.results & scalars & of_data & before_backward
        self.read = reached(table, self.losses | backward, backwards=True)
        """What a loss or a gradient is computed from, which leaves out an optimiser's state."""
        self.forward = self.read & before_backward
        self.names = {
            sites[i].origin.name for i in np.flatnonzero(self.arguments & self.read).tolist()
        }


class Roles:
    """Of one function. Each mask has a place for each column."""

    def __init__(self, values: Values, flows: Mapping[SiteTable, Dataflow]) -> None:
        """`flows` are those of the whole run: one function may update what another reads."""

        def columns(name: str) -> Mask:
            found = np.zeros(len(values.sites) + 1, bool)
            for table, column_of in values.columns.items():
                found[column_of[getattr(flows[table], name)]] = True
            return found[:-1]

        arguments, self.results = columns("arguments"), columns("results")
        self.losses, self.schedules = columns("losses"), columns("schedules")
        self.trains = any(flows[table].trains for table in values.columns)
        names = set().union(*(flow.names for flow in flows.values())) - {""}
        fed = _mask(s.origin.op == RESULT and s.origin.name in names for s in values.sites)
        inputs = (arguments & columns("read")) | fed
        if not any(flow.read.any() for flow in flows.values()):  # a simulation, or inference
            inputs = arguments | self.results
        self.inputs = inputs & values.is_float & ~values.is_scalar
        """The weights and the batch."""
        self.widths = np.array([max(site.shape, default=1) or 1 for site in values.sites])
        self.forward = (columns("forward") | inputs) & values.is_float


def _mask(flags: Iterable[bool]) -> Mask:
    return np.fromiter(flags, bool)
