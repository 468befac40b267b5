"""What must be settled in a module's text before jaxlib's parsers see it."""

from __future__ import annotations

import json
import re

import numpy as np

from hlosum.errors import InputError, LimitError
from hlosum.formats import limits

ELIDED = "hlosum.elided"
"""The custom call that stands for a constant which HLO text left out. No runtime has it."""

_STRING = r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"'
_NOT_CODE = re.compile(rf"{_STRING}|//[^\n]*+|->")
_STEPS = bytes(1 if c in b"([{<" else 255 for c in range(256))
_NOT_BRACKETS = bytes(set(range(256)) - set(b"([{<)]}>"))
_SEPARATOR = re.compile(r"\n// -----(?!-)[^\n]*")
_CODE = re.compile(r"^[ \t\r]*+[^\s/]", re.MULTILINE)
_ESCAPED_BYTES = re.compile(r"\\\\|(?:\\[89A-Fa-f][0-9A-Fa-f])++")
_LITERALS = re.compile(rf"(=\s*+{_STRING})|{_STRING}|//[^\n]*+")
_PRETTY_ALIAS = re.compile(r"^#loc(\d{0,9}) = ([^\n]++(?:\n at [^\n]++)?)", re.MULTILINE)
_PRETTY_USE = re.compile(
    rf"(?<=[>}})\w]) (\[unknown\]|#loc\d*+|(?<=[>}})] ){_STRING}(?:\(#loc\d*+\))?)(?=[,)\n]|\Z)"
)
_ELIDED_HLO = re.compile(r'constant\([^\n"=]*?\{\s*\.\.\.\s*\}[^\n"=]*\)')


def check_mlir(text: str, name: str) -> None:
    """Refuse a file of several modules, and nesting that would overflow the parser's stack."""
    count = sum(bool(_CODE.search(piece)) for piece in _SEPARATOR.split(text))
    if count == 0:
        raise InputError(f"{name} is empty: give a StableHLO or HLO module")
    if count > 1:
        raise InputError(f"{name} holds {count} modules, split by `// -----`: give one at a time")
    code = _NOT_CODE.sub("", text).encode()
    steps = np.frombuffer(code.translate(_STEPS, _NOT_BRACKETS), np.int8)
    if np.cumsum(steps, dtype=np.int32).max(initial=0) > limits.BRACKETS:
        raise LimitError(
            f"{name} nests brackets deeper than the limit of {limits.BRACKETS}: flatten it"
        )


def with_decodable_names(text: str) -> str:
    """The bindings abort on a location that is not UTF-8. An attribute may hold any bytes."""

    def decodable(escaped: re.Match[str]) -> str:
        if escaped[0] == r"\\":
            return escaped[0]
        raw = bytes.fromhex(escaped[0].replace("\\", ""))
        return "\\" + raw.decode(errors="replace").encode().hex("\\").upper()

    def repaired(piece: str) -> str:
        return _ESCAPED_BYTES.sub(decodable, piece)

    if "\\" not in text or repaired(text) == text:
        return text
    return _LITERALS.sub(lambda m: m[0] if m[1] or m[0][0] == "/" else repaired(m[0]), text)


def with_parsable_locations(text: str) -> str:
    """MLIR cannot parse its own pretty form of locations, in which PyTorch/XLA prints."""
    if not re.search(r"^(?:#loc\d* = (?!loc\()|\} \[unknown\]$)", text, re.MULTILINE):
        return text

    def spelled(location: str) -> str:
        if call := re.fullmatch(r"(#loc\d*)\s+at (#loc\d*)", location):
            return f"callsite({call[1]} at {call[2]})"
        if place := re.fullmatch(r'([^"#\[].*):(\d+):(\d+)', location):
            return f"{json.dumps(place[1], ensure_ascii=False)}:{place[2]}:{place[3]}"
        location = location.replace("[unknown]", "unknown")
        return f"fused{location}" if location[0] == "[" else location

    # Each alias must come before its uses, and those that it refers to have lower numbers.
    aliases = sorted(_PRETTY_ALIAS.findall(text), key=lambda each: int(each[0] or 0))
    head = "".join(f"#loc{number} = loc({spelled(location)})\n" for number, location in aliases)
    return head + _PRETTY_USE.sub(lambda m: f" loc({spelled(m[1])})", _PRETTY_ALIAS.sub("", text))


def with_elided_constants_marked(hlo: str) -> str:
    """XLA's parser would make up values for `constant({...})`."""
    return _ELIDED_HLO.sub(f'custom-call(), custom_call_target="{ELIDED}"', hlo)
