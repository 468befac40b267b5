"""A copy of a program with its calls inlined, and each site's value, op and role."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder, meshes
from hlosum.dialects.mlir import module as mlir
from hlosum.formats import dtypes
from hlosum.formats.options import Options
from hlosum.formats.sites import NONE, Kind
from hlosum.rewrite.op import trips
from hlosum.rewrite.op.sites import OpSurvey
from hlosum.rewrite.reference import intent, roles
from hlosum.rewrite.reference.roles import Role
from hlosum.rewrite.survey import Branches, Loop, Step, taps

_DONATIONS = ("jax.buffer_donor", "tf.aliasing_output")


class Listing:
    """Site ids are those of an op-level trace. An edit changes `module`, and so uses it up."""

    def __init__(self, module: ir.Module) -> None:
        self.module = mlir.clone(module)
        with self.module.context, ir.Location.unknown():
            found = OpSurvey(self.module, Options(strict=True))
            _keep_arguments(mlir.entry(self.module))
        self.sites, self.results = found.survey.sites, found.results
        self.values = {tap.site: tap.value for tap in taps(found.steps)}
        self.site_of = {value: site for site, value in self.values.items()}
        self.ops = {
            tap.site: tap.after
            for tap in taps(found.steps)
            if tap.after is not None and self.sites[tap.site].kind == Kind.VALUE
        }
        """The op of each site that is no argument, and no result of a loop or a branch."""
        self.entered = {
            mlir.body(step.op) for step in _branches(found.steps) if step.op.name == meshes.MANUAL
        }
        """The blocks of the manual computations whose values have sites."""
        with self.module.context:
            for site, op in self.ops.items():
                self._open_composite(site, op)
        self.roles = {site: self._role(op) for site, op in self.ops.items()}
        self.loops = [op for op in mlir.walk(mlir.entry(self.module)) if op.name.endswith(".while")]
        for site in (*intent.hashes(self), *intent.bit_tricks(self), *self._counters()):
            self.roles[site] = Role.BITS

    def _role(self, op: ir.Operation) -> Role:
        entered = op.name == meshes.MANUAL and mlir.body(op) in self.entered
        return Role.EXACT if entered else roles.role_of(op)

    def _open_composite(self, site: int, op: ir.Operation) -> None:
        """A composite that stands for a CHLO op is tied to one type, and the op itself is not."""
        if mlir.producer(self.values[site]) != op:  # its first result has been here
            self.ops[site] = mlir.producer(self.values[site])
        elif op.name == "stablehlo.composite" and mlir.attribute(op, "name").startswith("chlo."):
            given = {a.name: a.attr for a in mlir.attributes(op).get("composite_attributes", ())}
            with ir.InsertionPoint(op), op.location:
                kinds = [result.type for result in op.results]
                own = builder.emit(mlir.attribute(op, "name"), list(op.operands), kinds, **given)
            for old, new in zip(op.results, own.results, strict=True):
                number = self.site_of.pop(old)
                old.replace_all_uses_with(new)
                self.site_of[new], self.values[number] = number, new
            self.ops[site] = own

    def _counters(self) -> Iterable[int]:
        """The counter of a loop with a known trip count cannot wrap."""
        for loop in self.loops:
            if trips.trip_count(loop) is not None:
                test = mlir.producer(mlir.terminator(mlir.body(loop)).operands[0])
                assert test is not None
                step = mlir.terminator(mlir.body(loop, 1)).operands[test.operands[0].arg_number]
                yield from [self.site_of[step]] if step in self.site_of else []

    def with_role(self, role: Role) -> list[int]:
        return [site for site, own in self.roles.items() if own is role]

    def dtype(self, site: int) -> dtypes.DType:
        return dtypes.BY_NAME[self.sites[site].dtype]

    def is_backward(self, site: int) -> bool:
        return "transpose(" in self.sites[site].origin.name

    def splat(self, site: int) -> Any:
        """The one number in a constant, or in a broadcast or a conversion of one; else None."""
        op = self.ops.get(site)
        if op is None:
            return None
        if op.name in ("stablehlo.broadcast_in_dim", "stablehlo.convert"):
            return self.splat(self.sites[site].operands[0])
        found = trips.splat_of(op, self.dtype(site)) if op.name == "stablehlo.constant" else None
        return None if found is None else found.item()

    @cached_property
    def _users(self) -> list[list[int]]:
        users: list[list[int]] = [[] for _ in self.sites]
        for number, site in enumerate(self.sites):
            for operand in site.operands:
                users[operand] += [number] * (operand != NONE)
        return users

    def downstream(
        self, sites: Iterable[int], through: Callable[[int, int], bool] = lambda *_: True
    ) -> set[int]:
        """`sites`, and all that they reach by steps for which `through(operand, user)` holds."""
        found = set(sites)
        pending = list(found)
        while pending:
            for user in self._users[source := pending.pop()]:
                if user not in found and through(source, user):
                    found.add(user)
                    pending.append(user)
        return found

    def hands_on(self, site: int) -> bool:
        """Whether its value is one of its operands', moved or picked."""
        return self.roles.get(site, Role.EXACT) is Role.EXACT


def _branches(steps: Sequence[Step]) -> Iterator[Branches]:
    for step in steps:
        if isinstance(step, Loop):
            yield from _branches([*step.condition, *step.body])
        elif isinstance(step, Branches):
            yield step
            yield from _branches([inner for arm in step.arms for inner in arm])


def _keep_arguments(function: ir.Operation) -> None:
    """A copy runs many times on the same arguments, and its results may have other types."""
    if "arg_attrs" in function.attributes:
        kept = [
            ir.DictAttr.get({a.name: a.attr for a in marks if a.name not in _DONATIONS})
            for marks in function.attributes["arg_attrs"]
        ]
        function.attributes["arg_attrs"] = ir.ArrayAttr.get(kept)
