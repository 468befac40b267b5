"""The samples' GPT-2 and ResNet-18 against their publishers' PyTorch models, with porting bugs.

    pip install torch 'transformers>=5' timm
    python -m benchmarks.exam.ports [--tiny] [--bugs NAME ...] [gpt2] [resnet]

A bug is an edit of one line of the sample's source, or of its weights. `--tiny` uses small models
with random weights, and needs no download.
"""

import argparse
import importlib.util
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

import hlosum
from benchmarks.exam.marks import Marks, Truth
from samples.models import gpt2, resnet

RTOL = 4e-6
"""Tight, since a wrong epsilon moves GPT-2's logits by only 1e-5."""
PROMPT = "When two runs of the same program disagree, the first thing to check is"

Edit = tuple[str, str]
Misload = tuple[str, Callable[[dict[str, Any], Any], Any]]
"""A weight's key, and what makes the wrong value from all the weights and the right one."""

_GAIN = 'normalised * params[f"{key}.weight"]'
_TURNED = 'x @ (w.T if (w := params[f"{key}.weight"]).ndim and key == "h.1.attn.c_proj" else w)'
_SPLIT = "part.reshape(batch, length, config.heads, -1)"
_GELU = 'jax.nn.gelu(linear(params, f"{key}.c_fc", x), approximate=True)'
GPT2: dict[str, Edit | Misload] = {
    "epsilon": ("variance + 1e-5", "variance + 1e-6"),
    "one epsilon": ("variance + 1e-5", 'variance + (1e-2 if key == "h.1.ln_2" else 1e-5)'),
    "epsilon outside": ("* lax.rsqrt(variance + 1e-5)", "/ (jnp.sqrt(variance) + 1e-5)"),
    "unbiased": ("jnp.square(centred).mean(axis=-1,", "centred.var(ddof=1, axis=-1,"),
    "mean's axis": ("wide - wide.mean(axis=-1,", "wide - wide.mean(axis=-2,"),
    "gain plus one": (_GAIN, 'normalised * (1 + params[f"{key}.weight"])'),
    "exact gelu": ("approximate=True", "approximate=False"),
    "one exact gelu": ("approximate=True", 'approximate=key != "h.1.mlp"'),
    "quick gelu": (_GELU, '(h := linear(params, f"{key}.c_fc", x)) * jax.nn.sigmoid(1.702 * h)'),
    "relu": (_GELU, 'jax.nn.relu(linear(params, f"{key}.c_fc", x))'),
    "mask ahead": ("<= start + jnp.arange", "<= start + 1 + jnp.arange"),
    "mask reversed": ("<= start + jnp.arange", ">= start + jnp.arange"),
    "mask fill": ("scores, -jnp.inf", "scores, 0.0"),
    "softmax's axis": ("scores, -jnp.inf))", "scores, -jnp.inf), axis=-2)"),
    "scale by width": ("queries.shape[-1] ** -0.5", "(2 * x.shape[-1]) ** -0.5"),
    "scale squared": ("queries.shape[-1] ** -0.5", "queries.shape[-1] ** -1.0"),
    "keys for queries": ('"bqhd,bkhd->bhqk"', '"bkhd,bqhd->bhqk"'),
    "heads merged": ('"bhqk,bkhd->bqhd"', '"bhqk,bkhd->bhqd"'),
    "heads split": (_SPLIT, "part.reshape(batch, config.heads, length, -1).swapaxes(1, 2)"),
    "positions": ('params["wpe.weight"], start,', 'params["wpe.weight"], start + 1,'),
    "embedding scale": ('"][tokens] + positions', '"][tokens] * config.width**0.5 + positions'),
    "residual": ("x = x + attended", "x = normalised + attended"),
    "transposed": ('x @ params[f"{key}.weight"]', _TURNED),
    "bias left out": ("h.1.mlp.c_fc.bias", lambda _, bias: 0 * bias),
    "another layer's": ("h.1.mlp.c_proj.weight", lambda all, _: all["h.0.mlp.c_proj.weight"]),
    "loaded transposed": ("h.1.attn.c_proj.weight", lambda _, weight: weight.T),
    "gain not loaded": ("h.0.ln_2.weight", lambda _, gain: 1 + 0 * gain),
}  # fmt: skip

