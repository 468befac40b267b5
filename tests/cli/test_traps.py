"""Modules that crash jaxlib, or that it misreads: the right result, or one line and status 2."""

import random
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlosum
from hlosum.dialects.loading import write
from hlosum.dialects.loading.read import read
from hlosum.formats import limits
from tests.conftest import ROOT

pytestmark = pytest.mark.core
T, X = "tensor<2xf32>", np.float32([1, 2])
MLP = ROOT / "samples/mlir/mlp.mlir"


def function(body, name="main", result=T, visibility=""):
    return f"func.func {visibility} @{name}(%x: {T}) -> {result} {{\n{body}\n}}\n"


def calling(callee, name="main", visibility=""):
    return function(f"%y = call @{callee}(%x) : ({T}) -> {T}\nreturn %y : {T}", name, T, visibility)


def adding(constant):
    return function(f"%c = {constant} : {T}\n%y = stablehlo.add %x, %c : {T}\nreturn %y : {T}")


def nested(depth):
    opening = '%y = "stablehlo.case"(%i) ({\n'
    closing = f"}}) : (tensor<i32>) -> {T}\n"
    inside = f"stablehlo.return %x : {T}\n" + f"{closing}stablehlo.return %y : {T}\n" * (depth - 1)
    start = "%i = stablehlo.constant dense<0> : tensor<i32>\n"
    return function(f"{start}{opening * depth}{inside}{closing}return %y : {T}")


def chain(depth):
    calls = (calling(f"f{i + 1}", f"f{i}", "private") for i in range(depth))
    return calling("f0") + "".join(calls) + function(f"return %x : {T}", f"f{depth}", T, "private")


def with_callback():
    return jax.jit(lambda x: jax.pure_callback(np.sin, x, x)).lower(X).as_text()


NEGATE = function(f"%y = stablehlo.negate %x : {T}\nreturn %y : {T}")
ELIDED_HLO = """HloModule m
ENTRY e { x = f32[2] parameter(0)
  c = f32[2] constant({...})
  ROOT y = f32[2] add(x, c) }"""
BLOB = '{-# dialect_resources: { builtin: { w: "0x040000000000404000008040" } } #-}'
QUANTIZED = "tensor<2x!quant.uniform<i8:f32, 0.5>>"

REFUSED = {
    "recursion": (lambda: calling("main"), "recursive"),
    "no body": (lambda: f"func.func private @main({T}) -> {T}", "needs a body"),
    "deep regions": (lambda: nested(10_000), "limit"),
    "regions just too deep": (lambda: nested(limits.NESTING), "limit of 100"),
    "deep calls": (lambda: chain(10_000), "limit of 100"),
    "deep types": (lambda: function("", result="tuple<" * 10**5), "limit"),
    "elided HLO constant": (lambda: ELIDED_HLO, "constants were left out"),
    "elided resource": (
        lambda: adding("stablehlo.constant dense_resource<__elided__>"),
        "left out",
    ),
    "callback": (with_callback, "hlosum.trace"),
    "two modules": (lambda: f"{NEGATE}// -----\n{NEGATE}", "2 modules"),
    "two entries": (lambda: (NEGATE * 2).replace("main", "f", 1).replace("main", "g"), "rename"),
    "arith": (lambda: NEGATE.replace("stablehlo.negate", "arith.negf"), "legalise"),
    "quantized": (lambda: NEGATE.replace(T, QUANTIZED), "quantized"),
    "huge argument": (lambda: NEGATE.replace("<2x", f"<{2**45}x"), "smaller shapes"),
    "empty": (lambda: "// nothing\n", "empty"),
    "utf-16": (lambda: NEGATE.encode("utf-16"), "UTF-8"),
}
PAIR = f"tuple<{T}, tuple<{T}>>"
ORDINARY = {
    "resource": (adding("stablehlo.constant dense_resource<w>") + BLOB, [[4, 6]]),
    "arith constant": (adding("arith.constant dense<3.0>"), [[4, 5]]),
    "tuple result": (
        function(
            f"%a = stablehlo.tuple %x : tuple<{T}>\n%b = stablehlo.tuple %x, %a : {PAIR}\n"
            f"return %b : {PAIR}",
            result=PAIR,
        ),
        [[1, 2], [1, 2]],
    ),
    "another name": (NEGATE.replace("main", "forward"), [[-1, -2]]),
    "one separator": (f"// RUN: x\n// -----\n{NEGATE}", [[-1, -2]]),
    "windows": ("\ufeff" + NEGATE.replace("\n", "\r\n"), [[-1, -2]]),
    "non-ascii": (NEGATE.replace(f": {T}\nreturn", f': {T} loc("größe/層")\nreturn'), [[-1, -2]]),
    "deep enough": (nested(50), [[1, 2]]),
    "calls deep enough": (chain(limits.NESTING - 2), [[1, 2]]),
}


