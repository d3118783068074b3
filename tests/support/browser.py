"""Drives the console in Chromium or Firefox, as the system's packages have them.

Any error in the browser's log, a CSP violation included, fails the test.
"""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.daemon import KEY, TIMEOUT

MARKUP = "<img src=x onerror=alert(1)>"

in_both_browsers = pytest.mark.parametrize(
    "browser", ["chromium", pytest.param("firefox", marks=pytest.mark.slow)], indirect=True
)

_MILLISECONDS = 3000 * TIMEOUT
# In the lab, Chromium's GPU process crashes unless Skia's CPU-specific optimizations are off.
_CHROMIUM_FLAGS = ["--disable-gpu", "--disable-skia-runtime-opts"]
# Playwright turns off updates, reports and Safe Browsing. These turn off the rest of Firefox's own traffic.
_QUIET_FIREFOX = {
    "browser.region.network.url": "",
    "browser.topsites.contile.enabled": False,
    "dom.push.connection.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.dns.disablePrefetch": True,
    "network.trr.mode": 5,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
}


def _launch(playwright, name, folder):
    if name == "chromium":
        shim, source = f"{folder}/no_netlink.so", Path(__file__).with_name("no_netlink.c")
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", shim, source], check=True)
        return playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=_CHROMIUM_FLAGS,
            env={**os.environ, "LD_PRELOAD": shim},
        )
    # This channel drives an unpatched Firefox, over WebDriver BiDi.
    return playwright.firefox.launch(
        channel="moz-firefox",
        executable_path=shutil.which("firefox-esr"),
        # The panel that a download opens would take the keyboard's focus from the page.
        firefox_user_prefs={**_QUIET_FIREFOX, "browser.download.alwaysOpenPanel": False},
        # Without this variable, Firefox ignores `services.settings.server`.
        env={**os.environ, "MOZ_DISABLE_NONLOCAL_CONNECTIONS": "1"},
    )


@contextmanager
def running_browsers():
    """Yields a function that returns "chromium" or "firefox". Each is launched when it is first asked for."""
    with sync_playwright() as playwright, TemporaryDirectory() as folder, ExitStack() as cleanup:
        expect.set_options(timeout=_MILLISECONDS)

        @cache
        def browser_named(name):
            cleanup.callback((browser := _launch(playwright, name, folder)).close)
            return browser

        yield browser_named


class Visitor:
    """One browser tab, with the actions that a person takes in the console."""

    def __init__(self, context):
        context.set_default_timeout(_MILLISECONDS)
        self.page, self.errors = context.new_page(), []
        self.page.on("console", lambda line: line.type == "error" and self.errors.append(line.text))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self._is_firefox = context.browser.browser_type.name == "firefox"
        if self._is_firefox:  # which, unlike Chromium, logs no failed request
            self.page.on("response", self._note_failure)

    def _note_failure(self, response):
        if response.status >= 400:
            self.errors.append(f"{response.url} had a status of {response.status}")

    def sign_in(self, key=KEY):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def tab_to(self, name):
        """Press Tab until the link or button called `name` has the focus."""
        page, key = self.page, "Tab"
        target = page.get_by_role("link", name=name, exact=True).or_(
            page.get_by_role("button", name=name, exact=True)
        )
        expect(target.last).to_be_visible()
        for _ in range(100):
            if target.evaluate_all("all => all.includes(document.activeElement)"):
                return
            if page.locator("#terminal :focus").count():  # it keeps Tab for its shell, so leave and turn back
                page.keyboard.press("Control+.")
                key = "Shift+Tab"
            else:
                page.keyboard.press(key)
        pytest.fail(f"Tab does not reach {name}")

    def press_by_keyboard(self, name):
        self.tab_to(name)
        self.page.keyboard.press("Enter")

    def open_by_keyboard(self, name):
        with self.page.expect_navigation():
            self.press_by_keyboard(name)

    def upload(self, name, content):
        self.page.locator("#chosen-files").set_input_files(
            {"name": name, "mimeType": "a/b", "buffer": content}
        )

    def download(self, name):
        with self.page.expect_download() as download:
            self.press(f"Download {name}")
        return download.value.path().read_bytes()

    def answer(self, opener, verb, **fields):
        """Open a dialog, fill it in, and submit it."""
        self.press(opener)
        dialog = self.page.get_by_role("dialog")
        for name, value in fields.items():
            field = dialog.locator(f"[name={name}]")
            if self._is_firefox:  # over BiDi, filling a number field adds to its value
                field.clear()
            field.fill(value)
        dialog.get_by_role("button", name=verb, exact=True).click()

    def open_tab(self, name):
        with self.page.expect_navigation():
            self.page.get_by_role("link", name=name, exact=True).click()

    def sees(self, text, within="body"):
        expect(self.page.locator(within)).to_contain_text(text)

    def is_refused(self, status, text):
        """Expect an error on the page. Every failed request is logged, so drop this one from `errors`."""
        self.sees(text)
        assert re.search(f"status of {status}", self.errors.pop())

    def forgive(self, status):
        """Drop the log's lines about requests that were rightly refused, such as a poll for what has gone."""
        self.errors[:] = [line for line in self.errors if f"status of {status}" not in line]

    def visit(self, sandbox, tab=""):
        self.page.goto(f"/console/sandboxes/{sandbox.sandbox_id}/{tab}".removesuffix("/"))

    def is_not_offered(self, name):
        expect(self.page.get_by_role("button", name=name, exact=True)).to_have_count(0)

    def type(self, command, answer):
        self.page.locator("#terminal[data-state=attached]").click()
        # Inserting text is quicker than typing it, but over BiDi the terminal gets no event for it.
        (self.page.keyboard.type if self._is_firefox else self.page.keyboard.insert_text)(command)
        self.page.keyboard.press("Enter")
        self.sees(answer, "#terminal")


@contextmanager
def visiting(browser, url):
    # A daemon's own certificate is self-signed.
    with browser.new_context(base_url=url, ignore_https_errors=url.startswith("https:")) as context:
        yield (visitor := Visitor(context))
        assert visitor.errors == [], visitor.errors


@contextmanager
def signed_in(browser, url, key=KEY):
    with visiting(browser, url) as visitor:
        visitor.page.goto("/")
        visitor.sign_in(key)
        visitor.page.wait_for_url("**/console/")
        yield visitor


def signed_in_client(url, key=KEY):
    """Return an HTTP client that has signed in, and sends the session's cookie and token."""
    client = httpx.Client(base_url=url, timeout=TIMEOUT)
    client.headers["X-CSRF-Token"] = client.post("/console/sign-in", data={"key": key}).json()["token"]
    return client


def copy_of_session(client, url):
    """Return a client with `client`'s cookie and token, which keeps them even after a sign-out."""
    [(name, value)] = client.cookies.items()
    headers = {"Cookie": f"{name}={value}", "X-CSRF-Token": client.headers["X-CSRF-Token"]}
    return httpx.Client(base_url=url, headers=headers, timeout=TIMEOUT)
