import gc
import importlib
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlosum
from hlosum.running import functions
from tests.random_functions import bits, random_function

pytestmark = pytest.mark.core
both_levels = pytest.mark.parametrize("level", ["op", "kernel"])
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_a_record_names_its_op_its_line_and_its_value():
    @hlosum.trace
    def function(x):
        with jax.named_scope("layer"):
            return jnp.log(x - 1)

    out, trace = function(X)
    record = trace.records[-1]
    assert (record.op, record.file, record.text) == (
        "stablehlo.log",
        __file__,
        "return jnp.log(x - 1)",
    )
    assert record.line == function.__wrapped__.__code__.co_firstlineno + 3
    assert "layer" in record.name
    assert (record.shape, record.dtype, record.iteration, record.device) == (
        (2, 3),
        "float32",
        (),
        None,
    )
    assert (record.nan_count, record.inf_count, record.zero_count) == (1, 1, 1)
    assert (record.min, record.max, record.checksum) == (0, out[1, 2], hlosum.checksum(out))
    assert function(X)[1].records[-1].step == 1


def test_each_call_site_has_its_own_records_and_its_own_line():
    def function(x):
        first = jax.nn.relu(x)
        return jax.nn.relu(-first)

    records = [r for r in hlosum.trace(function)(X)[1].records if r.op == "stablehlo.maximum"]
    assert [r.text for r in records] == ["first = jax.nn.relu(x)", "return jax.nn.relu(-first)"]


@both_levels
def test_pytrees_keywords_static_and_unused_arguments(level):
    def function(tree, power, unused=None, *, scale):
        return {"a": tree["x"] ** power * scale, "b": (None, tree["x"])}

    traced = hlosum.trace(function, static_argnames="power", level=level)
    for power in (2, 3):
        out, _ = traced({"x": X}, power, unused=np.ones(9), scale=0.5)
        assert bits(out) == bits({"a": X**power / 2, "b": X}) and out["b"][0] is None


@both_levels
def test_donation(level):
    x = jnp.array(X)
    out, trace = hlosum.trace(jax.jit(lambda x: x + 1, donate_argnums=0), level=level)(x)
    assert x.is_deleted() and bits(out) == bits(X + 1)
    assert trace.records[0].checksum == hlosum.checksum(X)


