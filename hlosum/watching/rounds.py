"""The work between a watched job's steps: fetching records, looking at them, and replaying.

It is done in the job's own thread, now and then, and waits for the device only when that has
fallen a whole window behind.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax

from hlosum.analysis.training import incidents, watched
from hlosum.analysis.training.incidents import Incident, Trouble
from hlosum.recording import job_settings
from hlosum.recording.spool import Destination, Spool, Step
from hlosum.watching import records
from hlosum.watching.hosts import Hosts
from hlosum.watching.journal import INPUT, SHIFT, Call, Journal, Window
from hlosum.watching.pace import Pace
from hlosum.watching.programs import Results, Watched
from hlosum.watching.replay import Replay
from hlosum.watching.sentinel import Sentinel

INCIDENTS = 2
"""How many of each kind are replayed."""
_SECONDS, _FIRST_CALLS, _MOST_CALLS, _NEWEST = 2.0, 8, 256, 4
_AFTER_A_FAILURE_MS = 10_000


class Track:
    """The calls that one process makes alone, or those that all make together."""

    def __init__(self, every: int | None, *, joint: bool) -> None:
        self.journal, self.sentinel, self.hosts = Journal(), Sentinel(), Hosts(several=joint)
        self.joint, self.pace, self.found = joint, Pace(every=every), list[Incident]()
        self.parted = False
        self._strides = weakref.WeakKeyDictionary[Watched, int]()
        self._timed = time.monotonic(), 0

    def stride(self, program: Watched) -> int:
        if not (stride := self._strides.get(program)):
            stride = self._strides[program] = self.pace.stride(program, self.journal.count)
        return stride

    def seconds(self) -> float:
        """For a call, since this was last asked."""
        (then, count), self._timed = self._timed, (time.monotonic(), self.journal.count)
        calls = self.journal.count - count
        return (self._timed[0] - then) / calls if calls else self.pace.seconds

    def keep_pace(self, seconds: float) -> None:
        self.pace = self.pace._replace(seconds=seconds)
        self._strides.clear()


class Rounds:
    def __init__(self, spool: Spool, to: Destination, every: int | None) -> None:
        self._spool, self._to = spool, to
        self._tracks = Track(every, joint=True), Track(every, joint=False)
        self.lock, self._working = threading.RLock(), threading.Lock()
        self._pending: deque[Call | Step] = deque()
        self._latest: dict[Watched, Call] = {}
        """Calls whose state has not been measured, and is not yet replaced by a later one's."""
        self._added = self._last_round = 0
        self._due_count, self._due_time = _FIRST_CALLS, time.monotonic() + _SECONDS
        self._replayed = Counter[Trouble]()

    def track(self, program: Watched) -> Track:
        return self._tracks[program.is_local]

    def supersede(self, program: Watched) -> None:
        if earlier := self._latest.pop(program, None):
            earlier.unmeasured = ()

    def settle(self, *calls: Call) -> None:
        """Measure the state of these calls, or of all that still hold theirs."""
        for call in calls or list(self._latest.values()):
            self._latest.pop(call.program, None)
            results, call.unmeasured = call.unmeasured, ()
            if results and not any(job_settings.is_deleted(each) for each in results):
                with suppress(jax.errors.JaxRuntimeError, ValueError):  # which fetching reports
                    call.readings.append(call.program.measure((), (), results, Results.STATE))

    def miss(self, step: Step) -> None:
        self._pending.append(step)
        if len(self._pending) > _MOST_CALLS:
            self._round(None)

    def add(self, call: Call, may_work: bool) -> None:
        with self.lock:
            call.order, self._added = self._added, self._added + 1
            self._pending.append(call)
            if call.unmeasured:
                self._latest[call.program] = call
        track = self._tracks[call.program.is_local]
        turns = track.pace.is_over(track.journal.windows[-1])
        if may_work and (
            turns or self._added >= self._due_count or time.monotonic() > self._due_time
        ):
            self._round(track if turns else None)

    def _round(self, turning: Track | None) -> None:
        joint = turning is not None and turning.joint
        if job_settings.in_a_callback() or not self._working.acquire(blocking=joint):
            return
        try:
            with job_settings.set_aside():
                if turning:
                    self.settle()
                before = turning.journal.windows[-1].first if turning else 0
                self._fetch(
                    lambda call: self.track(call.program) is turning and call.number < before
                )
                own = self._tracks[True]
                if turning:
                    self._meet(turning, [*turning.journal.windows][:-1])
                    with self.lock:
                        turning.journal.turn()
                if turning is not own:
                    own.keep_pace(own.seconds())
                    self._replay(own, own.found)
        finally:
            self._last_round, self._due_time = self._added, time.monotonic() + _SECONDS
            self._due_count = self._added + min(self._added, _MOST_CALLS)
            self._working.release()

    def finish(self, went_well: bool) -> None:
        with self._working, job_settings.set_aside():
            self.settle()
            self._fetch(lambda _: True)
            for track in self._tracks:
                if track.journal.count:
                    patience = () if went_well else (_AFTER_A_FAILURE_MS,)
                    self._meet(track, track.journal.windows, *patience)

    def _fetch(self, must: Callable[[Call], bool]) -> None:
        """The calls that have ended, and any that `must` be waited for, in order."""
        pending = list(self._pending)
        count = max(
            (i + 1 for i, x in enumerate(pending) if type(x) is Call and must(x)), default=0
        )
        # The newest wait, until later calls have shown what their results become.
        for each in pending[count : max(count, len(pending) - _NEWEST)]:
            if type(each) is Call:
                if each.unmeasured and each.order < self._last_round:
                    self.settle(each)
                if each.unmeasured or not records.are_ready(each):
                    break
            count += 1
        taken = [self._pending.popleft() for _ in range(count)]
        calls = [each for each in taken if type(each) is Call]
        self._learn_feeds(calls)
        groups: dict[Any, list[Call]] = defaultdict(list)
        for call in calls:
            if not call.raised:
                groups[call.program, *[reading.meter for reading in call.readings]].append(call)
        for group in groups.values():
            if fetched := records.fetch(group):
                track = self.track(group[0].program)
                track.found += track.sentinel.look(*fetched)
        for call in calls:
            if call.raised and call.checks:
                found = Incident(Trouble.NAN, call.program.function.label, call.step, call.number)
                self.track(call.program).found.append(found)
        self._spool.add_many(records.entries(taken))

    def _learn_feeds(self, calls: Sequence[Call]) -> None:
        new = {call.program for call in calls if not call.program.is_known}
        for track in self._tracks if new else ():
            by_number = {call.number: call for call in track.journal.calls()}
            for call in by_number.values():
                for position, link in enumerate(call.links):
                    source = by_number.get(link >> SHIFT)
                    if source and source.program in new and not link & INPUT:
                        name = call.program.name_of_input(position)
                        source.program.feeds.setdefault(link % INPUT, name)
                        if position in call.program.donated:
                            source.program.is_donated_later(link % INPUT)

    def _meet(self, track: Track, examined: Sequence[Window], *patience: int) -> None:
        """At the end of a window, where all the processes of a joint call are alike."""
        track.found += track.sentinel.spikes()
        calls = [call for window in examined for call in window.calls[-1:]]
        last = calls[-1] if track.joint and calls and calls[-1].logs is not None else None
        own: dict[str, Any] = {
            "found": [each.to_json() for each in track.found],
            "seconds": track.seconds(),
            "replicated": last and records.digest_of_replicated(last),
        }
        track.found.clear()
        if (said := track.hosts.agree(track.journal.count, own, *patience)) is None:
            for each in own["found"][:1]:
                alone = Incident.from_json(each)._replace(failure="another process did not answer")
                self._explain(track, alone)
            return
        track.keep_pace(said[0]["seconds"])
        found = [Incident.from_json(text) for each in said for text in each["found"]]
        digests = {each["replicated"] for each in said}
        if len(digests) > 1 and None not in digests and not track.parted and last:
            found.append(
                Incident(Trouble.REPLICAS, last.program.function.label, last.step, last.number)
            )
        self._replay(track, found)

    def _replay(self, track: Track, found: list[Incident]) -> None:
        """One of each kind. What follows a NaN, or replicas that have parted, comes of that."""
        kinds = list(Trouble)
        ordered = sorted(found, key=lambda each: (each.call, kinds.index(each.trouble)))
        found.clear()
        done: dict[Trouble, int] = {}
        for incident in ordered:
            trouble = incident.trouble
            if trouble in done or incident.call in done.values() or Trouble.NAN in done:
                continue
            if trouble is Trouble.REPLICAS and track.parted:
                continue
            track.parted |= trouble is Trouble.REPLICAS
            done[trouble] = incident.call
            self._explain(track, incident)

    def _explain(self, track: Track, incident: Incident) -> None:
        self._replayed[incident.trouble] += 1
        if self._replayed[incident.trouble] > INCIDENTS:
            return
        rank = None if track.joint or jax.process_count() == 1 else jax.process_index()
        folder = incidents.new_folder(self._to.folder, incident, rank)
        Replay(incident._replace(time_ns=time.time_ns()), track.journal, track.hosts, folder).run()
        track.hosts.agree(incident.call, None)  # all have written
        if rank is not None or not jax.process_index():
            self._to.warn(f"{watched.conclude(folder)}; see {folder}")
        track.seconds()
