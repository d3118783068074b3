"""What makes a new guest kit, and what makes templates boot anew."""

import shutil

import pytest

from aenvd.sandbox import kit
from tests.support.prepare import DEPS


@pytest.mark.parametrize(
    ("source", "boots_anew"),
    [("snap/native/ublk.c", False), ("vm/native/launcher.c", False), ("vm/guest/wire.c", True)],
)
def test_only_a_change_to_the_guests_code_changes_the_id(tmp_path, monkeypatch, source, boots_anew):
    before = kit.Kit.find(DEPS)
    for folder in ("snap/native", "vm/native", "vm/guest"):
        shutil.copytree(kit.SOURCES / folder, tmp_path / "sources" / folder)
    with (tmp_path / "sources" / source).open("a") as file:
        file.write("/* changed */\n")
    monkeypatch.setattr(kit, "SOURCES", tmp_path / "sources")
    (rebuilt := tmp_path / f"kit-{kit.kit_name(tmp_path)}").mkdir()
    shutil.copy(before.folder / "contents.json", rebuilt)
    assert rebuilt.name != before.folder.name
    assert (kit.Kit.find(tmp_path).id != before.id) == boots_anew
