"""The console's pages for a training run: timelines, groups, and what a team owns."""

import re
from urllib.parse import quote

import httpx
import pytest
from e2b import Sandbox
from playwright.sync_api import expect

from aenvd.sandbox.history.entries import KEPT, Kind
from aenvd.tunnel import expose_in_thread
from tests.support.browser import MARKUP, signed_in
from tests.support.daemon import KEY, eventually

pytestmark = pytest.mark.long


def test_a_timeline_leads_to_output_and_diffs_and_outlasts_its_sandbox(daemon, me, box):
    def post(what, **body):
        daemon.api.post(f"/sandboxes/{box.sandbox_id}/{what}", json=body, timeout=200).raise_for_status()

    page = me.page
    me.visit(box, "timeline")
    post("runs?wait=60", cmd=f"echo '{MARKUP}' | tee answer; exit 3")
    post("checkpoints", name="answered")
    post("grade", cmd="wc -c /home/user/answer", paths=["/home/user/answer"])
    expect(page.locator("#timeline tbody th")).to_have_text(["Grade", "Checkpoint", "Run", "Created"])
    me.open_tab("What changed up to it")
    me.sees(f"+{MARKUP}", ".patch:has-text('/home/user/answer')")

    me.open_tab("Network")
    box.kill()
    me.sees("Ended", "#summary")
    me.forgive(404)
    me.sees("Killed", "#timeline")
    me.sees("Exit code 3", "#timeline")
    me.sees("answered", "#timeline")
    page.get_by_role("link", name="tee answer").press("Enter")
    me.sees(MARKUP, "#stdout")
    me.open_tab(f"Timeline of {box.sandbox_id}")
    me.open_tab("wc -c /home/user/answer")
    me.sees(f"{len(MARKUP) + 1} /home/user/answer", "#stdout")
    me.sees("/home/user/answer", "#carried")


def test_timeouts_push_no_other_change_out_of_a_timeline(daemon, me, box):
    path = f"/sandboxes/{box.sandbox_id}"
    checkpoint = daemon.api.post(f"{path}/checkpoints", json={}).raise_for_status().json()["checkpointID"]
    daemon.api.post(f"{path}/rollback", json={"checkpointID": checkpoint}).raise_for_status()
    daemon.api.put(f"{path}/network", json={"denyOut": ["0.0.0.0/0"]}).raise_for_status()
    for number in range(KEPT[Kind.UPDATE] + 10):
        daemon.api.post(f"{path}/timeout", json={"timeout": 3600 + number}).raise_for_status()
    past_the_limit = {"types": "sandbox.lifecycle.updated", "offset": KEPT[Kind.UPDATE] + 2}
    eventually(lambda: daemon.api.get(f"/events{path}", params=past_the_limit).json() == [])
    me.visit(box, "timeline")
    expect(me.page.locator("#timeline tbody th")).to_have_text(
        ["Network", "Rollback", "Checkpoint", "Created"]
    )
    expect(me.page.get_by_text("Only the latest")).to_have_count(0)


def test_groups_are_counted_listed_and_acted_on(daemon, me):
    page, name = me.page, f"a&b=%41 {MARKUP}"
    first, second, ended, outsider = (
        Sandbox.create(timeout=3600, metadata={"trial": value}) for value in (name, name, name, f"{name}2")
    )
    second.set_timeout(1)
    ended.kill()
    eventually(lambda: daemon.stops(second) == ["expired"])
    page.goto("/console/groups?key=trial")
    link = page.get_by_role("link", name=name, exact=True)
    counts = page.locator("tr", has=link).locator("td")
    expect(counts).to_have_text(["1", "1 1 expired", "1 1 killed"])
    link.click()
    expect(page.locator("#sandboxes tbody th a")).to_have_text([second.sandbox_id, first.sandbox_id])

    page.goto("/console/groups?key=trial")
    page.get_by_role("button", name=f"Resume all of trial={name}", exact=True).press("Enter")
    me.sees("Resumed 1 sandbox. 1 was running already.")
    me.answer(f"Kill all of trial={name}", "Kill all")
    expect(counts).to_have_text(["0", "0", "3 3 killed"])
    assert [each["sandboxID"] for each in daemon.api.get("/v2/sandboxes").json()] == [outsider.sandbox_id]


