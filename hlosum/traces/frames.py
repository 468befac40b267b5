"""The checked frames that a `.hsum` file is made of. See docs/formats.md."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from hlosum.errors import InputError

_LENGTHS = struct.Struct("<IQII")  # the message's and the payload's size, then their CRC-32s
_PREFIX = _LENGTHS.size + 4  # followed by a CRC-32 of themselves
_SIGNPOST = struct.Struct("<8sQ")
_SIGN = b"\x89TALLY\r\n"
_CHUNK = 2**18


class Payload(NamedTuple):
    offset: int
    size: int
    crc: int


class Frame(NamedTuple):
    offset: int
    message: bytes
    payload: Payload

    @property
    def end(self) -> int:
        return self.payload.offset + self.payload.size


def write(file: BinaryIO, message: bytes, payload: bytes | memoryview = b"") -> int:
    """Returns the frame's size. The file may be unbuffered, and take a part at a time."""
    sizes = _LENGTHS.pack(len(message), len(payload), zlib.crc32(message), zlib.crc32(payload))
    head = sizes + zlib.crc32(sizes).to_bytes(4, "little") + message
    for piece in [head + payload] if len(payload) < _CHUNK else [head, payload]:
        rest = memoryview(piece)
        while rest:
            rest = rest[file.write(rest) :]
    return len(head) + len(payload)


def read(file: BinaryIO, path: Path, start: int, end: int) -> Iterator[Frame]:
    """The whole frames between two offsets. Payloads are left where they are."""
    while start + _PREFIX <= end:
        file.seek(start)
        prefix = file.read(_PREFIX)
        if zlib.crc32(prefix[:-4]) != int.from_bytes(prefix[-4:], "little") or not prefix:
            raise damaged(path, f"byte {start} does not start a frame")
        size, payload_size, crc, payload_crc = _LENGTHS.unpack(prefix[:-4])
        payload = Payload(start + _PREFIX + size, payload_size, payload_crc)
        if payload.offset + payload.size > end:
            return
        message = file.read(size)
        if zlib.crc32(message) != crc:
            raise damaged(path, f"the frame that ends at byte {payload.offset} fails its CRC")
        yield (frame := Frame(start, message, payload))
        start = frame.end


def signpost(offset: int) -> bytes:
    """A payload by which the frame at `offset` can be found from the end of the file."""
    return _SIGNPOST.pack(_SIGN, offset)


def last_signposted(file: BinaryIO, path: Path, end: int) -> Frame | None:
    for stop in range(end, 0, -_CHUNK):
        file.seek(start := max(0, stop - _CHUNK))
        chunk = file.read(min(end, stop + _SIGNPOST.size) - start)
        found = len(chunk) - _SIGNPOST.size + 1
        while found > 0 and (found := chunk.rfind(_SIGN, 0, found + len(_SIGN) - 1)) >= 0:
            try:  # a log may hold the same bytes
                frame = next(read(file, path, _SIGNPOST.unpack_from(chunk, found)[1], end), None)
            except InputError:
                continue
            if frame and frame.payload.offset == start + found:
                return frame
    return None


def damaged(path: Path, how: str) -> InputError:
    return InputError(f"{path} is damaged ({how}): copy or record it again")
