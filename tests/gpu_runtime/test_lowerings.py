"""Every lowering against the NumPy reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import hlosum
from hlosum.formats import dtypes, log, reference
from hlosum.gpu_runtime import known_answer
from tests import values
from tests.conftest import devices

F32 = dtypes.BY_NAME["float32"]
WAYS = [
    pytest.param({}, id="op"),
    pytest.param({"level": "kernel"}, id="kernel"),
    pytest.param({"lower": "portable"}, id="portable"),
]
every_way = pytest.mark.parametrize("way", WAYS)


def xla_has(dtype):
    try:
        return jax.jit(lambda x: x)(np.zeros(2, dtype.numpy)).size == 2
    except (TypeError, ValueError, jax.errors.JaxRuntimeError):
        return False


def rows_of(arrays, way):
    kinds = [
        f"tensor<{''.join(f'{n}x' for n in x.shape)}{dtypes.of(x.dtype).mlir}>" for x in arrays
    ]
    parameters = ", ".join(f"%a{i}: {kind}" for i, kind in enumerate(kinds))
    return hlosum.run(f"func.func @main({parameters}) {{ return }}", arrays, **way)[1].parts[0].rows


@every_way
@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(d, id=d.name, marks=[pytest.mark.core, pytest.mark.smoke] * (d.bits == 4))
        for d in values.KNOWN
    ],
)
def test_every_dtype(dtype, way):
    if not xla_has(dtype):
        pytest.skip("this XLA cannot hold it")
    arrays = [values.any_bits(dtype, (13, 21)), values.moderate(dtype, (13, 21))]
    arrays[1][::3, ::2] = 0 * arrays[1][::3, ::2] if dtype.mantissa != 0 else 1  # of either sign
    for i, row in enumerate(rows_of(arrays, way)):
        values.assert_same_row(row, reference.measure(arrays[i]), sketch=i == 1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", values.KNOWN, ids=lambda dtype: dtype.name)
def test_every_dtype_transposed_in_shards_that_cut_rows(dtype):
    if not xla_has(dtype):
        pytest.skip("this XLA cannot hold it")
    x = values.moderate(dtype, (19, 2 * 44))
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,), devices=devices(2))
    with jax.enable_x64(True):
        split = jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=jax.NamedSharding(mesh, P(None, "a"))
        )
        lowered = jax.jit(lambda x: x.T).lower(split)
    (part,) = hlosum.run(lowered, [x], plain=False)[1].parts
    for row, array in zip(part.rows, (x, x.T), strict=True):
        values.assert_same_row(row, reference.measure(array), sketch=True)


@pytest.mark.core
@every_way
def test_every_size(way):
    shapes = [(), (0,), (3, 0, 2), (1,), (15,), (16,), (17,), (2**15 + 1,), (700, 1001)]
    arrays = [values.moderate(F32, shape) for shape in shapes]
    arrays[-1][699, 3:5] = np.nan, -np.inf  # in one tile of many
    for row, array in zip(rows_of(arrays, way), arrays, strict=True):
        values.assert_same_row(row, reference.measure(array), sketch=True)


@pytest.mark.core
@every_way
def test_transposes_and_broadcasts_have_their_logical_checksums(way):
    def function(x):
        spread = jnp.broadcast_to(x[:, None, :, :1], (9, 3, 40, 130))
        return x.transpose(2, 0, 1), spread, spread.transpose(3, 1, 0, 2), x.T[::-1].T

    x = values.moderate(F32, (9, 40, 24))
    outputs, trace = hlosum.run(jax.jit(function).lower(x), [x], **way)
    logged = {record.site: record.checksum for record in trace.records}
    assert [logged[site] for site in trace.tables[0].results] == list(map(hlosum.checksum, outputs))


@every_way
def test_a_column_major_buffer_has_its_logical_checksum(way):
    text = """HloModule m, entry_computation_layout={(f32[33,50]{1,0})->f32[33,50]{1,0}}
    ENTRY main { x = f32[33,50] parameter(0)
      ROOT y = f32[33,50] negate(x) }"""
    x = values.moderate(F32, (33, 50))
    column_major = jax.jit(lambda x: jnp.linalg.cholesky(x @ x.T + 9 * jnp.eye(33)))
    for module in (
        (text, column_major.lower(x).compiler_ir()) if jax.default_backend() == "cpu" else [text]
    ):
        (output,), trace = hlosum.run(module, [x], **way)
        assert trace.records[-1].checksum == hlosum.checksum(output)


@pytest.mark.slow
@pytest.mark.hardware
def test_positions_past_two_to_the_32_count():
    rows, columns = 2**12 + 1, 2**20
    text = f"""func.func @main(%x: tensor<{columns}xui8>) {{
      %y = stablehlo.broadcast_in_dim %x, dims = [1]
        : (tensor<{columns}xui8>) -> tensor<{{}}x{columns}xui8>
      return }}"""
    x = values.any_bits(dtypes.BY_NAME["uint8"], columns)
    most, every = (
        hlosum.run(text.replace("{}", str(n)), [x])[1].parts[0].rows[1] for n in (rows - 1, rows)
    )
    measured = (every, most, reference.measure(x, 2**32), reference.measure(x))
    whole, start, last, first = (int(log.field(row, log.CHECKSUM)) for row in measured)
    assert (whole - start) % 2**64 == last != first
    assert log.field(every, log.ZERO) == rows * (x == 0).sum()


def test_a_kernel_that_fails_its_known_answer_hands_out_nothing(monkeypatch):
    cases = known_answer.cases
    monkeypatch.setattr(known_answer, "_passed", set())
    monkeypatch.setattr(
        known_answer, "cases", lambda *a: [x._replace(row=x.row + 1) for x in cases(*a)]
    )
    with pytest.raises(hlosum.DeviceError, match="wrong known answer"):
        hlosum.trace(jnp.tanh)(np.ones(3, np.float32))
