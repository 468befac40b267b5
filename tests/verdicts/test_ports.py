"""Programs of unlike structure, and saved activations. A line that ends in a bug's name has it."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from safetensors.numpy import save_file

import hlosum
from hlosum.cli.main import run

RTOL = 1e-4


def normal(*shape, seed=0):
    return np.float32(np.random.default_rng([seed, *shape]).normal(size=shape) / shape[-1] ** 0.5)


def found(report, bug):
    if bug == "none":
        assert report.verdict == "same", report
    else:
        assert report.first and report.first.text.endswith(f"# {bug}"), report


def unrolled(layers, x):
    for w in layers:
        scaled = x / jnp.sqrt(jnp.var(x, axis=1, keepdims=True) + 1e-2)
        x = x + jnp.tanh(scaled @ w) * 0.5
    return x


def scanned(stacked, x, bug):
    def layer(x, item):
        index, w = item
        variance = jnp.square(x - x.mean(0)).mean(0)
        scale = lax.rsqrt(variance + jnp.where((index == 2) & (bug == "late"), 1, 1e-2))  # late
        change = jnp.tanh(w.T @ (x * scale))
        change = change * (1 if bug == "idle" else 0.5)  # idle
        return x + change, None

    return lax.scan(layer, x.T, (jnp.arange(3), stacked))[0].T


STACKED, X = normal(3, 8, 8), normal(6, 8)


@pytest.mark.core
@pytest.mark.parametrize("bug", ["none", "late", "idle"])
def test_a_transposed_scan_against_unrolled_layers(bug):
    b = unrolled, (list(STACKED), X)
    report = hlosum.compare(partial(scanned, bug=bug), STACKED, X, b=b, rtol=RTOL)
    found(report, bug)
    if bug == "late":
        assert report.first.iteration == (2,)
        assert report.causes[0].other.text.startswith("scaled =")


def test_saved_traces_are_matched_by_value_too(tmp_path):
    hlosum.trace(partial(scanned, bug="late"))(STACKED, X)[1].save(tmp_path / "a.hsum")
    hlosum.trace(unrolled)(list(STACKED), X)[1].save(tmp_path / "b.hsum")
    report = hlosum.diff(tmp_path / "a.hsum", tmp_path / "b.hsum", rtol=RTOL)
    found(report, "late")
    assert not report.causes[0].certain
    hlosum.export(report, tmp_path / "report.html")
    assert "no partner" in (tmp_path / "report.html").read_text()


def test_a_misloaded_layer_of_a_stack_is_named():
    wrong = STACKED.copy()
    wrong[1] = normal(8, 8, seed=1)
    b = unrolled, (list(STACKED), X)
    cause = hlosum.compare(partial(scanned, bug="none"), wrong, X, b=b, rtol=RTOL).causes[0]
    assert (cause.kind, cause.record.name, cause.other.name) == ("argument", "stacked", "layers[1]")


def test_rounding_alone_blames_no_line_by_value():
    report = hlosum.compare(
        partial(scanned, bug="none"), STACKED, X, b=(unrolled, (list(STACKED), X))
    )
    assert report.verdict == "different" and "looks like rounding" in str(report)
    assert "no partner" not in str(report)


def members(w, xs):
    def one(x):
        for _ in range(2):
            x = jnp.tanh(x @ w)
            x = x - x.max()
        return x

    return jnp.stack([one(x) for x in xs])


def batched(w, xs, bug):
    for layer in range(2):
        xs = jnp.tanh(jnp.einsum("bij,jk->bik", xs, w))
        xs = xs - xs.max((0, 2) if bug == "leak" and layer else (1, 2), keepdims=True)  # leak
    return xs


@pytest.mark.parametrize("bug", ["none", "leak"])
def test_a_batch_against_its_members(bug):
    args = normal(8, 8), normal(3, 5, 8)
    found(hlosum.compare(partial(batched, bug=bug), *args, b=members, rtol=RTOL), bug)


def three(ws, x):
    q, k, v = (jnp.einsum("td,dhe->hte", x, w.reshape(8, 2, 4)) for w in ws)
    scores = jnp.where(jnp.tri(6, dtype=bool), q @ k.mT, -jnp.inf)
    return jnp.tanh((jax.nn.softmax(scores) @ v).swapaxes(0, 1).reshape(6, 8) @ ws[0])


def fused(w, x, bug):
    visible = jnp.arange(6)[:, None] + (bug == "mask") >= jnp.arange(6)  # mask
    q, k, v = jnp.split((x @ w).reshape(6, 6, 4), 3, axis=1)
    scores = jnp.einsum("qhe,khe->hqk", q, k)
    weights = jax.nn.softmax(jnp.where(visible, scores, -1e30))
    mixed = jnp.einsum("hqk,khe->hqe", weights, v)
    mixed = (mixed if bug == "heads" else mixed.swapaxes(0, 1)).reshape(6, 8)  # heads
    return jnp.tanh(mixed @ w[:, :8])


@pytest.mark.parametrize("bug", ["none", "mask", "heads"])
def test_a_fused_projection_against_three(bug):
    b = three, (list(STACKED), X)
    found(hlosum.compare(partial(fused, bug=bug), np.hstack(STACKED), X, b=b, rtol=RTOL), bug)


def prefill(w, xs):
    keys = jnp.tanh(xs @ w)
    return jax.nn.softmax(jnp.where(jnp.tri(6, dtype=bool), xs @ keys.T, -jnp.inf)) @ keys


def decode(w, xs, bug):
    def step(cache, t):
        key = jnp.tanh(xs[t] @ w * jnp.where((t > 3) & (bug == "key"), 2, 1))  # key
        cache = cache.at[t].set(key)
        weights = jax.nn.softmax(jnp.where(jnp.arange(600) <= t, cache @ xs[t], -jnp.inf))
        return cache, (weights**2 if bug == "weights" else weights) @ cache  # weights

    return lax.scan(step, jnp.zeros((600, 8)), jnp.arange(6))[1]


@pytest.mark.parametrize("bug", ["none", "key", "weights"])
def test_decoding_with_a_long_cache_against_prefill(bug):
    found(hlosum.compare(partial(decode, bug=bug), STACKED[0], X, b=prefill, rtol=RTOL), bug)


def net(p, x, bug="none"):
    first = jnp.tanh(x @ p["up"])
    hidden = jnp.abs(first)  # gap
    hidden = hidden * (3 if bug == "gap" else 2)
    second = jnp.sin(hidden)
    return (second * (1 + (bug == "end"))) @ p["down"]  # end


PARAMS = {"up": normal(8, 12), "down": normal(12, 4)}
FIRST = np.tanh(X @ PARAMS["up"])
SECOND = np.sin(2 * abs(FIRST))
SAVED = {"out": SECOND @ PARAMS["down"], "second": SECOND.T, "first": FIRST.reshape(-1)}


def against(saved, bug="none", params=PARAMS):
    return hlosum.compare(partial(net, bug=bug), params, X, b=hlosum.Side(values=saved), rtol=RTOL)


@pytest.mark.core
def test_a_wide_gap_is_told():
    report = against(SAVED, "gap")
    found(report, "gap")
    cause = report.causes[0]
    assert not cause.certain and cause.other.name == "second"
    assert [each.text.split()[0] for each in cause.suspects] == ["hidden", "second"]
    assert {"Reproduced: first.", "Not reproduced: out, second."} <= set(report.notes)


def test_saved_values_earn_an_all_clear_only_with_the_results():
    assert against(SAVED).verdict == "same"
    assert against(SAVED | {"other": normal(5, 5)}).verdict == "same"
    early = {"first": FIRST, "zeros": np.zeros((6, 4), np.int8)[:, :3]}
    assert against(early, "end").verdict == "inconclusive"
    assert against({"first": FIRST, "second": SECOND}, "gap").verdict == "different"
    found(against(SAVED, "end"), "end")


def test_one_wrong_element_of_a_result_is_not_reproduced():
    swapped = SAVED["out"].copy()
    swapped[[0, 1], 0] = swapped[[1, 0], 0]
    assert against(SAVED | {"out": swapped}).verdict == "different"


def test_a_saved_weight_is_checked_first():
    report = against(SAVED | PARAMS, params=PARAMS | {"down": normal(12, 4, seed=1)})
    assert (report.first.name, report.causes[0].other.name) == ("p['down']", "down")


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_files_from_the_command_line(suffix, tmp_path, capsys):
    module, inputs, saved = (tmp_path / name for name in ("a.mlir", "in.npz", f"b.{suffix}"))
    module.write_text(jax.jit(partial(net, bug="gap")).lower(PARAMS, X).as_text(debug_info=True))
    np.savez(inputs, *jax.tree.leaves(PARAMS), X)
    arrays = {name: np.ascontiguousarray(array) for name, array in SAVED.items()}
    np.savez(saved, **arrays) if suffix == "npz" else save_file(arrays, saved)
    words = "compare", module, saved, "--inputs", inputs, "--rtol", RTOL, "--json"
    words += "--html", tmp_path / "report.html"
    assert run(list(map(str, words))) == 1
    assert json.loads(capsys.readouterr().out)["first"]["text"].endswith("# gap")


@pytest.mark.parametrize(
    ("values", "words"),
    [({}, "no saved values"), ([X], "dict of arrays"), ({"text": "abc"}, "'text' is")],
)
def test_bad_values_are_refused(values, words):
    with pytest.raises(hlosum.InputError, match=words):
        against(values)
