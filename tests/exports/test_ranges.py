import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlosum
from hlosum.analysis.training.ranges import layer_of
from hlosum.formats.sites import Kind, Origin, Site


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @jax.jit
    def step(x):
        with jax.named_scope("narrow"):
            return jax.nn.relu(x).astype(jnp.float16)

    folder = tmp_path_factory.mktemp("run")
    with hlosum.record(folder):
        for i in range(17):
            step(np.array([-1, 1, -1, 0.5], "f4") * 2.0**i)
    return folder


def test_each_measure_is_that_of_the_values(run, cli):
    (found,) = json.loads(cli("ranges", run, "--json").out)
    x, narrow, sizes = found["layers"]["x"], found["layers"]["narrow"], 2.0 ** np.arange(17)
    assert found["steps"] == list(range(17)) and x["of_limit"] == [None] * 17
    np.testing.assert_allclose(x["rms"], sizes * np.sqrt(3.25 / 4), rtol=1e-6)
    assert x["largest"] == sizes.tolist() and narrow["zeros"][:16] == [0.5] * 16
    np.testing.assert_allclose(narrow["of_limit"][:16], sizes[:16] / 65504, rtol=1e-6)
    assert narrow["of_limit"][16] == "inf"


def test_the_terminal_has_a_strip_for_each_layer(run, cli):
    ran = cli("ranges", run, "--layer", "narrow", "--measure", "of_limit")
    assert ran.out.splitlines()[2].split()[:2] == ["narrow", "▁" * 13 + "▂▃▅█"]
    assert "past it" in ran.out and "\nx " not in ran.out


@pytest.mark.parametrize(
    ("option", "message"), [("--measure", "choose from rms"), ("--layer", "no layer matches")]
)
def test_a_bad_choice_is_named(run, cli, option, message):
    ran = cli("ranges", run, option, "nothing")
    assert ran.status == 2 and message in ran.err


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("jit(step)/jvp(Net)/while/body/Dense_0/dot_general", "Net/Dense_0"),
        ("jit(step)/(transpose(jvp(Net))/Dense_0/reduce_sum:jvp()/add)", "Net/Dense_0, backward"),
        ("jit(step)/jit(relu)/max", "model.py:7"),
    ],
)
def test_a_layer_is_a_module_or_else_a_line(name, layer):
    assert layer_of(Site(Kind.VALUE, Origin("fusion", name, "src/model.py", 7))) == layer
