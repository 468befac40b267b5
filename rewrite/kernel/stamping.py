"""The kernel level, in two halves: a stamp before XLA compiles, and the pass after it schedules.

The stamp is one more argument, the log, which is donated to one more result and carries the
options. A log that the program made itself would count in the scheduler's peak memory, and change
the order of the kernels. The stamp keeps instrumented and plain programs apart in the persistent
cache, and the pass leaves every unstamped module alone. The site table travels back inside the
compiled module, so it is there after a cache hit too.
"""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from jax.extend.mlir import ir

from hlosum.dialects import hlo
from hlosum.dialects.loading import checks
from hlosum.dialects.mlir import builder, contract
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import CompileError, InputError
from hlosum.formats import limits, log, plan, site_codec
from hlosum.formats.log import RowFormat
from hlosum.formats.options import Options
from hlosum.formats.plan import Kernels
from hlosum.formats.sites import Kind, Site, SiteTable, Skip
from hlosum.rewrite import survey
from hlosum.rewrite.kernel import calls as kernel_calls
from hlosum.rewrite.kernel.sites import KernelSurvey, log_parameter, schedule_fingerprint
from hlosum.version import __version__

_ROWS_FOR_LOOPS = 8192


class Stamp(NamedTuple):
    name: str
    fingerprint: str
    options: str
    devices: int
    rows: int
    """Of the log. The entry signature is fixed before the kernels can be counted."""
    source: str
    """A digest that covers locations, which JAX's cache key leaves out and the table holds."""


class LogTooSmall(Exception):
    """Stamp the module again with this many rows."""

    def __init__(self, rows: int) -> None:
        self.rows = rows


def stamp(
    module: ir.Module, options: Options, name: str, trailing: int = 0, rows: int | None = None
) -> Stamp:
    """Have `module` take the log before its `trailing` arguments, and return it last."""
    if contract.is_instrumented(module):
        raise InputError("the module is instrumented already: start from the original")
    if rows is None:
        rows = log.total_rows(_guess(module) if options.capacity is None else options.capacity)
    source = hashlib.sha256(mlir.bytecode(module) + __version__.encode()).hexdigest()
    fingerprint, devices = mlir.fingerprint(module), mlir.partitions(module)
    made = Stamp(name, fingerprint, options.to_json(), devices, rows, source)
    with module.context, ir.Location.unknown():
        kind = builder.tensor_type((rows, options.rows.words), "ui32")
        contract.pass_through(mlir.entry(module), kind, trailing, json.dumps(made).encode().hex())
    return made


def _guess(module: ir.Module) -> int:
    """Most programs have fewer kernels than ops. The others are compiled a second time."""
    arguments = len(mlir.body(mlir.entry(module)).arguments)
    loops = any(op.name == "stablehlo.while" for op in mlir.walk(module.operation))
    return 2 * arguments + checks.well_formed(module) + (_ROWS_FOR_LOOPS if loops else 32)


def find_stamp(data: bytes) -> tuple[hlo.Module, Stamp] | None:
    """A scheduled module that waits for the pass, which may see a module twice."""
    if contract.STAMP.encode() not in data:
        return None
    module = hlo.Module(data)
    if (the_log := log_parameter(module)) is None or contract.TABLE in hlo.attributes(the_log):
        return None
    return module, Stamp(*json.loads(bytes.fromhex(hlo.attributes(the_log)[contract.STAMP])))


def instrument(module: hlo.Module, stamp: Stamp, platform: Callable[[RowFormat], Kernels]) -> bytes:
    options, schedule = Options.from_json(stamp.options), schedule_fingerprint(module)
    kernels = platform(options.rows)
    found = KernelSurvey(module, options, stamp.devices)
    found.survey.check_points(stamp.devices)
    captured = {point.site for point in options.capture}
    stored = {
        t.site: kernel_calls.stored(t) for t in survey.taps(found.steps) if t.site in captured
    }

    def table_of(capacity: int | None) -> SiteTable:
        return found.survey.table(
            found.steps, stored, capacity, name=stamp.name, results=found.results,
            fingerprint=stamp.fingerprint, schedule=schedule,
        )  # fmt: skip

    table = table_of(options.capacity)
    if table.log_rows > stamp.rows:
        raise LogTooSmall(table.log_rows)
    if options.capacity is None and not survey.rows(found.steps)[1]:  # then use all there is
        table = table_of(min(table.capacity + stamp.rows - table.log_rows, limits.LOG_ROWS))
    emitter = kernel_calls.Emitter(module, table, found.survey, kernels)
    the_log = emitter.emit(found.steps)
    for key, value in (
        (contract.TABLE, site_codec.to_text(table)),
        (contract.KERNELS, plan.spell(emitter.used)),
    ):
        the_log.frontend_attributes.entries.add(key=key, value=value)
    return module.serialised()


def read_back(compiled: bytes) -> tuple[SiteTable, list[plan.Variant]]:
    """The table of a compiled module, and the kernels that it calls."""
    module = hlo.Module(compiled)
    found = hlo.attributes(log_parameter(module) or hlo.PB.Instruction())
    if contract.TABLE not in found or not module.donated:
        raise CompileError("XLA compiled the program without hlosum's pass: use level 'op'")
    table = site_codec.from_text(found[contract.TABLE])
    if b".remat" in compiled:
        table = _with_recomputed(table, module)
    return table, plan.unspell(found[contract.KERNELS])


def _with_recomputed(table: SiteTable, module: hlo.Module) -> SiteTable:
    """Short of memory, a GPU's compiler repeats kernels after the pass. Each repeat gets a site
    with no records, whose operands are the first kernel's results."""
    results = defaultdict(list)
    for number, site in enumerate(table.sites):
        if site.kind == Kind.VALUE:
            results[site.origin.op].append(number)
    added = []
    for op in filter(hlo.is_repeat, module.scheduled()):
        if not (name := op.name.partition(".remat")[0]).startswith("hlosum"):
            origin = module.place(op).origin(op.name)
            added.append(
                Site(Kind.VALUE, origin, operands=tuple(results[name]), skip=Skip.RECOMPUTED)
            )
    return replace(table, sites=(*table.sites, *added))
