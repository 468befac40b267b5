import io
import json
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlosum
from hlosum.formats import limits

X = np.linspace(-1, 1, 12).astype(jnp.bfloat16).reshape(3, 4)


def dropout(x, key, unused):
    return jnp.where(jax.random.bernoulli(key, 0.5, x.shape), x.T.T, 0)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "dropout.hbundle"
    hlosum.capture(dropout, X, jax.random.key(7), 1.0, to=path, exclude="name:threefry|uniform")
    return path


def edited(bundle, path, changes):
    with zipfile.ZipFile(bundle) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, data in ({n: old.read(n) for n in old.namelist()} | changes).items():
            if data is not None:
                new.writestr(name, data)
    return path


def npy(array, **keywords):
    np.save(file := io.BytesIO(), array, **keywords)
    return file.getvalue()


def manifest(**changes):
    fields = {
        "format": "hlosum-bundle",
        "version": 2,
        "inputs": 2,
        "results": 1,
        "compiler_options": {},
    }
    return {"manifest.json": json.dumps(fields | changes)}


@pytest.mark.core
def test_a_bundle_replays_with_its_random_state(bundle, tmp_path):
    report = hlosum.replay(bundle)
    assert (report.verdict, report.observer_effect) == ("same", False)
    assert len(report.b.records) == report.coverage.records
    other = edited(bundle, tmp_path / "b", {"inputs/1.npy": npy(np.uint32([0, 8]))})
    assert hlosum.replay(other).causes[0].kind == "argument"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (manifest(version=3), "upgrade hlosum"),
        (manifest(format="other"), "not an hlosum bundle"),
        (manifest(inputs=10**12), "not an hlosum bundle"),
        (manifest(compiler_options={"xla_dump_to": "elsewhere"}), "cannot hold the option"),
        ({"manifest.json": "[]"}, "not an hlosum bundle"),
        ({"module.vhlo": None}, "not an hlosum bundle"),
        ({"module.vhlo": b"no module"}, "does not parse"),
        ({"expected.hsum": b"no trace"}, "not an hlosum trace"),
        ({"inputs/1.npy": npy(np.array([{}, {}]), allow_pickle=True)}, "not an hlosum bundle"),
        ({"inputs/1.npy": npy(np.zeros(3))}, "must be uint32"),
    ],
)
def test_a_bad_bundle_gets_a_clear_error(bundle, tmp_path, changes, message):
    with pytest.raises(hlosum.InputError, match=message):
        hlosum.replay(edited(bundle, tmp_path / "bad", changes))


def test_damage_never_changes_the_verdict(tmp_path):
    hlosum.capture(jnp.negative, X, to=(path := tmp_path / "a"))
    data, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for trial in range(60):
        damaged = bytearray(data)
        at = random.integers(len(data))
        damaged[at] ^= 1 << random.integers(8)
        path.write_bytes(damaged if trial % 3 else data[:at])
        try:
            assert hlosum.replay(path).verdict == "same"  # it hit a date, or the like
        except hlosum.InputError:
            refused += 1
    assert refused > 40


def test_a_member_cannot_leave_the_bundle(bundle, tmp_path, monkeypatch):
    (inner := tmp_path / "inner").mkdir()
    monkeypatch.chdir(inner)
    assert hlosum.replay(edited(bundle, inner / "b", {"../escaped": b"x"})).verdict == "same"
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["b", "inner"]


def test_decompressed_size_is_limited(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FILE_BYTES", 2**20)
    with pytest.raises(hlosum.LimitError):
        hlosum.replay(edited(bundle, tmp_path / "b", {"inputs/0.npy": bytes(2**22)}))


def test_a_callback_cannot_be_bundled(tmp_path):
    with pytest.raises(hlosum.InputError, match="calls back"):
        hlosum.capture(lambda x: jax.pure_callback(np.sin, x, x), X, to=tmp_path / "a")
    assert not list(tmp_path.iterdir())
