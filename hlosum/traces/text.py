"""Users' names, and counts, on a terminal."""

from __future__ import annotations


def printable(text: str) -> str:
    r"""`text` with each character that a terminal would act on, or not show, spelled out.

    >>> print(printable("a\x1b[2J\n"))
    a\x1b[2J\n
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