def test_volumes_secrets_and_services(daemon, me):
    me.open_tab("Volumes")
    me.answer("New volume", "Make it", name="data", quota="64")
    me.sees("of 64 MiB", "#list")
    me.answer("Delete data", "Delete")
    me.sees("No volumes yet")

    me.open_tab("Secrets")
    me.answer("New secret", "Store it", name="token", value="first")
    me.answer("Replace token", "Store it", value="second")
    me.sees("Stored the new value")
    expect(me.page.locator("[data-version='2']")).to_be_visible()
    me.press("Replace token")
    daemon.api.post("/secrets/token", json={"value": "third"}).raise_for_status()
    me.page.locator("#update [name=value]").fill("stale")
    me.page.keyboard.press("Enter")
    me.is_refused(409, "a newer value")
    assert daemon.api.get("/secrets/token").json()["currentVersion"] == 3
    me.page.keyboard.press("Escape")
    expect(me.page.locator("[data-version='3']")).to_be_visible()
    me.answer("Replace token", "Store it", value="fourth")
    expect(me.page.locator("[data-version='4']")).to_be_visible()
    me.answer("Delete token", "Delete")
    me.sees("No secrets yet")

    me.open_tab("Services")
    with expose_in_thread(daemon.url, KEY, "model", daemon.url):
        me.sees("model", "#list")
    me.sees("No service is on offer")


def test_a_team_gets_a_quota_and_a_key(daemon, me, browser):
    page = me.page
    me.open_tab("Teams")
    me.answer("New team", "Make it", name="vision")
    me.sees("Usage and quota")
    daemon.api.patch("/teams/vision", json={"quota": {"maxVcpus": 7}}).raise_for_status()
    me.answer("Change the quota", "Save", maxVcpus="9")
    me.is_refused(409, "vCPUs has changed")
    page.keyboard.press("Escape")
    me.answer("Change the quota", "Save", maxVcpus="", maxRunning="0")
    me.sees("Saved the quota")
    quota = daemon.api.get("/teams/vision/usage").json()["quota"]
    assert (quota["maxRunning"], quota["maxVcpus"]) == (0, 7)

    me.answer("New key", "Make it", name=MARKUP, days="2")
    expect(field := page.get_by_label("The new key")).to_have_value(re.compile("e2b_"))
    headers = {"X-API-Key": (key := field.input_value())}
    me.press("Done")
    assert httpx.post(f"{daemon.url}/v2/sandboxes", json={}, headers=headers).status_code == 429
    with signed_in(browser, daemon.url, key) as member:
        member.open_tab("Teams")
        member.open_tab("vision")
        member.sees(MARKUP, "#keys")
        expect(member.page.locator("main button")).to_have_count(0)
    me.answer(f"Revoke {MARKUP}", "Revoke")
    eventually(lambda: httpx.get(f"{daemon.url}/teams", headers=headers).status_code == 401)
    me.answer("Delete", "Delete")
    me.sees("Deleted the team")


def test_a_trainers_pages_work_by_keyboard_alone_and_show_markup_as_text(daemon, me):
    keys, box = me.page.keyboard, Sandbox.create(timeout=3600, metadata={MARKUP: MARKUP})
    command = f"echo '{MARKUP}' >&2"
    daemon.api.post(f"/sandboxes/{box.sandbox_id}/runs?wait=60", json={"cmd": command}).raise_for_status()
    me.page.goto(f"/console/groups?key={quote(MARKUP)}")
    me.press_by_keyboard(f"Pause all of {MARKUP}={MARKUP}")
    me.sees("Paused 1 sandbox.")
    for link in (MARKUP, box.sandbox_id, "Timeline"):
        me.open_by_keyboard(link)
    me.sees(f"{MARKUP} {MARKUP}", "#summary")
    box.kill()
    me.sees("Ended", "#summary")
    me.sees(f"{MARKUP} {MARKUP}", "#summary")
    me.open_by_keyboard(command)
    me.sees(MARKUP, "#stderr")

    me.open_by_keyboard("Secrets")
    me.press_by_keyboard("New secret")
    keys.type("typed")
    keys.press("Tab")
    keys.type(f"{MARKUP}\n")
    me.press_by_keyboard("Delete typed")
    me.press_by_keyboard("Delete")
    me.sees("No secrets yet")

    me.open_by_keyboard("Teams")
    me.press_by_keyboard("New team")
    keys.type("typed\n")
    me.press_by_keyboard("New key")
    keys.type(f"{MARKUP}\n")
    me.press_by_keyboard("Done")
    me.sees(MARKUP, "#keys")
    me.press_by_keyboard("Delete")
    me.sees("Delete the team typed?", "#confirm")
    keys.press("Tab")
    keys.press("Enter")
    me.sees("Deleted the team")
