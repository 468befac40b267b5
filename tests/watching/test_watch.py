"""`watch` on jobs as users write them: what it finds, what it leaves alone, and what it keeps."""

import gc
import json
import stat
import threading
import weakref
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlosum
from hlosum.recording import spool
from hlosum.watching import journal, pace, rounds
from tests.conftest import devices


def update(w, x):
    hidden = jnp.tanh(x @ w)
    spread = jnp.log(x[0, 0])
    return w - 0.01 * x.T @ hidden / len(x), (hidden**2).mean() + spread**2


LOG_LINE = update.__code__.co_firstlineno + 2


def batch(i, bad=None, scale=1.0):
    x = np.random.default_rng(i).normal(size=(8, 4)).astype("f4") * (scale if i == bad else 1)
    x[0, 0] = -1 if i == bad and scale == 1 else 2
    return x


def train(step, steps, w=None, **keywords):
    w, losses = jnp.full((4, 4), 0.1) if w is None else w, []
    for i in range(steps):
        w, loss = step(w, batch(i, **keywords))
        losses.append(loss)
    return np.asarray(w).tobytes(), np.array(losses).tobytes()


def incidents(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_dir())


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def short_windows(monkeypatch):
    monkeypatch.setattr(pace, "MOST_CALLS", 16)


@pytest.mark.core
@pytest.mark.smoke
@pytest.mark.parametrize("donate", [(), (0,)])
def test_a_nan_is_replayed_to_its_line_and_the_bits_stay(run, short_windows, capfd, donate):
    step = jax.jit(update, donate_argnums=donate)
    plain = train(step, 50, bad=41)
    with hlosum.watch(run):
        assert train(step, 50, bad=41) == plain
    report = hlosum.find_nan(run)
    assert (report.first.step, report.first.line, report.first.op) == (
        41,
        LOG_LINE,
        "stablehlo.log",
    )
    assert incidents(run) == ["nan-update-step-41"] and "step 41" in capfd.readouterr().err
    assert json.loads((run / "nan-update-step-41/report.json").read_text())["verdict"] == "found"


def test_the_bundle_reproduces_it_and_only_the_owner_can_read(run, cli):
    with hlosum.watch(run):
        train(jax.jit(update), 12, bad=7)
    bundle = run / "nan-update-step-7/step.hbundle"
    assert hlosum.replay(bundle).verdict == "same"
    report = hlosum.find_nan(bundle)
    assert report.first.line == LOG_LINE and report.causes[0].certain
    for path in (bundle, run, bundle.parent):
        ran = cli("nan", path)
        assert ran.status == 1 and f":{LOG_LINE}" in ran.out
    assert [p for p in [run, *run.rglob("*")] if stat.S_IMODE(p.stat().st_mode) & 0o077] == []


def test_a_shared_folder_is_refused_and_left_open(tmp_path):
    (tmp_path / "notes").touch()
    tmp_path.chmod(0o755)
    with pytest.raises(hlosum.InputError, match="others can read"), hlosum.watch(tmp_path):
        pass
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


@pytest.mark.core
def test_a_healthy_job_is_clean_and_has_a_record_of_each_step(run, cli):
    with hlosum.watch(run, every=5):
        train(jax.jit(update, donate_argnums=0), 42)
    records = hlosum.load(run).records
    given = [r.checksum for r in records if r.name == "x"]
    assert given == [hlosum.checksum(batch(i)) for i in range(42)]
    state = [r.step for r in records if (r.op, r.name) == ("result", "w")]
    assert set(state) >= {*range(0, 42, 5), 41} and len(state) < 20
    assert (hlosum.find_nan(run).verdict, hlosum.find_spike(run).verdict) == ("clean", "clean")
    assert incidents(run) == []
    assert cli("show", run).status == cli("export", run, "-o", run / "page.html").status == 0


