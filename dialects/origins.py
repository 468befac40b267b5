"""From a stack of frames to the user's line, and from an MLIR location to such a stack."""

from __future__ import annotations

import linecache
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from jax.extend.mlir import ir

from hlosum import version
from hlosum.formats.sites import Origin

_LIBRARIES = (
    "jax|jaxlib|flax|optax|equinox|keras|haiku|chex|diffrax|lineax|optimistix|jaxtyping|einops"
    "|einx|jaxopt|distrax|numpyro|blackjax|orbax|qwix"
    "|torch|torchax|torch_xla|tensorflow|_pytest|pluggy|absl"
)
_LIBRARY = re.compile(rf"-packages[/\\]({_LIBRARIES})[/\\]|[/\\]jax[/\\]_src[/\\]|^<frozen ")
_MAKES_EVERY_OP = "tensorflow/python/framework/ops.py"  # its line says nothing of any one
_OWN = os.path.dirname(version.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_MOST_LOCATIONS = 4096


class Place(NamedTuple):
    """A name stack and a source line. `ours` is false if all the frames were a library's."""

    name: str = ""
    file: str = ""
    line: int = 0
    ours: bool = False

    def inside(self, caller: Place) -> Place:
        """This place in a function, as reached from one of the function's call sites."""
        name = "/".join(filter(None, (caller.name, self.name)))
        return (self if self.ours or not caller.file else caller)._replace(name=name)

    def origin(self, op: str) -> Origin:
        return Origin(op, self.name, self.file, self.line, _source_text(self.file, self.line))


def place_of_frames(name: str, frames: Iterable[tuple[str, int]]) -> Place:
    """The innermost frame that is the user's, or failing that the innermost."""
    innermost = Place(name)
    for file, line in frames:
        if not is_library(file):
            return Place(name, file, line, ours=True)
        if not (innermost.file or file.endswith(_MAKES_EVERY_OP)):
            innermost = Place(name, file, line)
    return innermost


def place_of(location: ir.Location) -> Place:
    return place_of_frames(_name(location), _frames(location))


@cache
def is_library(file: str) -> bool:
    standard = file.startswith(_STANDARD) and "-packages" not in file
    return standard or file.startswith(_OWN) or bool(_LIBRARY.search(file))


def _source_text(file: str, line: int) -> str:
    # A module can name any file, and traces get passed around: quote only Python source.
    if (file.endswith(".py") and os.path.isfile(file)) or file in linecache.cache:
        return linecache.getline(file, line).strip()[:200]
    return ""


def _name(location: ir.Location) -> str:
    for each in _inner_first(location, callers=False):
        # JAX wraps some names in the primitive's, such as "jit:".
        if isinstance(each, ir.NameLoc) and not (name := each.name_str).endswith(":"):
            return str(name)
    return ""


def _frames(location: ir.Location) -> Iterator[tuple[str, int]]:
    for each in _inner_first(location, callers=True):
        if isinstance(each, ir.FileLineColLoc):
            yield each.filename, each.start_line


def _inner_first(location: ir.Location, *, callers: bool) -> Iterator[ir.Location]:
    """Locations share their parts, so a few lines of text can spell billions of frames."""
    pending = [location]
    for _ in range(_MOST_LOCATIONS):
        if not pending:
            return
        yield (location := pending.pop())
        if isinstance(location, ir.NameLoc):
            pending.append(location.child_loc)
        elif isinstance(location, ir.CallSiteLoc):
            pending += [location.caller, location.callee] if callers else [location.callee]
        elif isinstance(location, ir.FusedLoc):
            pending += reversed(location.locations)