@both_levels
def test_a_donated_array_that_borrows_its_memory_is_not_written_to(level):
    spare = np.zeros(4096 + 16, np.float32)
    borrowed = spare[-spare.ctypes.data % 64 // 4 :][:4096]  # aligned, so JAX does not copy it
    traced = hlosum.trace(lambda x, i: x.at[i].set(1), donate_argnums=0, level=level)
    out, _ = traced(jax.device_put(borrowed, may_alias=True), 5)
    assert (out[5], out.sum(), spare.sum()) == (1, 1, 0)


@both_levels
def test_keys_and_large_constants(level):
    table = np.random.default_rng(0).normal(size=(300, 300)).astype(np.float32)

    def function(key):
        return jax.random.split(key)[0], jax.random.randint(key, (300,), 0, 9) + jnp.array(table)[0]

    (key, out), trace = hlosum.trace(function, level=level)(jax.random.key(3))
    assert key == jax.random.split(jax.random.key(3))[0]
    assert bits(out) == bits(jax.jit(function)(jax.random.key(3))[1])
    assert hlosum.checksum(jax.random.key(3)) in {r.checksum for r in trace.records}


@both_levels
def test_callbacks_run_once_and_in_order(level):
    seen = []

    def function(x):
        def body(i, x):
            jax.debug.callback(lambda i: seen.append(int(i)), i, ordered=True)
            return jax.pure_callback(np.negative, x, x)

        return lax.fori_loop(0, 3, body, x)

    out, trace = hlosum.trace(function, level=level)(X)
    jax.effects_barrier()
    assert seen == [0, 1, 2] and bits(out) == bits(-X) and trace.complete


@both_levels
def test_refs_are_updated_once(level):
    total, given = jax.new_ref(jnp.zeros(3)), jax.new_ref(jnp.zeros(3))

    def function(ref, x):
        total[...] += x[0]
        ref[...] += x[1]
        return x.sum()

    traced = hlosum.trace(function, level=level)
    assert [float(traced(given, X)[0]) for _ in range(2)] == [15, 15]
    assert bits([total[...], given[...]]) == bits(list(2 * X))


@both_levels
def test_functions_with_no_arguments_or_no_results(level):
    assert bits(hlosum.trace(lambda: jnp.ones(2), level=level)()[0]) == bits(np.ones(2, "f4"))
    out, trace = hlosum.trace(lambda x: None, level=level)(X)
    assert out is None and trace.complete
    assert bits(hlosum.trace(lambda x: x, level=level)(X)[0]) == bits(X)


def test_it_compiles_once_per_signature_and_lets_the_function_go(monkeypatch):
    made, program = [], functions.Program
    monkeypatch.setattr(functions, "Program", lambda *a: made.append(1) or program(*a))

    def function(x):
        return x * 2

    traced, alive = hlosum.trace(function), weakref.ref(function)
    traces = [traced(x)[1] for x in (X, X + 1, X[0], X)]
    assert len(made) == 2
    del function, traced
    gc.collect()
    assert alive() is None and len(traces[0].records) > 1


def test_the_users_own_jit_is_untouched():
    jitted = jax.jit(lambda x: jax.nn.relu(x) + 1)
    before = jitted.lower(X).as_text()
    for level in ("op", "kernel"):
        hlosum.trace(jitted, level=level)(X)
    assert jitted.lower(X).as_text() == before
    assert "hlosum" not in jax.jit(lambda x: x * 7).lower(X).compile().as_text().replace(
        __file__, ""
    )


def test_inside_a_transformation_it_says_where_to_go():
    with pytest.raises(hlosum.InputError, match="outermost function"):
        jax.jit(lambda x: hlosum.trace(jnp.sin)(x)[0])(X)


@both_levels
def test_threads_compile_and_run_at_once(level):
    shared = hlosum.trace(jnp.tanh, level=level)

    def work(i):
        own = hlosum.trace(lambda x: x * i, level=level)
        x = np.full((300, 900), i, np.float32)
        pairs = [function(x) for function in (own, shared) * 5]
        return all(trace.records[-1].checksum == hlosum.checksum(out) for out, trace in pairs)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(2, 6)))


