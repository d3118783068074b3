"""A pytest plugin that runs the tests which tests/lab/suite.py hands it, and reports each as it ends.

The two share only a folder. This appends lines of JSON to `events`, and reads `batch-0`, `batch-1` and so on.
It keeps touching `events`, which tells a long test from a lab that has hung.
"""

import itertools
import json
import threading
import time
from pathlib import Path

import pytest

_WORST_FIRST = ("failed", "skipped", "passed")
_HEARTBEAT_SECONDS = 2


def pytest_addoption(parser):
    parser.addoption("--exchange", type=Path, help="the folder that is shared with tests/lab/suite.py")


def pytest_configure(config):
    if config.option.exchange:
        config.pluginmanager.register(_Worker(config.option.exchange))


def _explanation(report):
    if report.skipped:
        return report.longrepr[2].removeprefix("Skipped: ")
    return report.longreprtext


class _Worker:
    def __init__(self, folder):
        self._folder, self._reports = folder, []

    def _tell(self, **event):
        with (self._folder / "events").open("a") as events:
            events.write(json.dumps(event) + "\n")

    def _send_heartbeats(self):
        while True:
            (self._folder / "events").touch()
            time.sleep(_HEARTBEAT_SECONDS)

    def _batches(self):
        for number in itertools.count():
            self._tell(event="idle", batch=number)
            while not (path := self._folder / f"batch-{number}").exists():
                time.sleep(0.02)
            if not (batch := json.loads(path.read_text())):
                return
            yield batch

    def pytest_collection_modifyitems(self, config, items):
        """A test's own time limit is meant to lengthen the usual one, so it must not shorten the lab's."""
        for item in items:
            if (limit := item.get_closest_marker("timeout")) and limit.args[0] < config.option.timeout:
                item.add_marker(pytest.mark.timeout(config.option.timeout), append=False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        items = {item.nodeid: item for item in session.items}
        for batch in self._batches():
            tests = [items[name] for name in batch]
            # Giving the session as the last test's `nextitem` keeps the session's fixtures alive, and tears
            # down those of this file and folder.
            for test, following in itertools.pairwise([*tests, session]):
                test.config.hook.pytest_runtest_protocol(item=test, nextitem=following)
        return True

    def pytest_runtest_logstart(self):
        self._reports = []

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)

    def pytest_runtest_logfinish(self, nodeid):
        outcome = min((report.outcome for report in self._reports), key=_WORST_FIRST.index)
        parts = [_explanation(report) for report in self._reports if report.outcome == outcome]
        if outcome == "failed":
            parts += [f"--- {title} ---\n{text}" for title, text in self._reports[-1].sections]
        self._tell(event="ended", test=nodeid, outcome=outcome, output="\n".join(parts).strip())
