"""How long the kernel level may wait to read a buffer, so that several share a call.

Buffers are assigned after the pass, so a late read keeps its buffer alive and whole, at some cost
in memory. The exception is a buffer that XLA has already decided to write in place.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import accumulate

from hlosum.dialects import hlo

type Key = tuple[int, int]
"""The id of the instruction that writes a buffer, and which of its results that is."""

_WRITES_ITS_OWN = {"dot", "convolution", "copy", "custom-call", "fusion"}
_IN_PLACE = {"dynamic-update-slice", "scatter", "sort", "custom-call"}


class Patience:
    """Follows one computation's schedule."""

    def __init__(self, module: hlo.Module, computation: hlo.Computation) -> None:
        self._module, order = module, computation.order
        self._rank = {op.id: i for i, op in enumerate(order)}
        self._donated = module.donated if computation is module.entry else set()
        self._buffers: dict[int, list[Key]] = {}
        self._operands: dict[int, set[Key]] = {}
        self._last_use: dict[Key, float] = {}
        self._bytes: dict[Key, int] = {}
        for i, op in enumerate(order):
            operands = computation.operands(op)
            self._buffers[op.id] = list(self._behind(op, operands))
            if op.opcode not in hlo.FREE:
                self._operands[op.id] = {key for x in operands for key in self._buffers[x.id]}
                self._last_use |= dict.fromkeys([*self._operands[op.id], *self._buffers[op.id]], i)
        kept = [computation.root, *computation.parameters]
        self._last_use |= {key: math.inf for op in kept for key in self._buffers[op.id]}
        changes = [0] * (len(order) + 1)
        for key, size in self._bytes.items():
            changes[self._rank[key[0]]] += size
            changes[int(min(self._last_use.get(key, 0) + 1, len(order)))] -= size
        self._live = list(accumulate(changes))
        self._peak = max(self._live)
        self._own: dict[int, bool] = {}
        self._waiting: set[Key] = set()
        self._urgent = False

    def _behind(self, op: hlo.Instruction, operands: list[hlo.Instruction]) -> Iterator[Key]:
        """The buffers that `op`'s result may be."""
        given = [self._buffers[each.id] for each in operands]
        if op.opcode == "get-tuple-element" and operands[0].opcode not in hlo.FREE:
            yield given[0][op.tuple_index]
        elif op.opcode in hlo.FREE and op.opcode != "parameter":
            yield from (key for each in given for key in each)
        else:
            for i, shape in enumerate(op.shape.tuple_shapes or [op.shape]):
                self._bytes[op.id, i] = hlo.stored_bits(shape) // 8
                yield op.id, i

    def hold(self, op: hlo.Instruction, path: tuple[int, ...]) -> None:
        """A result of `op` now waits to be read."""
        self._waiting |= {key for key in self._buffers[op.id] if not path or key[1] == path[0]}
        # What shares memory with an argument or an earlier value may be overwritten unannounced.
        if op.opcode == "parameter":
            self._urgent |= op.parameter_number in self._donated
        else:
            self._urgent |= not self._writes_its_own(op)

    def release(self) -> None:
        self._waiting, self._urgent = set(), False

    def ends_before(self, op: hlo.Instruction) -> bool:
        """Whether what waits has to be read before `op` runs."""
        if self._urgent:
            return True
        if not self._waiting.isdisjoint(self._operands[op.id]) and not self._writes_its_own(op):
            return True
        now = self._rank[op.id]
        extra = sum(self._bytes[key] for key in self._waiting if self._last_use[key] <= now)
        return extra > (self._peak - self._live[now]) // 4

    def _writes_its_own(self, op: hlo.Instruction) -> bool:
        def inside(outer: hlo.Instruction) -> Iterator[str]:
            for inner in (x for each in self._module.called(outer) for x in each.order):
                yield inner.opcode
                yield from inside(inner)

        if op.id not in self._own:
            plain = op.opcode in _WRITES_ITS_OWN and not op.aliases
            self._own[op.id] = plain and _IN_PLACE.isdisjoint(inside(op))
        return self._own[op.id]
