"""Which elements of an operand went into given elements of a result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlosum.analysis import ops
from hlosum.analysis.diff.estimate import Mask
from hlosum.formats.sites import AXES, Kind, Site

Values = Sequence[NDArray[Any] | None]


def steering(site: Site) -> range:
    """The operands whose values decide which elements an op takes."""
    first = {"dynamic_slice": 1, "dynamic_update_slice": 2}.get(op := ops.plain(site.origin.op))
    return range(op == "select") if first is None else range(first, len(site.operands))


def sources(
    site: Site, wanted: Mask, position: int, shapes: Sequence[tuple[int, ...]], values: Values
) -> Mask | None:
    """The elements of operand `position` that the result's `wanted` elements depend on.

    None if the op's rule is unknown, or the values that steer it are missing.
    """
    op, shape = ops.plain(site.origin.op), shapes[position]
    if site.kind != Kind.VALUE:
        return wanted if shape == wanted.shape else None
    if site.fused or any(values[i] is None for i in steering(site)):
        return None
    if op == "select":
        wanted = wanted & (np.asarray(values[0]) == (position == 1))
    if op in ops.ELEMENTWISE:
        return wanted if shape == wanted.shape else np.asarray(wanted.any())
    taken = np.zeros(shape, bool)
    try:
        match op:
            case "reshape":
                return wanted.reshape(shape)
            case "transpose":
                return wanted.transpose(np.argsort(_ints(site, "permutation")).tolist())
            case "reverse":
                return np.flip(wanted, _ints(site, "dimensions"))
            case "broadcast":
                return _unbroadcast(wanted, _ints(site, "broadcast_dimensions"), shape)
            case "reduce" if position < len(shapes) // 2:
                return taken | np.expand_dims(wanted, _ints(site, "dimensions"))
            case "slice":
                bounds = (_ints(site, x) for x in ("start_indices", "limit_indices", "strides"))
                taken[tuple(map(slice, *bounds))] = wanted
                return taken
            case "concatenate":
                (axis,) = _ints(site, "dimension")
                start = sum(each[axis] for each in shapes[:position])
                return wanted.take(range(start, start + shape[axis]), axis)
            case "dynamic_slice":
                taken[_window(values[1:], wanted.shape, shape)] = wanted
                return taken
            case "dynamic_update_slice":
                window = _window(values[2:], shapes[1], wanted.shape)
                taken = wanted.copy()
                taken[window] = False
                return wanted[window] if position else taken
            case "dot":
                return taken | _undot(site, wanted, position, shapes)
    except KeyError:  # an older spelling of the op, which has no traits
        return None
    return None


def _ints(site: Site, name: str) -> tuple[int, ...]:
    return site.traits.axes[AXES[site.origin.op].index(name)]


def _window(starts: Values, size: Sequence[int], whole: Sequence[int]) -> tuple[slice, ...]:
    bounds = zip(starts, size, whole, strict=True)
    clamped = [(min(max(int(np.asarray(at)), 0), room - n), n) for at, n, room in bounds]
    return tuple(slice(at, at + n) for at, n in clamped)


def _unbroadcast(wanted: Mask, axes: Sequence[int], shape: tuple[int, ...]) -> Mask:
    moved = np.moveaxis(wanted, axes, range(len(axes)))
    spread = tuple(i for i in range(wanted.ndim) if i >= len(shape) or shape[i] == 1)
    return np.asarray(moved.any(spread)).reshape(shape)


def _undot(site: Site, wanted: Mask, position: int, shapes: Sequence[tuple[int, ...]]) -> Mask:
    """The result's axes are the batch's, then the left operand's free ones, then the right's."""
    batch, free = [], []
    for side, shape in zip(("lhs", "rhs"), shapes, strict=True):
        batch.append(_ints(site, f"{side}_batching_dimensions"))
        used = (*batch[-1], *_ints(site, f"{side}_contracting_dimensions"))
        free.append([axis for axis in range(len(shape)) if axis not in used])
    split = len(batch[0]) + len(free[0])
    others = range(len(batch[0]), split) if position else range(split, wanted.ndim)
    kept, own = np.asarray(wanted.any(tuple(others))), [*batch[position], *free[position]]
    summed = tuple(axis for axis in range(len(shapes[position])) if axis not in own)
    return np.asarray(np.expand_dims(kept.transpose(np.argsort(own).tolist()), list(summed)))
