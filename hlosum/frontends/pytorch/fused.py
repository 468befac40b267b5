"""The steps inside PyTorch's fused ops, which a port writes on lines of their own.

They are computed beside the real op, only to be recorded, so some go unused.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Steps = Callable[..., Tensor | None]
"""Takes an op's arguments by name, and returns its last inner value."""


def _addmm(mat1: Tensor, mat2: Tensor, **_: Any) -> Tensor:
    return mat1 @ mat2


def _baddbmm(batch1: Tensor, batch2: Tensor, **_: Any) -> Tensor:
    return batch1 @ batch2


def _convolution(bias: Tensor | None, **given: Any) -> Tensor | None:
    return None if bias is None else torch.convolution(bias=None, **given)


def _normalised(
    x: Tensor, mean: Tensor | None, variance: Tensor, eps: float, weight: Tensor | None
) -> Tensor:
    """In each of the usual orders: ports divide or multiply, and scale first or last."""
    centred, padded = x if mean is None else x - mean, variance + eps
    padded.sqrt()
    scale = padded.rsqrt()
    if weight is None:
        return centred * scale
    if weight.shape == scale.shape:
        centred * (scale * weight)
    return centred * scale * weight


def _standardised(x: Tensor, axes: list[int], eps: float, weight: Tensor | None) -> Tensor:
    mean, count = x.mean(axes, keepdim=True), x.numel()
    squares = (x - mean).square().sum(axes, keepdim=True)
    x.sum(axes), x.square().mean(axes), mean.square()
    return _normalised(x, mean, squares / (count // max(mean.numel(), 1)), eps, weight)


def _layer_norm(
    input: Tensor, normalized_shape: list[int], weight: Tensor | None, eps: float, **_: Any
) -> Tensor:
    return _standardised(input.float(), list(range(-len(normalized_shape), 0)), eps, weight)


def _rms_norm(
    input: Tensor, normalized_shape: list[int], weight: Tensor | None, eps: float | None
) -> Tensor:
    squares = input.float().square().mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    return _normalised(input, None, squares, eps, weight)


def _group_norm(input: Tensor, N: int, group: int, eps: float, **_: Any) -> Tensor:
    return _standardised(input.float().reshape(N, group, -1), [2], eps, None)


def _batch_norm(input: Tensor, eps: float, training: bool = False, **given: Any) -> Tensor:
    weight, mean, variance = (
        None if given.get(name) is None else given[name].view(1, -1, *[1] * (input.ndim - 2))
        for name in ("weight", "running_mean", "running_var")
    )
    if training or variance is None:
        return _standardised(input.float(), [0, *range(2, input.ndim)], eps, weight)
    return _normalised(input, mean, variance, eps, weight)


def _softmax(self: Tensor, dim: int, **_: Any) -> Tensor:
    return (self - self.amax(dim, keepdim=True)).exp().sum(dim, keepdim=True)


def _silu(self: Tensor) -> Tensor:
    return self.sigmoid()


def _attention(
    query: Tensor, key: Tensor, is_causal: bool = False, scale: float | None = None, **given: Any
) -> Tensor:
    if query.ndim > 3 and key.shape[-3] != query.shape[-3]:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    query * scale
    scores = query @ key.mT * scale
    if is_causal:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        scores = torch.where(visible, scores, -torch.inf)
    if (bias := given.get("attn_mask", given.get("attn_bias"))) is not None:
        scores = scores + bias
    return functional.softmax(scores, -1)


STEPS: dict[str, Steps] = {
    "addmm": _addmm,
    "baddbmm": _baddbmm,
    "convolution": _convolution,
    "native_layer_norm": _layer_norm,
    "_fused_rms_norm": _rms_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_softmax": _softmax,
    "_safe_softmax": _softmax,
    "_log_softmax": _softmax,
    "silu": _silu,
    **{
        f"_scaled_dot_product_{kind}": _attention
        for kind in ("flash_attention_for_cpu", "flash_attention", "efficient_attention")
    },
}
