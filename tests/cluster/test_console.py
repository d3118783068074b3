"""The console in a browser, at a gateway."""

import os

import pytest
from e2b import Volume
from playwright.sync_api import expect

from tests.support.browser import running_browsers, signed_in
from tests.support.cluster import await_ready, create_on
from tests.support.daemon import free_port

pytestmark = pytest.mark.slow


@pytest.fixture
def browser():
    with running_browsers() as browser_named:
        yield browser_named("chromium")


def test_terminals_files_and_groups_work_through_a_gateway_over_tls(cluster, browser):
    gateway = cluster.new_gateway({"tls.addr": (address := f"127.0.0.1:{free_port()}")}).start()
    await_ready(gateway, *cluster.nodes)
    boxes = [create_on(node, metadata={"trial": "both"}) for node in cluster.nodes]
    volume, content = Volume.create("data"), os.urandom(1 << 20)
    with signed_in(browser, f"https://{address}") as me:
        me.sees("2 running", "#tiles")
        for box in boxes:
            me.visit(box)
            me.type("echo relayed$((6 * 7))", "relayed42")
        for owner in (f"sandboxes/{boxes[0].sandbox_id}", f"volumes/{volume.volume_id}"):
            me.page.goto(f"/console/{owner}/files")
            me.upload("data.bin", content)
            assert me.download("data.bin") == content

        me.page.goto("/console/groups?key=trial")
        counts = me.page.locator("#group-both td")
        expect(counts).to_have_text(["2", "0", "0"])
        me.press("Pause all of trial=both")
        expect(counts).to_have_text(["0", "2 2 paused", "0"])
    assert gateway.api.get("/sandboxes/groups").json() == {"keys": {"trial": 2}, "groups": []}
    assert gateway.take_errors() == []
    gateway.stop()


def test_a_drain_completes_and_a_policy_a_shell_and_a_timeline_follow(cluster, daemon, browser):
    box, paused = create_on(cluster.first), create_on(cluster.first)
    paused.pause()
    route, card = f"/sandboxes/{box.sandbox_id}", f"[id='node-{cluster.first.id}']"
    daemon.api.post(f"{route}/runs?wait=60", json={"cmd": "echo $((6 * 7))"}).raise_for_status()
    with signed_in(browser, daemon.url) as me:
        me.visit(box)
        me.type("KEPT=$((6 * 7)); echo set$KEPT", "set42")
        me.open_tab("Network")
        me.page.locator("[name=denyOut]").fill("example.test")
        me.press("Save the policy")
        me.sees("example.test", "#in-force")

        me.open_tab("Nodes")
        me.sees("1 running, 1 paused", card)
        me.page.locator(f"{card} button").click()
        me.page.get_by_role("dialog").get_by_role("button", name="Drain").click()
        me.sees("0 running, 0 paused", card)
        me.sees("1 running, 1 paused", f"[id='node-{cluster.second.id}']")
        assert cluster.first.sandbox_ids() == []
        assert sorted(cluster.second.sandbox_ids()) == sorted([box.sandbox_id, paused.sandbox_id])
        assert daemon.api.get(route).json()["network"]["denyOut"] == ["example.test"]
        me.press("Stop draining")
        me.sees("Ready", card)
        for name, text in [("Templates", "base"), ("Teams", "default")]:
            me.open_tab(name)
            me.sees(text, "main")

        me.visit(box)
        me.type("echo moved$KEPT", "moved42")
        me.open_tab("Timeline")
        me.sees("Moved", "#timeline")
        box.kill()
        me.sees("Ended", "#summary")
        me.open_tab("echo $((6 * 7))")
        me.sees("42", "#stdout")
