import importlib
import sys

import jax
import pytest

import hlosum
from samples import common
from samples.models import stories
from tests.random_functions import bits

NAMES = [
    "mlp",
    "rnn",
    *(pytest.param(n, marks=pytest.mark.slow) for n in ("convnet", "transformer")),
]


@pytest.mark.cpu
@pytest.mark.parametrize("name", NAMES)
def test_a_sample_prints_its_records(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--records", "3"])
    common.main(importlib.import_module(f"samples.{name}").build)
    assert capsys.readouterr().out.count("<Record") == 3


@pytest.mark.gpu
@pytest.mark.smoke
@pytest.mark.parametrize("level", ["op", "kernel"])
@pytest.mark.parametrize(
    "name", ["mlp", "rnn", "transformer", pytest.param("convnet", marks=pytest.mark.hardware)]
)
def test_a_sample_has_the_cpus_checksums_where_it_has_its_bits(name, level):
    function, arguments = importlib.import_module(f"samples.{name}").build()
    sides = []
    for device in jax.devices()[0], jax.devices("cpu")[0]:
        given = jax.device_put(arguments, device)
        out, trace = hlosum.trace(function, level=level)(*given)
        logged = {record.site: record.checksum for record in trace.records}
        ends = [r.checksum for r in trace.records if r.op == "argument"]
        assert trace.complete and sorted(ends) == sorted(
            map(hlosum.checksum, jax.tree.leaves(given))
        )
        results = dict(zip(trace.tables[0].results, jax.tree.leaves(out), strict=True))
        whole = results.keys() & logged.keys()  # a stack is recorded slice by slice
        assert whole or (name, level) == ("rnn", "kernel")
        assert all(logged[site] == hlosum.checksum(results[site]) for site in whole)
        exact = (r for r in trace.records if "float" not in str(r.dtype))
        sides.append({(r.op, r.line, r.iteration, r.checksum) for r in exact})
    assert level == "kernel" or sides[0] >= sides[1] != set()


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", NAMES)
def test_a_sample_on_the_gpu(name, dtype):
    function, arguments = importlib.import_module(f"samples.{name}").build("large", dtype)
    options = {"compiler_options": {"xla_gpu_deterministic_ops": True}}
    for level in ("op", "kernel"):
        out, trace = hlosum.trace(function, level=level, **options)(*arguments)
        logged = {record.checksum for record in trace.records}
        assert trace.complete and set(map(hlosum.checksum, jax.tree.leaves(out))) <= logged
    assert bits(out) == bits(jax.jit(function, **options)(*arguments))


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("story", "verdict", "culprit"),
    [
        ("gpt2-bf16", "same", None),
        ("resnet-bf16", "same", None),
        ("overflow", "different", "ln_1/square"),
        ("gpt2-sharded", "same", None),
        ("resnet-sharded", "same", None),
        ("fault", "different", "block1/mlp/"),
    ],
)
def test_a_story_on_tiny_weights(story, verdict, culprit):
    with jax.default_device(jax.devices("cpu")[0]):
        report = stories.STORIES[story](tiny=True)
    assert report.verdict == verdict
    assert report.first is None if culprit is None else culprit in report.first.name