def test_values_that_are_measured_many_steps_at_once_keep_their_own_records(run, monkeypatch):
    monkeypatch.setattr(pace.Pace, "is_brisk", True)
    step = jax.jit(lambda w, n, x, k: (w + 1, n + 1, x[0] * k), donate_argnums=(0, 1))
    w, n = jnp.ones(3), jnp.int32(0)
    with hlosum.watch(run, every=50):
        for i in range(150):
            w, n, _ = step(w, n, batch(i).astype("f8"), float(i))
    trace = hlosum.load(run)
    for name, value in {"x": batch, "k": np.float32, "[2]": lambda i: batch(i)[0] * i}.items():
        found = [(r.step, r.checksum) for r in trace.records if r.name == name]
        assert found == [(i, hlosum.checksum(value(i))) for i in range(150)]
    assert trace.complete


def test_two_watched_runs_are_the_same_only_if_all_their_results_are_on_record(tmp_path):
    step = jax.jit(update)
    for name, every, scale in ("a", 1, 1.5), ("b", 1, 1.5), ("c", 7, 1.5), ("d", 1, 1.25):
        with hlosum.watch(tmp_path / name, every=every):
            train(step, 20, bad=9, scale=scale)
    reports = [hlosum.diff(tmp_path / a, tmp_path / b) for a, b in ("ab", "ac", "cc", "ad")]
    assert [each.verdict for each in reports] == ["same", *["inconclusive"] * 2, "different"]
    for level in ("op", "kernel"):
        with hlosum.record(tmp_path / level, level=level):
            train(step, 20, bad=9, scale=1.5)
        assert hlosum.diff(tmp_path / "a", tmp_path / level).verdict != "different"
        assert hlosum.diff(tmp_path / level, tmp_path / "d").verdict != "same"
    assert (reports[-1].first.name, reports[-1].first.step) == ("x", 9)


def test_a_nan_in_the_state_between_two_measurements_gets_its_own_step(run):
    step = jax.jit(lambda w, x: (w + jnp.sqrt(x[0, 0]), x.sum()), donate_argnums=0)
    with hlosum.watch(run, every=20):
        train(step, 30, bad=3)
    first = hlosum.find_nan(run).first
    assert (first.step, first.op) == (3, "stablehlo.sqrt")


def test_a_buffer_that_the_job_fills_again_is_replayed_as_it_was(run):
    step, w, x = jax.jit(update), jnp.ones((4, 4)), batch(0)
    with hlosum.watch(run):
        for i in range(12):
            x[:] = batch(i, bad=5)
            w = jax.block_until_ready(step(w, x))[0]
    assert hlosum.find_nan(run).first.line == LOG_LINE


def test_gradient_and_update_apart_with_eager_ops_keys_and_an_evaluation(run, short_windows):
    @jax.jit
    def gradient(w, x, key):
        key, own = jax.random.split(key)
        return update(w, x + jax.random.uniform(own) / 9)[0] - w + jnp.log(x[0, 0]) / 99, key

    apply, evaluate = jax.jit(lambda w, g: w + g, donate_argnums=0), jax.jit(lambda w: w.mean())
    w, key = jnp.ones((4, 4)), jax.random.key(0)
    with hlosum.watch(run):
        for i in range(40):
            evaluate(w)
            g, key = gradient(w, batch(i, bad=33), key)
            w = apply(w, g * 0.5)
    report = hlosum.find_nan(run)
    assert (report.first.step, report.first.op, report.causes[0].function) == (
        33, "stablehlo.log", "gradient",
    )  # fmt: skip


@pytest.mark.core
@pytest.mark.parametrize("ordered", [False, True])
def test_a_replay_does_not_repeat_callbacks(run, ordered):
    seen = []

    @jax.jit
    def step(w, x):
        jax.debug.callback(seen.append, x[0, 0], ordered=ordered)
        return update(w, x)

    with hlosum.watch(run):
        train(step, 9, bad=6)
    jax.effects_barrier()
    assert len(seen) == 9 and hlosum.find_nan(run).first.line == LOG_LINE


