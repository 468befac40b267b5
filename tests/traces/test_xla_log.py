"""The logs here are written as XLA's source says it writes them, since that takes a GPU."""

import importlib.util
import json
import mmap
import random
import re
from collections import Counter
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, text_format
from google.protobuf.message import DecodeError

import hlosum
from hlosum.exports.export import export
from hlosum.traces.xla import schema as schema
from tests.exports import programs

TOO_WIDE = b"entries {\n  checksum: 4294967296\n}\n"
THUNKS = {1: "copy.1", 2: "while.2", 3: "compare", 4: "scatter_fusion", 5: "update", 6: "reduce"}


def execution(x=7, w=3, *, trips=3, glitch=None):
    """(thunk, inputs, outputs) of a program with a loop. `update` works in place."""
    yield 1, [x], [x]
    yield 2, [random.getrandbits(32)], None  # the predicate's buffer, before it is written
    for trip in range(trips + 1):
        yield 3, [trip], [trip < trips]
        if trip < trips:
            yield 4, [x, w], [x := x * w + (trip == glitch)]
            yield 5, [], [x := x + 1, x]
    yield 2, None, [0]
    yield 6, [x], [x + 5]


def dump(folder, *executions, module="module_0003.jit_step", thunks=THUNKS, binary=False):
    folder.mkdir(exist_ok=True)
    shuffler, runs = random.Random(0), Counter()

    def write(name, text, kind):
        text = re.sub(r"  \w+: (0|false)\n", "", text)  # defaults are not printed
        data = text_format.Parse(text, kind()).SerializeToString() if binary else text.encode()
        (folder / f"{module}.{name}.{'pb' if binary else 'txt'}").write_bytes(data)

    kinds = {i: "kWhile" if "while" in name else "kKernel" for i, name in thunks.items()}
    metadata = ['thunk_metadata { thunk_info { } thunk_kind: "kBuffersDebugChecksum" }'] + [
        f'thunk_metadata {{ thunk_info {{ profile_annotation: "{name}" thunk_id: {i} }} '
        f'thunk_kind: "{kinds[i]}" }}'
        for i, name in thunks.items()
    ]
    if thunks:
        write("thunk_metadata", "\n".join(metadata), schema.PB.ThunkMetadataListProto)
    for number, calls in enumerate(executions):
        entries = []
        for thunk, inputs, outputs in calls:
            after = outputs and [*(inputs or []), *outputs]
            for before, values in (("true", inputs), ("false", after)):
                reads = list(enumerate(values or []))
                shuffler.shuffle(reads)  # XLA goes through a hash map
                entries += [
                    f"entries {{\n  thunk_id: {thunk}\n  buffer_idx: {i}\n  checksum: {value:d}\n"
                    f"  is_input_buffer: {before}\n  execution_id: {runs[thunk, before]}\n"
                    "  check_type: CHECK_TYPE_CHECKSUM\n}\n"
                    for i, value in reads
                ]
                runs[thunk, before] += bool(reads)
        name = f"buffer_debug_log.execution_{number:04}"
        write(name, "".join(entries[: schema.CAPACITY]), schema.PB.BufferDebugLogProto)
    return folder


def verdict(cli, *arguments):
    status, out, err = cli(*arguments, "--json")
    assert err == ""
    answer = json.loads(out)
    assert status == {"same": 0, "different": 1, "inconclusive": 3}[answer["verdict"]]
    return answer


@pytest.mark.parametrize("binary", [False, True])
def test_a_folder_is_a_trace(tmp_path, binary):
    trace = hlosum.load(dump(tmp_path, execution(), execution(2, trips=1), binary=binary))
    written = [r for r in trace.records if r.op == "scatter_fusion" and not r.reread]
    assert [(r.step, r.iteration, r.checksum) for r in written] == [
        (0, (0,), 21), (0, (1,), 66), (0, (2,), 201), (1, (0,), 6),
    ]  # fmt: skip
    assert [r.iteration for r in trace.records if r.op == "reduce"] == [()] * 6
    assert trace.complete and trace.tables[0].name == "step"
    trace.save(tmp_path / "kept.pb")
    assert hlosum.load(tmp_path / "kept.pb").records == trace.records


