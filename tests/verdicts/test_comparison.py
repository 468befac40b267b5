import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hlosum
from tests.conftest import devices

RANDOM = np.random.default_rng(0)
X, W = RANDOM.normal(size=(16, 512)).astype("f4"), RANDOM.normal(size=(512, 16)).astype("f4")


def project(x, w):
    h = jnp.abs(x) + 1
    y = h @ w  # culprit
    return jnp.maximum(y, 0)


def residue(a, b):
    def step(total, row):
        square = row[0] * row[0]
        return total + (square - row[1]), None  # culprit

    return lax.scan(step, jnp.zeros(512), jnp.stack([a, b], 1))[0]


def split(*specs):
    mesh = Mesh(np.array(devices(4)), ("k",))
    return tuple(
        jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip((X, W), specs, strict=True)
    )


@pytest.mark.core
def test_a_fused_multiply_add_is_named_against_eager():
    if not jax.jit(residue)(X, X * X).any():
        pytest.skip("this processor has no fused multiply-add")
    first = hlosum.compare(residue, X, X * X, b="eager").first
    assert (first.op, first.iteration) == ("stablehlo.subtract", (0,))


@pytest.mark.cpu
def test_skipped_rounding_is_laid_at_the_op_that_skips_it():
    def widened(a):
        total = a + a * a
        return total.astype(jnp.float32)

    flag = "xla_allow_excess_precision"
    report = hlosum.compare(widened, X.astype(jnp.bfloat16), a={flag: True}, b={flag: False})
    assert report.first.text == "total = a + a * a"


@pytest.mark.core
def test_a_split_sum_is_named_and_is_only_rounding():
    report = hlosum.compare(project, X, W, b=split(P(None, "k"), P("k")))
    assert (report.first.op, report.jump) == ("stablehlo.dot_general", None)
    assert hlosum.compare(project, X, W, b=split(P(None, "k"), P("k")), rtol=1e-4).verdict == "same"


def test_a_batch_is_compared_where_it_overlaps():
    def centred(x):
        h = jnp.tanh(x)
        return (h - h.max(0))[0]

    assert hlosum.compare(jnp.tanh, X[:1], b=X).verdict == "same"
    assert hlosum.compare(centred, X[:2], b=X).first.op == "stablehlo.reduce"


@pytest.mark.cpu
@pytest.mark.parametrize(
    "b",
    [
        "cpu",
        "cpu:1",
        "jit",
        jax.devices("cpu")[1],
        {"xla_cpu_enable_fast_min_max": False},
        [X],
        lambda x: jnp.negative(x),
        (jnp.negative, (X,)),
        hlosum.Side(args=(X,), device="cpu"),
        {"args": (X,)},
    ],
)
def test_each_way_to_name_a_side(b):
    report = hlosum.compare(jnp.negative, X, a="cpu", b=b)
    assert (report.verdict, report.observer_effect) == ("same", False)


def test_a_side_may_be_a_saved_trace(tmp_path):
    hlosum.trace(project)(X, W)[1].save(tmp_path / "a.hsum")
    assert hlosum.compare(project, X, W, b=tmp_path / "a.hsum").verdict == "same"
    assert hlosum.compare(project, X, -W, b=tmp_path / "a.hsum").first.name == "w"


def test_eager_execution_takes_static_arguments_and_keys():
    def draw(key, n, *, shift):
        return jax.random.bits(key, (n,)) + shift, key

    report = hlosum.compare(draw, jax.random.key(1), 4, shift=np.uint32(1), static_argnums=1)
    assert (report.verdict, report.observer_effect) == ("same", False)


@pytest.mark.parametrize("b", ["nowhere", {"learning_rate": 1}, {"xla_no_such_option": 1}])
def test_a_bad_side_is_refused(b):
    with pytest.raises(hlosum.HlosumError):
        hlosum.compare(jnp.sin, X, b=b)
