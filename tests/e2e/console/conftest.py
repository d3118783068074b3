import pytest

from tests.support.browser import running_browsers, signed_in


# Playwright keeps an event loop running in this thread, so it must not outlast a module that uses it.
@pytest.fixture(scope="module")
def browser_named():
    with running_browsers() as browser_named:
        yield browser_named


@pytest.fixture
def browser(request, browser_named):
    """Chromium, unless the test names its browsers, as `in_both_browsers` does."""
    return browser_named(getattr(request, "param", "chromium"))


@pytest.fixture
def me(daemon, browser):
    with signed_in(browser, daemon.url) as visitor:
        yield visitor
