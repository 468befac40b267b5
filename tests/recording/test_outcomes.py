"""A recorded job has the results, the exceptions and the output of the plain job."""

import contextlib
import logging
import signal
import threading
import traceback
import warnings
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, serialize_executable
from jax.experimental.ode import odeint

import hlosum
from hlosum.formats import limits
from hlosum.recording import observer
from hlosum.running.program import Program
from hlosum.traces.missed import Why
from tests.conftest import devices

X = np.float32([1, 2, 3, 4])


def outcome(job):
    try:
        return repr(job())
    except Exception as error:
        return type(error), str(error).splitlines()[0]


@pytest.fixture
def recorded(tmp_path):
    """Runs a job both ways, checks that they end alike, and returns the recording."""

    def run(job, **options):
        plain = outcome(job)
        with hlosum.record(tmp_path / "run", **options):
            assert outcome(job) == plain
        return hlosum.load(tmp_path / "run")

    return run


def steps(trace):
    return [part.step for part in trace.parts if not part.device]


@pytest.mark.core
@pytest.mark.parametrize("level", ["kernel", "op"])
def test_a_transfer_guard_stops_the_jobs_transfers_and_not_ours(recorded, level):
    x = jnp.asarray(X).astype(jnp.float16)

    def job():
        step = jax.jit(lambda x: x * 2)
        with jax.transfer_guard("disallow"):
            return step(x), outcome(lambda: step(np.float16(X)))

    trace = recorded(job, level=level)
    assert steps(trace) == [0] and [(m.step, m.why) for m in trace.missed] == [(1, Why.RAISED)]


def test_a_transfer_guard_for_the_whole_process(tmp_path):
    x, step = jnp.asarray(X), jax.jit(lambda x: x * 3)
    jax.config.update("jax_transfer_guard", "disallow_explicit")
    try:
        with hlosum.record(tmp_path):
            step(x)
    finally:
        jax.config.update("jax_transfer_guard", "allow")
    assert hlosum.load(tmp_path).complete


@pytest.mark.core
@pytest.mark.parametrize("every", [1, 2])
def test_no_tracing_lets_a_warm_step_through_and_stops_a_cold_one(recorded, every):
    x, y = jnp.asarray(X), jnp.ones(5)

    def job():
        step = jax.jit(lambda x: x * 2)
        noisy = jax.jit(lambda x: jax.debug.callback(lambda: None))
        step(x), noisy(x)
        with jax.no_tracing(True):
            return step(x), step(x), outcome(lambda: step(y)), outcome(lambda: noisy(x))

    assert steps(recorded(job, every=every)) == [0, 0, *range(every, 3)]


def test_no_tracing_knows_what_was_warm_before_a_recording_and_in_it(tmp_path):
    x, before, during = jnp.asarray(X), jax.jit(lambda x: x + 1), jax.jit(lambda x: x + 2)
    before(x), x * x
    with hlosum.record(tmp_path):
        during(x)
        with jax.no_tracing(True):
            before(x), x * x
    with jax.no_tracing(True):
        assert during(x).tolist() == [3, 4, 5, 6]


@pytest.mark.core
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("level", ["kernel", "op"])
def test_host_memory(recorded, level):
    near = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="device")
    host = near.with_memory_kind("pinned_host")

    def job():
        y = jax.jit(lambda x: x * 2, out_shardings=host)(X)
        z = jax.jit(lambda y: jax.device_put(y, near) + 1, out_shardings=near)(y)
        return y, y.sharding, z, z.sharding

    trace = recorded(job, level=level)
    assert len(trace.parts) + len(trace.missed) == 2
    assert trace.complete or jax.default_backend() != "cpu"


def test_results_keep_their_shardings_and_weak_types(recorded):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=devices(2))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("x")))

    def job():
        results = jax.jit(lambda x: (x * 2, x.sum(), 1.0))(x)
        return [(y, y.sharding, y.committed, y.format) for y in results]

    assert recorded(job).complete


def test_a_program_past_a_limit_runs_plain_and_is_missed(recorded, monkeypatch, capsys):
    monkeypatch.setattr(limits, "NESTING", 3)

    def nested(x, depth=5):
        return jax.jit(lambda x: nested(x, depth - 1) + 1)(x) if depth else x

    trace = recorded(lambda: (jax.jit(jnp.sin)(X), *map(jax.jit(nested), [X, X])))
    assert [(m.function, m.step, m.why) for m in trace.missed] == [
        ("nested", step, Why.UNOBSERVABLE) for step in (0, 1)
    ]
    assert "step 0 and 1 more of nested ran unobserved: " in capsys.readouterr().err
    assert hlosum.find_nan(trace).verdict == "inconclusive"


