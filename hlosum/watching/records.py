"""From the meters' logs to the parts of a trace."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from hlosum.formats import log
from hlosum.recording.observer import explained
from hlosum.recording.spool import Logs, Step
from hlosum.traces.missed import Why
from hlosum.traces.part import Part
from hlosum.watching.journal import Call
from hlosum.watching.meters import Reading


def are_ready(call: Call) -> bool:
    try:
        return all(
            x.is_ready() for each in call.readings[-1:] for x in each.arrays if _is_queued(x)
        )
    except jax.errors.JaxRuntimeError:  # of a step that has failed
        return True


def _is_queued(value: object) -> bool:
    return isinstance(value, jax.Array) and not value.is_deleted()


def fetch(calls: Sequence[Call]) -> tuple[list[Call], log.Words] | None:
    """Give their `logs` to calls that had the same meters. Returns those that have not failed, and
    their rows: calls by devices by records by words."""
    try:
        logs = logs_of([call.readings for call in calls], len(calls[0].program.local))
    except RuntimeError as error:  # the step has failed, or the job has deleted a value
        if len(calls) == 1:
            calls[0].raised, calls[0].checks = explained(error), calls[0].program.calls_host
            calls[0].readings = []
            return None
        sound = [call for call in calls if fetch([call])]
        return (sound, np.stack([call.rows for call in sound])) if sound else None
    for call, own in zip(calls, logs, strict=True):
        call.logs, call.readings = own, []
    return list(calls), logs[:, :, log.HEAD :]


def logs_of(calls: Sequence[Sequence[Reading]], devices: int) -> log.Words:
    """A log for each call and device, with the rows of its readings in the order of their sites."""
    numbers = [reading.meter.numbers for reading in calls[0]]
    sites = np.concatenate(numbers)
    places = np.split(log.HEAD + sites.argsort().argsort(), np.cumsum([*map(len, numbers)]))
    logs = np.zeros((len(calls), devices, log.HEAD + len(sites), log.CURRENT.words), np.uint32)
    for k, own in enumerate(numbers):
        for device in range(devices * bool(len(own))):
            logs[:, device][:, places[k]] = calls[0][k].meter.rows(
                [each[k] for each in calls], device
            )
    logs[:, :, 0, log.CURSOR], logs[:, :, log.HEAD :, log.TAG] = len(sites), np.sort(sites) + 1
    return logs


def parts(call: Call, logs: log.Words) -> list[Part]:
    return [
        replace(kind, source=partial(np.asarray, own))
        for kind, own in zip(call.program.parts, logs, strict=True)
    ]


def entries(taken: Sequence[Call | Step]) -> Iterator[Logs | Step]:
    for each in taken:
        if not isinstance(each, Call):
            yield each
        elif each.logs is None:
            program = each.program
            yield Step(
                program.function, each.step, program.devices, 0, None, Why.RAISED, each.raised
            )
        else:
            yield Logs(each.program.parts, each.step, each.logs, each.program.is_local)


def digest_of_replicated(call: Call) -> int | None:
    """Of the results that every device holds whole. None if the call lacks some of them."""
    table, rows = call.program.table, call.rows[0]
    whole = [i for i in table.results if i >= 0 and set(table.sites[i].replicas) == {0}]
    own = rows[np.isin(rows[:, log.TAG] - 1, whole)]
    return zlib.crc32(log.field(own, log.CHECKSUM).tobytes()) if len(own) == len(whole) else None
