"""Each program marks the line that should be named."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hlosum
from tests.conftest import devices


def f32(*values):
    return np.float32(values)


def softmax_overflow(x):
    e = jnp.exp(jnp.where(x > 0, x, -jnp.inf))  # culprit
    return e / e.sum()


def half_overflow(x):
    h = x.astype(jnp.float16)
    square = h * h  # culprit
    centred = square - square.mean()
    return centred.astype(jnp.float32)


def inf_result(x):
    grown = jnp.exp(x)  # culprit
    return grown.max() + 1


def entropy(p):
    logs = jnp.log(p)
    return -(p * logs).sum()  # culprit


def masked_row(x):
    scores = jnp.where(x > 0, x, -jnp.inf)
    return jax.nn.softmax(scores)  # culprit


def layer_norm(x):
    centred = x - x.mean()
    deviation = jnp.sqrt((centred**2).mean())
    return centred / deviation  # culprit


@jax.grad
def norm_gradient(x):
    return 2 * jnp.linalg.norm(x)  # culprit


@jax.grad
@jax.checkpoint
def softplus_gradient(x):
    soft = jnp.log1p(jnp.exp(x))  # culprit
    return jnp.where(x > 20, x, soft).sum()


@jax.custom_vjp
def halved(x):
    return x / 2


def halved_backward(x, g):
    return (g * jnp.log(x),)  # culprit


halved.defvjp(lambda x: (x / 2, x), halved_backward)


def nested(x):
    def inner(h, _):
        return h - 1, jnp.log(h)  # culprit

    return lax.scan(lambda h, _: lax.scan(inner, h, length=4), x, length=5)[1]


def converging(x):
    def body(state):
        i, h, total = state
        return i + 1, h - 1, total + jnp.sqrt(h)  # culprit

    return lax.while_loop(lambda s: s[0] < x[0] * 2, body, (0, x, x))[2]


def branching(x):
    decoy = jnp.log(-x)

    def bad():
        return jnp.sqrt(x - 9)  # culprit

    return lax.cond(x.sum() > 0, bad, lambda: decoy)


def large_stack(x):
    def step(h, _):
        return jnp.sort(h) - 1, jnp.sqrt(h)  # culprit

    return lax.scan(step, jnp.full(512, x[0]), length=40)[1]


def out_of_bounds(x):
    return jnp.take(x, jnp.array([0, 7])) * 2  # culprit


def not_positive_definite(x):
    return jnp.linalg.cholesky(jnp.diag(x))  # culprit


def decoy_in_the_other_arm(x):
    decoy = jnp.log(x)
    root = jnp.sqrt(x + 1)  # culprit
    return jnp.where(x > 0, decoy, root)


def later_decoy(x):
    root = jnp.sqrt(x)  # culprit
    decoy = jnp.log(x)
    return jnp.where(x > 0, decoy, root)


def decoy_in_the_same_array(x):
    ratio = jnp.sin(x) / x
    root = jnp.sqrt(ratio)  # culprit
    return jnp.where(x == 0, 1.0, root)


def decoy_in_another_row(x):
    decoy = jnp.log(-x)
    root = jnp.sqrt(-x)  # culprit
    return (jnp.stack([decoy, root]) @ jnp.ones((2, 3))).T.sum(axis=0)[1]


def decoy_on_an_earlier_trip(x):
    def step(total, t):
        root = jnp.sqrt(t)  # culprit
        return total + jnp.where(t == -1, 0, root), None

    return lax.scan(step, 0.0, x)[0]


@jax.grad
def halved_gradient(x):
    return halved(x).sum()


FOUND = [
    (softmax_overflow, f32(-1, 2, 100), "exponential", ()),
    (half_overflow, f32(1, 300), "multiply", ()),
    (inf_result, f32(1, 100), "exponential", ()),
    (entropy, f32(0, 1), "multiply", ()),
    (masked_row, f32([1, -1], [-1, -1]), "subtract", ()),
    (layer_norm, f32(2, 2), "divide", ()),
    (norm_gradient, f32(0, 0), "multiply", ()),
    (softplus_gradient, f32(1, 100), "exponential", ()),
    (halved_gradient, f32(1, -1), "log", ()),
    (nested, f32(9.5), "log", (2, 2)),
    (converging, f32(5.5), "sqrt", (6,)),
    (branching, f32(1, 2), "sqrt", ()),
    (jax.vmap(branching), f32([1, 2], [-1, -2]), "sqrt", ()),
    (large_stack, f32(20.5), "sqrt", (21,)),
    (out_of_bounds, f32(1, 2), "select", ()),
    pytest.param(not_positive_definite, f32(1, -1), "select", (), marks=pytest.mark.hardware),
    (decoy_in_the_other_arm, f32(1, -2), "sqrt", ()),
    (later_decoy, f32(1, -2), "sqrt", ()),
    (decoy_in_the_same_array, f32(0, 1, 4), "sqrt", ()),
    (decoy_in_another_row, f32(1, 2), "sqrt", ()),
    (decoy_on_an_earlier_trip, f32(1, -1, 2, -2, 3), "sqrt", (3,)),
]


@pytest.mark.parametrize(("function", "x", "op", "iteration"), FOUND)
def test_the_birth_is_named(function, x, op, iteration):
    report = hlosum.find_nan(function, x)
    assert report.verdict == "found"
    assert report.first.text.endswith("# culprit"), report
    assert (report.first.op, report.first.iteration) == (f"stablehlo.{op}", iteration), report
    assert report.causes[0].certain, report
    assert {cause.record.line for cause in report.causes} == {report.first.line}, report


def attention(x):
    scores = jnp.where(jnp.tril(jnp.ones((3, 3), bool)), jnp.outer(x, x), -jnp.inf)
    return (jax.nn.softmax(scores) @ x).sum() + jax.nn.logsumexp(scores)


def sinc(x):
    return jnp.where(x == 0, 1, jnp.sin(x) / x) + jnp.nanmean(jnp.log(x - 0.5))


@pytest.mark.core
@pytest.mark.parametrize("function", [jax.value_and_grad(attention), sinc])
@pytest.mark.parametrize("level", ["op", "kernel"])
def test_masked_values_raise_no_alarm(function, level):
    report = hlosum.find_nan(function, f32(0, 1, 2), level=level)
    assert (report.verdict, report.first) == ("clean", None)


def test_an_overflow_comes_with_the_nan_that_it_made():
    cause = hlosum.find_nan(softmax_overflow, f32(1, 100)).causes[0]
    assert cause.kind == "overflow"
    assert [link.op for link in cause.chain] == ["stablehlo.exponential", "stablehlo.divide"]


def test_a_gradient_is_placed_in_the_backward_pass():
    assert hlosum.find_nan(norm_gradient, f32(0, 0)).first.phase == "backward"


def test_a_bad_argument_is_named():
    report = hlosum.find_nan(lambda w, batch: w * batch, f32(1), f32(np.nan))
    assert (report.causes[0].kind, report.first.name) == ("argument", "batch")


def test_a_saved_trace_says_when_counts_cannot_decide():
    report = hlosum.find_nan(hlosum.trace(decoy_in_the_same_array)(f32(0, 1, 4))[1])
    assert report.verdict == "found"
    assert not report.causes[0].certain
    assert {cause.record.op for cause in report.causes} == {"stablehlo.sqrt", "stablehlo.divide"}


@pytest.mark.core
def test_a_kernel_is_placed_at_its_likeliest_op():
    assert hlosum.find_nan(half_overflow, f32(1, 300), level="kernel").first.file == __file__
    report = hlosum.find_nan(large_stack, f32(20.5), level="kernel")
    assert (report.first.text.endswith("# culprit"), report.first.iteration) == (True, (21,))


def test_an_unobserved_birth_is_a_suspect():
    cause = hlosum.find_nan(later_decoy, f32(1, -2), exclude="op:sqrt|log").causes[0]
    assert not cause.certain
    assert "stablehlo.sqrt" in [origin.op for origin in cause.suspects]


def test_lost_results_are_never_clean():
    trace = hlosum.trace(nested, capacity=5)(f32(9.5))[1]
    assert hlosum.find_nan(trace).verdict == "inconclusive"


@pytest.mark.parametrize("level", ["op", "kernel"])
def test_no_filter_hides_a_result(level):
    trace = hlosum.trace(large_stack, include="op:nothing", level=level)(f32(20.5))[1]
    assert hlosum.find_nan(trace).verdict == "found"


@pytest.mark.parametrize("level", ["op", "kernel"])
def test_the_walk_crosses_to_the_device_that_made_it(level):
    mesh = Mesh(np.array(devices(4)), ("i",))

    @jax.shard_map(mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    def shifted(x):
        root = jnp.sqrt(x)  # culprit
        return lax.ppermute(root, "i", [(i, (i + 1) % 4) for i in range(4)]) + x

    x = jax.device_put(f32(1, 2, -3, 4), NamedSharding(mesh, P("i")))
    report = hlosum.find_nan(shifted, x, level=level)
    assert report.first.text.endswith("# culprit"), report
    assert (report.first.device, len(report.causes)) == (2, 1)


@pytest.mark.parametrize("trips", [1000, 20_000])
def test_a_long_scan_that_stacks_nans_is_blamed_at_the_first(trips):
    def countdown(x):
        return lax.scan(lambda c, _: (c - 1, jnp.sqrt(c)), x, length=trips)[1].sum()

    report = hlosum.find_nan(hlosum.trace(countdown)(np.float32(899.5))[1])
    assert (report.first.op, report.first.iteration) == ("stablehlo.sqrt", (900,))
