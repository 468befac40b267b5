"""Whether a run went wrong, and by which step. docs/training.md gives the rules.

Mostly losses, weights and batches raise an alarm. In a healthy run, what lies between them, and an
optimiser's state, may swing by orders of magnitude.
"""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

import numpy as np

from hlosum.analysis.training import series
from hlosum.analysis.training.history import Floats, Mask, Sums
from hlosum.analysis.training.roles import Roles
from hlosum.analysis.training.series import BLOCK, LEAST, WINDOW, logarithm, median
from hlosum.traces.columns import Ints

STEPS = LEAST + BLOCK
"""Fewer steps than this do not show what is usual."""

_DEVIATIONS, _DEVIATIONS_TWICE = 8, 4.5
"""How far above the usual a jump is: in one step, or in two running."""
_INPUT_JUMP, _GROWTH, _BLOW_UP, _RISE = 3.0, 4.0, 16.0, 2.0
_LOSS_JUMPS = (1.3, 0.2), (5.0, 0.02)
"""A factor over the usual top, with the share of its progress that the loss must give back."""
_RISE_GIVES_BACK, _RESTART_GIVES_BACK = 0.05, 0.5


class Kind(Enum):
    JUMP = "jumped"
    GROWTH = "grew"
    NON_FINITE = "turned NaN or inf"


class Alarm(NamedTuple):
    row: int
    column: int
    kind: Kind
    since: int
    """A row in which the value was still as usual."""
    before: float = np.nan
    after: float = np.nan


def first(steps: Ints, sums: Sums, roles: Roles, start: int = 0) -> Alarm | None:
    """The earliest alarm from row `start` on."""
    alarms = [*_non_finite(sums, roles, start)]
    if len(steps) >= STEPS:
        alarms += [*_of_inputs(steps, sums, roles, start), *_of_losses(sums, roles, start)]
        alarms += _of_activations(steps, sums, roles, start)
    return min(alarms, key=lambda alarm: alarm.row, default=None)


def recorded_together(sums: Sums, chosen: Mask) -> Iterator[tuple[Ints, Ints]]:
    """Rows, and the chosen columns that have records in just those."""
    groups: dict[bytes, list[int]] = {}
    for column in np.flatnonzero(chosen).tolist():
        groups.setdefault((sums.finite[:, column] > 0).tobytes(), []).append(column)
    for pattern, columns in groups.items():
        yield np.flatnonzero(np.frombuffer(pattern, bool)), np.array(columns)


def _earliest(raised: Mask, strength: Floats, rows: Ints, start: int) -> Iterator[tuple[int, int]]:
    raised = raised & (rows >= start)[:, None]
    for i in np.flatnonzero(raised.any(axis=1))[:1].tolist():
        yield i, int(np.where(raised[i], strength[i], -np.inf).argmax())


def _non_finite(sums: Sums, roles: Roles, start: int) -> Iterator[Alarm]:
    """A mask, or a best loss that starts as inf, is not finite from the first step."""
    columns = np.flatnonzero(roles.losses | (roles.inputs & roles.results))
    bad = sums.non_finite[:, columns]
    for row, i in _earliest(bad & ~bad[:1], bad * 1.0, np.arange(len(bad)), start):
        yield Alarm(row, int(columns[i]), Kind.NON_FINITE, row - 1)


