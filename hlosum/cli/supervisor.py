"""Turning a crash inside jaxlib into one line. XLA aborts on some modules that it cannot run."""

from __future__ import annotations

import atexit
import fcntl
import mmap
import os
import signal
import sys
import tempfile
from contextlib import suppress
from functools import partial

from hlosum.errors import one_line

_CRASHES = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}
_CRASHES |= {signal.SIGTRAP, signal.SIGKILL}
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def fork(failure: int) -> None:
    """Return in a child process. The parent waits, and exits as the child did, or with `failure`.

    What native code writes to standard error is held back, and dropped if the command fails with
    a line of its own.
    """
    stops = [each for each in _STOPS if signal.getsignal(each) != signal.SIG_IGN]  # as by nohup
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    lifeline, held = os.pipe()
    orderly = mmap.mmap(-1, 1)  # native code may exit with 1, which would read as a verdict
    with tempfile.TemporaryFile() as native:
        child = os.fork()
        for number in stops:
            signal.signal(number, partial(_stop, child) if child else _unwind)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stops)
        if not child:
            sys.stderr = os.fdopen(os.dup(2), "w", 1, errors="backslashreplace")
            os.dup2(native.fileno(), 2)
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # typer would exit with 1 instead
            sys.unraisablehook = _unless_stopping
            atexit.register(orderly.write_byte, 1)
            # If the parent is killed, the pipe closes, and SIGIO ends this process too.
            os.close(held)
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
            return
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        signal.pthread_sigmask(signal.SIG_BLOCK, [*stops, signal.SIGALRM])
        native.seek(0)
        said = native.read().decode(errors="replace")
    if status == 1 and not orderly[0]:
        status = -signal.SIGABRT
    if -status in _CRASHES and not _stopping:
        print(f"hlosum: {_crash(signal.Signals(-status), said)}", file=sys.stderr)
        status = failure
    elif status != failure:
        sys.stderr.write(said)
    sys.stderr.flush()
    os._exit(128 + _stopping[0] if _stopping else status if status >= 0 else 128 - status)


_stopping: list[int] = []
_GRACE_SECONDS = 2


def _stop(child: int, number: int, _: object) -> None:
    """Let the child clean up, but not for long: it cannot while XLA compiles or runs."""
    if not _stopping:
        _stopping.append(number)
        _signal(child, number)
        signal.signal(signal.SIGALRM, lambda *_: _signal(child, signal.SIGKILL))
        signal.alarm(_GRACE_SECONDS)


def _signal(child: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(child, number)


def _unwind(number: int, _: object) -> None:
    """Only once: Ctrl-C arrives from the terminal and again from the parent."""
    if not _stopping:
        _stopping.append(number)
        sys.exit(128 + number)


def _unless_stopping(unraisable: sys.UnraisableHookArgs) -> None:
    """Python drops an exit that is raised in the collector's callback. The parent then kills."""
    if not _stopping:
        sys.__unraisablehook__(unraisable)


def _crash(cause: signal.Signals, said: str) -> str:
    if cause == signal.SIGKILL:
        return "the command was killed, most likely for lack of memory: try smaller inputs"
    words = ("ERROR", "Check failed", "what():", "Assertion")
    clue = next((line for line in said.splitlines() if any(w in line for w in words)), "")
    detail = f"{cause.name}: {one_line(clue, 200)}" if clue else cause.name
    return f"jaxlib crashed on this input ({detail}): if the file is damaged, export it again"
