"""What a comparison by value says."""

from __future__ import annotations

from hlosum.analysis.notes import Statement


class Why(Statement):
    """The sentences of a cause."""

    NO_PARTNER = "It is the first value with no partner in b that leads to a wrong result."
    RETURNED = (
        "The values before it all have partners, so the results are picked or arranged apart."
    )
    OTHER_PIECE = "It is not the mask or the piece that b has here."
    OTHER_ORDER = "It has the elements and the shape of b's value, in another order."
    IDLE = "It leaves its operand as it was, and b changes it here."
    WEIGHT_DIFFERS = "{ours} has no partner in b, which uses {theirs} here."
    WEIGHT_MISSING = "Here b uses {theirs}, which a does not have."
    OTHER_WEIGHT = "It uses {ours}, which holds b's {held}, where b uses {theirs}."
    SAME_WEIGHT = (
        "It uses {ours}, which holds b's {theirs}, perhaps with its axes in another order."
    )
    WIDE = "The next value that can be compared is further on, so it is this line or a suspect."


class Matching(Statement):
    """Remarks."""

    BY_VALUE = "Matched by value: {ours:,} of a's {all:,} values have a partner in b."
    LAST = "Last shared: {ours} is b's {theirs}."
    USED = "It is used at {file}:{line}."
    OTHER = "Side b goes on with {theirs}."
    WEIGHTS = "Inputs and weights of {side} with no partner: {names}."
    STACKED = "The trips were compared as one array, so the one that goes wrong may be later."
    REPRODUCED = "Reproduced: {names}."
    NOT_REPRODUCED = "Not reproduced: {names}."
    REARRANGED = "Result {position} was compared with b's rearranged, from {theirs} to {ours}."
    RANDOM = "Side b drew random numbers, in {where}: for dropout, call eval() on the model."
    ROUNDING = "Two implementations seldom agree bit for bit: give rtol, such as 1e-4."


class Unmatched(Statement):
    """Gaps in the evidence."""

    RESULT_NOT_SAVED = "Result {position} is not among the saved values: save it too."
    NO_RESULTS = "Side b returned no tensor: have it return those to compare."


class Reproduction(Statement):
    """Symptoms, and what was checked."""

    FAILS = "{name} is not reproduced"
    FAILS_AT = "{name} is not reproduced, from {where} on"
