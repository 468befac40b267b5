"""What it takes to run the latest calls again.

An input is either a result of an earlier call, or it is held. The calls are cut into windows, and
nothing in a window needs an earlier one. So a window's first call holds the state, and the others
only what came from outside. The two latest windows are kept.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import jax
import numpy as np

from hlosum.errors import InputError
from hlosum.formats import limits, log
from hlosum.recording import job_settings
from hlosum.watching.meters import Reading
from hlosum.watching.programs import Watched

SHIFT, OUTSIDE = 24, -1
INPUT = 1 << (SHIFT - 1)
"""A link is a call's number, shifted, plus a result's position, or `INPUT` and an input's."""
ON_DEVICE = 2**26
"""The bytes that a window may hold in an accelerator's memory. The rest goes to the host."""


@dataclass(slots=True)
class Held:
    value: Any
    sharding: Any = None
    """Where it was, if it is a copy."""

    def placed(self) -> Any:
        """A copy that a replay may donate."""
        if not isinstance(self.value, jax.Array):
            return self.value
        return jax.device_put(self.value, self.sharding or self.value.sharding, may_alias=False)


@dataclass(slots=True)
class Call:
    number: int
    program: Watched
    links: list[int]
    """Of each input, as far as it is known."""
    held: dict[int, Held]
    given: tuple[int, ...]
    """The inputs that came from outside."""
    step: int = 0
    order: int = 0
    """Its position among all the calls of this process."""
    readings: list[Reading] = field(default_factory=list)
    unmeasured: Sequence[Any] = ()
    """Its results, until it is known whether their state is the last, and has to be measured."""
    logs: Any = None
    """What the readings come to, once fetched: one for each device."""
    raised: str = ""
    checks: bool = False
    """Whether what it raised may be a check for NaNs."""

    @property
    def rows(self) -> Any:
        return None if self.logs is None else self.logs[:, log.HEAD :]


@dataclass
class Window:
    first: int
    calls: list[Call] = field(default_factory=list)
    shared: dict[int, Held] = field(default_factory=dict)
    """By `id`, the job's own arrays that are held, and are to be copied before it donates them."""
    on_device: int = 0
    state_bytes: int = 0
    """Held though the journal had seen it before."""
    outside_bytes: int = 0
    """Held for calls after the first."""
    copies: int = 0
    copied_bytes: int = 0
    whole: bool = True


class Journal:
    def __init__(self) -> None:
        self.windows = deque([Window(0)], maxlen=2)
        self.count = 0
        self._known: dict[int, tuple[Any, int]] = {}
        """By `id`, a weak reference and a link."""

    def turn(self) -> None:
        self.windows.append(Window(self.count))
        self._known = {k: known for k, known in self._known.items() if known[0]() is not None}

    def calls(self) -> list[Call]:
        return sorted(chain(*(each.calls for each in self.windows)), key=lambda call: call.number)

    def links(self, inputs: Sequence[Any]) -> list[int]:
        get = self._known.get
        return [e[1] if (e := get(id(x))) and e[0]() is x else OUTSIDE for x in inputs]

    def begin(self, program: Watched, inputs: Sequence[Any], links: list[int]) -> Call:
        """Before the call runs, since it may donate its inputs."""
        window, number = self.windows[-1], self.count
        self.count += 1
        start = window.first << SHIFT
        new = [i for i, link in enumerate(links) if link < start]
        call = Call(number, program, links, {}, tuple([i for i in new if links[i] == OUTSIDE]))
        for i in new if window.whole else ():
            value, size = inputs[i], program.bytes[i]
            if links[i] != OUTSIDE or not window.calls:
                window.state_bytes += size
            else:
                window.outside_bytes += size
            if isinstance(value, np.ndarray):  # which the job may fill again
                call.held[i] = Held(value.copy())
            elif isinstance(value, jax.Array):
                call.held[i] = self._share(value, size, program.devices[0].platform)
                self._known[id(value)] = weakref.ref(value), number << SHIFT | INPUT | i
            else:
                call.held[i] = Held(value)
            if window.state_bytes + window.outside_bytes > limits.MEMORY // 4:
                self._give_up(call)
                break
        if program.donated:
            donated = [id(inputs[i]) for i in program.donated]
            if not all(each.shared.keys().isdisjoint(donated) for each in self.windows):
                self._copy_out(donated)
        window.calls.append(call)
        return call

    def end(self, call: Call, results: Sequence[Any]) -> None:
        known, link = self._known, call.number << SHIFT
        for value in results:
            known[id(value)] = weakref.ref(value), link
            link += 1

    def _share(self, value: jax.Array, size: int, platform: str) -> Held:
        window = self.windows[-1]
        if held := self.windows[0].shared.get(id(value)):
            return window.shared.setdefault(id(value), held)
        held = window.shared[id(value)] = Held(value)
        if platform != "cpu":
            if window.on_device + size > ON_DEVICE:
                self._copy_out([id(value)], to_host=True)
            else:
                window.on_device += size
        return held

    def _copy_out(self, arrays: Sequence[int], *, to_host: bool = False) -> None:
        """The copy is queued on the device, behind what makes the array and ahead of the call."""
        found = {k: w.shared.pop(k) for w in self.windows for k in arrays if k in w.shared}
        alive = [held for held in found.values() if not held.value.is_deleted()]
        for held in alive:
            held.sharding = held.value.sharding
        places = [
            h.sharding.with_memory_kind("pinned_host") if to_host else h.sharding for h in alive
        ]
        with job_settings.set_aside():
            copies = jax.device_put([held.value for held in alive], places, may_alias=False)
        for held, copy in zip(alive, copies, strict=True):
            held.value = copy
        self.windows[-1].copies += len(alive)
        self.windows[-1].copied_bytes += sum(held.value.nbytes for held in alive)

    def _give_up(self, call: Call) -> None:
        window = self.windows[-1]
        window.whole = False
        window.shared.clear()
        for each in (*window.calls, call):
            each.held.clear()

    def replayable(self, last: int) -> list[Call]:
        """The calls up to a number, from as far back as can be run again."""
        windows = [each for each in self.windows if each.first <= last]
        while windows and not all(map(_is_intact, windows)):
            del windows[0]
        if not windows:
            raise InputError(
                "the state is gone: the job deleted it, or it takes over a quarter of the memory"
            )
        return [call for call in self.calls() if windows[0].first <= call.number <= last]


def _is_intact(window: Window) -> bool:
    values = (held.value for call in window.calls for held in call.held.values())
    return window.whole and not any(map(job_settings.is_deleted, values))


def rewound(calls: Sequence[Call]) -> Iterator[tuple[Call, list[Any], list[Any]]]:
    """Each call with its inputs, and a list for the caller to fill with its results.

    A replay goes on from its own results where it can: a later copy of the state may be corrupt.
    """
    last_use = {link: call.number for call in calls for link in call.links}
    values: dict[int, Any] = {}
    for call in calls:
        inputs = [
            values[link] if link in values else call.held[i].placed()
            for i, link in enumerate(call.links)
        ]
        results: list[Any] = []
        if not call.raised or call is calls[-1]:
            yield call, inputs, results
        first = call.number << SHIFT
        made = {first | INPUT | i: inputs[i] for i in call.held if i not in call.program.donated}
        made |= {first + i: value for i, value in enumerate(results)}
        values |= {link: value for link, value in made.items() if link in last_use}
        for link in call.links:
            if last_use[link] == call.number:
                values.pop(link, None)
        del inputs, results, made
