"""The XLA FFI handlers of the CPU, in LLVM IR. They walk a plan and call the tile functions.

Offsets are those of jaxlib's `include/xla/ffi/api/c_api.h`, minor versions 3 to 6.
"""

from __future__ import annotations

from llvmlite import ir

from hlosum.formats import log, plan
from hlosum.formats.log import RowFormat
from hlosum.gpu_runtime import kernel
from hlosum.gpu_runtime.llvm import I32, I64, POINTER, VOID, Code, Value, Variable

APPEND, MEASURE, PROBE = HANDLERS = ("hlosum_append", "hlosum_measure", "hlosum_probe")
TABLE = "hlosum_tiles"
"""A global array of tile functions by kernel number, which the runtime fills in."""

FFI_VERSION = (0, 3)
_EXTENSION, _API, _CONTEXT, _ARGUMENTS, _RESULTS = 1, 2, 3, 9, 14  # call frame, in words
_BUFFER_DATA = 3
_ERROR_CREATE, _ERROR_DESTROY, _SCHEDULE, _THREAD_COUNT = 6, 8, 17, 18  # XLA_FFI_Api, in words
_METADATA_EXTENSION, _FAILED_PRECONDITION = 1, 9

_TILES_PER_THREAD = 4  # waking a thread takes about as long as this many tiles
_NEXT, _DONE, _USERS, _TILES, _ENTRY, _DATA, _ROW, _JOB_WORDS = range(8)
_ROW_TYPE = ir.VectorType(I32, log.CURRENT.words)


def target(handler: str, rows: RowFormat) -> str:
    """What a custom call names it."""
    return f"{handler}_{rows.version}"


def handlers(rows: RowFormat) -> ir.Module:
    module = ir.Module()
    table = ir.GlobalVariable(module, ir.ArrayType(POINTER, plan.VARIANTS), TABLE)
    table.initializer = ir.Constant(table.value_type, None)
    _define_tile(module)
    _define_worker(module, rows)
    _define_sum(module)
    _append(module, rows)
    _measure(module, rows)
    _probe(module)
    return module


def _address(code: Code, name: str) -> Value:
    return Value(code, code.function.module.globals[name]).cast("ptrtoint", I64)


def _tile_function(code: Code, entry: Value) -> Value:
    table = _address(code, TABLE).cast("inttoptr", POINTER)
    return table.load(POINTER, entry.load(I64, plan.KERNEL))


def _zero_row(row: Value, rows: RowFormat) -> Value:
    row.store(row.code.constant(None, ir.VectorType(I32, rows.words)), align=4)
    return row


def _define_tile(module: ir.Module) -> None:
    code = Code(module, "tile", VOID, POINTER, POINTER, POINTER, I64)
    entry, data, row, number = code.arguments
    code.call(_tile_function(code, entry), VOID, data, row, *kernel.locate(code, entry, number))
    code.ir.ret_void()


def _define_worker(module: ir.Module, rows: RowFormat) -> None:
    """Take tiles until none is left. A worker that starts late touches nothing but the job."""
    code = Code(module, "worker", VOID, POINTER)
    (job,) = code.arguments
    one, row = code.constant(1), _zero_row(code.stack(_ROW_TYPE), rows)
    number, done = Variable(job.at(_NEXT, I64).atomic("add", one)), Variable(code.constant(0))
    with code.repeat(lambda: number.get() < job.load(I64, _TILES)):
        entry, data = job.load(POINTER, _ENTRY), job.load(POINTER, _DATA)
        code.call("tile", VOID, entry, data, row, number.get())
        done.set(done.get() + 1)
        number.set(job.at(_NEXT, I64).atomic("add", one))
    with code.when(done.get() > 0):
        for field, numbers in kernel.read_row(row, rows.fields).items():
            for i in range(field.length):
                kernel.merge_atomically(job.load(POINTER, _ROW), field, i, numbers.lane(i))
        job.at(_DONE, I64).atomic("add", done.get(), "release")
    _release(job)
    code.ir.ret_void()


def _release(job: Value) -> None:
    with job.code.when(job.at(_USERS, I64).atomic("sub", job.code.constant(1), "acq_rel") == 1):
        job.code.call("free", VOID, job)


def _ffi(frame: Value, function: int, *fields: Value) -> Value:
    """Call the API with a struct of its size, no extension, and 8-byte `fields`."""
    code = frame.code
    words = [code.constant(8 * (2 + len(fields))), code.constant(0), *fields]
    struct = code.stack(ir.ArrayType(I64, len(words)))
    for i, word in enumerate(words):
        struct.store(word, i)
    return code.call(frame.load(POINTER, _API).load(POINTER, function), POINTER, struct)


def _failed(frame: Value, error: Value) -> Value:
    failed = error.cast("ptrtoint", I64) != 0
    with frame.code.when(failed):
        _ffi(frame, _ERROR_DESTROY, error)
    return failed


