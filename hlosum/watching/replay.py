"""Running the latest calls again, and leaving a folder with what was seen."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hlosum.analysis.training import incidents
from hlosum.analysis.training.incidents import Incident, Trouble
from hlosum.formats import log
from hlosum.formats.options import Options
from hlosum.recording.observer import explained, interrupted
from hlosum.running import bundle_files, provenance, state
from hlosum.running.plain import with_plain
from hlosum.running.program import Program
from hlosum.traces import folders, storage
from hlosum.traces.part import Part
from hlosum.watching import records
from hlosum.watching.hosts import Hosts
from hlosum.watching.journal import Call, Held, Journal, rewound
from hlosum.watching.programs import Results, Watched

_OBSERVED_CALLS = {Trouble.SPIKE: 256}
_OBSERVED_BYTES = 2**28
_COMPILE_PATIENCE_MS = 3_600_000


class Replay:
    """Every process of a distributed job takes the same steps, whatever it sees in them."""

    def __init__(self, incident: Incident, journal: Journal, hosts: Hosts, folder: Path) -> None:
        self.incident, self._journal, self._hosts, self._folder = incident, journal, hosts, folder
        self._program = cache(_program)

    def run(self) -> None:
        """What goes wrong here is written down, and does not reach the job."""
        known = [call for call in self._journal.calls() if call.rows is not None]
        known = [call for call in known if call.number <= self.incident.call]
        with self._writing(incidents.FIRST, known[-1].program if known else None) as add:
            for call in known:
                add(call, records.parts(call, call.logs))
        try:
            if not self.incident.failure:
                self._replay()
        except Exception as error:
            if interrupted(error):
                raise
            self.incident = self.incident._replace(failure=explained(error))
        finally:
            self.incident.save(self._folder, jax.process_index())

    def _together[T](self, step: Callable[[], T]) -> T:
        """A process that cannot take a step must not leave the others waiting in a collective."""
        try:
            outcome = step()
        except Exception:
            self._hosts.agree(self.incident.call, False, _COMPILE_PATIENCE_MS)
            raise
        if not all(self._hosts.agree(self.incident.call, True, _COMPILE_PATIENCE_MS) or [False]):
            raise RuntimeError("another process cannot replay")
        return outcome

    def _replay(self) -> None:
        calls = self._together(lambda: self._journal.replayable(self.incident.call))
        starts = self._hosts.agree(self.incident.call, calls[0].number) or []
        calls = [call for call in calls if call.number >= max(starts)]
        self._together(lambda: [call.program.rerun for call in calls])
        seen = self._plainly(calls)
        earliest = self._earliest(calls, seen)
        calls = [call for call in calls if call.number <= earliest]
        last, count = calls[-1], _OBSERVED_CALLS.get(self.incident.trouble, 1)
        kernels = self._together(lambda: self._program(last.program, "kernel"))
        count = min(count, max(1, _OBSERVED_BYTES // kernels.log_bytes))
        observed = [call.number for call in calls if call.program is last.program][-count:]
        inputs, results = self._observing(calls, set(observed), seen)
        if self.incident.trouble is not Trouble.REPLICAS:
            self._each_op(last, inputs, results)

    def _plainly(self, calls: Sequence[Call]) -> dict[int, log.Words]:
        seen = {}
        with self._writing(incidents.AGAIN, calls[-1].program) as add:
            for call, inputs, results in rewound(calls):
                program = call.program
                before = program.measure(inputs, call.given, (), Results.NONE)
                results += program.rerun(inputs)
                after = program.measure((), (), results, Results.ALL)
                seen[call.number] = records.logs_of([[after]], len(program.local))[0]
                add(
                    call,
                    records.parts(call, records.logs_of([[before, after]], len(program.local))[0]),
                )
        return seen

    def _earliest(self, calls: Sequence[Call], seen: dict[int, log.Words]) -> int:
        """The state is not measured in each step, so it may have gone wrong before the alarm."""
        found = self.incident.call
        if self.incident.trouble in (Trouble.NAN, Trouble.INF):
            word = log.NAN if self.incident.trouble is Trouble.NAN else log.INF
            own = [c.number for c in calls if c.program is calls[-1].program and c.number in seen]
            counts = [log.field(seen[number][:, log.HEAD :], word) for number in own]
            # Back to the step since which some result has not been finite, and was at the start.
            bad = (np.array(counts) > 0) & ~((np.array(counts[0]) > 0) & (len(own) > 1))
            lasting = np.logical_and.accumulate(bad[::-1]).sum(axis=0).max(initial=0)
            found = own[-max(1, lasting)]
        return min(self._hosts.agree(self.incident.call, found) or [found])

    def _observing(
        self, calls: Sequence[Call], observed: set[int], seen: dict[int, log.Words]
    ) -> tuple[list[Any], list[Any]]:
        """With every kernel observed, which keeps the bits. Returns the last call's arrays."""
        steady, kept = True, list[Any]()
        with self._writing(incidents.KERNELS, calls[-1].program) as add:
            for call, inputs, results in rewound(calls):
                program = call.program
                if call is calls[-1]:
                    kept = [Held(x).placed() for x in inputs]
                if call.number in observed:
                    made, trace = self._program(program, "kernel").execute(
                        program.arguments(inputs)
                    )
                    results += made
                    add(call, trace.parts)
                else:
                    results += program.rerun(inputs)
                after = program.measure((), (), results, Results.ALL)
                rows, own = records.logs_of([[after]], len(program.local))[0], seen[call.number]
                steady &= np.array_equal(
                    log.field(rows, log.CHECKSUM), log.field(own, log.CHECKSUM)
                )
                last = list(results)
        self.incident = self.incident._replace(steady=bool(steady))
        return kept, [*map(_on_host, last)] if calls[-1].program.is_local else []

    def _each_op(self, call: Call, inputs: list[Any], results: list[Any]) -> None:
        watched = call.program
        program = self._together(lambda: self._program(watched, "op"))
        arguments = [*map(_on_host, watched.arguments(inputs))] if watched.is_local else []
        trace = program.execute(watched.arguments(inputs))[1]
        with self._writing(incidents.OPS, watched) as add:
            add(call, trace.parts)
        if not watched.is_local:
            raise RuntimeError("there is no bundle, since no process has all of the step's arrays")
        trace = with_plain(trace, results)
        bundle_files.write(
            self._folder / incidents.BUNDLE, watched.lowering.stablehlo(), arguments, results,
            trace, watched.compiler_options,
        )  # fmt: skip

    @contextmanager
    def _writing(
        self, name: str, program: Watched | None
    ) -> Iterator[Callable[[Call, Sequence[Part]], None]]:
        (self._folder / name).mkdir(mode=0o700, exist_ok=True)
        facts = provenance.describe(program.devices if program else jax.local_devices())
        if program and program.is_local:
            facts |= {"process": "0", "processes": "1"}
        with folders.new_file(self._folder / name, jax.process_index(), worker=False) as file:
            writer = storage.Writer(file, facts, self._folder.name)

            def add(call: Call, parts: Sequence[Part]) -> None:
                for part in parts:
                    own = replace(
                        part, step=call.step, call=call.number, function=call.program.function
                    )
                    writer.add(own, storage.Moment(joint=call.number + 1))

            try:
                yield add
            finally:
                writer.end()


def _program(watched: Watched, level: str) -> Program:
    return Program(watched.lowering, Options(level), watched.compiler_options)


def _on_host(value: Any) -> Any:
    return np.array(state.on_host(value)[0])
