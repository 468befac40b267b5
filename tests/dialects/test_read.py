"""Every form that a module travels in gives the same results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import hlosum
from hlosum.dialects.loading import write
from hlosum.dialects.loading.read import read

pytestmark = pytest.mark.core
X = np.arange(12, dtype=np.float32).reshape(3, 4)


@jax.jit
def function(x):
    return lax.fori_loop(0, 2, lambda _, h: -h * 2, x).sum(1), jnp.abs(x)


FORMS = {
    "lowered": lambda lowered: lowered,
    "module": lambda lowered: lowered.compiler_ir(),
    "text": lambda lowered: lowered.as_text(debug_info=True),
    "generic": lambda lowered: lowered.compiler_ir().operation.get_asm(print_generic_op_form=True),
    "bytecode": lambda lowered: write.serialise(lowered.compiler_ir(), "bytecode"),
    "vhlo": lambda lowered: write.serialise(lowered.compiler_ir(), "vhlo"),
    "exported": lambda lowered: export.export(function)(X),
    "export file": lambda lowered: bytes(export.export(function)(X).serialize()),
    "hlo text": lambda lowered: lowered.as_text("hlo"),
    "hlo proto": lambda lowered: lowered.compiler_ir("hlo").as_serialized_hlo_module_proto(),
}


def assert_traces(source, x):
    outputs, trace = hlosum.run(source, [x])
    expected = [4 * x.sum(1), x]
    assert [each.tolist() for each in outputs] == [each.tolist() for each in expected]
    assert {hlosum.checksum(each) for each in (*expected, -2 * x)} <= {
        r.checksum for r in trace.records
    }
    return trace


@pytest.mark.parametrize("form", FORMS)
def test_forms(form):
    trace = assert_traces(FORMS[form](function.lower(X)), X)
    if form not in ("generic", "hlo text", "hlo proto"):
        assert {r.file for r in trace.records if r.op == "stablehlo.abs"} == {__file__}


@pytest.mark.parametrize("rows", [1, 5])
def test_a_polymorphic_module_takes_its_shapes_from_the_inputs(rows):
    shape = jax.ShapeDtypeStruct(export.symbolic_shape("rows, 4"), np.float32)
    exported = export.export(function)(shape)
    assert_traces(exported, np.ones((rows, 4), np.float32))
    with pytest.raises(hlosum.InputError, match="give inputs"):
        hlosum.run(exported)


def test_a_module_exported_for_several_platforms():
    assert_traces(export.export(function, platforms=["tpu", "cuda", "cpu"])(X), X)
    with pytest.raises(hlosum.InputError, match="exported for tpu, rocm, not for"):
        hlosum.run(export.export(function, platforms=["tpu", "rocm"])(X), [X])


def test_an_exported_function_may_be_given_its_unused_arguments():
    exported = export.export(jax.jit(lambda unused, x: -x))(X[0], X)
    for inputs in ([X[0], X], [X]):
        assert hlosum.run(exported, inputs)[0][0].tolist() == (-X).tolist()


@pytest.mark.parametrize("lower", [None, "portable", pytest.param("cpu", marks=pytest.mark.cpu)])
@pytest.mark.parametrize("form", write.FORMS)
def test_a_rewritten_module_can_be_written_in_every_form(form, lower):
    rewritten = hlosum.instrument(function.lower(X), lower=lower)
    assert assert_traces(read(write.serialise(rewritten, form)), X).complete
