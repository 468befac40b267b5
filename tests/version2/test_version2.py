"""Files of format version 2, which must open in every release from the one that has it."""

from pathlib import Path

import pytest

import hlosum
from hlosum.formats import site_codec
from tests.version2 import frozen

pytestmark = pytest.mark.core
HERE = Path(__file__).parent


class TestEachKind(frozen.EachKind):
    folder, first, last = HERE, 0x60C3BBC192D1A400, 0x6DA235AE0E65DEF4


def test_a_site_table_of_a_later_version_gets_one_line(monkeypatch):
    table = hlosum.load(HERE / "model.hsum").tables[0]
    with monkeypatch.context() as patch:
        patch.setattr(site_codec, "VERSION", 3)
        data = site_codec.encode(table)
    with pytest.raises(hlosum.InputError, match=r"^[^\n]*version 3[^\n]*upgrade hlosum$"):
        site_codec.decode(data)
