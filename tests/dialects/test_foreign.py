"""Modules as other producers write them: each runs, or is refused with the cause."""

from __future__ import annotations

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import hlosum
from tests.conftest import devices

pytestmark = pytest.mark.core
A, B = np.float32([1, 2]), np.float32([10, 20])


def results(module: Any, inputs: Any, **options: Any) -> list[Any]:
    return [each.tolist() for each in hlosum.run(module, inputs, **options)[0]]


def aliased(alias: str, parameters: str, root: str) -> str:
    return f"""HloModule step, input_output_alias={{ {alias} }}
    ENTRY main {{
      {parameters}
      sum = f32[2] add(a, b)
      ROOT out = {root}
    }}"""


TWO = """a = f32[2] parameter(0), metadata={op_name="XLA_Args"}
      b = f32[2] parameter(1), metadata={op_name="XLA_Args"}"""
TUPLED = """both = (f32[2], f32[2]) parameter(0)
      a = f32[2] get-tuple-element(both), index=0
      b = f32[2] get-tuple-element(both), index=1"""
ALIASED = {
    "one result": aliased("{}: (0, {}, may-alias)", TWO, "f32[2] copy(sum)"),
    "a tuple of one": aliased("{0}: (1, {}, must-alias)", TWO, "(f32[2]) tuple(sum)"),
    "the second": aliased("{1}: (0, {}, may-alias)", TWO, "(f32[2], f32[2]) tuple(b, sum)"),
    "in a tuple": aliased("{0}: (0, {1}, may-alias)", TUPLED, "(f32[2]) tuple(sum)"),
}


@pytest.mark.parametrize("case", ALIASED)
def test_hlo_that_aliases_an_argument_runs_and_leaves_it(case: str) -> None:
    inputs = [jnp.asarray(A), jnp.asarray(B)]
    for level in ("op", "kernel"):
        assert results(ALIASED[case], inputs, level=level)[-1] == [11, 22]
    assert results(hlosum.instrument(ALIASED[case]), inputs)[-1] == [11, 22]
    assert inputs[0].tolist() == [1, 2]


def test_hlo_with_a_copy_goes_into_a_bundle(tmp_path: Any) -> None:
    hlosum.capture(ALIASED["one result"], [A, B], to=tmp_path / "bundle")
    assert hlosum.replay(tmp_path / "bundle").verdict == "same"


def test_arguments_that_share_a_name_are_numbered() -> None:
    report = hlosum.find_nan(ALIASED["one result"], [A, B * np.nan])
    assert report.first.name == "arg1"


def test_tensorflows_one_line_for_every_op_is_no_line() -> None:
    file = "/lib/site-packages/tensorflow/python/framework/ops.py"
    root = f'f32[2] sqrt(sum), metadata={{op_name="Sqrt" source_file="{file}" source_line=9}}'
    first = hlosum.find_nan(aliased("", TWO, root), [A, -B]).first
    assert (first.name, first.file) == ("Sqrt", None)


def test_stablehlo_as_pytorch_xla_prints_it() -> None:
    text = """#loc1 = /home/my model.py:8:0
#loc2 = /lib/site-packages/torch/nn/functional.py:20:0
#loc3 = "forward"(#loc1)
#loc4 = #loc2
 at #loc3
module @IrToHlo attributes {mhlo.input_output_alias = [{alias = {kind = "may_alias", parameter_index = array<i64>, parameter_number = 0 : i64}, output_index = array<i64>}]} {
  func.func @main(%arg0: tensor<2xf32> "data"(#loc3), %arg1: tensor<2xf32> [unknown]) -> tensor<2xf32> {
    %0 = stablehlo.subtract %arg0, %arg1 : tensor<2xf32> [unknown]
    %1 = stablehlo.sqrt %0 : tensor<2xf32> #loc5
    return %1 : tensor<2xf32> [unknown]
  } [unknown]
} [unknown]
#loc5 = "aten__sqrt"(#loc4)
"""  # noqa: E501
    first = hlosum.find_nan(text, [A, B]).first
    assert (first.name, first.file, first.line) == ("aten__sqrt", "/home/my model.py", 8)


GSPMD = """HloModule total
add { a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = f32[] add(a, b) }
ENTRY main {
  x = f32[2] parameter(0), sharding={devices=[2]<=[2]}
  doubled = f32[2] add(x, x)
  split = f32[2] custom-call(doubled), custom_call_target="Sharding", sharding={devices=[2]<=[2]}
  piece = f32[1] custom-call(split), custom_call_target="SPMDFullToShardShape", sharding={manual}
  sum = f32[1] all-reduce(piece), channel_id=1, replica_groups={{0,1}}, use_global_device_ids=true,
    to_apply=add
  kept = f32[1] custom-call(sum), custom_call_target="Sharding", sharding={manual}
  ROOT y = f32[1] custom-call(kept), custom_call_target="SPMDShardToFullShape", sharding={replicated}
}"""  # noqa: E501


def test_shardings_of_hlo_are_hints() -> None:
    assert results(GSPMD.partition("  piece")[0] + "ROOT y = f32[2] copy(split) }", [A]) == [[2, 4]]


@pytest.mark.parametrize("partitioner", ["GSPMD", "Shardy"])
def test_a_manual_section_of_hlo_keeps_its_devices(partitioner: str) -> None:
    mesh, rows = Mesh(np.array(devices(2)), ("x",)), PartitionSpec("x")
    total = jax.shard_map(
        lambda x: jax.lax.psum(x * 2, "x"), mesh=mesh, in_specs=rows, out_specs=PartitionSpec()
    )
    lowered = jax.jit(total, in_shardings=NamedSharding(mesh, rows)).lower(A)
    text = GSPMD if partitioner == "GSPMD" else lowered.as_text("hlo")
    outputs, trace = hlosum.run(text, [A], level="kernel")
    assert (outputs[0].tolist(), len(trace.parts)) == ([6], 2)
    with pytest.raises(hlosum.InputError, match="level 'kernel'"):
        hlosum.run(text, [A])


