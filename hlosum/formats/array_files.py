"""Arrays in .npy, .npz and safetensors files, with the element types that NumPy lacks."""

from __future__ import annotations

import io
import math
import os
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import safetensors
from numpy.lib import format as npy
from numpy.typing import NDArray

from hlosum.errors import InputError, LimitError, one_line
from hlosum.formats import dtypes, files, limits
from hlosum.formats.dtypes import DType

Arrays = list[NDArray[Any]]
Check = Callable[[Arrays], object]

_SAFETENSORS = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    **{f"F{n}": f"float{n}" for n in (16, 32, 64)},
    **{f"{k[0].upper()}{n}": f"{k}{n}" for k in ("int", "uint") for n in (8, 16, 32, 64)},
}
_POSITION = re.compile(r"%?(?:args?|arr|inputs?|param(?:eter)?)?[_.]?", re.IGNORECASE)
# NumPy writes ml_dtypes' types as `<V1` or `<V2`, but this one as `<f1`, which it cannot read.
_E5M2 = dtypes.BY_NAME["float8_e5m2"]
_NOT_E5M2 = np.dtype("V1", metadata={"not": _E5M2.name})


def load(path: files.StrPath, names: Sequence[str] = (), check: Check = len) -> Arrays:
    """The arrays of an .npz, an .npy or a safetensors file, in the order of the arguments.

    Keys are matched with the arguments' `names`, or by number. Failing that, an .npz is as stored.
    `check` sees stand-ins of an archive's shapes and dtypes, before anything is decompressed.
    """

    def pick(held: Mapping[str, Any], stored: bool) -> dict[str, Any]:
        return {str(i): each for i, each in enumerate(_in_order(held, names, path, stored=stored))}

    return list(_read(path, pick, check).values())


def load_named(path: files.StrPath) -> dict[str, NDArray[Any]]:
    """All the arrays of such a file, by their keys."""
    return _read(path, lambda held, _: dict(held), len)


def _read(
    path: files.StrPath, pick: Callable[[Mapping[str, Any], bool], dict[str, Any]], check: Check
) -> dict[str, NDArray[Any]]:
    """`pick` chooses among the file's entries, and is told whether the file keeps an order."""
    with files.seekable(path) as file:
        start = file.read(9)
        file.seek(0)
        try:
            if start.startswith(npy.MAGIC_PREFIX):
                return {"arr_0": _elements(file, _header(file, files.size_of(file)))}
            if start[8:] == b"{" and not start.startswith(b"PK\3\4"):
                return pick(_safetensors(file.read()), False)
            with zipfile.ZipFile(file) as archive:
                members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
                chosen = pick(members, True)
                arrays = read_members(archive, list(chosen.values()), check)
                return dict(zip(chosen, arrays, strict=True))
        except (InputError, MemoryError):
            raise
        except Exception as error:  # zipfile and NumPy raise a dozen kinds on damaged files
            raise InputError(
                f"{os.fspath(path)} is not a readable .npz, .npy or safetensors file: "
                + one_line(error, 120)
            ) from None


def save(path: files.StrPath, arrays: Sequence[Any]) -> None:
    """Write an .npz."""
    with files.atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for i, array in enumerate(arrays):
            write_member(archive, f"arr_{i}.npy", np.asarray(array))


def write_member(archive: zipfile.ZipFile, name: str, array: NDArray[Any]) -> None:
    """A type that NumPy lacks is stored as bytes, and named in a zip comment."""
    info = zipfile.ZipInfo(name)
    if array.dtype.isbuiltin != 1:
        info.comment, array = array.dtype.name.encode(), array.view(f"V{array.itemsize}")
    with archive.open(info, "w", force_zip64=True) as member:
        npy.write_array(member, array, allow_pickle=False)


