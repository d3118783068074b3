"""The console as a person uses it: in a browser, on real sandboxes."""

import os
import re
import subprocess
import sys
from datetime import datetime

import httpx
import pytest
from e2b import Sandbox
from playwright.sync_api import expect

from tests.e2e.console.test_console_guards import ECHO
from tests.support.browser import MARKUP, in_both_browsers, signed_in, visiting
from tests.support.daemon import eventually, free_port
from tests.support.guest.actions import sh
from tests.support.images import busybox, cold, entry, publish, tar


@in_both_browsers
def test_sign_in_create_and_use_the_terminal(daemon, browser):
    with visiting(browser, daemon.url) as me:
        page = me.page
        page.goto("/console/sandboxes/new")
        me.sign_in("wrong")
        me.is_refused(403, "not this server's API key")
        me.sign_in()
        page.locator("[name=environment]").fill("WHO=wörld\nnonsense")
        assert page.evaluate("document.cookie") == ""
        me.press("Create")
        me.is_refused(400, "Environment, line 2: expected KEY=value")
        page.locator("[name=environment]").fill("WHO=wörld")
        me.press("Create")

        me.type(r"KEPT=$((6 * 7)); printf '\e[38;2;255;120;0m%s\e[0m\n' [$WHO]", "[wörld]")
        expect(page.locator("#terminal span", has_text="[wörld]")).to_have_css("color", "rgb(255, 120, 0)")
        page.set_viewport_size({"width": 700, "height": 700})
        me.type("until [ $(stty size | cut -d' ' -f2) -lt 90 ]; do sleep 0.1; done; echo fits$KEPT", "fits42")
        # Paste and print more bytes than the terminal's flow-control windows for input and output hold.
        me.type("echo go$KEPT; n=$(wc -c); yes $(seq -s '' 200) | head -c 200000; echo; echo got$n", "go42")
        paste = """text => {
            const clipboardData = new DataTransfer();
            clipboardData.setData("text/plain", text);
            document.activeElement.dispatchEvent(Object.assign(new Event("paste"), {clipboardData}));
        }"""
        page.evaluate(paste, ("é" * 499 + "\n") * 80)
        page.keyboard.press("Control+d")
        me.sees("got79920", "#terminal")

        page.reload()
        me.sees("got79920", "#terminal")
        me.press("Pause")
        me.sees("Paused", "#connection")
        me.press("Resume")
        me.type("echo still$KEPT", "still42")
        me.type("exit", "logout")
        me.press("Start a new shell")
        me.type("echo new$((1 + 1))$KEPT.", "new2.")

        me.answer("Kill", "Kill")
        me.sees("No sandboxes yet")
        me.press("Sign out")
        page.wait_for_url("**/sign-in")
        assert page.context.cookies() == []


@pytest.mark.parametrize("browser", ["firefox"], indirect=True)
def test_firefox_creates_a_sandbox_types_in_it_and_kills_it(daemon, me):
    me.open_tab("New sandbox")
    me.press("Create")
    me.type("echo fox$((6 * 7))", "fox42")
    me.answer("Kill", "Kill")
    me.sees("No sandboxes yet")
    assert daemon.api.get("/v2/sandboxes").json() == []


@in_both_browsers
def test_files_ports_processes_logs_and_policy(daemon, me, box):
    page, content = me.page, os.urandom(1 << 20)
    page.goto(f"/console/sandboxes/{box.sandbox_id}/files")
    me.answer("New folder", "Make it", name="ü #?%")
    me.open_tab("ü #?%")
    files = {"data.bin": content, f"{MARKUP}.html": MARKUP.encode()}
    chosen = [{"name": name, "mimeType": "text/html", "buffer": data} for name, data in files.items()]
    page.locator("#chosen-files").set_input_files(chosen)
    assert me.download("data.bin") == content
    me.answer("Delete data.bin", "Delete")
    me.sees("Deleted /home/user/ü #?%/data.bin")
    assert [each.name for each in box.files.list("ü #?%")] == [f"{MARKUP}.html"]
    me.open_tab(f"{MARKUP}.html")
    me.sees(MARKUP, ".source")

    pid = box.commands.run("exec python3 -m http.server 8080", background=True, timeout=0).pid
    me.open_tab("Ports")
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="Open port 8080").click()
    expect(opened.value.locator("body")).to_contain_text(".bashrc")
    assert opened.value.url == f"http://8080-{box.sandbox_id}.localhost:{daemon.port}/"
    assert opened.value.evaluate("localStorage.length") == 0
    opened.value.close()
    me.open_tab("Processes")
    me.sees("http.server", f"#process-{pid}")
    me.answer(f"End process {pid}", f"End process {pid}")
    expect(page.locator(f"#process-{pid}")).to_have_count(0)

    me.open_tab("Logs")
    sh(box, f"echo '{MARKUP}' > /dev/console", user="root")
    me.sees(MARKUP, "#serial-log")
    me.sees(MARKUP, "#event-log")
    me.open_tab("Metrics")
    me.sees(re.compile(r"Total [\d.]+ GiB"))

    def described():
        return daemon.api.get(f"/sandboxes/{box.sandbox_id}").json()

    me.open_tab("Network")
    page.locator("[name=denyOut]").fill("example.org\nnot/valid")
    me.press("Save the policy")
    me.is_refused(400, "Deny, line 2: must be an address")
    expect(page.locator("[name=denyOut]")).to_have_value("example.org\nnot/valid")
    page.locator("[name=denyOut]").fill("example.org")
    me.press("Save the policy")
    me.sees("Saved the network policy")
    me.sees(re.compile(r"internet\s*On, except for what is denied"), "#in-force")
    before = described()
    assert before["network"]["denyOut"] == ["example.org"]
    me.answer("Extend", "Extend", minutes="120")
    me.sees("Extended")
    added = datetime.fromisoformat(described()["endAt"]) - datetime.fromisoformat(before["endAt"])
    assert round(added.total_seconds() / 3600) == 2


