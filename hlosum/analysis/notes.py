"""What a report says besides its causes. Each statement is a typed value, and is worded here."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple


class Note(NamedTuple):
    """A statement and its facts. Logic looks at `kind`, and only people read the text."""

    kind: Statement
    facts: tuple[tuple[str, object], ...] = ()

    def __str__(self) -> str:
        return str(self.kind.value).format_map(dict(self.facts))


class Statement(Enum):
    """A member is a template. Calling it with the facts gives a `Note`."""

    def __call__(self, **facts: object) -> Note:
        return Note(self, tuple(facts.items()))


class Symptom(Statement):
    """What was seen to be wrong."""

    PARTED = "the runs part ways{beyond} at {where}{when}"
    RESULTS_DIFFER = "the results differ, at no op that was seen{when}"
    RESULTS_UNLIKE = "the results are {ours} against {theirs}{when}"
    RECORDS_DIFFER = "records differ, and none can be named as the cause{when}"
    LOST_RECORDS_DIFFER = "the records that were kept agree, but those that were lost do not{when}"
    OTHER_PATH = "the runs took different branches or trips, for no reason on record{when}"
    VARIED = "{where} differed in {times} of {reruns}"
    RERUNS_DIFFER = "{symptom}, in {times} of {reruns}"
    VARIED_UNOBSERVED = "the results varied in {times} of {reruns}"
    DEVICE_DISAGREES = "{who} disagrees with its replicas at {where}{when}"
    NON_FINITE = "the {what} that reaches a result comes from {where}{when}"
    FAILS_A_CHECK = "the NaN that reaches a failed check comes from {where}"
    INF_TURNS_NAN = "the inf that turns into a result's NaN comes from {where}{when}"
    LEFT_ITS_RANGE = "{where} left its usual range first{when}"
    WATCHED = "{what}{when}"
    TRANSIENT = "{what}{when}, and not in a replay: a transient fault on {devices}"


class Checked(Statement):
    """What was examined, and found right."""

    RECORDS_AGREE = "{records} compared, and all agree"
    RESULTS_AGREE = "the results agree{within}"
    RERUNS_AGREE = "in each of {reruns}, {checked}"
    REPLICAS_AGREE = "{records} must match a replica's, and do"
    FINITE = "every result is finite"
    MEASURED_FINITE = "every result that was measured is finite"
    IN_RANGE = "the losses, the weights and the batches keep to their usual ranges in {calls}"


class Gap(Statement):
    """What was not observed, and what would settle it."""

    EMPTY = "Nothing was recorded: check the selection, and that the job calls a jitted function."
    CUT_OFF = "A recording was cut off, or is still running: ask again of one that has ended."
    RAISED = "{calls} raised{detail}: ask the live function, with that step's arguments."
    UNOBSERVED = "{calls} ran unobserved{detail}: ask the live function, or leave it out."
    CHECK_FAILED = "The function raised, and was run on past that check: {message}"
    OBSERVED_APART = (
        "The records first differ at {where}, and observing the runs in two ways can do that: "
        "trace both with the same level and filters, or with plain=True."
    )
    NO_PARTNER = "Only {side} has {calls}: record the same functions and steps on both sides."
    NO_COMMON_STEP = "The traces have no step in common: record the same steps on both sides."
    DEVICES = "Some devices' logs are in one trace only: gather every process's file."
    LOST = "A log overflowed and lost records: give it a larger capacity."
    FEW_MATCHED = "Too few records could be matched: make both logs from one program."
    RESULT_COUNT = "One program has {ours} and the other {theirs}: have both return the same."
    RESULT_UNSEEN = "Some results have no records that can be compared: ask the live function."
    RESULT_SHAPES = "Some results have other shapes: hlosum.compare checks what they share."
    NO_OVERLAP = "Result {position} is {ours} against {theirs}: cut both to the part to compare."
    RESULT_DTYPES = "Some results have other dtypes, so their bits say nothing: give a tolerance."
    TOO_CLOSE = (
        "The records cannot tell whether the error of {where} is within the tolerance "
        "({estimate}): hlosum.compare has the values, or give another tolerance."
    )
    NO_PLAIN = (
        "The set-ups differ, and observing each op can hide what that changes: trace both with "
        "plain=True, or at level 'kernel'."
    )
    STAND_IN_DIFFERS = (
        "The plain results differ from the bundle's observed ones, which observing may explain: "
        "capture the bundle again."
    )
    VERSIONS = (
        "Trace {side} has checksums of format version {version}, so only counts and ranges were "
        "compared: record it again with this hlosum."
    )
    ONLY_CHECKSUMS = "The trace holds only checksums, which say nothing of NaNs: use hlosum record."
    NO_ORIGIN = "A plain result is not finite, from no op seen: try level 'kernel', and no filter."
    NO_RERUNS = "No two runs had the same inputs: check the live function, or repeat a step."
    NOT_REPEATED = "No run had the inputs of {calls} again: check the live function."
    NO_REPLICAS = "The trace has no value that several devices must share: diff it with a rerun."
    UNMEASURED = "A watched run lacks the state in some steps: watch with --every 1, or record."
    FEW_STEPS = "No function has floats on record in {steps} steps, which show what is usual."


class Remark(Statement):
    """What else a reader should know."""

    COMPARED = "Compared {calls}."
    SEARCHED = "Searched {calls}."
    RESUMED = "Run {side} starts from the state of the other's step {step} of {function}."
    LEFT_OUT = "Only {side} has {calls}."
    UNMATCHED = "Matched {pairs:,} of a's {ours} and b's {theirs:,}: {share:.1%} are unmatched."
    BY_STATISTICS = "{records} could be compared by statistics only."
    FILTERS = (
        "Besides the results, only sites that both keep were compared: a has {ours}; b, {theirs}."
    )
    FAULT = "Trace {side} has a fault planted at site {site}."
    ROUNDING_FAULT = (
        "Trace {side} has a fault planted at site {site}, which can also change how its "
        "neighbours round."
    )
    LEVELS = "Trace a is at {ours} level, and b at {theirs} level."
    OTHER_KERNELS = "The two runs were compiled to different kernels."
    SET_UPS = "The set-ups differ: {changes}."
    CORNERS = "The arguments' shapes differ, so only the results count, where they overlap."
    EQUAL_RESULTS = "The difference does not reach the results."
    INNER_ERRORS = "{records} inside the program: beyond the tolerance, to no effect on a result."
    ROUNDING = "No error jumps far above its inputs': this looks like rounding."
    HIDDEN = "Observing each op hides this: trace both at level 'kernel'."
    STAND_IN = "The bundle has no plain results, so its recorded ones stood in for them."
    BUNDLE_SIDES = "Trace a is this run's, and b the bundle's."
    FROM_OUTSIDE = "It came in as an argument: the cause is on the host, or in an unrecorded step."
    LIKELIEST_OP = "The line is that of the kernel's likeliest op: level 'op' tells its ops apart."
    LIKELIEST_ORIGIN = "Counts cannot tell which of several was masked: this one is the likeliest."
    MASKED = "NaNs or infs are in {records}, and none reaches a result:"
    MASKED_LINE = "  {what} from {origin}, {fate}"
    MORE_LINES = "  and {lines} more"
    NAN_OF_OBSERVING = "With each op observed a result is not finite, and the plain program's are."
    SHARDED = "Sharded values have no replica: check_determinism reruns them."
    ALSO = "Also: {note}"
    NO_OBSERVED_VARIED = "No observed rerun varied: try more runs, and no filter."
    SEEDED = (
        "The inputs are random, from seed {seed}, and a random index or variance can be the whole "
        "cause of an alarm: give real ones with inputs= or --inputs."
    )
    IMITATED = "Eager execution was imitated, with a barrier after each op."
    OBSERVING_HARMLESS = "Observing did not change the results."
    OBSERVING_CHANGED = "Observing changed the results' bits, so the plain program's were judged."
    FELL_BACK = "Observing each op hid the symptom, so this is from kernel level."
    WITH_EACH_OP = "With each op observed, it was {where}."
    CURED = "Confirmed: with {repair}, {outcome}."
    NOT_CURED = "Tried: with {repair}, {outcome}."
    NOT_TRIED = "No repair was tried: {reason}."
    ALARM = "It came to light when {what} {did}{change}, by step {step}."
    WITH_OTHERS = "{weights} jumped with it: look at the learning rate, and at the gradients."
    ASK_FOR_NAN = "hlosum nan names the op that made the NaN or inf."
    NOT_JUDGED = "Not judged, for want of a loss, of weights or of steps: {calls}."
    WATCHED = "The job was watched: a large state is on record in some steps only, and no op is."
    INCIDENT = "Another incident is in {path}."
    BUNDLE = "{path} holds the step, with its weights and data."
    REPLAY_STOPPED = "The replay stopped short: {why}"
    INPUT_CHANGED = "A replay says nothing, since the job had written over {where} by then."
    UNSTEADY = (
        "A replay did not show it, and two replays differ from each other: the program is not "
        "deterministic, and check_determinism names the kernel."
    )
    TRANSIENT_LINE = (
        "The line is that of the result, and not of the fault, which came in that step or since "
        "the state was last measured."
    )
    SPREAD = "A collective had spread it to these devices by then."
    SHOWS_IN = "It shows in {count:,} of the result's {size:,} elements:"
    ELEMENT = "  {index}: {values}"
