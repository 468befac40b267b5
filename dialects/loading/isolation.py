"""Trying a native reader in a copy of this process. jaxlib aborts on some damaged files."""

from __future__ import annotations

import faulthandler
import os
import resource
import signal
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hlosum.formats import limits


def survives(read: Callable[[], object], size: int) -> bool:
    """Whether `read` returns or raises, in the time and memory that `size` bytes may take.

    The copy has none of this process's other threads, so `read` must not wait for any.
    """
    with warnings.catch_warnings(action="ignore"):  # Python and JAX both warn of just that
        child = os.fork()
    if not child:
        try:
            _confine(size)
            read()
        except MemoryError:
            os._exit(1)
        finally:
            os._exit(0)
    try:
        return os.waitpid(child, 0)[1] == 0
    except ChildProcessError:  # the host program ignores SIGCHLD, and so the answer is lost
        return True


def _confine(size: int) -> None:
    faulthandler.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(limits.PARSE_SECONDS + size // 2**18)
    with suppress(OSError, ValueError):  # only Linux tells, and a lower cap may be in force
        mapped = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        stack = max(2**23, resource.getrlimit(resource.RLIMIT_STACK)[0])
        threads = 4 * stack * (os.cpu_count() or 1)  # a reader may start a pool of its own
        cap = mapped + threads + limits.PARSE_BYTES + 256 * size
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