def test_text_in_any_layout(tmp_path):
    expected = list(hlosum.load(dump(tmp_path, execution(2**31, 1))).records)
    (log,) = tmp_path.glob("*execution*")
    floats = "entries { thunk_id: 4 checksum: 1 check_type: CHECK_TYPE_FLOAT_CHECKS newer: 1 }"
    log.write_text(log.read_text().replace("\n", " ", 20) + floats)
    assert hlosum.load(tmp_path).records == expected


def test_what_xla_does_not_log_is_unknown_and_not_zero(cli, tmp_path):
    folder = dump(tmp_path / "dump", execution())
    out = cli("show", folder).out
    assert "non-finite  unknown" in out and "zeros" not in out
    assert re.search(r"scatter_fusion +00000042", out)
    shown = json.loads(cli("show", folder, "--json").out)
    assert shown["records"] == [record.to_dict() for record in hlosum.load(folder).records]
    for name in ("shape", "dtype", "line", "nan_count", "inf_count", "zero_count", "min", "max"):
        assert {record[name] for record in shown["records"]} == {None}
    assert "nan_count" not in hlosum.load(folder).to_numpy()
    assert "= scatter_fusion %" in cli("show", folder, "--annotate").out
    assert "scatter_fusion" in hlosum.load(folder)._repr_html_()
    assert cli("show", folder, "--non-finite").status == 2
    assert cli("nan", folder).status == 3
    for format in ("html", "perfetto", "model-explorer", "csv"):
        assert cli("export", folder, "--format", format, "-o", tmp_path / format).status == 0
    assert (tmp_path / "csv").read_text().splitlines()[1].endswith("00000007,,,,,,")
    assert "nan_count" not in (tmp_path / "perfetto").read_text()


def test_diff_names_the_thunk_and_nothing_after_it(cli, tmp_path):
    a, b = dump(tmp_path / "a", execution()), dump(tmp_path / "b", execution(), binary=True)
    assert verdict(cli, "diff", a, b)["verdict"] == "same"
    answer = verdict(cli, "diff", a, c := dump(tmp_path / "c", execution(glitch=1)))
    causes = [(cause["record"]["op"], cause["record"]["iteration"]) for cause in answer["causes"]]
    assert causes == [("scatter_fusion", [1])]
    assert "scatter_fusion" in cli("diff", a, c).out
    answer = verdict(cli, "diff", a, dump(tmp_path / "d", execution(w=4)))
    assert [cause["kind"] for cause in answer["causes"]] == ["argument"]


def test_an_input_overwritten_in_place_is_not_said_to_match(cli, tmp_path):
    folder = dump(tmp_path, [(5, [3], [4, 4])], [(5, [3], [6, 6])])
    causes = verdict(cli, "diff", *sorted(folder.glob("*execution*")))["causes"]
    assert causes and not any(cause["inputs_matched"] or cause["certain"] for cause in causes)
    assert verdict(cli, "check", folder)["verdict"] == "inconclusive"


def test_two_logs_of_one_folder_can_be_compared(cli, tmp_path):
    logs = sorted(dump(tmp_path, execution(), execution(glitch=2)).glob("*execution*"))
    assert verdict(cli, "diff", *logs)["first"]["op"] == "scatter_fusion"


@pytest.mark.parametrize(
    ("executions", "expected"),
    [
        ([{}, {}, {}], "same"),
        ([{}, {"x": 9}, {"glitch": 1}], "different"),
        ([{}], "inconclusive"),
        ([{}, {"x": 9}], "inconclusive"),
        ([{}, {"w": 9}], "inconclusive"),
    ],
)
def test_the_determinism_verdict(cli, tmp_path, executions, expected):
    answer = verdict(cli, "check", dump(tmp_path, *(execution(**each) for each in executions)))
    assert answer["verdict"] == expected
    assert [c["record"]["op"] for c in answer["causes"]] == ["scatter_fusion"] * (
        expected == "different"
    )