def test_a_step_that_cannot_run_twice_is_still_reported(run):
    def step(w, x):
        return update(w, jax.experimental.io_callback(lambda x: x, jax.typeof(x), x))

    with hlosum.watch(run):
        train(jax.jit(step), 9, bad=6)
    report = hlosum.find_nan(run)
    assert report.verdict == "found" and report.first is None
    assert "step 6" in report.summary and "io_callback" in str(report)


@pytest.mark.cpu
@pytest.mark.parametrize("how", ["debug_nans", "error_if"])
def test_a_job_that_dies_of_its_own_check_gets_the_line(run, how):
    def step(w, x):
        w, loss = update(w, x)
        return w, eqx.error_if(loss, jnp.isnan(loss), "bad") if how == "error_if" else loss

    errors = FloatingPointError, ValueError, RuntimeError
    with pytest.raises(errors), hlosum.watch(run), jax.debug_nans(how == "debug_nans"):
        train(jax.jit(step), 9, bad=6)
    first = hlosum.find_nan(run).first
    assert (first.step, first.line) == (6, LOG_LINE)


def test_state_in_a_ref(run):
    ref = jax.new_ref(jnp.full((4, 4), 0.1))

    @jax.jit
    def step(x):
        ref[...], loss = update(ref[...], x)
        return loss

    with hlosum.watch(run):
        for i in range(9):
            step(batch(i, bad=6))
    assert np.asarray(ref[...]).tobytes() == train(jax.jit(update), 9, bad=6)[0]
    first = hlosum.find_nan(run).first
    assert (first.step, first.line) == (6, LOG_LINE)


def test_an_inf_that_is_handed_on_from_the_start_is_no_incident(run):
    step = jax.jit(lambda state, x: ((update(state[0], x)[0], state[1] + 1), x.sum()))
    with hlosum.watch(run):
        state = jnp.ones((4, 4)), jnp.full(3, jnp.inf)
        for i in range(9):
            state, _ = step(state, batch(i))
    assert incidents(run) == []


def test_a_bad_batch_is_a_spike(run, cli):
    with hlosum.watch(run):
        train(jax.jit(update, donate_argnums=0), 90, bad=70, scale=100)
    first = hlosum.find_spike(run).first
    assert (first.step, first.name) == (70, "x") and incidents(run) == ["spike-update-step-70"]
    assert hlosum.find_nan(run).verdict == "clean" and cli("spike", run).status == 1


def corrupting(step, call, spoil):
    """Stands for a device that errs once: that call's first result is changed beneath `watch`."""
    from jax._src.interpreters import pxla

    real, calls = pxla.ExecuteReplicated.__call__, []

    def faulty(self, *arguments):
        results = real(self, *arguments)
        if step in self.name:
            calls.append(None)
            if len(calls) == call + 1:
                results[0] = spoil(results[0])
        return results

    return pxla.ExecuteReplicated, "__call__", faulty


def flipped(array, device, bit):
    pieces = [np.array(shard.data) for shard in array.addressable_shards]
    pieces[device].reshape(-1).view("u4")[5] ^= 1 << bit
    placed = map(jax.device_put, pieces, [shard.device for shard in array.addressable_shards])
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, list(placed))


def sharded(count):
    mesh = jax.sharding.Mesh(np.array(devices(count)), ("data",))
    return jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("data"))


def test_a_transient_fault_names_its_device_element_and_bit(run, monkeypatch):
    whole, split = sharded(4)
    w = jax.device_put(jnp.full((4, 4), 0.1), whole)
    step = jax.jit(update, donate_argnums=0).lower(w, jax.device_put(batch(0), split)).compile()
    monkeypatch.setattr(*corrupting("update", 11, partial(flipped, device=2, bit=20)))
    with hlosum.watch(run, every=1):
        train(lambda w, x: step(w, jax.device_put(x, split)), 20, w)
    report = hlosum.check_replicas(run)
    cause = report.causes[0]
    assert report.verdict == "different" and "transient fault on device 2" in report.summary
    assert (cause.record.step, cause.devices, cause.element, cause.bit) == (11, (2,), 5, 20)


