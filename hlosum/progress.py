"""A progress bar on a terminal's standard error, once work has gone on for a while."""

from __future__ import annotations

__lazy_modules__ = ["rich.console", "rich.progress"]

import sys
import time
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.progress import Progress

PATIENCE_SECONDS = 1.0


def shown[T](items: Sequence[T], title: str) -> Iterator[T]:
    """Quick work never imports the library that draws the bar."""
    start, watched = time.monotonic(), sys.stderr is not None and sys.stderr.isatty()
    for done, item in enumerate(items):
        if watched and done and time.monotonic() - start >= PATIENCE_SECONDS:
            yield from _with_bar(items, done, title)
            return
        yield item


def _with_bar[T](items: Sequence[T], done: int, title: str) -> Iterator[T]:
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=len(items), completed=done)
        for item in items[done:]:
            yield item
            bar.advance(task)
