"""A progress bar on a terminal's standard error, once work has gone on for a while."""

from __future__ import annotations

__lazy_modules__ = ["rich.console", "rich.progress"]

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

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


@contextmanager
def working(title: str) -> Iterator[Callable[[str], None]]:
    """For work of unknown length: a spinner, and a function that says what is being done now."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda _: None
        return
    columns = SpinnerColumn(), TimeElapsedColumn(), "{task.description}"
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task, timer = bar.add_task(title), threading.Timer(PATIENCE_SECONDS, bar.start)
    timer.start()
    try:
        yield lambda step: bar.update(task, description=f"{title}: {step}")
    finally:
        timer.cancel()
        timer.join()
        bar.stop()
