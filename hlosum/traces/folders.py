"""A recording's folder: a file for each process, read as one run."""

from __future__ import annotations

import heapq
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

from hlosum.errors import InputError
from hlosum.formats.files import StrPath
from hlosum.formats.sites import SiteTable
from hlosum.traces import order
from hlosum.traces.missed import Missed, Why
from hlosum.traces.part import Part
from hlosum.traces.storage import SUFFIX, Entry, Reader
from hlosum.traces.tally import Tally

RUNNING = ".running-"
"""With the run's name: a file that is there until the recorded command ends."""
UNRECORDED = ".unrecorded"
"""The suffix of a note from a process that could not be recorded at all: its program, and why."""


def fresh(path: StrPath, process: int | None = None, *, private: bool = False) -> Path:
    """A folder for a recording, which must not hold one yet, or none by this `process`."""
    folder = Path(path).absolute()
    folder.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
    if any(folder.glob(f"*{SUFFIX}" if process is None else f"process-{process}{SUFFIX}")):
        raise InputError(f"{path} already holds a recording: name a new folder, or delete it")
    if not os.access(folder, os.W_OK):
        raise InputError(f"{path} cannot be written to: name another folder")
    if private and folder.stat().st_mode & 0o077:
        if any(folder.iterdir()):  # closing it would lock others out of what it holds
            raise InputError(f"{path} is not empty, and others can read it: name a new folder")
        folder.chmod(0o700)
    for stale in folder.glob(f"process-*{UNRECORDED}") if process is None else ():
        stale.unlink(missing_ok=True)
    return folder


def files(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"*{SUFFIX}"))


def new_file(folder: Path, rank: int, *, worker: bool) -> BinaryIO:
    """A process's file. It is unbuffered, so that neither a kill nor a fork finds bytes waiting."""
    name = f"process-{rank}-pid{os.getpid()}" if worker else f"process-{rank}"
    while True:
        try:
            return open(folder / f"{name}{SUFFIX}", "xb", buffering=0)
        except FileExistsError:
            name = f"process-{rank}-pid{os.getpid()}-{os.urandom(2).hex()}"


def set_aside(path: Path) -> None:
    """Make a process's file the earlier of two, in place of the one before it."""
    path.replace(path.with_stem(f"{path.stem}-earlier"))


class Run:
    """The files of a folder, or a single file."""

    def __init__(self, path: StrPath) -> None:
        self._folder = Path(path) if os.path.isdir(path) else None
        self._notes: list[Missed] = []
        if self._folder is None:
            self._files = [Reader(Path(path))]
        else:
            self._files = [Reader(name, in_folder=True) for name in files(self._folder)]
            self._notes = list(map(_note, sorted(self._folder.glob(f"process-*{UNRECORDED}"))))
        if not self._files:
            raise InputError(
                f"{path} has no {SUFFIX} files: name a folder that `hlosum record` wrote"
            )
        self._teams = _teams([file for file in self._files if file.header.version], path)
        main = max(self._files, key=lambda file: (_processes(file), not file.header.worker))
        self.provenance = main.provenance

    @property
    def is_recording(self) -> bool:
        return self._folder is not None or self._files[0].header.recording

    @property
    def finished(self) -> bool:
        """Known once `items` or `skim` has reached the end."""
        if not all(file.finished for file in self._files):
            return False
        if self._folder is None:
            return True
        only_workers = all(file.header.worker for file in self._files)
        running = only_workers and (self._folder / (RUNNING + self._files[0].header.run)).exists()
        return not running and all(len(team) == _processes(team[0]) for team in self._teams)

    def items(self) -> Iterator[Part | Missed]:
        """In order of execution, then of device."""
        if self._folder is None:
            yield from (item for _, item in self._files[0].entries())
            return
        for call, entries in enumerate(self._calls(Reader.entries)):
            for _, item in entries:
                if isinstance(item, Part):
                    item.call = call
                yield item if isinstance(item, Part) else item._replace(call=call)
        yield from self._notes

    def skim(self) -> tuple[Tally[Part], list[SiteTable]]:
        """The totals and the tables. For a recording that has an index, this reads little."""
        skimmed = {file: file.skim() for file in self._files}
        tally = Tally[Part]()
        for each, _ in skimmed.values():
            tally.add_totals(each)
        for note in self._notes:
            tally.add_missed(note)
        for kind in tally.non_finite:
            firsts = {file: each.first_non_finite.get(kind) for file, (each, _) in skimmed.items()}
            earliest = self._calls(lambda file: filter(None, [firsts[file]]))  # noqa: B023
            if parts := [item for _, item in next(earliest) if isinstance(item, Part)]:
                tally.first_non_finite[kind] = order.first_non_finite(parts, kind)
        return tally, list(dict.fromkeys(t for _, tables in skimmed.values() for t in tables))

    def _calls(self, entries: Callable[[Reader], Iterable[Entry]]) -> Iterator[list[Entry]]:
        """Ranks are ordered by their joint calls, since their clocks differ. The rest, by time."""
        teams = [_in_step([_keyed(file, entries(file)) for file in team]) for team in self._teams]
        return heapq.merge(*teams, key=lambda call: call[0][0].time_ns)


_Keyed = tuple[tuple[int, ...], int, Entry]


def _keyed(file: Reader, entries: Iterable[Entry]) -> Iterator[_Keyed]:
    """With a key that is the same for the entries of one call, and the device."""
    rank = _rank(file)
    for entry in entries:
        moment, item = entry
        own = (rank, item.call) if moment.local else (-1, 0 if moment.joint else item.call)
        yield (moment.joint, *own), getattr(item, "device", 0), entry


def _in_step(ranks: list[Iterator[_Keyed]]) -> Iterator[list[Entry]]:
    merged = heapq.merge(*ranks, key=lambda each: each[:2])
    return ([entry for *_, entry in call] for _, call in groupby(merged, lambda each: each[0]))


def _teams(readers: list[Reader], path: StrPath) -> list[list[Reader]]:
    """The ranks of a distributed job are a team, and any other process is one by itself."""
    ranks = defaultdict(list)
    for file in sorted(readers, key=lambda file: len(file.path.name)):
        if _processes(file) > 1:
            ranks[_rank(file)].append(file)
    # Each host of a distributed job names its run. Otherwise a folder has one.
    for rivals in ranks.values() or [readers]:
        if len({file.header.run or file.path for file in rivals}) > 1:
            raise InputError(
                f"{path} holds traces of separate runs: name one of its {SUFFIX} files"
            )
    teams = defaultdict(list)
    for rivals in ranks.values():
        for turn, file in enumerate(rivals):
            teams[turn].append(file)
    return [*teams.values(), *([file] for file in readers if _processes(file) == 1)]


def _processes(file: Reader) -> int:
    return max(1, _number(file, "processes"))


def _rank(file: Reader) -> int:
    return _number(file, "process")


def _number(file: Reader, key: str) -> int:
    text = file.provenance.get(key, "")
    return int(text) if text.isdecimal() and len(text) < 10 else 0


def _note(path: Path) -> Missed:
    with open(path, errors="replace") as file:
        program, _, why = file.read(2000).partition("\n")
    return Missed(program, 0, 0, Why.UNOBSERVABLE, why.strip())