def _define_sum(module: ir.Module) -> None:
    """Measure an entry into a zeroed row, with help from XLA's thread pool if it is large."""
    code = Code(module, "sum", VOID, POINTER, POINTER, POINTER, POINTER)
    frame, entry, data, row = code.arguments
    tiles, context = entry.load(I64, plan.TILES), frame.load(POINTER, _CONTEXT)
    threads = code.stack(I64)
    threads.store(code.constant(0))
    with code.when(tiles >= 2 * _TILES_PER_THREAD):
        _failed(frame, _ffi(frame, _THREAD_COUNT, context, threads))
    workers = code.minimum(threads.load(I64), tiles // _TILES_PER_THREAD)
    with code.when(workers < 2):
        with code.count(0, tiles) as number:
            code.call("tile", VOID, entry, data, row, number)
        code.ir.ret_void()
    job, zero = code.call("malloc", POINTER, code.constant(8 * _JOB_WORDS)), code.constant(0)
    for word, value in enumerate((zero, zero, workers + 1, tiles, entry, data, row)):
        job.store(value, word)
    with (
        code.count(1, workers),
        code.when(_failed(frame, _ffi(frame, _SCHEDULE, context, _address(code, "worker"), job))),
    ):
        _release(job)
    # This thread works too, and then waits only for tiles that others have begun: a busy pool
    # cannot stall it.
    code.call("worker", VOID, job)
    with code.repeat(lambda: job.at(_DONE, I64).atomic("add", zero, "acquire") < tiles):
        code.call("sched_yield", I32)
    _release(job)
    code.ir.ret_void()


def _handler(module: ir.Module, name: str) -> tuple[Code, Value]:
    """Start a handler, and answer XLA's question about its version."""
    code = Code(module, name, POINTER, POINTER)
    (frame,) = code.arguments
    extension = frame.load(POINTER, _EXTENSION)
    with (
        code.when(extension.cast("ptrtoint", I64) != 0),
        code.when(extension.load(I32, 2) == _METADATA_EXTENSION),
    ):
        metadata = extension.load(POINTER, 3)
        for word, value in enumerate((24, 0, 0, 0, *FFI_VERSION, 0), 2):
            metadata.store(code.constant(value, I32), word)
        _succeed(code)
    return code, frame


def _succeed(code: Code) -> None:
    code.ir.ret(ir.Constant(POINTER, None))


def _buffer(frame: Value, index: Value | int, among: int = _ARGUMENTS) -> Value:
    return frame.load(POINTER, among).load(POINTER, index).load(POINTER, _BUFFER_DATA)


def _sum_or_fail(frame: Value, entry: Value, data: Value, row: Value) -> None:
    code, module = frame.code, frame.code.function.module
    with code.when(_tile_function(code, entry).cast("ptrtoint", I64) == 0):
        text = bytearray(b"this hlosum kernel is not loaded: run the module with hlosum.run\0")
        name = module.get_unique_name("message")
        message = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), len(text)), name)
        message.initializer = ir.Constant(message.value_type, text)
        why = _address(code, name), code.constant(_FAILED_PRECONDITION)
        code.ir.ret(_ffi(frame, _ERROR_CREATE, *why).raw)
    code.call("sum", VOID, frame, entry, data, row)


def _append(module: ir.Module, rows: RowFormat) -> None:
    code, frame = _handler(module, APPEND)
    words, the_log, spare = _buffer(frame, 0), _buffer(frame, 0, _RESULTS), code.stack(_ROW_TYPE)
    with code.count(0, words.load(I64, plan.COUNT)) as index:
        entry, place = kernel.entry_at(words, index), kernel.place(the_log, words, index, rows)
        number, row = entry.load(I64, plan.KERNEL), code.where(place.fits, place.row, spare)
        _zero_row(row, rows)
        with code.when(number != plan.EMPTY):
            data = _buffer(frame, entry.load(I64, plan.OPERAND))
            with code.either(number == plan.READY) as (ready, to_read):
                with ready:
                    row.store(data.load(ir.VectorType(I32, rows.words), align=4), align=4)
                with to_read:
                    _sum_or_fail(frame, entry, data, row)
        with code.either(place.fits) as (kept, lost):
            with kept:
                kernel.tag(place, entry)
            with lost:
                (checksum,) = kernel.read_row(row, [rows.checksum]).values()
                kernel.merge(the_log, {rows.checksum: checksum * place.weight.to(checksum.element)})
    with code.when(words.load(I64, plan.ADVANCES) != 0):
        kernel.advance(the_log, words)
    _succeed(code)


def _measure(module: ir.Module, rows: RowFormat) -> None:
    code, frame = _handler(module, MEASURE)
    entry, row = kernel.entry_at(_buffer(frame, 0), code.constant(0)), _buffer(frame, 0, _RESULTS)
    _sum_or_fail(frame, entry, _buffer(frame, 1), _zero_row(row, rows))
    _succeed(code)


def _probe(module: ir.Module) -> None:
    code, frame = _handler(module, PROBE)
    words, data, device, the_log = (_buffer(frame, i) for i in range(4))
    kernel.probe(words, data, device, the_log, (code.constant(0), code.constant(1)))
    _succeed(code)
