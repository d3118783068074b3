"""A volume's files in the console."""

import os

import pytest
from e2b import Sandbox, Volume
from playwright.sync_api import expect

from tests.support.browser import MARKUP, in_both_browsers, signed_in
from tests.support.guest.actions import sh


@in_both_browsers
def test_a_volumes_files_are_browsed_and_changed_by_keyboard(daemon, me):
    volume, content, folder = Volume.create("data"), os.urandom(1 << 20), "ü #?%"
    me.open_by_keyboard("Volumes")
    me.open_by_keyboard("data")
    me.press_by_keyboard("New folder")
    me.page.keyboard.type(f"{folder}\n")
    me.open_by_keyboard(folder)
    me.sees("This folder is empty")
    me.tab_to("Upload")
    me.upload("data.bin", content)
    assert me.download("data.bin") == content
    assert volume.read_file(f"/{folder}/data.bin", format="bytes") == content
    me.upload(f"{MARKUP}.html", MARKUP.encode())
    me.sees(f"Uploaded {MARKUP}.html")
    me.press_by_keyboard("Delete data.bin")
    me.sees("It cannot be brought back", "#confirm")
    me.press_by_keyboard("Delete")
    me.sees(f"Deleted /{folder}/data.bin")
    assert [each.name for each in volume.list(f"/{folder}")] == [f"{MARKUP}.html"]
    me.open_by_keyboard(f"{MARKUP}.html")
    me.sees(MARKUP, ".source")


@pytest.mark.slow
def test_a_guest_sees_uploads_and_its_own_files_and_links_are_shown(daemon, me, tmp_path):
    page, volume = me.page, Volume.create("data")
    box = Sandbox.create(timeout=3600, volume_mounts={"/data": volume})
    script = "cd /data; echo old > kept; chown 7:8 kept; chmod 750 kept; mkfifo pipe; ln -s tree/deep link"
    sh(box, script, user="root")
    page.goto(top := f"/console/volumes/{volume.volume_id}/files")
    me.upload("kept", b"new")
    me.press("Replace")
    me.sees("Uploaded kept")
    (tmp_path / "tree/deep").mkdir(parents=True)
    for name in ("top", "deep/leaf"):
        (tmp_path / "tree" / name).write_text(name)
    page.locator("#chosen-folder").set_input_files(tmp_path / "tree")
    me.sees("Uploaded 2 files")
    seen = sh(box, "cd /data; cat kept link/leaf; stat -c ' %u:%g %a' kept", user="root")
    assert seen == "newdeep/leaf 7:8 750"

    me.open_tab("pipe")
    me.sees("This has no content")
    me.is_not_offered("Download")
    page.goto(top)
    me.open_tab("link")
    me.open_tab("leaf")
    me.sees("deep/leaf", ".source")
    volume.remove("/tree")
    me.sees("no such file", "#problem")
    me.open_tab("Go to the top folder")
    expect(page.locator("#browser tbody th a")).to_have_text(["kept", "link", "pipe"])


@pytest.mark.slow
def test_a_full_volume_and_a_read_only_key_are_told_why(daemon, browser, new_team):
    member = new_team()
    id = member.api.post("/volumes", json={"name": "small", "quotaMB": 1}).json()["volumeID"]
    with signed_in(browser, daemon.url, member.key) as me:
        me.page.goto(f"/console/volumes/{id}/files")
        me.upload("large", bytes(2 << 20))
        me.sees("large was not uploaded", "#toasts")
        me.sees("quota", "#toasts")
        me.errors[:] = [line for line in me.errors if "Failed to load resource" not in line]
    with signed_in(browser, daemon.url, member.colleague(readOnly=True).key) as me:
        me.open_tab("Volumes")
        me.sees("small", "#list")
        expect(me.page.locator("#list a")).to_have_count(0)
        me.page.goto(f"/console/volumes/{id}/files")
        me.sees("A read-only key cannot look inside a volume")
