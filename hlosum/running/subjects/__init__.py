"""A function or a module with its arguments, to be run as often as a verdict needs."""

from hlosum.running.state import Arrays
from hlosum.running.subjects.call import Call
from hlosum.running.subjects.side import Side
from hlosum.running.subjects.subject import Subject

__all__ = ["Arrays", "Call", "Side", "Subject"]
