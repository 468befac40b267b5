"""What `audit` and `bisect` say."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable

from hlosum.analysis import wording
from hlosum.analysis.accuracy import Error
from hlosum.analysis.notes import Statement
from hlosum.formats.sites import Origin


class Wrong(Statement):
    """A symptom."""

    ROUNDING = "{result} {off}, and the digits are lost at {where}"
    OVERFLOW = "{result} {off}, from an overflow in {where}"
    UNDERFLOW = "{result} {off}, from an underflow in {where}"
    MISCOMPILE = "{result} {off}, which rounding does not explain: XLA miscompiles {where}"
    INDEX = "an index out of bounds reaches {result}, from {where}"
    WRAP = "an integer overflow reaches {result}, from {where}"
    COMPILER = "{result} {off}, and is right with {fix}"


class Right(Statement):
    """What was checked."""

    WITHIN = "every result is within {rtol:g} of the float64 reference"
    AS_DTYPES_ALLOW = "every result is as close to the float64 reference as its dtypes allow"


class Unknown(Statement):
    """What stands in the way of a verdict."""

    NAN = "{result} has NaNs in exact arithmetic too: find_nan names where they come from."
    ENDLESS = "A loop does not end in exact arithmetic, so there is no reference: bound its trips."
    VARIES = (
        "The reference varies from run to run, as a random callback would make it: fix its seed."
    )
    SENSITIVE = (
        "The rounding of its float64 ops can move {result} by {error}, and there is no wider "
        "type to check them in."
    )
    UNLOCATED = (
        "{result} {off}, but rounding does not explain that and no line's repair cures it, so the "
        "reference may be the one that is wrong: try bisect, and check_determinism."
    )
    NOT_THE_COMPILER = (
        "{result} {off}, and no pass or option that was tried cures that: audit names the line."
    )
    NEEDS_PROCESS = (
        "The program does not compile in a process of its own, where a trial could abort "
        "safely ({reason}): pass compiler_options to audit, one guess at a time."
    )
    NOT_REPEATED = (
        "{result} {off} here, but is right in a process of its own: try check_determinism."
    )


class Detail(Statement):
    """A remark."""

    ERRORS = "The largest errors, of {results}:"
    ERROR = "  {result}: {error}{worst}, where {allowed} is allowed{why}"
    ZEROS = "Zero in exact arithmetic, and so only noise: {results}."
    SPARED = (
        "XLA kept more digits than the dtypes promise: with each op rounded, as it is eagerly, "
        "{result} would be off by {error}."
    )
    GIVEN = "Taken as given, with no float64 form: {ops}."
    TRACED = (
        "Each op was traced for this export. A float differs if it has lost half its digits, by an "
        "estimate that resolves about 1e-7. Integers and indices are the program's in both."
    )
    NOT_TRACED = "The ops could not be traced for this export: {reason}"
    FLOAT64 = "Its float64 ops have no wider type: they were checked only for their sensitivity."
    TRIALS = "It took {trials}, among {passes} that change the module and {options}."
    ABORTED = "XLA failed or aborted in {trials}."
    LEGAL = "Rounding alone can give an error this large, so XLA may be within its rights."


class Why(Statement):
    """How an op loses its accuracy."""

    CANCELS = (
        "Its operands are {times} times larger than its result, so their rounding errors "
        "are most of what is left."
    )
    ABSORBS = "In {share} of the elements one term is too small to change the other in {dtype}."
    ACCUMULATES = "It adds many terms in {dtype}, and its own error is {error}."
    CASTS = "{dtype} keeps {bits} bits of values up to {extreme}, and the result needs more."
    FUSED = "XLA may round it and its neighbours in several ways, and the result depends on which."
    OVERFLOWS = "{share} of its elements, up to {extreme}, are beyond {dtype}'s largest, {limit}."
    UNDERFLOWS = (
        "{share} of its elements are below {dtype}'s smallest normal number, {limit}, and "
        "{flushed} become zero."
    )
    COMBINED = "It is right when compiled apart from its neighbours, and wrong together with them."
    ALONE = "It is wrong for the inputs that it had, by far more than {dtype} allows."
    UPSTREAM = "The result is wrong from here or before: no single line's repair cures it."
    CHAOTIC = "The result is so sensitive to rounding that float64 is not enough either."
    CLAMPED = "It is out of bounds at {count} of {total}{reach}, and silently {fate}."
    WRAPS = "It leaves the range of {dtype} in {count} of {total}, with magnitudes up to {extreme}."
    UNMEASURED = "An experiment points here, though the op looked right when it was observed."


class Remedy(Statement):
    """What was tried on the real program."""

    FALLS = "with {lines} {how}, the error falls from {before} to {after}"
    FAILS = "with {lines} {how}, the error goes from {before} to {after}, which is no cure"
    OPTIONS = "with compiler_options={options}, the error falls from {before} to {after}"
    IN_BOUNDS = 'keep the indices in bounds, or ask for mode="clip", "fill" or "drop"'


def number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e12 else f"{value:.2g}"


def share(part: float, whole: float) -> str:
    return f"{100 * part / max(whole, 1):.3g}%"


def off(error: Error, allowed: float) -> str:
    if math.isinf(error.absolute):
        return "has a NaN or an inf that exact arithmetic does not give"
    if math.isinf(error.rms):
        return f"is about {number(error.absolute)} where it should be zero"
    if error.rms <= allowed:
        return f"is off by {number(error.worst)} in one element"
    return f"is off by {number(error.rms)}, where {number(allowed)} is allowed"


def lines(origins: Iterable[Origin], home: str) -> str:
    """`lines 3, 8`, with a file's name where that is not `home`."""
    places = sorted({(each.file, each.line or each.op) for each in origins}, key=repr)
    places.sort(key=lambda place: (place[0] != home, place[0], str(place[1]).zfill(9)))
    names = [at if file == home else f"{os.path.basename(file)}:{at}" for file, at in places]
    noun = "line" if home else "op"
    return f"{noun}{'s' * (len(names) > 1)} {wording.listed(names, 12)}"
