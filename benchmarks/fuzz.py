"""Damage each kind of file that hlosum reads, and see that it is refused or read soundly.

    python -m benchmarks.fuzz --cases 1000 --seed 1 [TARGET ...]

A finding is any exception but hlosum's own, a hang, a large allocation, or a wrong verdict. The
`sealed` targets have their CRCs made right again, so that the decoders behind them are reached;
such a file is a different trace, and no verdict on it counts as wrong.
"""

import argparse
import base64
import io
import json
import random
import re
import resource
import shutil
import signal
import struct
import sys
import tempfile
import traceback
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax import lax

import hlosum
from hlosum.analysis import determinism
from hlosum.analysis.nan.search import nan_origin
from hlosum.dialects.loading import write
from hlosum.dialects.loading.read import read
from hlosum.exports import terminal
from hlosum.formats import array_files, log
from hlosum.traces import storage

SECONDS, GROWTH_KIB = 10, 2**19
_EDGES = (0, 1, 2, 3, 5, 7, 22, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 2, 2**32 - 1)
_NUMBERS = (b"0", b"1", b"-1", b"7", b"4294967296", b"9" * 19, b"9" * 30, b"1e9", b"null", b"[]")
_X = np.float32([[4, 9, 1.5], [25, 36, 1e9]])


@jax.jit
def _step(x: Any) -> Any:
    """From `_X`, a NaN is born on the second trip."""

    def trip(h: Any, _: None) -> tuple[Any, None]:
        return lax.cond(h[0, 0] > 0, jnp.sqrt, jnp.negative, h - 1), None

    return lax.scan(trip, x, length=3)[0].reshape(-1) * 2


def damaged(data: bytes, rng: random.Random) -> bytes:
    """One to three changes of bits, words, decimal numbers, lines or lengths."""
    out = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 3))):
        at, how = rng.randrange(len(out) + 1), rng.randrange(10)
        numbers = list(re.finditer(rb"\d+", bytes(out))) if how in (6, 7) else []
        if how < 2 and at < len(out):
            out[at] ^= 1 << rng.randrange(8)
        elif how < 3:
            out[at : at + 1] = rng.randbytes(1)
        elif numbers:
            found = rng.choice(numbers)
            out[found.start() : found.end()] = rng.choice(_NUMBERS)
        elif how < 8:
            at -= at % 4
            out[at : at + 4] = struct.pack("<I", rng.choice(_EDGES))
        elif how < 9:
            del out[at : rng.choice((len(out), at + rng.randrange(1, 200)))]
        else:
            out[at:at] = out[at : at + rng.choice((1, 4, 88, 200))]
    return bytes(out)


