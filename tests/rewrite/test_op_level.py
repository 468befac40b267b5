"""What `instrument` does to a module, one behaviour at a time."""

import re

import numpy as np
import pytest

import hlosum
from hlosum.dialects.loading.read import read
from hlosum.dialects.mlir import contract
from hlosum.formats.sites import Skip

pytestmark = pytest.mark.core
T = "tensor<4xf32>"
X = np.float32([1, -2, 3, -4])


def function(body, name="main"):
    return f"func.func @{name}(%x: {T}) -> {T} {{\n{body}\nreturn %y : {T}\n}}\n"


CHAIN = function(f"%a = stablehlo.abs %x : {T}\n%y = stablehlo.negate %a : {T}")


def test_values_are_tapped_from_the_side_and_the_input_is_untouched():
    module = read(CHAIN)
    before, text = str(module), str(hlosum.instrument(module))
    assert str(module) == before
    value = re.search(r"(%\w+) = stablehlo.abs", text)[1]
    assert re.search(rf"@hlosum.checksum\(%\w+, {value}\) {{hlosum.site = 1 ", text)
    assert f"stablehlo.negate {value} " in text and "barrier" not in text


def test_strict_puts_a_barrier_between_ops():
    text = str(hlosum.instrument(CHAIN, strict=True))
    assert re.search(
        r"(%\w+) = stablehlo.optimization_barrier[^\n]*\n.*negate \1 ", text, re.DOTALL
    )


def test_a_module_is_never_instrumented_twice():
    once = hlosum.instrument(CHAIN)
    assert str(hlosum.instrument(str(once))) == str(once)
    assert hlosum.run(once, [X])[1].records == hlosum.run(CHAIN, [X])[1].records
    for options in ({"strict": True}, {"level": "kernel"}):
        with pytest.raises(hlosum.InputError, match="instrumented already"):
            hlosum.run(once, [X], **options)


def test_the_portable_lowering_leaves_no_custom_call():
    assert "custom_call" not in str(hlosum.instrument(CHAIN, lower="portable"))


def test_the_cuda_lowering_lets_small_values_share_a_launch():
    assert str(hlosum.instrument(CHAIN, lower="cuda")).count("__gpu$xla.gpu.ptx") == 1


def test_a_reducer_is_not_entered():
    text = function(f"""%zero = stablehlo.constant dense<0.0> : tensor<f32>
      %sum = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0]
        : ({T}, tensor<f32>) -> tensor<f32>
      %y = stablehlo.broadcast_in_dim %sum, dims = [] : (tensor<f32>) -> {T}""")
    _, trace = hlosum.run(text, [X])
    assert [(r.op.split(".")[-1], r.max) for r in trace.records[1:]] == [
        ("constant", 0), ("reduce", -2), ("broadcast_in_dim", -2),
    ]  # fmt: skip
    assert trace.skipped == []


def test_other_dialects_and_custom_calls_are_opaque_ops():
    text = function(f"""%a = chlo.square %x : {T} -> {T}
      %b = mhlo.negate %a : {T}
      %y = stablehlo.custom_call @mosaic_gpu_v2(%b) : ({T}) -> {T}""")
    sites = contract.table_of(hlosum.instrument(text)).sites
    assert [(s.origin.op, s.operands, s.has_records) for s in sites[1:]] == [
        ("chlo.square", (0,), True), ("mhlo.negate", (1,), True),
        ("stablehlo.custom_call", (2,), True),
    ]  # fmt: skip


def test_tokens_are_listed_as_skipped():
    text = f"""func.func @main(%t: !stablehlo.token, %x: {T}) -> (!stablehlo.token, {T}) {{
      %u = stablehlo.after_all %t : !stablehlo.token
      return %u, %x : !stablehlo.token, {T} }}"""
    outputs, trace = hlosum.run(text, [X])
    assert [x.tolist() for x in outputs] == [X.tolist()]
    assert [(s.site, s.reason) for s in trace.skipped] == [(i, Skip.NOT_AN_ARRAY) for i in (0, 2)]


def test_the_fingerprint_ignores_locations_and_nothing_else():
    def fingerprint(text):
        return contract.table_of(hlosum.instrument(text)).fingerprint

    assert (
        fingerprint(CHAIN)
        == fingerprint("\n\n" + CHAIN)
        != fingerprint(CHAIN.replace("abs", "sign"))
    )


def test_complex_constants():
    kind = "tensor<2xcomplex<f32>>"
    text = f"""func.func @main() -> {kind} {{
      %y = stablehlo.constant dense<[(1.0, 2.0), (3.0, 4.0)]> : {kind}
      return %y : {kind} }}"""
    assert hlosum.run(text)[1].records[0].checksum == hlosum.checksum(
        np.complex64([1 + 2j, 3 + 4j])
    )
