"""Recording an eager PyTorch run: a dispatch mode sees each op's results, line and module."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.modules import module as hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from hlosum.dialects.origins import place_of_frames
from hlosum.formats import dtypes
from hlosum.formats.sites import ARGUMENT, Origin
from hlosum.frontends.pytorch import fused, leaves
from hlosum.traces.builder import Builder
from hlosum.traces.trace import Trace
from hlosum.version import __version__

_BITS = {1: torch.uint8, 2: torch.int16}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_SAME_ORDER = {"view", "_unsafe_view", "squeeze", "unsqueeze", "detach", "alias", "clone"}
_LARGEST_SCORES = 2**26
"""Fused attention never holds all its scores, so they are worked out only up to this many."""


class Run(NamedTuple):
    output: Any
    results: list[NDArray[Any]]
    trace: Trace
    random: Origin | None
    """The first op that drew random numbers."""
    kept: NDArray[Any] | None


def run(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    restore: bool = False,
    keep: int | None = None,
) -> Run:
    """With `restore`, the caller's tensors and random state end as they began. `keep` is a site
    whose array is wanted."""
    observer = _Observer(builder := Builder(keep))
    for path, leaf in (*leaves(args, "args"), *leaves(dict(kwargs), "kwargs")):
        if isinstance(leaf, Tensor):
            observer.names.setdefault(leaf, path)
    with ExitStack() as stack:
        stack.enter_context(hooks.register_module_forward_pre_hook(observer.enter))
        stack.enter_context(hooks.register_module_forward_hook(observer.leave, always_call=True))
        stack.enter_context(_unfused())
        if restore:
            stack.enter_context(torch.random.fork_rng(devices=[]))
            stack.enter_context(observer.restoring())
        if isinstance(owner := getattr(function, "__self__", function), torch.nn.Module):
            observer.learn(owner, "")
            if restore:  # the graph would hold every activation
                stack.enter_context(torch.no_grad())
        with observer:
            output = function(*args, **kwargs)
        tensors = [leaf for _, leaf in leaves(output) if is_readable(leaf)]
        sites = list(map(observer.site_of, tensors))
        results = [as_numpy(tensor).copy() for tensor in tensors]
    name = getattr(function, "__name__", type(function).__name__)
    provenance = {"hlosum": __version__, "torch": str(torch.__version__)}
    trace = builder.finish(name, sites, provenance)
    return Run(output, results, trace, observer.random, builder.kept)


@contextmanager
def _unfused() -> Iterator[None]:
    """PyTorch would otherwise run a whole transformer layer, or a whole LSTM, as one op."""
    fast, dnn = torch.backends.mha.get_fastpath_enabled(), torch.backends.mkldnn.enabled

    def choose(module: torch.nn.Module, _: Any) -> None:
        torch.backends.mkldnn.enabled = dnn and not isinstance(module, torch.nn.RNNBase)

    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with hooks.register_module_forward_pre_hook(choose):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)
        torch.backends.mkldnn.enabled = dnn


def is_readable(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested)
        and _dtype(value) in dtypes.BY_NAME
    )


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def as_numpy(tensor: Tensor) -> NDArray[Any]:
    """It may share the tensor's memory."""
    dtype = np.dtype(dtypes.BY_NAME[_dtype(tensor)].numpy)
    if dtype.isbuiltin != 1:
        tensor = tensor.detach().view(_BITS[dtype.itemsize])
    return np.asarray(tensor.numpy(force=True)).view(dtype)


