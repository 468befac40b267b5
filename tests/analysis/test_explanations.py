"""A report on a NaN says what to do about it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlosum

TABLE = np.arange(30, dtype=np.float32).reshape(6, 5)


def saved(function, *args, **options):
    return hlosum.find_nan(hlosum.trace(function, **options)(*args)[1])


@pytest.mark.parametrize(
    ("look_up", "index", "size"),
    [
        (lambda table, i: jnp.take(table, i, axis=0), 6, 6),
        (lambda table, i: jnp.take(table, i, axis=1), -9, 5),
        (lambda table, i: jnp.take_along_axis(table[:3], i[:, None], 1), 5, 5),
        (lambda table, i: table.at[i % 2, i].get(mode="fill"), 7, 5),
    ],
)
def test_an_index_out_of_bounds_is_given_with_the_size(look_up, index, size):
    (cause,) = saved(look_up, TABLE, np.int32([1, index, 2])).causes
    assert cause.kind == "index"
    assert f"Index {index} is out of bounds for size {size}" in cause.why


def test_at_kernel_level_an_index_is_suspected_too():
    report = saved(
        lambda table, i: 2 * jnp.take(table, i, 0), TABLE, np.int32([1, 6]), level="kernel"
    )
    assert "out of bounds" in report.causes[0].why


def cast(x, narrow):
    small = (x * 100).astype(narrow)  # culprit
    return small.astype(jnp.float32) + 1


def product(x, narrow):
    small = x.astype(narrow)
    return lax.fori_loop(0, 2, lambda _, h: h * h, small).astype(jnp.float32)  # culprit


def exponential(x, narrow):
    grown = jnp.exp(x.astype(narrow))  # culprit
    return grown.astype(jnp.float32) + 1


@pytest.mark.parametrize("function", [cast, product, exponential])
@pytest.mark.parametrize(
    ("narrow", "limit"),
    [(jnp.float8_e4m3fn, 448), (jnp.float8_e4m3fnuz, 240), (jnp.float8_e4m3b11fnuz, 30)],
)
def test_a_float8_with_no_inf_overflows_where_it_is_made(function, narrow, limit):
    report = hlosum.find_nan(function, np.float32([0.25, 24]), narrow, static_argnums=1)
    cause = report.causes[0]
    assert (cause.kind, cause.certain) == ("overflow", True) and cause.record.text.endswith(
        "# culprit"
    )
    assert f"largest number is {limit}" in cause.why and "reach 24" in cause.why


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_argument_is_named_with_the_lines_that_it_came_through(bad):
    def loss(x, keep):
        safe = jnp.where(keep, x, 0)  # mask
        return (safe - safe.mean()).sum()  # use

    cause = saved(loss, np.float32([1, bad, bad]), np.array([True, True, False])).causes[0]
    assert (cause.kind, cause.record.name) == ("argument", "x")
    assert {link.text.rpartition("# ")[2] for link in cause.entry + cause.chain[1:]} == {
        "mask",
        "use",
    }


def test_a_kernel_is_not_blamed_for_an_inf_that_it_was_given():
    def step(weight, x):
        return weight * jax.nn.logsumexp(x).mean()

    assert saved(step, np.float32(np.inf), TABLE, level="kernel").first.name == "weight"


def test_masked_values_are_grouped_by_line_with_their_masks():
    def harmless(x):
        def step(total, row):
            logs = jnp.log(row - 7.5)
            return total + jnp.where(row > 7.5, logs, 0), None

        ratio = x[0] / x[0]
        return lax.scan(step, jnp.nan_to_num(ratio), x)[0]

    report, line = hlosum.find_nan(harmless, TABLE), harmless.__code__.co_firstlineno
    lines = [note.replace(__file__, "") for note in report.notes if "NaN from" in note]
    assert report.verdict == "clean" and lines == [
        f"  NaN from stablehlo.divide at :{line + 5}, masked by stablehlo.select at :{line + 6}",
        f"  NaN from stablehlo.log at :{line + 2}, masked by stablehlo.select at :{line + 3}",
    ]


def test_seeded_inputs_are_in_the_verdict(tmp_path):
    module = jax.jit(jnp.sqrt).lower(TABLE)
    hlosum.run(module, seed=3)[1].save(tmp_path / "a.hsum")
    for report in (hlosum.find_nan(module, seed=3), hlosum.find_nan(tmp_path / "a.hsum")):
        assert "seeded inputs" in report.summary and "seed 3" in str(report)
    assert "seed" not in str(hlosum.find_nan(module, [-TABLE])).replace(__file__, "")


@pytest.mark.parametrize("level", ["op", pytest.param("kernel", marks=pytest.mark.cpu)])
@pytest.mark.parametrize("carried", [True, False])
def test_the_trip_is_found_in_a_long_loop(level, carried):
    def long(x):
        def step(total, row):
            decoy = jnp.where(row > 0.5, jnp.log(row - 0.5), 0)
            root = jnp.sqrt(jnp.sort(row))  # culprit
            return total + decoy + (root if carried else 0), root

        return lax.scan(step, x[0], x)[not carried]

    x = np.random.default_rng(0).uniform(size=(3000, 64)).astype(np.float32)
    x[1234, 5] = -1
    first = saved(long, x, level=level).first
    assert any(op.text.endswith("# culprit") for op in (first, *first.fused))
    assert first.iteration == (1234,)