def test_a_start_commands_output_is_shown_as_text(daemon, me, registry):
    box = cold(daemon, publish(registry, "greeter", busybox()), startCmd=f"echo '{MARKUP}'")
    me.page.goto(f"/console/sandboxes/{box.sandbox_id}/logs")
    me.sees(MARKUP, "#start-log")
    me.sees("exit status 0", "#start-command")


def test_what_a_forwarded_port_gets_from_the_browser_opens_nothing(daemon, me, box):
    box.files.write("echo.py", ECHO)
    box.commands.run("python3 echo.py", background=True, timeout=0)
    sh(box, "until curl -s localhost:8080; do sleep 0.1; done")
    command = [sys.executable, "-m", "aenvd.cli", "port-forward", box.sandbox_id, ":8080"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forwarder:
        try:
            address = forwarder.stdout.readline().split()[2]
            received = me.page.goto(f"http://{address}/").text()
            assert me.page.evaluate("localStorage.length") == 0
        finally:
            me.page.goto("about:blank")
            forwarder.terminate()
    headers = dict(line.split(": ", 1) for line in received.splitlines()[1:] if line)
    assert "aenvd_session_" in headers["Cookie"]
    replayed = {name: headers[name] for name in ("Cookie", "Accept")}
    assert box.sandbox_id not in httpx.get(f"{daemon.url}/console/sandboxes", headers=replayed).text
    me.page.goto("/console/sandboxes")
    me.sees(box.sandbox_id)


def test_a_missing_page_is_explained_and_a_lost_token_leads_to_sign_in(me):
    me.page.goto("/console/absent")
    me.is_refused(404, "The console has no such page")
    me.page.evaluate("localStorage.clear()")
    me.page.goto("/console/nodes", wait_until="commit")
    me.sign_in()
    me.page.wait_for_url("**/console/nodes")
    expect(me.page).to_have_title("Nodes · aenvd")


@pytest.mark.slow
def test_checkpoint_diff_fork_and_roll_back(me, box):
    page, tree = me.page, f"/console/sandboxes/{box.sandbox_id}/lineage"
    box.files.write("note", "first\n")
    page.goto(tree)
    me.answer("Checkpoint", "Take it", name=MARKUP)
    page.locator("#tree b", has_text=MARKUP).click()
    me.sees(MARKUP, "#point h2")
    chosen = page.url
    box.files.write("note", f"{MARKUP}\n")
    me.press("Show the diff")
    me.sees(f"-first+{MARKUP}", ".patch:has-text('/home/user/note')")

    page.goto(chosen)
    me.answer("Fork from here", "Fork")
    me.type("cat note", "first")
    assert box.sandbox_id not in page.url
    page.goto(chosen)
    expect(page.locator("#tree circle.running")).to_have_count(2)
    me.answer("Roll back", "Roll back")
    me.sees("Rolled back")
    assert box.files.read("note") == "first\n"

    me.answer("Snapshot", "Save", name="team/kept")
    me.sees("Saved snapshot team/kept:default")
    me.open_tab("Snapshots")
    me.open_tab("team/kept")
    me.sees("Memory", "#layers")
    me.answer("Delete", "Delete")
    me.sees("No snapshots yet")


@in_both_browsers
def test_the_list_is_live_and_acts_on_many(daemon, me):
    page, rows = me.page, me.page.locator("#sandboxes tbody tr")
    first = Sandbox.create(timeout=3600, metadata={"task": MARKUP})
    me.sees("Running 1", ".legend >> nth=0")
    me.sees(re.compile(r"Create [\d.]+ m?s at \d\d:\d\d:\d\d"), ".charts")
    # Give the charts a sample from a minute ago. Halfway to the newest one, an outage or a restart is a gap.
    add_earlier = """isOutage => {
        const [now] = JSON.parse(document.getElementById("samples").dataset.samples);
        const earlier = {...now, time: now.time - 60, creates: now.creates + (isOutage ? 0 : 9)};
        sessionStorage.setItem("aenvd.history", JSON.stringify([earlier]));
        if (isOutage) document.dispatchEvent(new Event("stale"));
        document.dispatchEvent(new Event("refreshed"));
    }"""
    for is_outage in (True, False):
        page.evaluate(add_earlier, is_outage)
        page.locator(".u-over").first.hover()
        me.sees("Running \N{EN DASH}", ".legend >> nth=0")
    me.sees("qemu" if "qemu" in daemon.settings["vmm"] else "firecracker", "#tiles")
    me.open_tab("Sandboxes")
    me.sees(MARKUP, "#sandboxes")
    (tick := page.get_by_label(f"Select {first.sandbox_id}")).check()
    second = Sandbox.create(timeout=3600)
    expect(rows).to_have_count(2)
    expect(tick).to_be_checked()
    expect(tick).to_be_focused()

    me.press("Pause")
    me.sees("Paused 1 sandbox")
    page.get_by_label("State").select_option("running")
    expect(rows).to_have_text([re.compile(second.sandbox_id)])
    page.get_by_label("State").select_option("")
    page.locator("h1").click()
    page.keyboard.type("/ONERROR")
    expect(rows).to_have_text([re.compile(first.sandbox_id)])
    page.keyboard.type("s")
    me.sees("No sandbox matches")
    me.sees("All sandboxes, without the filter: 1 running, 1 paused", "#counts")
    me.open_tab("Show all")

    page.set_viewport_size({"width": 390, "height": 800})
    me.press("Switch the theme")
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.get_by_label("Select all on this page").check()
    me.answer("Kill", "Kill")
    me.sees("Killed 2 sandboxes")
    eventually(lambda: daemon.api.get("/v2/sandboxes").json() == [])

    page.get_by_label("Search", exact=True).fill(second.sandbox_id)
    me.open_tab("Open its timeline")
    me.sees(re.compile(rf"{second.sandbox_id}\s*Ended"), "#summary")
    page.goto("/console/groups?key=task")
    page.locator("tr", has_text=MARKUP).get_by_role("link", name="ended").click()
    expect(page.get_by_role("link", name=second.sandbox_id)).to_have_count(0)
    me.open_tab(first.sandbox_id)
    me.sees("Killed", "#timeline")


def test_pull_tag_and_delete_a_template(daemon, me, registry):
    page = me.page
    me.open_tab("Templates")
    me.answer("Pull an image", "Pull", image=f"{registry.host}/absent")
    me.sees("No template was changed")
    me.open_tab("Overview")
    me.open_tab("Templates")
    me.sees("Failed", "#builds")
    image = publish(registry, "tools", busybox(), tar(entry("converted-by-no-other-test")))
    me.answer("Pull an image", "Pull", image=image, cpus="1", memory="256")
    me.sees("Converting layer 2 of 2", "#build-log")
    me.open_tab("Open the template")
    me.sees(re.compile(r"Disk.*MiB\s*100%", re.S), "#layers")
    me.answer("Tag", "Add", tags="stable")
    me.sees("stable", "#tags")
    me.answer("Remove the tag default", "Remove the tag default")
    expect(page.locator("#tags .chip")).to_have_text(["stable"])
    me.answer("Delete", "Delete")
    me.sees("Deleted the template")
    assert daemon.api.get("/templates/tools").status_code == 404


@pytest.mark.slow
@in_both_browsers
def test_the_terminal_and_transfers_work_over_tls(new_daemon, browser):
    new_daemon({"tls.addr": (address := f"127.0.0.1:{free_port()}")})
    box, content = Sandbox.create(timeout=3600), os.urandom(1 << 20)
    with signed_in(browser, f"https://{address}") as me:
        assert [cookie["secure"] for cookie in me.page.context.cookies()] == [True]
        me.visit(box)
        me.type("echo secure$((6 * 7))", "secure42")
        me.open_tab("Files")
        me.upload("data.bin", content)
        assert me.download("data.bin") == content
    assert box.files.read("data.bin", format="bytes") == content