def test_a_full_log_is_inconclusive(cli, tmp_path):
    folder = dump(tmp_path, execution(w=1, trips=900))
    (log,) = folder.glob("*execution*")
    log.with_name(log.name.replace("_0000", "_0001")).write_bytes(log.read_bytes())
    assert not hlosum.load(folder).complete
    assert verdict(cli, "diff", log, log)["verdict"] == "inconclusive"
    assert verdict(cli, "check", folder)["verdict"] == "inconclusive"
    assert "a log is full" in cli("show", log, "--limit", 1).out


def test_devices_dump_in_any_order(cli, tmp_path):
    for name, order in (("a", (7, 8)), ("b", (8, 7))):
        folder = dump(tmp_path / name, *map(execution, order))
        (folder / "module_0003.jit_step.config.pbtxt").write_text("num_partitions: 2\n")
    assert {(r.step, r.device) for r in hlosum.load(folder).records} == {(0, 0), (0, 1)}
    assert verdict(cli, "diff", tmp_path / "a", tmp_path / "b")["verdict"] == "same"


def test_several_modules_and_missing_names(tmp_path):
    dump(tmp_path, [(1, [1], [2])], module="module_0010.jit_step", thunks={})
    trace = hlosum.load(dump(tmp_path, execution(), execution()))
    assert [part.step for part in trace.parts] == [0, 1, 2] and trace.records[-1].op == "thunk 1"


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("module_0001.f.buffer_debug_log.execution_0000.txt", b"entries { thunk_id:", "cut short"),
        ("module_0001.f.buffer_debug_log.execution_0000.txt", b"\xff\xfe", "cut short"),
        ("module_0001.f.buffer_debug_log.execution_0000.pb", b"\x0a\x09\x08", "cut short"),
        ("module_0001.f.buffer_debug_log.execution_0000.txt", TOO_WIDE, "out of range"),
        ("module_0001.f.buffer_debug_log.execution_0000.txt", b"", "holds no checksums"),
        ("module_0001.f.before_optimizations.txt", b"HloModule f", "enable_checksum_tracing"),
    ],
)
def test_bad_folders(cli, tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    status, _, err = cli("show", tmp_path)
    assert status == 2 and message in err


@pytest.mark.parametrize("format", ["xla", "xla-binary"])
def test_our_export_reads_back(cli, tmp_path, format):
    export(programs.joined(programs.clean(), programs.clean()), tmp_path / "a", format)
    export(programs.joined(programs.clean(), programs.faulty()), tmp_path / "b", format)
    written = [r.checksum for r in hlosum.load(tmp_path / "a").records if not r.reread]
    assert written == [r.checksum >> 32 for r in programs.clean().records[1:]] * 2
    for arguments in (["diff", tmp_path / "a", tmp_path / "b"], ["check", tmp_path / "b"]):
        (cause,) = verdict(cli, *arguments)["causes"]
        assert cause["record"]["op"].startswith("stablehlo.multiply programs.py:")
    assert verdict(cli, "check", tmp_path / "a")["verdict"] == "same"


@pytest.mark.parametrize("name", ["one.txt", "one.pb"])
def test_algorithms_are_never_compared(cli, tmp_path, name):
    theirs, ours = dump(tmp_path / "xla", execution()), programs.saved(programs.clean(), tmp_path)
    export(ours, tmp_path / name, "xla")
    for pair in ((theirs, ours), (theirs, tmp_path / name), (ours, tmp_path / name)):
        status, _, err = cli("diff", *pair)
        assert status == 2 and "cannot be compared" in err
    (tmp_path / name).rename(theirs / f"module_0009.f.buffer_debug_log.execution_0000{name[3:]}")
    assert "mixes XLA's logs with hlosum's" in cli("show", theirs).err


def test_an_input_that_was_filtered_out_is_not_taken_for_equal(cli, tmp_path):
    traced = hlosum.trace(lambda x: x + 1, exclude="argument")
    export(programs.joined(traced(1.0)[1], traced(2.0)[1]), tmp_path / "dump", "xla")
    assert verdict(cli, "check", tmp_path / "dump")["verdict"] == "inconclusive"


def test_an_incomplete_trace_stays_so_when_exported(tmp_path):
    export(programs.clean(exclude="cos", capacity=5), tmp_path / "one.pb")
    assert not hlosum.load(tmp_path / "one.pb").complete


def plugin():
    spec = importlib.util.find_spec("jax_plugins")
    folders = spec.submodule_search_locations if spec else []
    found = [so for folder in folders for so in Path(folder).glob("xla_cuda*/xla_cuda_plugin.so")]
    return found[0] if found else pytest.skip("needs the CUDA plugin")


def embedded_descriptor(binary, file):
    """A serialised FileDescriptorProto starts with its name, and ends with its syntax."""
    start = binary.find(bytes([10, len(file)]) + file.encode() + b"\x12")
    assert start >= 0
    for end in re.finditer(rb"b\x06proto3|b\x08editionsp..", binary[start : start + 2**17], re.S):
        try:
            return descriptor_pb2.FileDescriptorProto.FromString(binary[start : start + end.end()])
        except DecodeError:
            continue
    raise AssertionError(f"{file} does not parse")


@pytest.mark.core
def test_the_schema_is_the_cuda_plugins():
    with open(plugin(), "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as binary:
        names = (f"xla/backends/gpu/runtime/{n}.proto" for n in ("buffer_debug_log", "thunk"))
        files = [embedded_descriptor(binary, name) for name in names]
    theirs = {f"{file.package}.{m.name}": m for file in files for m in file.message_type}
    for message in vars(schema.PB).values():
        ours = descriptor_pb2.DescriptorProto()
        message.DESCRIPTOR.CopyToProto(ours)
        fields = [
            {(f.name, f.number, f.type, f.label, f.type_name.split(".")[-1]) for f in each.field}
            for each in (ours, theirs[message.DESCRIPTOR.full_name])
        ]
        newer = {field for field in fields[0] if field[0] == "concurrent_region_id"}
        assert fields[0] - newer <= fields[1] <= fields[0]
    values = schema.PB.BufferDebugLogEntryProto.DESCRIPTOR.fields_by_name["check_type"].enum_type
    assert [(v.name, v.number) for v in values.values] == [
        (v.name, v.number) for v in theirs["xla.gpu.BufferDebugLogEntryProto"].enum_type[0].value
    ]


COMPILE = """
import sys, jax, jax.numpy as jnp, numpy as np
from hlosum.gpu_runtime import platforms
mesh = jax.sharding.Mesh(np.array(platforms.absent_gpus("h100")), ("i",))
x = jax.ShapeDtypeStruct((64, 64), "float32", sharding=jax.NamedSharding(mesh, jax.P()))
def step(x):
    return jax.lax.fori_loop(0, 3, lambda _, c: jnp.tanh(c @ x), x).sum(0)
tracing = {"xla_gpu_experimental_enable_checksum_tracing_on_thunks": True}
jax.jit(step).lower(x).compile(tracing | {"xla_dump_to": sys.argv[1]})
"""


@pytest.mark.slow
@pytest.mark.core
def test_thunk_names_from_a_compile_for_an_h100(python, tmp_path):
    plugin()
    ran = python("-c", COMPILE, tmp_path, env={"JAX_PLATFORMS": "cpu"})
    assert ran.returncode == 0, ran.stderr
    (metadata,) = tmp_path.glob("*step.thunk_metadata.txt")
    module = metadata.name.removesuffix(".thunk_metadata.txt")
    sequence = (tmp_path / f"{module}.thunk_sequence.txt").read_text()
    thunks = [int(i) for i in re.findall(r"(\d+): k(?!While)\w+ +\[", sequence)]
    dump(tmp_path, [(i, [], [i]) for i in thunks], module=module, thunks={})
    names = [record.op for record in hlosum.load(tmp_path).records]
    (hlo,) = tmp_path.glob("*step.*after_optimizations.txt")
    assert len(names) == len(thunks) > 3 and any("fusion" in name for name in names)
    assert all(f"%{name} = " in hlo.read_text() for name in names)