def named(array: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Nameless bytes as `dtype`, unless they cannot be of it. Any other array as it is."""
    nameless = array.dtype.name.startswith("void") and not array.dtype.names
    if not nameless or array.itemsize != dtype.numpy.itemsize or dtype.numpy.isbuiltin == 1:
        return array
    if array.dtype.metadata == {"not": dtype.name}:
        raise ValueError("the file has another one-byte type")
    if dtype.bits < 8 and any(array.strides or [1]) and (array.view(np.uint8) > dtype.mask).any():
        raise ValueError(f"the file's elements are wider than {dtype.bits} bits")
    return array.view(dtype.numpy)


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    start: int


def _header(file: IO[bytes], size: int, comment: bytes = b"") -> _Header:
    """NumPy's own reader would allocate whatever the header asks for."""
    start = file.read(2**14)
    patched = io.BytesIO(start.replace(b"'descr': '<f1'", b"'descr': '|V1'", 1))
    first = npy.read_magic(patched) == (1, 0)
    read = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
    try:
        shape, fortran, dtype = read(patched)
    except Exception:  # NumPy lets through whatever Python's tokenizer raises
        raise ValueError("an array's header does not parse") from None
    text = start[: patched.tell()]
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded")
    if math.prod(shape) * dtype.itemsize != size - len(text):
        raise ValueError(f"an array of shape {shape} has {size - len(text)} bytes")
    told = _E5M2 if b"'<f1'" in text else dtypes.BY_NAME.get(comment.decode(errors="replace"))
    if told and dtype.kind == "V" and dtype.itemsize == told.numpy.itemsize:
        dtype = told.numpy
    elif b"'descr': '<V1'" in text:
        dtype = _NOT_E5M2
    return _Header(shape, fortran, dtype, len(text))


def _elements(file: IO[bytes], header: _Header) -> NDArray[Any]:
    data = np.empty(math.prod(header.shape) * header.dtype.itemsize, np.uint8)
    file.seek(header.start)
    for at in range(0, len(data), 2**20):
        piece = data[at : at + 2**20]
        piece.data[:] = file.read(len(piece))
    return data.view(header.dtype).reshape(header.shape, order="F" if header.fortran else "C")


def read_members(
    archive: zipfile.ZipFile, members: Sequence[zipfile.ZipInfo], check: Check = len
) -> Arrays:
    headers, arrays = [], []
    for info in members:
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is compressed in a way that NumPy does not write")
        with archive.open(info) as member:
            headers.append(_header(member, info.file_size, info.comment))
    check([np.broadcast_to(np.zeros((), each.dtype), each.shape) for each in headers])
    if sum(info.file_size for info in members) > limits.MEMORY:
        raise LimitError("the arrays are larger than this machine's memory: give smaller ones")
    for info, header in zip(members, headers, strict=True):
        with archive.open(info) as member:
            arrays.append(_elements(member, header))
    return arrays


def _safetensors(data: bytes) -> dict[str, NDArray[Any]]:
    """Its NumPy reader knows neither bfloat16 nor the 8-bit floats."""
    arrays = {}
    for name, tensor in safetensors.deserialize(data):
        if tensor["dtype"] not in _SAFETENSORS:
            raise InputError(f"{name!r} is packed as {tensor['dtype']}: save it in an .npz")
        dtype = dtypes.BY_NAME[_SAFETENSORS[tensor["dtype"]]].numpy
        arrays[name] = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
    return arrays


def _in_order[T](
    held: Mapping[str, T], names: Sequence[str], path: files.StrPath, *, stored: bool
) -> list[T]:
    """`stored` says whether the file keeps an order, which then settles what its keys do not."""
    counts = Counter(names)
    named = {i: name for i, name in enumerate(names) if name in held and counts[name] == 1}
    if names and len(named) == len(names):  # the rest are arguments that the compiler dropped
        return [held[name] for name in names]
    keys, taken = list(held), set(named.values())
    others = [key for key in keys if key not in taken]
    free = [i for i in range(len(keys)) if i not in named]
    if numbers := _numbers(others, any_stem=not stored):
        # Beside named keys, `arg2` is the third argument; but NumPy counts only its own `arr_`s.
        clear = not named or sorted(numbers) == free or others[0].startswith("arr_")
        others = [key for _, key in sorted(zip(numbers, others, strict=True))]
    else:
        in_place = all(keys[i : i + 1] == [name] for i, name in named.items())
        clear = len(others) <= 1 or (stored and in_place)
    if not clear:
        known = f"{', '.join(names[:6])}, or " if names and all(names) else ""
        raise InputError(
            f"{os.fspath(path)} does not say which array is which argument: "
            f"name them {known}arg0, arg1 and so on"
        )
    return [held[key] for _, key in sorted([*named.items(), *zip(free, others, strict=False)])]


def _numbers(keys: Sequence[str], *, any_stem: bool) -> list[int] | None:
    """Of keys such as `arg1` and `arg0`. `w2` and `w1` may be no more than names."""
    stems = {key.rstrip("0123456789") for key in keys}
    if len(stems) != 1 or stems & set(keys):
        return None
    (stem,) = stems
    return (
        [int(key[len(stem) :]) for key in keys] if any_stem or _POSITION.fullmatch(stem) else None
    )