def _of_inputs(steps: Ints, sums: Sums, roles: Roles, start: int) -> Iterator[Alarm]:
    if not roles.inputs.any():
        return
    # Biases and gates start near zero. Nothing that they do counts until they near the others.
    typical = median(median(logarithm(sums.rms(roles.inputs)[:WINDOW])))
    natural = -np.log(roles.widths) / 2  # which weights reach from however small a start
    for rows, columns in recorded_together(sums, roles.inputs):
        if len(rows) < 2:
            continue
        sizes = sums.rms(columns)[rows]
        levels = logarithm(sizes)
        if len(rows) >= STEPS:
            middle, spread, top = series.usual(levels, int(rows.searchsorted(start)))
            over = levels - np.fmax(top, typical - np.log(4))
            jumped = (over >= np.log(_INPUT_JUMP)) & (levels - middle >= _DEVIATIONS * spread)
            for i, j in _earliest(jumped, over, rows, start):
                before = np.exp(middle[i, j])
                yield Alarm(rows[i], columns[j], Kind.JUMP, rows[i] - 1, before, sizes[i, j])
        # An optimiser moves a weight by a bounded amount in a step, so healthy growth is linear.
        lasting = np.fmin(levels, np.roll(levels, 1, axis=0))
        floor: Floats = np.fmax(typical, natural[columns])
        floored: Floats = np.fmax(lasting, floor)
        reach = np.fmax.accumulate(floored)
        excess = reach - np.log(steps[rows] + LEAST)[:, None]
        excess[: LEAST * (len(rows) >= STEPS)] = np.nan
        grown = excess - np.fmin.accumulate(excess)
        for i, j in _earliest(grown >= np.log(_GROWTH), grown, rows, start):
            since = int(np.nanargmin(excess[:i, j]))
            yield Alarm(rows[i], columns[j], Kind.GROWTH, rows[since], sizes[since, j], sizes[i, j])


def _of_activations(steps: Ints, sums: Sums, roles: Roles, start: int) -> Iterator[Alarm]:
    """Attention logits can blow up behind a softmax, with no weight to show it. A precision that
    is learned grows as fast, but the loss then falls."""
    learning = _is_learning(sums, roles)
    for rows, columns in recorded_together(sums, roles.forward & ~roles.inputs & ~roles.losses):
        if len(rows) < STEPS:
            continue
        level, ends = _by_block(rows, logarithm(sums.rms(columns, rows)))
        reach = np.fmax.accumulate(np.fmax(level, 0))
        excess = reach - 2 * np.log(steps[ends] + LEAST)[:, None]
        grown = excess - np.fmin.accumulate(excess)
        raised = (grown >= np.log(_BLOW_UP)) & (level > np.roll(reach, 2, axis=0) + 0.05)
        for i, j in _earliest(raised & ~learning[ends, None], grown, ends, start):
            since = int(excess[:i, j].argmin())
            yield Alarm(
                ends[i], columns[j], Kind.GROWTH, ends[since], *np.exp(level[[since, i], j])
            )


def _by_block(rows: Ints, values: Floats) -> tuple[Floats, Ints]:
    """The median of each whole block, and its last row."""
    whole = len(rows) // BLOCK * BLOCK
    return median(values[:whole].reshape(-1, BLOCK, values.shape[1]), 1), rows[
        BLOCK - 1 : whole : BLOCK
    ]


def _is_learning(sums: Sums, roles: Roles) -> Mask:
    """The rows by which some loss is well below all that it was until a window before."""
    learning, back = np.zeros(len(sums.finite), bool), WINDOW // BLOCK
    for rows, columns in recorded_together(sums, roles.losses):
        if len(rows) > WINDOW + BLOCK:
            level, ends = _by_block(rows, logarithm(_positive(_signed(sums, columns, rows))))
            best = np.fmin.accumulate(np.fmax(level, np.roll(level, 1, axis=0)))
            for end in ends[back:][(best[back:] < best[:-back] - 0.1).any(axis=1)].tolist():
                learning[end : end + BLOCK] = True
    return learning


def _signed(sums: Sums, columns: Ints, rows: Ints) -> Floats:
    return np.where(sums.negative[rows][:, columns], -1, 1) * sums.rms(columns, rows)


