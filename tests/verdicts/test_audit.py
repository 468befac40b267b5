import inspect
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import xla
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import hlosum
from benchmarks.audit_faults import FAULTS
from hlosum.dialects import hlo
from hlosum.errors import InputError, LimitError
from hlosum.formats import dtypes, limits
from hlosum.running import copies, program
from tests.conftest import devices

bf16, f32 = jnp.bfloat16, jnp.float32
in_float64 = pytest.mark.hardware  # the stand-in has no float64 matrix products or sines
QUICK = ("running_total", "segment_dropped")
LEFT_TO_THE_BENCHMARK = ("variance_in_one_pass", "timesteps_in_bf16", "moving_average")


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def line_of(function, text):
    source, first = inspect.getsourcelines(function)
    return next(number for number, line in enumerate(source, first) if text in line)


def kinds(report):
    return [cause.kind for cause in report.causes]


def variance(x):
    squares = (x * x).mean(axis=0)
    square = x.mean(axis=0) ** 2
    return squares - square


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(
            f,
            id=f.layer.__name__,
            marks=() if f.layer.__name__ in QUICK else (pytest.mark.slow, in_float64),
        )
        for f in FAULTS
        if f.layer.__name__ not in LEFT_TO_THE_BENCHMARK
    ],
)
def test_a_fault_is_named_and_its_fixed_twin_is_clean(fault):
    x = normal(2, 16, 16)
    report = hlosum.audit(lambda x: fault.layer(x, False), x, rtol=fault.rtol)
    assert kinds(report)[:1] == [fault.kind], report
    assert report.first.line in fault.lines and report.causes[0].certain, report
    twin = hlosum.audit(lambda x: fault.layer(x, True), x, rtol=fault.rtol)
    assert twin.verdict == "clean", twin


@pytest.mark.core
def test_a_cancellation_is_named_with_the_lines_that_feed_it_and_their_true_errors():
    x = normal(64, 8) + 1000
    report = hlosum.audit(variance, x)
    cause, last = report.causes[0], line_of(variance, "squares - square")
    assert (report.verdict, cause.record.op, cause.record.line) == (
        "found",
        "stablehlo.subtract",
        last,
    )
    assert [origin.line for origin in sorted(cause.suspects)] in (
        [last - 2, last - 1],
        [last - 1, last - 2],
    )
    exact = np.float64(x).var(axis=0)
    error = np.linalg.norm(jax.jit(variance)(x) - exact) / np.linalg.norm(exact)
    assert cause.error == pytest.approx(error, rel=1e-3)
    assert f"in float64, the error falls from {error:.2g} to " in cause.remedy
    assert hlosum.audit(variance, x, rtol=10 * error).verdict == "clean"


@in_float64
def test_the_cast_is_blamed_and_not_the_cosine_where_the_loss_shows():
    def rotate(x):
        positions = jnp.arange(len(x)).astype(x.dtype)
        angles = positions.astype(f32) * 0.7
        return x * jnp.cos(angles).astype(x.dtype)

    report = hlosum.audit(rotate, normal(1024, dtype=bf16))
    assert report.first.line == line_of(rotate, "arange")
    assert "in float32" in report.causes[0].remedy


@pytest.mark.cpu
def test_digits_that_only_xla_kept_are_remarked_on():
    report = hlosum.audit(lambda x: jnp.cos(x + jnp.arange(1024, dtype=bf16)), normal(1024))
    assert report.verdict == "clean" and any("XLA kept" in note for note in report.notes)


def test_a_gradient_that_underflows_inside_a_custom_vjp():
    @jax.custom_vjp
    def identity(x):
        return x

    def backward(_, gradient):
        sent = lax.optimization_barrier(gradient.astype(jnp.float16))
        return (sent.astype(f32),)

    identity.defvjp(lambda x: (x, None), backward)
    x = np.abs(normal(256)) + np.float32(np.arange(256) < 64) * 1e3
    report = hlosum.audit(jax.grad(lambda y, x: (identity(y) * x).sum() * 1e-10), x, x, rtol=0.01)
    assert (kinds(report), report.first.dtype) == (["underflow"], "float16")
    if jax.__version_info__ >= (
        0,
        12,
    ):  # before, a backward rule's ops have the forward call's line
        assert report.first.line == line_of(backward, "float16")
    assert "75% become zero" in report.causes[0].why