def collatz(n, x):
    def step(state):
        n, x = state
        return jnp.where(n % 2, 3 * n + 1, n // 2), jnp.sin(x @ x)

    return lax.while_loop(lambda state: state[0] > 1, step, (n, x))[1]


@both_levels
def test_overflow_is_counted_and_a_difference_in_it_shows(level):
    traced, x = hlosum.trace(collatz, level=level, capacity=20), np.eye(96, dtype=np.float32)
    a, again = (traced(27, x)[1] for _ in range(2))
    trip = next(r for r in hlosum.trace(collatz, level=level)(27, x)[1].records if "sin" in r.name)
    late = hlosum.Fault(trip.site, (100,), bit=22)
    b = hlosum.trace(collatz, level=level, capacity=20, fault=late)(27, x)[1]
    assert not a.complete and a.lost > 100 and a.records == b.records
    assert a.parts[0].lost_digest == again.parts[0].lost_digest != b.parts[0].lost_digest


def count(n, x):
    return lax.while_loop(
        lambda state: state[0] < n, lambda state: (state[0] + 1, -state[1]), (0, x)
    )


def test_the_log_grows_only_where_a_rerun_is_safe():
    _, trace = hlosum.trace(count)(3000, X)
    assert trace.complete and trace.records[-3].iteration == (3000,)
    (_, out), trace = hlosum.trace(count, donate_argnums=1)(3000, jnp.array(X))
    assert not trace.complete and bits(out) == bits(X)


def test_a_counted_loop_gets_a_log_of_the_right_size():
    _, trace = hlosum.trace(lambda x: lax.scan(lambda h, _: (-h, None), x, length=5000)[0])(X)
    assert trace.tables[0].exact and trace.parts[0].appended == trace.tables[0].capacity


@both_levels
def test_filters_keep_ids_and_list_what_they_left_out(level):
    def function(x):
        with jax.named_scope("first"):
            y = jnp.sin(x @ x.T)
        return jnp.cos(y @ y)

    everything = list(hlosum.trace(function, level=level)(X)[1].records)
    line = function.__code__.co_firstlineno + 3
    for filters, keep in [
        ({"include": "name:first"}, lambda r: any("first" in x.name for x in (r, *r.fused))),
        (
            {"include": f"test_functions.py:{line}$"},
            lambda r: line in [x.line for x in (r, *r.fused)],
        ),
        ({"exclude": ["op:argument"]}, lambda r: r.op != "argument"),
        ({"sites": "1:2"}, lambda r: 1 <= r.site <= 2),
    ]:
        trace = hlosum.trace(function, level=level, **filters)(X)[1]
        kept = [r for r in everything if keep(r) or r.site in trace.tables[0].results]
        assert trace.records == kept != []
        assert [each.site for each in trace.skipped] == [
            r.site for r in everything if r not in kept
        ]


def test_strict_equals_eager():
    function, x = (
        (lambda a, b: jnp.sqrt(a * a - b * b)),
        np.random.default_rng(0).uniform(1, 5, 64).astype("f4"),
    )
    assert bits(hlosum.trace(function, strict=True)(x, x.copy())[0]) == bits(np.zeros(64, "f4"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "name",
    ["mlp", "rnn", *(pytest.param(n, marks=pytest.mark.slow) for n in ("convnet", "transformer"))],
)
def test_the_kernel_level_keeps_the_samples_bits(name, dtype):
    function, arguments = importlib.import_module(f"samples.{name}").build("small", dtype)
    out, trace = hlosum.trace(function, level="kernel")(*arguments)
    assert bits(out) == bits(jax.jit(function)(*arguments)) and trace.complete


def test_the_schedule_tells_two_compilations_apart():
    function, arguments, _ = random_function(3)
    unfused = {"xla_disable_hlo_passes": "fusion"}
    a, b, c = (
        hlosum.trace(function, level="kernel", **options)(*arguments)[1].tables[0]
        for options in ({}, {"capacity": 9}, {"compiler_options": unfused})
    )
    assert a.fingerprint == b.fingerprint == c.fingerprint
    assert a.schedule == b.schedule != c.schedule


CACHED = """
import sys, jax, numpy as np, hlosum
from hlosum.rewrite.kernel import stamping
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
passes, instrument = [], stamping.instrument
stamping.instrument = lambda *a: passes.append(1) or instrument(*a)
f, x = lambda x: jax.numpy.tanh(x @ x), np.eye(8, dtype="f4")
for level in sys.argv[2:]:
    out, trace = (jax.jit(f)(x), None) if level == "plain" else hlosum.trace(f, level=level)(x)
    assert out.shape == (8, 8) and (not trace or trace.records[-1].checksum == hlosum.checksum(out))
print(len(passes))
"""


def test_a_warm_persistent_cache_swaps_nothing(python, tmp_path):
    runs = [python("-c", CACHED, tmp_path, "plain", "kernel", "op") for _ in range(2)]
    assert [run.stdout for run in runs] == ["1\n", "0\n"], runs


def test_a_kernel_with_no_line_of_its_own_takes_its_nearest_readers():
    def spread(x):
        total = jnp.square(x).sum()
        return jax.lax.rsqrt(total + 1)

    records = hlosum.trace(spread, level="kernel")(jnp.ones(4096))[1].records
    stages = [r.text for r in records if "rsqrt" not in [origin.op for origin in r.fused]][1:]
    assert set(stages) <= {"total = jnp.square(x).sum()"}


def test_a_loop_that_is_one_kernel_keeps_its_bits():
    def function(x, a):  # as one kernel, the product and the sum fuse across the barrier
        return jax.lax.fori_loop(0, 5, lambda _, h: jax.lax.optimization_barrier(h * a) - a, x)

    plain, traced = jax.jit(function), hlosum.trace(function, level="kernel")
    for x, a in np.random.default_rng(0).normal(size=(20, 2)).astype(np.float32):
        assert bits(traced(x, a)[0]) == bits(plain(x, a))