def saved(tmp_path, content):
    (path := tmp_path / "modèle 1.any").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return path


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name, cli, tmp_path):
    make, cause = REFUSED[name]
    path, old = saved(tmp_path, make()), tmp_path / "a.hsum"
    old.write_bytes(b"kept")
    with pytest.raises(hlosum.InputError, match=cause):
        hlosum.run(path)
    status, out, error = cli("run", path, "-o", old)
    assert (status, out, error.count("\n")) == (2, "", 1) and cause in error
    assert old.read_bytes() == b"kept"


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary(name, tmp_path):
    text, expected = ORDINARY[name]
    path = saved(tmp_path, text)
    rewritten = write.serialise(hlosum.instrument(path), "text")
    for module, level in ((path, "op"), (path, "kernel"), (rewritten, "op")):
        outputs, trace = hlosum.run(module, [X], level=level)
        assert [each.tolist() for each in outputs] == expected
        assert hlosum.checksum(outputs[0]) in {record.checksum for record in trace.records}


@pytest.mark.parametrize("name", ["elided HLO constant", "elided resource"])
def test_elided_constants_can_be_rewritten_and_still_never_run(name, cli, tmp_path):
    path, rewritten = saved(tmp_path, REFUSED[name][0]()), tmp_path / "rewritten.mlir"
    assert cli("rewrite", path, "-o", rewritten).status == 0
    assert "hlosum.checksum" in rewritten.read_text()
    with pytest.raises(hlosum.InputError, match="left out"):
        hlosum.run(rewritten)


def test_64_bit_arguments_are_not_narrowed():
    x = np.float64([1 + 2**-40, 2])
    assert hlosum.run(NEGATE.replace("f32", "f64"), [x])[0][0].tolist() == (-x).tolist()


def test_lapack_runs_in_a_fresh_process(python, tmp_path):
    lowered = (
        jax.jit(jnp.linalg.inv).trace(np.eye(3, dtype="f4")).lower(lowering_platforms=("cpu",))
    )
    ran = python("-m", "hlosum", "run", saved(tmp_path, lowered.as_text()), "--platform", "cpu")
    assert (ran.returncode, ran.stderr) == (0, "") and "custom_call" in ran.stdout


@pytest.mark.parametrize("form", ["bytecode", "vhlo"])
def test_bytecode_with_a_byte_changed_never_ends_the_process(form):
    whole, rng, refused = write.serialise(read(MLP), form), random.Random(0), 0
    for _ in range(40):
        data = bytearray(whole)
        data[rng.randrange(len(data))] ^= rng.randrange(1, 256)
        try:
            hlosum.instrument(data)
        except hlosum.InputError:
            refused += 1
    assert refused >= 10


def test_the_files_of_an_xla_dump(tmp_path):
    def model(x):
        return jnp.tanh(x[:, None] * x).T.sum(0) + 1

    options = {"xla_dump_to": str(tmp_path), "xla_dump_hlo_as_proto": True}
    options["xla_dump_hlo_as_text"] = True
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(model, compiler_options=options)(X)
    files = [*tmp_path.glob("*optimizations.txt"), *tmp_path.glob("*optimizations.hlo.pb")]
    assert len(files) == 4
    for path in files:
        np.testing.assert_allclose(hlosum.run(path, [X])[0][0], expected, rtol=1e-5)


def test_an_interrupted_command_leaves_the_old_file(tmp_path):
    forever = function(f"""%y = stablehlo.while(%h = %x) : {T} cond {{
        %c = stablehlo.compare EQ, %h, %h : ({T}, {T}) -> tensor<2xi1>
        %s = stablehlo.slice %c [0:1] : (tensor<2xi1>) -> tensor<1xi1>
        %p = stablehlo.reshape %s : (tensor<1xi1>) -> tensor<i1>
        stablehlo.return %p : tensor<i1>
      }} do {{ %n = stablehlo.negate %h : {T}
        stablehlo.return %n : {T} }}
      return %y : {T}""")
    path, old = saved(tmp_path, forever), tmp_path / "a.hsum"
    old.write_bytes(b"kept")
    command = [sys.executable, "-m", "hlosum", "run", path, "-o", old]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        time.sleep(2)
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) in (128 + signal.SIGTERM, -signal.SIGTERM)
        assert "Traceback" not in process.stderr.read()
    assert old.read_bytes() == b"kept" and set(tmp_path.iterdir()) == {path, old}


def test_an_unsupported_jax_gets_a_clear_message(python):
    script = "import jax, hlosum.cli.main as cli; jax.__version_info__ = (0, 9, 0); cli.main()"
    ran = python("-W", "ignore", "-c", script, "run", MLP)
    assert ran.returncode == 2 and "is not supported: run pip install" in ran.stderr