def test_a_nan_that_no_replay_shows_is_transient(run, monkeypatch):
    w = jnp.full((4, 4), 0.1)
    step = jax.jit(update).lower(w, batch(0)).compile()
    monkeypatch.setattr(*corrupting("update", 5, lambda w: w.at[0, 0].set(jnp.nan)))
    with hlosum.watch(run):
        train(step, 9, w)
    report = hlosum.find_nan(run)
    assert (report.causes[0].kind, report.first.step) == ("transient", 5)
    assert "transient fault on device 0" in report.summary


@pytest.mark.smoke
def test_shards_with_donation(run, short_windows):
    whole, split = sharded(2)
    step = jax.jit(update, in_shardings=(whole, split), donate_argnums=0)
    plain = train(step, 40, bad=37)
    with hlosum.watch(run):
        assert train(step, 40, bad=37) == plain
    first = hlosum.find_nan(run).first
    assert (first.step, first.line) == (37, LOG_LINE)
    assert hlosum.check_replicas(run).verdict == "same"


@pytest.mark.gpu
def test_a_large_state_is_kept_on_the_host(run, short_windows, monkeypatch):
    monkeypatch.setattr(journal, "ON_DEVICE", 0)
    with hlosum.watch(run):
        train(jax.jit(update, donate_argnums=0), 40, bad=37)
    assert hlosum.find_nan(run).first.line == LOG_LINE


def test_guards_and_threads_see_nothing(run):
    step, results = jax.jit(update, donate_argnums=0), []
    w, x = jnp.ones((4, 4)), jnp.asarray(batch(0))

    def job(w):
        with jax.transfer_guard("disallow"):
            for _ in range(150):
                w, loss = step(w, x)
        results.append(np.asarray(loss).tobytes())

    job(w + 0)
    with hlosum.watch(run):
        threads = [threading.Thread(target=job, args=(w + 0,)) for _ in range(3)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
    assert results == results[:1] * 4 and hlosum.find_nan(run).verdict == "clean"
    assert {part.step for part in hlosum.load(run).parts} == set(range(450))


def test_memory_and_disk_are_bounded(run, short_windows, monkeypatch):
    monkeypatch.setattr(spool, "WATCHED_BYTES", 20_000)
    step, w, given = jax.jit(update), jnp.ones((4, 4)), []
    with hlosum.watch(run):
        for i in range(400):
            w, _ = step(w, x := jnp.asarray(batch(i)))
            given.append(weakref.ref(x))
        gc.collect()
        assert 16 <= sum(each() is not None for each in given) <= 33
    assert len(list(run.iterdir())) == 2 and sum(p.stat().st_size for p in run.iterdir()) < 80_000
    steps = [part.step for part in hlosum.load(run).parts]
    assert steps == list(range(steps[0], 400)) and hlosum.find_nan(run).verdict == "clean"


def test_incidents_are_bounded_too(run):
    step = jax.jit(lambda x: jnp.log(x[0, 0]))
    with hlosum.watch(run):
        for i in range(600):
            step(batch(i % 10, bad=3))
    assert len(incidents(run)) == rounds.INCIDENTS and hlosum.find_nan(run).first.step == 3


def test_a_failure_of_its_own_stops_the_watch_and_not_the_job(run, monkeypatch, capfd):
    monkeypatch.setattr(journal.Journal, "turn", lambda _: 1 / 0)
    step = jax.jit(update)
    with hlosum.watch(run):
        watched = train(step, 1100)
    assert watched == train(step, 1100) and "ZeroDivisionError" in capfd.readouterr().err
    assert hlosum.find_nan(run).verdict == "inconclusive"
