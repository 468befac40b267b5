"""Checking a native kernel against the NumPy reference, the first time that a device uses it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir as jax_mlir

from hlosum.dialects import compat
from hlosum.dialects.loading import entry
from hlosum.dialects.mlir import builder, contract
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import DeviceError
from hlosum.formats import log, plan, reference
from hlosum.formats.log import RowFormat
from hlosum.formats.plan import Action, Batch, NativeCall, Probe, Read, Variant
from hlosum.gpu_runtime.platforms import Native

_LONG_BYTES = 70_000  # two CUDA blocks whose threads stride several times, and a tail
_ROWS, _COLUMNS = 19, 37
_passed: set[tuple[Any, RowFormat, Variant | None]] = set()
_lock = threading.Lock()


class Case(NamedTuple):
    read: Read
    data: Any
    """The bytes that it reads."""
    row: log.Words


def ready(
    kernels: Native, variants: Sequence[Variant], devices: Iterable[Any], *, probes: bool
) -> None:
    """Load the variants, and check what is new to each of this process's devices."""
    kernels.load(variants)
    with _lock:
        for device in devices:
            if device.process_index != device.client.process_index():
                continue
            if new := [x for x in variants if (device, kernels.rows, x) not in _passed]:
                _check_rows(kernels, new, device)
                _passed.update((device, kernels.rows, variant) for variant in new)
            if probes and (device, kernels.rows, None) not in _passed:
                _check_probes(kernels, device)
                _passed.add((device, kernels.rows, None))


def cases(variant: Variant, rows: RowFormat) -> list[Case]:
    """Ordinary numbers in order; and any bits, in order, transposed and repeated."""
    dtype, random = variant.dtype, np.random.default_rng(0)
    count = _LONG_BYTES // dtype.numpy.itemsize + 1
    ordinary = random.uniform(0, 1.9, count * dtype.parts).astype(dtype.part.numpy)
    raw = random.integers(0, 256, _ROWS * _COLUMNS * dtype.numpy.itemsize, np.uint8)
    raw[: 2 * dtype.numpy.itemsize] = np.repeat([0, 255], dtype.numpy.itemsize)  # a zero, a NaN
    wild = (raw & (dtype.mask & 0xFF)).view(dtype.numpy).reshape(_ROWS, _COLUMNS)
    repeated = np.broadcast_to(wild[:, :1], wild.shape)
    found = []
    for values, buffer in [
        (ordinary.view(dtype.numpy),) * 2,
        *((x, wild) for x in (wild, wild.T, repeated)),
    ]:
        data = buffer.reshape(-1).view(np.uint8)
        if variant.packed:
            bits = np.unpackbits(data[:, None], axis=1, count=dtype.bits, bitorder="little")
            data = np.packbits(bits.reshape(-1), bitorder="little")
        view = plan.view(values.shape, [n // values.itemsize for n in values.strides])
        found.append(
            Case(Read(0, dtype, view, variant.packed), data, reference.measure(values, 0, rows))
        )
    return found


def agree(row: log.Words, expected: log.Words, rows: RowFormat) -> bool:
    """Float sums may be added up in any order."""
    for field in rows.fields:
        ours, theirs = field.of(row), field.of(expected)
        if ours.dtype.kind != "f":
            same = (ours == theirs).all()
        else:
            sizes = np.abs(theirs.astype(np.float64))
            with np.errstate(all="ignore"):
                same = (
                    not np.isfinite(sizes).all()
                    or np.abs(ours - theirs).max() <= 1e-3 * sizes.max()
                )
        if not same:
            return False
    return True


def _check_rows(kernels: Native, variants: Sequence[Variant], device: Any) -> None:
    """After the cases comes a marker, and then the first again, for which there is no room."""
    rows = kernels.rows
    every = [case for variant in variants for case in cases(variant, rows)]
    every += [Case(Read(0), None, np.zeros(rows.words, np.uint32)), every[0]]
    reads, capacity = [x.read._replace(site=i) for i, x in enumerate(every)], len(every) - 1

    def calls(operands: Sequence[ir.Value], emit: Callable[..., None]) -> None:
        buffers = iter(operands)
        for first in range(0, len(reads), kernels.most_reads):
            some = reads[first : first + kernels.most_reads]
            batch = Batch(some, first, advances=first + len(some) == len(reads))
            emit(kernels.append(batch, capacity), *(next(buffers) for x in some if x.dtype))

    the_log = _run([x.data for x in every if x.read.dtype], capacity, rows, calls, device)
    for i, case in enumerate(every[:-1]):
        row = the_log[log.HEAD + i]
        if row[log.TAG] != i + 1 or not agree(row, case.row, rows):
            raise _wrong(
                f"{case.read.dtype.name} checksum" if case.read.dtype else "marker", device
            )
    digest = rows.checksum.of(every[0].row) * (2 * capacity + 1)
    if the_log[0, log.CURSOR] != len(every) or (rows.checksum.of(the_log[0]) != digest).any():
        raise _wrong("log's", device)


def _check_probes(kernels: Native, device: Any) -> None:
    """On each of three trips, copy a buffer into the log if it is the second."""
    rows, data = kernels.rows, np.arange(1, 41, dtype=np.uint8)
    place = 4 * log.HEAD * rows.words

    def calls(operands: Sequence[ir.Value], emit: Callable[..., None]) -> None:
        emit(kernels.probe(Probe(Action.RESET, 0)), *operands)
        for trip in range(3):
            copy = Probe(Action.COPY, place + trip * len(data), len(data), trips=(1,))
            emit(kernels.probe(copy), *operands)
            emit(kernels.probe(Probe(Action.ADVANCE, 0)), *operands)

    the_log = _run([data, np.zeros(4, np.uint8)], 0, rows, calls, device)
    copied = the_log.reshape(-1).view(np.uint8)[place : place + 3 * len(data)]
    if (copied != np.concatenate([0 * data, data, 0 * data])).any():
        raise _wrong("probe", device)


def _run(
    buffers: Sequence[Any], capacity: int, rows: RowFormat, calls: Callable[..., None], device: Any
) -> log.Words:
    """The log after `calls(operands, emit)`."""
    inputs = [*buffers, np.zeros((log.total_rows(capacity), rows.words), np.uint32)]
    kinds = ", ".join(
        f"%a{i}: tensor<{'x'.join(map(str, x.shape))}xui{8 * x.itemsize}>"
        for i, x in enumerate(inputs)
    )
    text = f"module @hlosum_known_answer {{ func.func @main({kinds}) {{ return }} }}"
    module = ir.Module.parse(text, jax_mlir.make_ir_context())
    function = mlir.entry(module)
    *operands, the_log = mlir.body(function).arguments

    def emit(call: NativeCall, *given: ir.Value) -> None:
        nonlocal the_log
        words = builder.constant(call.plan, "i64").value
        the_log = contract.native(call, [words, *given, the_log], the_log.type, in_place=True)

    with module.context, function.location:
        with ir.InsertionPoint(mlir.terminator(mlir.body(function))):
            calls(operands, emit)
        contract.add_result(function, the_log)
    signature = mlir.signature(function)
    avals = entry.avals(signature.inputs), entry.avals(signature.results)
    lowering = compat.lowering_of_module(module, "hlosum_known_answer", *avals, [device])
    return np.asarray(compat.caller(lowering, lowering.compile())(*inputs)[0])


def _wrong(what: str, device: Any) -> DeviceError:
    return DeviceError(
        f"the {what} kernel gave a wrong known answer on {device}: "
        "suspect the device, or use `hlosum rewrite --lower portable`"
    )