def _of_losses(sums: Sums, roles: Roles, start: int) -> Iterator[Alarm]:
    restarted = _after_restarts(sums, roles)
    for rows, columns in recorded_together(sums, roles.losses):
        if len(rows) < STEPS:
            continue
        values = _signed(sums, columns, rows)
        sizes = _positive(values)
        levels, initial = logarithm(sizes), median(sizes[:5])
        middle, spread, top = series.usual(levels)
        progress = initial - np.exp(middle)
        fell = progress > 0.1 * initial
        with np.errstate(all="ignore"):
            back = (sizes - np.exp(middle)) / progress
        over, sudden = levels - top, levels - np.fmax(top, np.roll(levels, 1, axis=0))
        # One that has not fallen may be an accuracy or a running total, which should rise.
        jumped = np.where(
            fell & (np.arange(len(rows)) >= LEAST)[:, None],
            np.any([(over >= np.log(by)) & (back >= share) for by, share in _LOSS_JUMPS], axis=0),
            sudden >= np.log(_INPUT_JUMP),
        )
        twice = np.minimum(levels, np.append(levels[1:], middle[-1:], axis=0))
        jumped &= (levels - middle >= _DEVIATIONS * spread) | (
            (twice - middle >= _DEVIATIONS_TWICE * spread) & (twice > top)
        )
        jumped &= ~restarted[rows, None] | (back >= _RESTART_GIVES_BACK)
        for i, j in _earliest(jumped, over, rows, start):
            before = median(values[max(0, i - WINDOW) : i or WINDOW, j])
            yield Alarm(rows[i], columns[j], Kind.JUMP, rows[i] - 1, float(before), values[i, j])
        if roles.trains:  # a held-out loss rises by overfitting
            yield from _rises(rows, columns, values, restarted, start)


def _rises(rows: Ints, columns: Ints, values: Floats, excused: Mask, start: int) -> Iterator[Alarm]:
    """A loss that had fallen, and stays well above its best for two blocks of steps. Where another
    has gone on falling since, it is a mere metric, such as the largest logit."""
    sizes = _positive(values)
    level, ends = _by_block(rows, levels := logarithm(sizes))
    held = np.fmax(level, np.fmax(np.roll(level, 1, axis=0), np.roll(level, 2, axis=0)))
    held[:2] = np.nan
    best, lasting = np.fmin.accumulate(held), np.fmin(level, np.roll(level, 1, axis=0))
    progress = median(sizes[:5]) - np.exp(best)
    share = np.where(excused[ends], _RESTART_GIVES_BACK, _RISE_GIVES_BACK)
    rose = lasting - best >= np.maximum(np.log(_RISE), 3.5 * series.noise(levels))
    rose &= (progress > 0.2 * np.exp(best)) & (
        np.exp(lasting) - np.exp(best) >= share[:, None] * progress
    )
    best_at = np.maximum.accumulate((held == best) * np.arange(len(ends))[:, None])
    for other in range(len(columns)):
        rose &= ~(held[:, other, None] < best[best_at, other] - 0.2)
    for i, j in _earliest(rose, lasting - best, ends, start):
        since = int(np.nanargmin(held[:i, j]))
        before, after = (float(median(values[k * BLOCK :, j][:BLOCK])) for k in (since, i))
        yield Alarm(ends[i], columns[j], Kind.GROWTH, ends[since], before, after)


def _positive(values: Floats) -> Floats:
    """A log-likelihood may fall below zero. Its least value then goes a little above it."""
    least = values.min(axis=0)
    margin = 0.1 * abs(median(values[:5]) - least) + 3 * series.spread(np.diff(values, axis=0))
    return np.where(least < 0, values - least + margin, values)


def _after_restarts(sums: Sums, roles: Roles) -> Mask:
    """The rows just after a schedule has jumped back to a value that it has had before."""
    sizes, excused = sums.rms(roles.schedules), np.zeros(len(sums.finite), bool)
    ups = sizes[1:] > 2 * sizes[:-1]
    within = sizes[1:] <= 1.05 * np.fmax.accumulate(sizes)[:-1]
    for column in np.flatnonzero((ups & within).any(axis=0)).tolist():
        rows = np.flatnonzero(ups[:, column])
        for row in rows[(np.diff(rows, prepend=0) > STEPS) & within[rows, column]].tolist():
            excused[row + 1 : row + 1 + WINDOW] = True
    return excused