RESNET: dict[str, Edit | Misload] = {
    "epsilon": ('running_var"] + 1e-5', 'running_var"] + 1e-3'),
    "one epsilon": ('"] + 1e-5', '"] + (0.1 if key == "layer2.0.bn2" else 1e-5)'),
    "no root": ("lax.rsqrt(params", "jnp.reciprocal(params"),
    "mean added": ("(x - params[", "(x + params["),
    "batch's mean": ('(x - params[f"{key}.running_mean"])', "(x - x.mean((0, 1, 2)))"),
    "same padding": ("(stride, stride), padding,", '(stride, stride), "SAME",'),
    "filter's axes": ('"HWIO"', '"WHIO"'),
    "pool's padding": ("(1, 2, 2, 1), padding)", '(1, 2, 2, 1), "SAME")'),
    "pool's window": ("(1, 3, 3, 1), (1, 2, 2, 1), padding", '(1, 2, 2, 1), (1, 2, 2, 1), "VALID"'),
    "average pool": ("-jnp.inf, lax.max, (1, 3", "0.0, lax.add, (1, 3"),
    "leaky stem": ("x = jax.nn.relu(batch_norm", "x = jax.nn.leaky_relu(batch_norm"),
    "swish": ("y = jax.nn.relu(batch_norm", "y = jax.nn.silu(batch_norm"),
    "relu too early": ("jax.nn.relu(x + y)", "x + jax.nn.relu(y)"),
    "halved residual": ("(x + y)", '(x + y * (0.5 if key == "layer2.0" else 1))'),
    "max head": ("x.mean(axis=(1, 2))", "x.max(axis=(1, 2))"),
    "sum head": ("x.mean(axis=(1, 2))", "x.sum(axis=(1, 2))"),
    "variance not loaded": ("layer2.0.bn1.running_var", lambda _, variance: 1 + 0 * variance),
    "norms swapped": ("layer1.0.bn2.bias", lambda all, _: all["layer1.0.bn1.bias"]),
    "channels swapped": ("layer1.0.conv2.weight", lambda _, weight: weight.swapaxes(2, 3)),
    "filter rounded": ("layer2.0.conv1.weight", lambda _, weight: weight.round(2)),
}  # fmt: skip


class Pair(NamedTuple):
    sample: ModuleType
    config: Any
    params: dict[str, Any]
    x: Any
    original: Any
    bugs: dict[str, Edit | Misload]


def _shaken(model: Any) -> Any:
    """Random weights in which no two tensors are equal."""
    import torch

    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            gain = tensor.ndim == 1 and name.endswith(("weight", "var"))
            tensor.uniform_(0.5, 1.5) if gain else tensor.normal_(0, 0.15)
    return model


def gpt2_pair(tiny: bool) -> Pair:
    import torch
    import transformers

    if tiny:
        config, tokens = gpt2.TINY, np.random.default_rng(0).integers(128, size=(1, 12))
        sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 128, "n_positions": 32}
        settings = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        model = _shaken(transformers.GPT2LMHeadModel(settings))
        params = {key: x.numpy() for key, x in model.transformer.state_dict().items()}
    else:
        config, tokens, params = gpt2.FULL, np.asarray(gpt2.encode(PROMPT)), gpt2.load()
        model = transformers.GPT2LMHeadModel.from_pretrained(gpt2.NAME)
    original = model.eval(), (torch.tensor(tokens, dtype=torch.long),)
    return Pair(gpt2, config, params, tokens.astype(np.int32), original, GPT2)