def damaged_table(packed: bytes, rng: random.Random) -> bytes:
    """Mostly one cell of the columns, which come last."""
    raw = bytearray(zlib.decompress(packed))
    if rng.random() < 0.4:
        return zlib.compress(damaged(bytes(raw), rng))
    at = rng.randrange(len(raw) // 3, len(raw) - 4)
    at = max(0, raw.rfind(b"\0\0\0", 0, at) - 1)
    raw[at : at + 4] = struct.pack("<i", rng.randrange(-2, rng.choice((3, 9, 40))))
    return zlib.compress(raw)


def resealed(data: bytes, rng: random.Random) -> bytes:
    frames, at = [], len(storage.MAGIC)
    while at < len(data):
        size, payload = struct.unpack_from("<IQ", data, at)
        at += 24 + size + payload
        frames.append([data[at - size - payload : at - payload], data[at - payload : at]])
    how, frame = rng.random(), rng.choice(frames)
    if how < 0.45:
        message = storage._PB.Frame.FromString(frames[1][0])
        message.table = damaged_table(message.table, rng)
        frames[1][0] = message.SerializeToString()
    elif how < 0.8:
        frame = rng.choice([each for each in frames if len(each[1]) >= 4 * log.CURRENT.words])
        words = np.frombuffer(frame[1], "<u4").reshape(-1, log.CURRENT.words).copy()
        row, column = rng.randrange(len(words)), rng.choice((0, 0, rng.randrange(words.shape[1])))
        words[row, column] = rng.choice((rng.randrange(40), rng.choice(_EDGES)))
        frame[1] = words.tobytes()
    elif how < 0.93:
        frame[0] = damaged(frame[0], rng)
    else:
        frames.insert(rng.randrange(len(frames)), frame)
        frames.pop(rng.randrange(len(frames)))
    out = storage.MAGIC
    for message, payload in frames:
        sizes = struct.pack(
            "<IQII", *map(len, (message, payload)), *map(zlib.crc32, (message, payload))
        )
        out += sizes + struct.pack("<I", zlib.crc32(sizes)) + message + payload
    return out


class Targets:
    """Each public method tries one damaged file."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._case = folder, folder / "case"
        self._nan, self._clean = (hlosum.trace(_step)(x)[1] for x in (_X, _X + 99))
        self._nan.save(folder / "nan.hsum")
        with hlosum.record(folder / "recording", functions="_step"):
            for x in (_X + 99, _X + 99, _X):
                _step(x)
        with hlosum.record(folder / "clean", functions="_step"):
            for _ in range(3):
                _step(_X + 99)
        hlosum.export(hlosum.load(folder / "recording"), folder / "xla", "xla")
        hlosum.export(hlosum.load(folder / "clean"), folder / "xla-clean", "xla")
        hlosum.export(hlosum.load(folder / "recording"), folder / "xla-binary", "xla-binary")

    def _file(self, data: bytes) -> Path:
        (path := self._folder / "case.bin").write_bytes(data)
        return path

    def _copy(self, name: str, change: Callable[[bytes, random.Random], bytes], rng: Any) -> Path:
        shutil.rmtree(self._case, ignore_errors=True)
        shutil.copytree(self._folder / name, self._case)
        file = rng.choice(sorted(self._case.iterdir()))
        file.write_bytes(change(file.read_bytes(), rng))
        return self._case

    def _use(self, trace: hlosum.Trace, other: Any, rng: random.Random) -> tuple[str, str]:
        """Everything that a user can ask of a trace. Returns the verdicts of diff and nan."""
        for record in trace.records:
            record.to_dict(), repr(record)
        reports = hlosum.diff(trace, other), nan_origin(trace), determinism.of_saved(trace)
        for report in (*reports, hlosum.diff(other, trace, rtol=1e-3)):
            str(report), json.loads(report.to_json())
        with redirect_stdout(io.StringIO()):
            terminal.show(trace)
        form = rng.choice(("html", "perfetto", "model-explorer", "csv"))
        hlosum.export(trace, self._folder / "export", form)
        trace.save(self._folder / "again.hsum")
        return reports[0].verdict, reports[1].verdict

    def trace(self, rng: random.Random) -> None:
        data = damaged((self._folder / "nan.hsum").read_bytes(), rng)
        assert hlosum.load(self._file(data)).records == self._nan.records, "misread"

    def sealed_trace(self, rng: random.Random) -> None:
        data = resealed((self._folder / "nan.hsum").read_bytes(), rng)
        self._use(hlosum.load(self._file(data)), rng.choice((self._nan, self._clean)), rng)

    def recording(self, rng: random.Random) -> None:
        trace = hlosum.load(self._copy("recording", damaged, rng))
        same, clean = self._use(trace, self._folder / "clean", rng)
        assert same != "same" and clean != "clean", f"wrong verdict: {same}, {clean}"

    def sealed_recording(self, rng: random.Random) -> None:
        self._use(hlosum.load(self._copy("recording", resealed, rng)), self._folder / "clean", rng)

    def xla_dump(self, rng: random.Random) -> None:
        trace = hlosum.load(self._copy(rng.choice(("xla", "xla-binary")), damaged, rng))
        same, clean = self._use(trace, self._folder / "xla-clean", rng)
        assert same != "same" and clean != "clean", f"wrong verdict: {same}, {clean}"

    @cached_property
    def _rewritten(self) -> tuple[str, Any]:
        module = hlosum.instrument(_step.lower(_X))
        return str(module), np.array(hlosum.run(module, [_X])[1].parts[0].words)

    def log(self, rng: random.Random) -> None:
        text, words = self._rewritten
        np.save(saved := io.BytesIO(), words)
        self._use(hlosum.decode(text, self._file(damaged(saved.getvalue(), rng))), self._nan, rng)

    def embedded_table(self, rng: random.Random) -> None:
        text, words = self._rewritten
        old = re.findall(r'hlosum.sites = "(.*?)"', text)[0]
        new = base64.b64encode(damaged_table(base64.b64decode(old), rng))
        words = words.copy()
        words[0, 1] = zlib.crc32(new)
        self._use(hlosum.decode(text.replace(old, new.decode()), words), self._nan, rng)

    def inputs(self, rng: random.Random) -> None:
        saved, how = io.BytesIO(), rng.choice((np.save, np.savez, np.savez_compressed, None))
        how(saved, _X) if how else saved.write(safetensors.numpy.save({"x": _X}))
        arrays = array_files.load(self._file(damaged(saved.getvalue(), rng)))
        if how in (np.savez, np.savez_compressed):  # the others have no checksum
            assert all(np.array_equal(each, _X) for each in arrays), "misread"

    @cached_property
    def _modules(self) -> list[bytes]:
        lowered = _step.lower(_X)
        return [
            *(write.serialise(lowered.compiler_ir(), form) for form in write.FORMS),
            bytes(jax.export.export(_step)(_X).serialize()),
            lowered.compiler_ir("hlo").as_serialized_hlo_module_proto(),
            lowered.compile().as_text().encode(),
        ]

    def module(self, rng: random.Random) -> None:
        write.serialise(hlosum.instrument(read(damaged(rng.choice(self._modules), rng))), "text")

    @cached_property
    def _bundle(self) -> bytes:
        hlosum.capture(_step, _X, to=self._folder / "bundle")
        return (self._folder / "bundle").read_bytes()

    def bundle(self, rng: random.Random) -> None:
        report = hlosum.replay(self._file(damaged(self._bundle, rng)))
        assert report.verdict == "same", f"wrong verdict: {report.verdict}"

    def sealed_bundle(self, rng: random.Random) -> None:
        old, out = zipfile.ZipFile(io.BytesIO(self._bundle)), io.BytesIO()
        chosen = rng.choice([name for name in old.namelist() if not name.endswith(".vhlo")])
        with zipfile.ZipFile(out, "w") as new:
            for name in old.namelist():
                change = resealed if name.endswith(".hsum") else damaged
                new.writestr(
                    name, change(old.read(name), rng) if name == chosen else old.read(name)
                )
        str(hlosum.replay(self._file(out.getvalue())))


TARGETS = [name for name in vars(Targets) if not name.startswith("_")]


def _hung(*_: object) -> None:
    raise KeyboardInterrupt(f"it took over {SECONDS} s")  # which no reader catches


def fuzz(targets: Targets, name: str, seeds: Iterable[int]) -> tuple[Counter[str], dict[str, str]]:
    """How many cases were refused, read or faulty; and one example of each fault, by its place."""
    outcomes: Counter[str] = Counter()
    findings: dict[str, str] = {}
    previous = signal.signal(signal.SIGVTALRM, _hung)
    for seed in seeds:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
        try:
            try:
                getattr(targets, name)(random.Random(seed))
                outcome = "read"
            except hlosum.HlosumError:
                outcome = "refused"
            grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak
            assert grown < GROWTH_KIB * (1024 if sys.platform == "darwin" else 1), "memory"
        except (Exception, KeyboardInterrupt) as error:
            if isinstance(error, KeyboardInterrupt) and not error.args:
                raise
            frames = traceback.extract_tb(error.__traceback__)
            ours = [f for f in frames if "-packages" not in f.filename and f.name != "_hung"][-1]
            place = f"{type(error).__name__} at {Path(ours.filename).name}:{ours.lineno}"
            findings.setdefault(place, f"seed {seed}: {str(error)[:120]}")
            outcome = "faulty"
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        outcomes[outcome] += 1
    signal.signal(signal.SIGVTALRM, previous)
    return outcomes, findings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*", default=TARGETS, help=", ".join(TARGETS))
    parser.add_argument("--cases", type=int, default=500, help="for each target")
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    given, faulty = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder:
        targets = Targets(Path(folder))
        for name in given.targets:
            outcomes, findings = fuzz(targets, name, range(given.seed, given.seed + given.cases))
            print(f"{name}: {dict(outcomes)}", flush=True)
            for place, example in findings.items():
                print(f"    {place}, {example}", flush=True)
            faulty += outcomes["faulty"]
    sys.exit(bool(faulty))


if __name__ == "__main__":
    main()