def test_an_update_too_small_for_its_weights_is_found_and_a_large_one_is_not():
    weights, gradient = normal(64, dtype=bf16) + bf16(4), normal(64, dtype=bf16, seed=1)
    report = hlosum.audit(lambda w, g: w - 1e-4 * g, weights, gradient)
    assert (kinds(report), report.first.op) == (["rounding"], "stablehlo.subtract")
    assert hlosum.audit(lambda w, g: w - 0.3 * g, weights, gradient).verdict == "clean"


def test_state_is_a_result_and_is_left_as_it_was():
    def count(total):
        def add(*_):
            total[...] += 1

        lax.fori_loop(0, 100, add, None)

    total = jax.new_ref(jnp.full(4, 300, bf16))
    assert kinds(hlosum.audit(count, total)) == ["rounding"]
    assert (total[...] == 300).all()


def test_donated_arguments_survive():
    x = jnp.asarray(normal(64, 8) + 1000)
    assert hlosum.audit(lambda x: x * variance(x), x, donate_argnums=0).verdict == "found"
    assert not x.is_deleted()


@pytest.mark.parametrize("manual", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_across_shards(manual):
    def per_shard(x):
        mean = lax.pmean(x.mean(axis=0), "d")
        return lax.pmean((x * x).mean(axis=0), "d") - mean * mean

    mesh = jax.sharding.Mesh(devices(2), "d")
    x = jax.device_put(normal(64, 8) + 1000, NamedSharding(mesh, P("d")))
    sharded = jax.shard_map(per_shard, mesh=mesh, in_specs=P("d"), out_specs=P())
    report = hlosum.audit(sharded if manual else variance, x)
    assert (kinds(report), report.first.op) == (["rounding"], "stablehlo.subtract")


def masked(table, ids):
    return (table[ids] * (ids < len(table))).sum()


@pytest.mark.parametrize(
    ("function", "verdict"),
    [
        (lambda x, i: x[i], "found"),
        (lambda x, i: jnp.take(x, i).sum(), "found"),
        (lambda x, i: lax.dynamic_slice(x, (i[0] + 5,), (4,)), "found"),
        (lambda x, i: jax.vmap(lambda i: lax.dynamic_update_slice(x, x[:2], (i,)))(i), "found"),
        (jax.grad(lambda x, i: x[i].sum()), "found"),
        (masked, "clean"),
        (jax.grad(masked), "clean"),
        (lambda x, i: x.at[i].set(0, mode="drop"), "clean"),
        (lambda x, i: jnp.bincount(i, length=4), "clean"),
        (lambda x, i: jax.ops.segment_sum(x[:3], jnp.where(i > 9, -1, i), 10), "clean"),
    ],
)
def test_an_index_out_of_bounds_counts_only_if_it_is_silent_and_reaches_a_result(function, verdict):
    report = hlosum.audit(function, normal(10), np.int32([2, 12, 7]))
    assert (report.verdict, kinds(report)) == (verdict, ["index"] * (verdict == "found"))


@pytest.mark.core
def test_a_wrap_is_named_with_its_trip():
    report = hlosum.audit(lambda n: lax.fori_loop(0, 40, lambda _, n: n * 2, n) / 3, np.int32(1))
    assert (kinds(report), report.first.op, report.first.iteration) == (
        ["wrap"], "stablehlo.multiply", (30,),
    )  # fmt: skip


def test_an_odd_stride_does_not_make_a_hash():
    assert kinds(hlosum.audit(lambda row: row * 50257 // 128, np.int32(50_000))) == ["wrap"]


def test_hashes_and_generators_may_wrap_and_so_may_a_sum_that_comes_back():
    def mixed(x, key):
        golden = x.astype(jnp.uint32) * jnp.uint32(2654435761)
        rolling = lax.scan(lambda h, c: (h * 31 + c, None), 0, x)[0] % 97
        spatial = (x * 73856093 ^ x * 19349663) % 1000
        back = (x + 2147483600) - 2147483600
        return golden / 2**32.0, rolling, spatial, back, jax.random.randint(key, (4,), 0, 1000)

    assert hlosum.audit(mixed, np.arange(50, dtype=np.int32), jax.random.key(0)).verdict == "clean"


@in_float64
def test_a_gradient_that_is_zero_but_for_noise_raises_no_alarm():
    def loss(bias, w, x):
        h = x @ w + bias
        return jnp.tanh(h - h.mean(axis=0)).sum()

    step, args = jax.grad(loss, (0, 1)), (normal(8), normal(16, 8) / 4, normal(32, 16, seed=1))
    assert np.abs(jax.jit(step)(*args)[0]).max() > 0
    assert hlosum.audit(step, *args, rtol=1e-4).verdict == "clean"


@pytest.mark.slow
@pytest.mark.cpu
def test_special_functions_and_factorisations_are_clean():
    def many(x, square):
        special = jax.scipy.special
        functions = special.erf, special.erfinv, special.gammaln, jnp.exp2, jnp.arcsin, jnp.frexp
        definite = square @ square.T + jnp.eye(8)
        solved = jnp.linalg.solve(definite, square), jnp.linalg.eigh(definite)
        return [f(x) for f in functions], solved, jnp.fft.rfft(x), lax.top_k(x, 3), jnp.argsort(x)

    x = np.linspace(0.05, 0.95, 64, dtype=np.float32)
    assert hlosum.audit(many, x, normal(8, 8), rtol=1e-4).verdict == "clean"


@pytest.mark.cpu
def test_a_callback_is_taken_as_given_and_one_that_prints_is_left_out_of_experiments():
    seen = []

    def function(x):
        jax.debug.callback(seen.append, x, ordered=True)
        return jax.pure_callback(np.sin, x, x) * 2

    report = hlosum.audit(function, normal(4))
    assert (report.verdict, len(seen)) == ("clean", 1)
    assert any("Taken as given" in note and "callback" in note for note in report.notes)


@pytest.mark.cpu
def test_a_random_callback_leaves_no_reference():
    random = np.random.default_rng(0)

    def noisy(x):
        return x * jax.pure_callback(lambda: random.random(4, np.float32), x)

    assert hlosum.audit(noisy, normal(4)).verdict == "inconclusive"


def test_what_the_reference_cannot_settle_is_inconclusive():
    assert hlosum.audit(lambda x: jnp.log(x - 9), normal(4)).verdict == "inconclusive"

    def until_absorbed(x):
        return lax.while_loop(lambda x: x + 1 != x, lambda x: x + 1, x)

    assert hlosum.audit(until_absorbed, np.float32(2**24 - 9)).verdict == "inconclusive"
    with jax.enable_x64(True):
        assert hlosum.audit(variance, np.float64(normal(64, 8))).verdict == "clean"
        assert hlosum.audit(variance, np.float64(normal(64, 8)) + 1e6).verdict == "inconclusive"


@pytest.fixture
def bad_sine():
    """XLA computes a cosine for a sine, for the dtypes in the list, in modules of one name."""
    affected = []

    def transform(proto):
        module, types = hlo.PB.Module.FromString(proto), [dtypes.BY_NAME[n].hlo for n in affected]
        for computation in module.computations if "planted" in module.name else ():
            for op in computation.instructions:
                if op.opcode == "sine" and op.shape.element_type in types:
                    op.opcode = "cosine"
        return module.SerializeToString()

    where = {"stage": xla.PipelineStage.PRE_SCHEDULER, "platforms": "cpu"}
    xla.register_hlo_module_transformation(transform, name="bad_sine", **where)
    yield affected
    xla.clear_hlo_module_transformation("bad_sine", **where)


def planted(x):
    h = jnp.tanh(x)
    h = jnp.sin(h)
    return h * h + x


@pytest.mark.cpu
def test_an_op_that_is_wrong_for_its_inputs_is_a_miscompile(bad_sine):
    bad_sine.append("float32")
    report = hlosum.audit(planted, normal(32))
    assert (kinds(report), report.first.op) == (["miscompile"], "stablehlo.sine")


@pytest.mark.cpu
@pytest.mark.slow
def test_so_is_one_that_a_library_gets_wrong_in_any_dtype(bad_sine, monkeypatch):
    def compile(lowering, options, real=program._compile):
        uses_library = "xla_cpu_experimental_ynn_fusion_type" not in options
        bad_sine[:] = ["float32", "float64"] * uses_library
        return real(lowering, options)

    monkeypatch.setattr(program, "_compile", compile)
    report = hlosum.audit(planted, normal(33))
    assert (kinds(report), report.first.op) == (["miscompile"], "stablehlo.sine")
    assert "compiler_options" in report.causes[0].remedy


@pytest.mark.cpu
def test_a_fused_multiply_add_is_rounding_and_no_miscompile():
    def mass(energy, momentum):
        squared = energy * energy - momentum * momentum
        return jnp.sqrt(squared)

    x = np.abs(normal(64))
    assert np.isnan(jax.jit(mass)(x, x.copy())).any()
    report = hlosum.audit(mass, x, x.copy())
    assert (kinds(report), report.first.line) == (["rounding"], line_of(mass, "squared ="))


@pytest.mark.slow
@in_float64
def test_more_layers_take_no_more_compiles(monkeypatch):
    def model(x, weights):
        for w in weights:
            x = jnp.tanh(x @ w)
        return variance(x + 1000)

    compiles, compile = [], copies.compile_plain
    monkeypatch.setattr(copies, "compile_plain", lambda *a: compiles.append(0) or compile(*a))
    counts = []
    for layers in (1, 12):
        assert hlosum.audit(model, normal(64, 8), [normal(8, 8)] * layers).verdict == "found"
        counts.append(len(compiles) - sum(counts))
    assert counts[0] == counts[1]


def test_bad_input_is_refused_before_anything_runs(monkeypatch):
    with pytest.raises(InputError, match="rtol is a number"):
        hlosum.audit(jnp.sin, 1.0, rtol=-1)
    with pytest.raises(InputError, match="'level' is for tracing"):
        hlosum.audit(jnp.sin, 1.0, level="kernel")
    monkeypatch.setattr(copies, "compile_plain", None)
    with pytest.raises(LimitError, match="the float64 reference needs"):
        hlosum.audit(lambda x: jnp.full(limits.MEMORY, x), 1.0)


def test_the_command_with_its_page_and_a_reproducer(cli, tmp_path):
    x = normal(64, 8) + 1000
    lowered = jax.jit(lambda x: jnp.exp(variance(x))).lower(x)
    (module := tmp_path / "m.mlir").write_text(lowered.as_text(debug_info=True))
    np.save(inputs := tmp_path / "x.npy", x)
    bug, page = tmp_path / "bug", tmp_path / "page.html"
    ran = cli("audit", module, "--inputs", inputs, "--json", "--html", page, "--reproducer", bug)
    assert ran.status == 1, ran.err
    assert json.loads(ran.out)["first"]["line"] == line_of(variance, "squares - square")
    assert "digits are lost" in page.read_text()
    assert "exponential" not in (bug / "a.mlir").read_text()
    assert kinds(hlosum.replay(bug)) == ["rounding"]
    ran = cli("audit", module, "--html", page)
    assert (ran.status, "seeded inputs" in ran.out) == (0, True), ran.err
