"""An incident: what made `watch` replay, and the replay's folder. See docs/formats.md."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hlosum.analysis.training.history import Mask
from hlosum.errors import InputError, later_version, one_line
from hlosum.formats import log
from hlosum.formats.files import atomic_write
from hlosum.formats.sites import NONE, SiteTable
from hlosum.traces.columns import Ints

FIRST, AGAIN, KERNELS, OPS = "first", "again", "kernels", "ops"
"""Recordings: of the job's own run, of a plain replay, and of replays at each level."""
BUNDLE, REPORT = "step.hbundle", "report"
VERSION = 2
_NOTES = "incident-{}.json"


class Trouble(StrEnum):
    """Of several in one step, the first is replayed."""

    NAN = "nan"
    INF = "inf"
    REPLICAS = "replicas"
    SPIKE = "spike"


class Incident(NamedTuple):
    trouble: Trouble
    function: str
    step: int
    call: int
    site: int = NONE
    """Where it showed, if the step left records."""
    kind: str = ""
    since: int = 0
    before: float = math.nan
    after: float = math.nan
    """For a spike, those of its `Alarm`, with a step in place of a row."""
    time_ns: int = 0
    steady: bool = False
    """Whether two replays gave the same bits."""
    failure: str = ""
    """Why the replay stopped short."""

    def to_json(self) -> str:
        fields = {k: v for k, v in self._asdict().items() if v == v}
        return json.dumps({"version": VERSION} | fields)

    @classmethod
    def from_json(cls, text: str) -> Incident:
        fields = json.loads(text)
        if (version := fields.pop("version")) > VERSION:
            raise later_version("an incident", version, VERSION)
        kinds = {name: type(value) for name, value in cls(Trouble.NAN, "", 0, 0)._asdict().items()}
        return cls(**{name: kinds[name](value) for name, value in fields.items()})

    def save(self, folder: Path, rank: int) -> None:
        with atomic_write(folder / _NOTES.format(rank)) as file:
            file.write(self.to_json().encode())


def new_folder(run: Path, incident: Incident, rank: int | None) -> Path:
    """`rank` is given where other processes may have incidents of their own."""
    name = re.sub(r"\W+", "-", incident.function, flags=re.ASCII).strip("-")[:80]
    folder = run / f"{incident.trouble}-{name}-step-{incident.step}"
    folder = folder.with_name(folder.name + f"-process-{rank}" * (rank is not None))
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def read(folder: Path) -> Incident | None:
    """With what all the processes say of it."""
    try:
        each = [Incident.from_json(p.read_text()) for p in sorted(folder.glob(_NOTES.format("*")))]
    except (
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{folder} is damaged ({one_line(error)}): copy it again") from None
    if not each:
        return None
    failure = next(filter(None, (one.failure for one in each)), "")
    return each[0]._replace(steady=all(one.steady for one in each), failure=failure)


def of_run(run: Path) -> list[tuple[Path, Incident]]:
    """In the order in which they happened."""
    folders = dict.fromkeys(path.parent for path in run.glob(f"*/{_NOTES.format('*')}"))
    found = [(folder, incident) for folder in folders if (incident := read(folder))]
    return sorted(found, key=lambda each: each[1].time_ns)


def disagreeing(table: SiteTable, sites: Ints, devices: Sequence[int], rows: log.Words) -> Mask:
    """For rows of calls by devices by sites: where two devices that must agree do not."""
    checksums, odd = log.field(rows, log.CHECKSUM), np.zeros((len(rows), len(sites)), bool)
    groups: dict[tuple[int, ...], list[int]] = {}
    for j, site in enumerate(sites.tolist()):
        groups.setdefault(table.sites[site].replicas, []).append(j)
    for labels, own in groups.items():
        if labels:
            local = [labels[device] for device in devices]
            some = checksums[:, :, own]
            odd[:, own] = (some != some[:, [local.index(each) for each in local]]).any(axis=1)
    return odd