@pytest.mark.parametrize(
    ("header", "groups", "cause"),
    [(", replica_count=2", "", "has replicas"), ("", "{0,1}", "one device's share")],
)
def test_one_devices_part_in_a_collective_is_not_run_alone(
    header: str, groups: str, cause: str
) -> None:
    text = f"""HloModule share{header}
    add {{ a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = f32[] add(a, b) }}
    ENTRY main {{
      x = f32[2] parameter(0)
      ROOT y = f32[2] all-reduce(x), replica_groups={{{groups}}}, to_apply=add
    }}""".lstrip()
    hlosum.instrument(text)
    with pytest.raises(hlosum.InputError, match=cause):
        hlosum.run(text, [A])


def test_another_platforms_kernel_is_refused() -> None:
    call = "%0 = stablehlo.custom_call @tpu_custom_call(%x) : (T) -> T"
    with pytest.raises(hlosum.InputError, match="needs tpu"):
        hlosum.find_nan(typed(f"func.func @main(%x: T) -> T {{ {call} return %0 : T }}"))


def test_a_result_whose_shape_depends_on_the_data_is_refused() -> None:
    text = """HloModule where
    ENTRY main {
      x = f32[2] parameter(0)
      n = s32[] parameter(1)
      ROOT y = f32[<=2] set-dimension-size(x, n), dimensions={0}
    }"""
    with pytest.raises(hlosum.InputError, match="depends on the data"):
        hlosum.find_nan(text)


ML_PROGRAM = """module {
  ml_program.global private mutable @total(dense<[1.0, 2.0]> : T) : T
  ml_program.global private @"layer.bias"(#ml_program.extern<T>) : T
  ml_program.global private @scale(dense<3.0> : T) : T
  func.func private @scaled(%x: T) -> T {
    %0 = ml_program.global_load_const @scale : T
    %1 = stablehlo.multiply %0, %x : T
    return %1 : T
  }
  func.func @main(%x: T {some.mark}) -> (T {some.mark}) {
    %0 = ml_program.global_load @total : T
    %1 = stablehlo.add %0, %x : T
    ml_program.global_store @total = %1 : T
    %2 = ml_program.global_load @total : T
    %3 = ml_program.global_load_const @"layer.bias" : T
    %4 = call @scaled(%2) : (T) -> T
    %5 = stablehlo.divide %4, %3 : T
    return %5 : T
  }
}"""
UTIL = """module {
  util.global private mutable @total = dense<[1.0, 2.0]> : T
  util.global private @"layer.bias" = #stream.parameter.named<"model"::"bias"> : T
  util.global private @scale {inlining_policy = #util.inline.never} = dense<3.0> : T
  util.func private @scaled(%x: T) -> T {
    %p = util.global.address @scale : !util.ptr<T>
    %0 = util.global.load.indirect %p : !util.ptr<T> -> T
    %1 = stablehlo.multiply %0, %x : T  util.return %1 : T
  }
  util.func public @step(%x: T) -> T {
    %0 = util.global.load @total : T
    %1 = stablehlo.add %0, %x : T
    util.global.store %1, @total : T
    %2 = util.global.load @total : T
    %3 = util.global.load immutable @"layer.bias" : T
    %4 = util.call @scaled(%2) : (T) -> T
    %5 = stablehlo.divide %4, %3 : T
    util.return %5 : T
  }
}"""


def typed(text: str) -> str:
    return re.sub(r"\bT\b", "tensor<2xf32>", text)


@pytest.mark.parametrize("text", [ML_PROGRAM, UTIL], ids=["ml_program", "util"])
def test_global_variables_become_constants_arguments_and_results(text: str, tmp_path: Any) -> None:
    np.savez(tmp_path / "in.npz", **{"layer.bias": A, "x": B})
    assert results(typed(text), tmp_path / "in.npz") == [[33, 33], [11, 22]]
    first = hlosum.find_nan(typed(text), [B, A * 0]).first
    assert (first.op, first.line) == ("stablehlo.divide", 17)


def test_a_byte_pattern_fills_a_variable() -> None:
    text = """util.global private @w = #util.byte_pattern<65> : T
    func.func @main() -> T { %0 = util.global.load @w : T  return %0 : T }"""
    assert results(typed(text), []) == [np.frombuffer(b"A" * 8, np.float32).tolist()]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("load_const @scale", "load @total", "@total is used inside a loop, a branch or a call"),
        ("load_const @scale", "load @nothing", "@nothing is used but not declared"),
        ("@scale(dense<3.0> : T) : T", "@scale(3 : i32) : i32", "@scale is not a tensor"),
        ("@total(dense<[1.0, 2.0]> : T) : T", "@total : tensor<3xf32>", "used as another type"),
        ("ml_program.global_load @total :", '"ml_program.x"() : () ->', "IREE's ml_program"),
        ("stablehlo.add %0, %x : T", "tosa.add %0, %x : (T, T) -> T", "the tosa dialect"),
    ],
)  # fmt: skip
def test_what_cannot_be_made_stablehlo_is_refused(old: str, new: str, cause: str) -> None:
    with pytest.raises(hlosum.InputError, match=cause):
        hlosum.find_nan(typed(ML_PROGRAM.replace(old, new)))