class _Observer(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, builder: Builder) -> None:
        super().__init__()
        self.builder, self.names = builder, WeakIdKeyDictionary()
        self.random: Origin | None = None
        self._sites, self._writes = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._modules: list[str] = []
        self._theirs = WeakIdKeyDictionary()
        """The storages that the run did not make."""
        self._before: list[tuple[Tensor, Tensor]] = []
        self._arguments, self._restores = 0, False

    def learn(self, root: torch.nn.Module, prefix: str) -> None:
        named = root.named_modules, root.named_parameters, root.named_buffers
        for name, member in (pair for members in named for pair in members(prefix=prefix)):
            self.names.setdefault(member, name)

    def enter(self, module: torch.nn.Module, _: Any) -> None:
        if module not in self.names:
            self.learn(module, type(module).__name__)
        self._modules.append(self.names[module])

    def leave(self, *_: Any) -> None:
        del self._modules[-1:]

    @contextmanager
    def restoring(self) -> Iterator[None]:
        self._restores = True
        try:
            yield
        finally:
            for tensor, before in reversed(self._before):
                tensor.data.copy_(before)

    def site_of(self, tensor: Tensor) -> int:
        """A tensor is recorded again if its memory was written through another view since."""
        site = self._sites.get(tensor)
        if site is None:
            self._theirs[tensor.untyped_storage()] = True
            name = self.names.get(tensor) or f"{_dtype(tensor)}{list(tensor.shape)}"
            origin, number = Origin(ARGUMENT, name), self._arguments
            site = self._sites[tensor] = self.builder.add(as_numpy(tensor), origin, result=number)
            self._arguments += 1
        writes = self._writes.get(tensor.untyped_storage(), [])
        if writes and writes[-1] > site:
            origin = self.builder.sites[writes[-1]].origin._replace(op="aten.copy_")
            later = (site, *(each for each in writes if each > site))
            site = self._sites[tensor] = self.builder.add(as_numpy(tensor), origin, later)
        return int(site)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if torch.is_inference_mode_enabled():  # where ops such as `linear` arrive whole
            with self:
                if (output := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return output
        schema = op._schema.arguments
        given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
        tensors = [leaf for _, leaf in leaves(list(given.values())) if is_readable(leaf)]
        operands = [] if name == "lift_fresh" else list(map(self.site_of, tensors))
        operands += self._inner(name, given)
        writes = [each.name for each in schema if each.alias_info and each.alias_info.is_write]
        # Batch norm's schemas do not declare that it updates its statistics.
        writes += ["running_mean", "running_var"] * bool(given.get("training"))
        written = [x for _, x in leaves([given.get(each) for each in writes]) if is_readable(x)]
        if self._restores and torch.Tag.inplace_view not in op.tags:
            self._before += [(x, x.clone()) for x in written if x.untyped_storage() in self._theirs]

        output = op(*args, **kwargs)

        origin = place_of_frames("".join(self._modules[-1:]), _frames()).origin(f"aten.{name}")
        if torch.Tag.nondeterministic_seeded in op.tags and name not in fused.STEPS:
            self.random = self.random or origin
        made = {id(x): x for _, x in leaves([output, written]) if is_readable(x)}
        like = operands[0] if name in _SAME_ORDER and len(operands) == 1 else None
        for number, tensor in enumerate(made.values()):
            array = as_numpy(tensor)
            if name in _UNINITIALISED:
                array = np.broadcast_to(np.zeros((), array.dtype), array.shape)
            same = like if like is not None and tensor.dtype == tensors[0].dtype else None
            self._sites[tensor] = self.builder.add(array, origin, tuple(operands), number, same)
        for tensor in written:
            self._writes.setdefault(tensor.untyped_storage(), []).append(self._sites[tensor])
        return output

    def _inner(self, name: str, given: dict[str, Any]) -> list[int]:
        if name not in fused.STEPS or not all(
            x.numel() and x.is_floating_point() for x in given.values() if isinstance(x, Tensor)
        ):
            return []
        if (
            "key" in given
            and given["query"][..., 0].numel() * given["key"].shape[-2] > _LARGEST_SCORES
        ):
            return []
        with self, torch.no_grad():
            last = fused.STEPS[name](**given)
        return [] if last is None else [self.site_of(last)]


def _frames() -> Iterator[tuple[str, int]]:
    """The stack between `run` and the dispatcher."""
    frame: FrameType | None = sys._getframe(1)
    lines: list[tuple[str, int]] = []
    while frame and frame.f_code is not run.__code__:
        if frame.f_globals is globals():
            lines.clear()
        elif not frame.f_globals.get("__name__", "").startswith(("torch._", "torch.utils")):
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return iter(lines)