@pytest.mark.parametrize("where", ["__init__", "execute"])
def test_any_failure_of_ours_falls_back_to_the_plain_program(recorded, monkeypatch, where):
    def fail(*args, **kwargs):
        raise MemoryError("for the log")

    monkeypatch.setattr(Program, where, fail)
    trace = recorded(lambda: jax.jit(lambda x: x + 1, donate_argnums=0)(jnp.asarray(X)))
    assert [m.detail for m in trace.missed] == ["MemoryError: for the log"]


def test_a_timeout_during_our_compilation_is_the_jobs(tmp_path, monkeypatch):
    def ring(*_):
        raise TimeoutError

    monkeypatch.setattr(observer, "Program", lambda *_: signal.raise_signal(signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, ring)
    try:
        with pytest.raises(TimeoutError), hlosum.record(tmp_path):
            jax.jit(lambda x: x - 1)(X)
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.core
@pytest.mark.cpu
@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("ahead_of_time", [False, True])
def test_a_callback_that_raises_runs_once_and_later_steps_are_recorded(
    recorded, failing, ahead_of_time
):
    def job():
        seen = []

        def check(x):
            seen.append(None)
            if len(seen) == failing + 1:
                raise KeyError
            return x

        step = jax.jit(lambda x: jax.pure_callback(check, x, x))
        step = step.lower(X).compile() if ahead_of_time else step
        return [outcome(lambda: step(X).block_until_ready()) for _ in range(3)], len(seen)

    trace = recorded(job)
    assert [(m.step, m.why) for m in trace.missed] == [(failing, Why.RAISED)]
    assert steps(trace) == [1 - failing, 2]
    assert hlosum.find_nan(trace).verdict == "inconclusive"


def test_a_step_that_fails_on_the_device_later_is_missed(tmp_path, monkeypatch):
    from hlosum.gpu_runtime import fetch

    fetched, to_host = [], fetch.to_host
    monkeypatch.setattr(
        fetch,
        "to_host",
        lambda *a: to_host(*a) if fetched.append(0) or len(fetched) != 2 else 1 / 0,
    )
    step = jax.jit(lambda x: x * 5)
    with hlosum.record(tmp_path):
        step(X), step(X), step(X)
    trace = hlosum.load(tmp_path)
    assert steps(trace) == [0, 2] and [(m.step, m.why) for m in trace.missed] == [(1, Why.RAISED)]


@pytest.mark.core
@pytest.mark.parametrize("guard", [jax.debug_nans, jax.debug_infs])
def test_a_step_that_a_debugging_guard_stops_keeps_its_records(recorded, guard):
    def job():
        step = jax.jit(lambda x: jnp.log(x))
        with guard(True):
            return step(X), step(X - 2)

    report = hlosum.find_nan(recorded(job))
    assert (report.verdict, report.first.step) == ("found", 1)


def test_a_job_that_dies_of_an_eager_nan_is_not_clean(tmp_path):
    with pytest.raises(FloatingPointError), hlosum.record(tmp_path), jax.debug_nans(True):
        jnp.sqrt(jax.jit(lambda x: -x)(X))
    assert hlosum.find_nan(tmp_path).verdict == "inconclusive"


@pytest.mark.core
def test_a_donated_array_is_refused_in_the_same_words(recorded):
    def job():
        step, x = jax.jit(lambda x: x + 1, donate_argnums=0), jnp.asarray(X) + 0
        step(step(x))
        return x.is_deleted(), outcome(lambda: step(x))

    assert steps(recorded(job)) == [0, 1]


def test_no_execution(recorded):
    def job():
        step = jax.jit(lambda x: x + 7)
        with jax._src.config.no_execution(True):
            refused = outcome(lambda: step(X))
        return refused, step(X)

    assert steps(recorded(job)) == [0]


def test_the_job_sees_only_its_own_compilations(recorded, caplog):
    def job():
        events = []
        listen = lambda event, _, **__: events.append(event)  # noqa: E731
        jax.monitoring.register_event_duration_secs_listener(listen)
        caplog.clear()
        with (
            jax.log_compiles(True),
            caplog.at_level(logging.WARNING),
            warnings.catch_warnings(action="error"),
        ):
            jax.jit(lambda x: lax.mul(x, x))(np.int16(X))
        jax.monitoring.unregister_event_duration_listener(listen)
        return events, len(caplog.records), threading.active_count()

    assert recorded(job).complete


def test_tracebacks_and_source_lines_have_none_of_our_frames(tmp_path):
    def fail(x):
        return jax.jit(lambda y: y + np.ones(3))(x)

    with hlosum.record(tmp_path):
        text = jax.jit(lambda x: jax.jit(jnp.sin)(x)).lower(X).as_text(debug_info=True)
        with pytest.raises(Exception, match="shapes") as caught:
            jax.jit(fail)(X)
    assert "hlosum/recording" not in text + "".join(traceback.format_tb(caught.tb))


def test_results_are_not_kept_alive(tmp_path):
    with hlosum.record(tmp_path):
        result = weakref.ref(jax.jit(lambda x: x / 2)(X))
        assert result() is None


@pytest.mark.cpu
def test_a_callback_may_make_many_calls(recorded):
    inner = jax.jit(lambda x: x + 1)

    def host(x):
        for _ in range(40):
            x = inner(x)
        return np.asarray(x)

    assert len(recorded(lambda: jax.jit(lambda x: jax.pure_callback(host, x, x))(X)).parts) == 41


@pytest.mark.cpu
def test_a_callback_of_a_step_that_is_passed_over_has_its_calls_counted(recorded):
    def job():
        inner = jax.jit(lambda x: x + 2)
        outer = jax.jit(lambda x: jax.pure_callback(lambda x: np.asarray(inner(x)), x, x))
        return inner(X), *(outer(X).block_until_ready() for _ in range(6))

    assert sorted(steps(recorded(job, every=5))) == [0, 0, 5, 5]


def test_a_recording_of_nothing_but_failures_says_so(recorded, capsys):
    with jax.transfer_guard("disallow"):
        recorded(lambda: jax.jit(lambda x: x + 8)(X))
    assert "nothing was recorded: every selected call raised" in capsys.readouterr().err


def log_step(w):
    return jnp.log(w - 2)


WRAPPED = {
    "checkify": lambda: jax.jit(checkify.checkify(log_step))(X),
    "exported": lambda: jax.jit(jax.export.export(jax.jit(log_step))(X).call)(X),
    "eager exported": lambda: jax.export.export(jax.jit(log_step))(X).call(X),
    "map": lambda: jax.jit(partial(lax.map, log_step))(X),
    "eager map": lambda: lax.map(log_step, X),
    "vmap of map": lambda: jax.vmap(jax.jit(partial(lax.map, log_step)))(X[None]),
    "jitted op": lambda: jax.jit(jnp.log)(-X),
    "jitted function": lambda: jax.jit(jnp.std)(X * np.float32(np.inf)),
    "jitted ufunc": lambda: jax.jit(jnp.subtract)(np.inf * X, np.inf * X),
    "gradient": lambda: jax.jit(jax.grad(jnp.sqrt))(-1.0),
    "odeint": lambda: odeint(lambda y, _: log_step(y), X, X[:2], mxstep=2),
}


@pytest.mark.parametrize("job", WRAPPED.values(), ids=WRAPPED)
def test_what_jax_wraps_is_recorded(tmp_path, job):
    with hlosum.record(tmp_path):
        job()
    assert hlosum.load(tmp_path).tally.non_finite["nan"]


@pytest.mark.core
def test_single_eager_ops_are_left_alone_and_the_silence_is_explained(tmp_path, capsys):
    with hlosum.record(tmp_path):
        x = jax.random.normal(jax.random.key(0), (7,))
        x = jnp.tanh(x.at[0].set(1)[::-1] * 2).sum() + jax.nn.relu(x).mean()
        jax.grad(jnp.tanh)(x)
    assert "nothing was recorded: no jitted function was called" in capsys.readouterr().err


@pytest.mark.core
def test_what_was_compiled_before_the_recording_is_recorded_or_missed(tmp_path):
    step = jax.jit(lambda x: x * 11)
    early = step.lower(X).compile()
    stored = serialize_executable.serialize(jax.jit(lambda x: x * 12).lower(X).compile())
    loaded = serialize_executable.deserialize_and_load(*stored, execution_devices=devices(1))
    early(X), loaded(X)
    with hlosum.record(tmp_path):
        assert (early(X)[0], loaded(X)[0]) == (11, 12)
    early(X), loaded(X)
    trace = hlosum.load(tmp_path)
    assert steps(trace) == [0] and [m.why for m in trace.missed] == [Why.UNOBSERVABLE]


def test_a_fault_that_is_meant_for_another_function_does_no_harm(recorded, capsys):
    trace = recorded(lambda: jax.jit(lambda x: x + 9)(X), fault=hlosum.Fault(1000))
    assert trace.complete and "the fault was not planted: " in capsys.readouterr().err


def test_a_process_is_recorded_once(tmp_path):
    with contextlib.ExitStack() as stack:
        stack.enter_context(hlosum.record(tmp_path / "a"))
        with pytest.raises(hlosum.InputError, match="being recorded already"):
            stack.enter_context(hlosum.record(tmp_path / "b"))