def resnet_pair(tiny: bool) -> Pair:
    import timm
    import torch

    if tiny:
        config = resnet.Config((8, 16, 24, 32), blocks_per_stage=1, classes=10, image_size=40)
        block = timm.models.resnet.BasicBlock
        model = _shaken(timm.models.ResNet(block, (1,) * 4, 10, channels=config.widths))
        model.conv1 = _shaken(torch.nn.Conv2d(3, 8, 7, 2, 3, bias=False))
        model.bn1 = _shaken(torch.nn.BatchNorm2d(8))
        model.layer1 = _shaken(torch.nn.Sequential(block(8, 8)))
        axes = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}
        weights = {key: x.numpy() for key, x in model.state_dict().items() if x.ndim}
        params = {key: x.transpose(axes[x.ndim]) for key, x in weights.items()}
    else:
        config, params = resnet.FULL, resnet.load()
        model = timm.create_model(f"hf-hub:{resnet.NAME}", pretrained=True)
    images = np.asarray(resnet.random_images(config))
    original = model.eval(), (torch.tensor(images).permute(0, 3, 1, 2),)
    return Pair(resnet, config, params, images, original, RESNET)


def edited(sample: ModuleType, edit: Edit, file: Path) -> tuple[ModuleType, set[int]]:
    """A copy of the sample with the edit, and the lines of the expression that it is in."""
    source = Path(sample.__file__).read_text()
    assert source.count(edit[0]) == 1, edit
    file.write_text(source.replace(*edit))
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    line = source[: source.index(edit[0])].count("\n") + 1
    # A call that spans lines is placed at its first.
    return module, {line, line - source.splitlines()[line - 2].endswith("(")}


def sit(marks: Marks, pair: Pair, bugs: list[str] | None = None, *, show: bool = False) -> None:
    for number, name in enumerate(["none", *pair.bugs]):
        if bugs and name not in bugs:
            continue
        module, params, bug, lines = pair.sample, pair.params, pair.bugs.get(name), set()
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / f"port{number}.py"
            if bug and callable(bug[1]):
                params = params | {bug[0]: bug[1](params, params[bug[0]])}
            elif bug:
                module, lines = edited(module, bug, file)
            start, forward = time.process_time(), partial(module.forward, pair.config)
            report = hlosum.compare(forward, params, pair.x, b=pair.original, rtol=RTOL)
        if bug and report.verdict != "different":
            right = jax.jit(partial(pair.sample.forward, pair.config))(pair.params, pair.x)
            error = np.linalg.norm(jax.jit(forward)(params, pair.x) - right) / np.linalg.norm(right)
            print(f"{name} changes the result by {error:.1e}, against a tolerance of {RTOL}")
        first, truth = report.first, Truth(bool(bug), (str(file), max(lines, default=0)))
        # A weight is found if the cause names it.
        if first and (first.line in lines or (bug and f"'{bug[0]}']" in report.causes[0].why)):
            truth = Truth(True, None if first.op == "argument" else (first.file, first.line))
        marks.mark(name, report, truth)
        if show:
            print(f"{name}, in {time.process_time() - start:.1f} s of CPU: {report}\n", flush=True)


PAIRS = {"gpt2": gpt2_pair, "resnet": resnet_pair}


def passes(marks: Marks) -> bool:
    counts = marks.counts
    bugs = counts["questions"] - counts["right"]
    return counts["right line"] >= 0.95 * bugs and not (
        counts["false all-clear"] or counts["false alarm"] or counts["certain, and wrong"]
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exam.ports", description=__doc__)
    parser.add_argument("models", nargs="*", choices=list(PAIRS))
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--bugs", nargs="*")
    parser.add_argument("--show", action="store_true", help="print each report")
    given, marks = parser.parse_args(), Marks()
    jax.config.update("jax_default_matmul_precision", "highest")
    for marks.case in given.models or PAIRS:
        sit(marks, PAIRS[marks.case](given.tiny), given.bugs, show=given.show)
    print(dict(marks.counts))
    return int(not passes(marks))


if __name__ == "__main__":
    sys.exit(main())
