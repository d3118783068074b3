"""The console's pages on a busy node: what they count and plot, and how much they ask for."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import time

import pytest
from e2b import Sandbox, SandboxException, TimeoutException
from playwright.sync_api import expect

from tests.support.browser import signed_in
from tests.support.daemon import SMALL_GUESTS, Daemon
from tests.support.guest.actions import sh
from tests.support.many_paused import GROUP_SIZE, copy_paused

pytestmark = pytest.mark.slow


def expect_legend(me, title, *entries):
    chart = me.page.locator(".chart", has=me.page.get_by_role("heading", name=title, exact=True))
    expect(chart.locator(".legend li")).to_have_text(list(entries))


def test_the_overview_plots_starts_queueing_failures_and_memory(new_daemon, browser):
    daemon = new_daemon({**SMALL_GUESTS, "orchestrator.max_running_sandboxes": 1})
    Sandbox.create().kill()  # before the page opens, so it is not plotted
    with signed_in(browser, daemon.url) as me, ThreadPoolExecutor(1) as clients:
        expect_legend(me, "Starts per minute", "Created 0", "Resumed 0")
        box = Sandbox.create(timeout=3600)
        box.pause()
        box.connect()
        assert daemon.api.post("/v2/sandboxes", json={}).status_code == 429
        expect_legend(me, "Starts per minute", "Created 1", "Resumed 1")
        expect_legend(me, "Failures per minute", "Failed creates 0", "Refused 1", "Crashed 0")
        expect_legend(me, "Memory", re.compile(r"Used [\d.]+ MiB"), "Promised 256 MiB", re.compile("iB"))

        # With a second team, a start on a full node waits for room.
        daemon.api.post("/teams", json={"name": "second"}).raise_for_status()
        waiting = clients.submit(Sandbox.create, timeout=3600)
        expect_legend(me, "Queueing", "Queued 1", "Starting 0")
        me.sees("0 starting, 1 queued", "#tiles")
        with suppress(SandboxException, TimeoutException):
            sh(box, "echo c > /proc/sysrq-trigger", user="root")
        waiting.result()
        expect_legend(me, "Queueing", "Queued 0", "Starting 0")
        me.sees("Crashed 1", ".charts")
        expect_legend(me, "Sandboxes by state", "Running 1", "Paused 1")
        # A minute after the last start, the rate is back at nothing.
        expect_legend(me, "Starts per minute", "Created 0", "Resumed 0")


def test_every_page_that_counts_is_right_and_bounded_with_10000_paused(tmp_path, browser, monkeypatch):
    daemon, sizes = Daemon(tmp_path / "home", SMALL_GUESTS), []
    daemon.use_in_sdk(monkeypatch)
    try:
        daemon.start()
        Sandbox.create().pause()
        copy_paused(daemon, 10_000)
        Sandbox.create(timeout=3600, metadata={"task": "task-7"})
        with signed_in(browser, daemon.url) as me:
            page, rows = me.page, me.page.locator("#results tbody tr")

            def open_page(name, text):
                me.open_tab(name)
                me.sees(text, "main")
                sizes.append(len(page.content()))

            open_page("Overview", re.compile(r"1 running\s*10,000 paused"))
            open_page("Nodes", "1 running, 10,000 paused")
            open_page("Teams", "default")
            open_page(
                "default",
                re.compile(r"Running sandboxes\s*1, with no limit.*Paused sandboxes\s*10,000", re.S),
            )
            open_page("Sandboxes", "1 running, 10,000 paused")
            expect(rows).to_have_count(50)
            first = set(rows.locator("th a").all_inner_texts())
            open_page("Next", "Previous")
            assert len(first | set(rows.locator("th a").all_inner_texts())) == 100

            open_page("Groups", f"the newest 200 of {10_000 // GROUP_SIZE} groups")
            expect(rows).to_have_count(200)
            expect(rows.first.locator("td")).to_have_text(["1", f"{GROUP_SIZE} {GROUP_SIZE} paused", "0"])
            open_page("task-7", "Only the group task=task-7")
            expect(rows).to_have_count(GROUP_SIZE + 1)

            groups = daemon.api.get("/sandboxes/groups?key=task").json()
            assert groups["keys"] == {"task": 10_001, "run": 10_000}
            assert sum(group["paused"]["paused"] for group in groups["groups"]) == 10_000

            # The kills fill more than one page of events.
            for _ in range(2):
                for each in daemon.api.get("/v2/sandboxes?state=paused&limit=60").json():
                    daemon.api.delete(f"/sandboxes/{each['sandboxID']}").raise_for_status()
            page.goto("/console/groups?key=run")
            expect(rows.locator("td")).to_have_text(["0", "9,880 9,880 paused", "120 120 killed"])
        assert max(sizes) < 500_000
        assert daemon.take_errors() == []
    finally:
        daemon.dispose()


def test_the_templates_page_lists_builds_once_a_minute_and_not_at_each_poll(daemon, me):
    def listings():
        counts = re.findall(
            r'aenvd_request_seconds_count{.*route="/builds".*} (\S+)', daemon.api.get("/metrics").text
        )
        return sum(map(float, counts))

    me.open_tab("Templates")
    me.sees("base", "#list")
    before = listings()
    daemon.api.post("/v3/templates", json={"name": "asked-for"}).raise_for_status()
    for _ in range(2):
        me.page.wait_for_event("requestfinished", lambda request: "x-poll" in request.headers)
    assert listings() == before > 0
    me.page.clock.set_system_time(time() + 60)
    me.sees("asked-for", "#builds")
    assert listings() == before + 1
