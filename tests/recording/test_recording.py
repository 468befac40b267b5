import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlosum
from hlosum.recording import interception, spool
from hlosum.recording.recorder import record
from hlosum.traces import storage
from tests.conftest import devices
from tests.random_functions import bits

X = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)


@jax.jit
def step(x):
    return jnp.tanh(x @ x) + 1


@jax.jit
def evaluate(x):
    return x.sum()


def train(steps=6):
    x = X
    for _ in range(steps):
        x = step(x) * 0.5
        evaluate(x)
    return x


def calls(folder):
    return [(part.table.name, part.step) for part in hlosum.load(folder).parts]


@pytest.mark.core
def test_functions_that_ran_before_are_recorded_and_then_let_go(tmp_path):
    plain = train()
    with record(tmp_path):
        recorded = train()
    train()
    assert bits(recorded) == bits(plain)
    assert calls(tmp_path) == [(name, i) for i in range(6) for name in ("step", "evaluate")]
    trace = hlosum.load(tmp_path)
    assert trace.complete and trace.records[0].checksum == hlosum.checksum(X)


@pytest.mark.parametrize(
    ("selection", "steps"),
    [({"steps": "2:4"}, [2, 3, 4]), ({"steps": range(2, 4)}, [2, 3]), ({"every": 4}, [0, 4])],
)
def test_selection(tmp_path, selection, steps):
    with record(tmp_path, functions="^step$", **selection):
        train()
    assert calls(tmp_path) == [("step", i) for i in steps]


@pytest.mark.core
def test_steps_that_are_passed_over_are_counted_once_on_any_device(tmp_path, monkeypatch):
    @partial(jax.jit, donate_argnums=0)
    def advance(state, by):
        key, fresh = jax.random.split(state["key"])
        return {"key": key, "x": state["x"] * X[0] + by + jax.random.normal(fresh)}

    def run():
        state, seen = {"key": jax.random.key(0), "x": jnp.zeros(64)}, []
        for i in range(30):
            state = advance(jax.device_put(state, devices(5)[i // 7]), float(i))
            seen.append((hlosum.checksum(state["x"]), state["x"].devices()))
            jax.eval_shape(advance, state, 0.0)
        return seen

    slow, in_python = [], interception._run_in_python
    monkeypatch.setattr(
        interception, "_run_in_python", lambda *call: slow.append(call[2]) or in_python(*call)
    )
    with record(tmp_path, every=10):
        recorded = run()
    assert recorded == run()
    assert calls(tmp_path) == [("advance", i) for i in (0, 10, 20)]
    results = {(r.step, r.checksum) for r in hlosum.load(tmp_path).records}
    assert {(i, recorded[i][0]) for i in (0, 10, 20)} <= results
    assert slow.count(advance.__wrapped__) <= 3 + 5 + 1


def test_an_empty_selection_names_what_ran(tmp_path, capsys):
    with record(tmp_path, functions="trian"):
        train(1)
    assert (
        "nothing was recorded: no call was selected; these ran: step, evaluate"
        in capsys.readouterr().err
    )


@pytest.mark.core
def test_compiled_ahead_of_time_and_pmap_and_scan(tmp_path):
    with record(tmp_path):
        assert bits(step.lower(X).compile()(X)) == bits(step(X))
        jax.pmap(jnp.negative, devices=devices(8))(X[:8])
        lax.scan(lambda total, row: (total + row, None), X[0], X)
    parts = hlosum.load(tmp_path).parts
    assert [(p.table.name, p.step) for p in parts[:2]] == [("step", 0), ("step", 1)]
    assert [p.device for p in parts[2:]] == [*range(8), 0] and parts[-1].table.name == "scan"


def test_a_fault_waits_for_its_step(tmp_path):
    with record(tmp_path / "a", functions="step"):
        train()
    site = hlosum.load(tmp_path / "a").tables[0].results[0]
    with record(tmp_path / "b", functions="step", fault=hlosum.Fault(site, bit=20, step=3)):
        train()
    first = hlosum.diff(tmp_path / "a", tmp_path / "b").first
    assert (first.step, first.site) == (3, site)


def test_a_log_that_overflowed_is_larger_in_later_steps(tmp_path):
    @jax.jit
    def count(n):
        return lax.while_loop(lambda i: i < n, lambda i: i + 1, 0)

    with record(tmp_path, level="op"):
        for _ in range(40):  # more than can be in flight
            count(2000)
    parts = hlosum.load(tmp_path).parts
    assert parts[0].lost and not parts[-1].lost and not hlosum.load(tmp_path).complete


def test_an_earlier_recording_is_never_written_over(tmp_path):
    with record(tmp_path):
        step(X)
    with pytest.raises(hlosum.InputError, match="already holds a recording"), record(tmp_path):
        pass
    assert calls(tmp_path) == [("step", 0)]


def test_a_full_disk_stops_the_recording_and_not_the_job(tmp_path, monkeypatch, capsys):
    add = storage.Writer.add

    def until_full(writer, part, moment):
        if part.step == 3:
            writer._file.write(b"half a frame")
            raise OSError(28, "No space left on device")
        add(writer, part, moment)

    monkeypatch.setattr(storage.Writer, "add", until_full)
    with record(tmp_path, functions="step"):
        recorded = train()
    assert bits(recorded) == bits(train())
    assert calls(tmp_path) == [("step", i) for i in range(3)] and not hlosum.load(tmp_path).complete
    assert "No space left on device" in capsys.readouterr().err


def test_a_slow_disk_does_not_stall_dispatch_while_the_device_is_busy(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_are_ready", lambda _: False)
    dispatched, add = threading.Event(), storage.Writer.add
    monkeypatch.setattr(storage.Writer, "add", lambda *a: dispatched.wait(60) and add(*a))
    with record(tmp_path):
        train()
        dispatched.set()
    assert len(calls(tmp_path)) == 12


@pytest.mark.cpu
def test_a_step_that_finishes_at_once_is_on_disk_when_its_call_returns(tmp_path):
    tiny = jax.jit(lambda x: x + 1)
    with record(tmp_path):
        for i in range(5):
            tiny(1.0)
            assert len(calls(tmp_path)) == i + 1


def equinox_step():
    eqx = pytest.importorskip("equinox", exc_type=ImportError)
    model = eqx.nn.MLP(64, 2, 8, 1, key=jax.random.key(0))

    @eqx.filter_jit
    def train_step(model, x):
        return eqx.filter_grad(lambda model: jax.vmap(model)(x).sum())(model).layers[0].weight

    return train_step(model, X)


def nnx_step():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    @nnx.jit
    def train_step(model, x):
        return nnx.grad(lambda model: jnp.tanh(model(x)).sum())(model)

    return train_step(nnx.Linear(64, 2, rngs=nnx.Rngs(0)), X)


def keras_step():
    keras = pytest.importorskip("keras", exc_type=ImportError)
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(1, "tanh")])
    model.compile("sgd", "mse")
    model.fit(X, X[:, 0], verbose=0)
    return model.get_weights()


@pytest.mark.core
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("run", [equinox_step, nnx_step, keras_step])
def test_frameworks(run, tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "keras"))
    plain = run()
    with record(tmp_path, functions="train_step"):
        assert bits(run()) == bits(plain)
    products = [r for r in hlosum.load(tmp_path).records if "dot" in r.op + r.name]
    assert products and {r.file for r in products} == {__file__}
