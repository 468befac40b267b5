"""PyTorch as a side. A line that ends in a bug's name has it."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlosum

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.cpu


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(3, 6, 3, padding=1), torch.nn.BatchNorm2d(6)
        self.mix = torch.nn.Linear(6, 6)

    def forward(self, x):
        x = self.norm(self.conv(x))
        x[:, :2] *= 3
        return self.mix(x.relu_().permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def port(p, x, bug="none"):
    kernel = p["conv.weight"].transpose(2, 3, 1, 0)
    x = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
    x = x + p["conv.bias"] - p["norm.running_mean"]
    x = x / jnp.sqrt(p["norm.running_var"] + (1e-2 if bug == "epsilon" else 1e-5))  # epsilon
    x = x * p["norm.weight"] + p["norm.bias"]
    x = jnp.concatenate([x[..., :2] * (2 if bug == "view" else 3), x[..., 2:]], -1)  # view
    x = jax.nn.relu(x)
    x = x @ (p["mix.weight"] if bug == "transposed" else p["mix.weight"].T)  # transposed
    return x + p["mix.bias"]


@pytest.fixture
def sides():
    torch.manual_seed(0)
    net, x = Net().eval(), torch.randn(2, 3, 5, 7)
    for name, tensor in net.state_dict().items():
        if name.startswith("norm") and tensor.ndim:
            tensor.uniform_(0.5, 1.5)
    params = {name: x.numpy().copy() for name, x in net.state_dict().items() if x.ndim}
    return params, x.permute(0, 2, 3, 1).numpy(), net, x


def compare(sides, bug="none", rtol=1e-5, **weights):
    params, image, net, x = sides
    return hlosum.compare(partial(port, bug=bug), params | weights, image, b=(net, (x,)), rtol=rtol)


def test_a_right_port_is_the_same_in_another_layout(sides):
    report = compare(sides)
    assert report.verdict == "same" and "rearranged" in str(report)


@pytest.mark.parametrize(
    ("bug", "module"), [("epsilon", "norm"), ("view", ""), ("transposed", "mix")]
)
def test_both_sides_lines_are_named(sides, bug, module):
    report = compare(sides, bug)
    cause = report.causes[0]
    assert cause.record.text.endswith(f"# {bug}"), report
    assert (cause.other.file, cause.other.name) == (__file__, module), report
    assert any(note.startswith("Confirmed") for note in report.notes), report
    assert (bug == "transposed") == ("of p['mix.weight'] swapped" in str(report))
    assert "no partner" in report._repr_html_()


@pytest.mark.parametrize("fill", [np.zeros_like, np.sqrt])
def test_a_misloaded_weight_is_named(sides, fill):
    cause = compare(sides, **{"norm.bias": fill(sides[0]["norm.bias"])}).causes[0]
    assert (cause.record.name, cause.other.name) == ("p['norm.bias']", "norm.bias")
    assert cause.kind == "argument" and "norm.bias" in cause.record.text


def test_a_transformer_layer_and_an_lstm_are_seen_inside():
    layer, x = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(2, 3, 8)
    with torch.no_grad():
        names = {record.name for record in hlosum.trace(layer.eval())(x)[1].records}
        steps = [record.op for record in hlosum.trace(torch.nn.LSTM(8, 4))(x)[1].records]
    assert {"norm1", "linear2", "self_attn"} <= names and "aten.sigmoid_" in steps
    assert torch.backends.mha.get_fastpath_enabled() and torch.backends.mkldnn.enabled


def test_bfloat16(sides):
    params, _, net, x = sides
    net, x = net.bfloat16(), x.bfloat16()
    narrow = params, x.float().permute(0, 2, 3, 1).numpy(), net, x
    assert compare(narrow, rtol=0.03).verdict == "same"
    assert compare(narrow, "view", rtol=0.03).first.text.endswith("# view")


def test_the_original_is_left_as_it_was(sides):
    net, x = (
        torch.nn.Sequential(torch.nn.ReLU(True), sides[2], torch.nn.Dropout()).train(),
        sides[3],
    )
    state = lambda: [x, torch.get_rng_state(), *net.state_dict().values()]  # noqa: E731
    before = [each.clone() for each in state()]
    report = compare((*sides[:2], net, x))
    assert all(map(torch.equal, before, state()))
    assert report.verdict == "different" and "call eval()" in str(report)


def test_a_write_through_a_view_reaches_its_base():
    def function(x):
        y = x * 2
        y[0].zero_()
        return y + 1

    with torch.inference_mode():
        output, trace = hlosum.trace(function)(torch.arange(4.0))
    *_, base, last = trace.records
    assert base.checksum == hlosum.checksum(np.float32([0, 2, 4, 6])) and base.op == "aten.copy_"
    assert (last.checksum, last.text) == (hlosum.checksum(output.numpy()), "return y + 1")
    assert last.operands == (base.site,)


def test_a_saved_run_is_compared_without_pytorch(sides, tmp_path):
    params, image, net, x = sides
    hlosum.trace(net)(x)[1].save(original := tmp_path / "b.hsum")

    def first(p, x, bug):
        return port(p, x, bug).transpose(0, 3, 1, 2)

    right = hlosum.compare(partial(first, bug="none"), params, image, b=original, rtol=1e-4)
    assert right.verdict == "same", right
    hlosum.trace(partial(first, bug="view"))(params, image)[1].save(tmp_path / "a.hsum")
    script = (
        "import sys, hlosum; print(hlosum.diff('a.hsum', 'b.hsum', rtol=1e-4).first.text);"
        "assert not {'torch', 'jax'} & set(sys.modules)"
    )
    ran = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert ran.stdout.strip().endswith("# view") and not ran.returncode, ran.stderr


def test_results_that_go_uncompared_forbid_an_all_clear():
    x = torch.arange(4.0)
    for original in (lambda x: (x * 2, x + 1), lambda x: None):
        report = hlosum.compare(lambda x: x * 2, x.numpy(), b=(original, (x,)), rtol=1e-5)
        assert report.verdict == "inconclusive"


def test_pytorch_is_side_b_and_has_its_own_arguments(sides):
    params, image, net, x = sides
    with pytest.raises(hlosum.InputError, match="side a is the JAX program"):
        hlosum.compare(net, x, b=(port, (params, image)))
    with pytest.raises(hlosum.InputError, match="its own arguments"):
        hlosum.compare(port, params, image, b=net)
