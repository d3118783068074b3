import os
import shutil
from contextlib import ExitStack, contextmanager

import pytest
from e2b import Sandbox

from aenvd._util.files import locked
from tests.support.daemon import TIMEOUT, Daemon
from tests.support.teams import making_teams
from tests.support.terminal import Aenv


def check_for_leaks(daemon, *, keep_snapshots=False):
    if daemon.running:
        daemon.remove_everything(keep_snapshots=keep_snapshots)
        daemon.assert_nothing_leaked()


@contextmanager
def own_daemon(shared_daemon, tmp_path_factory, settings=None, environment=None, *, start=True):
    daemon = Daemon(tmp_path_factory.mktemp("own"), settings, environment)
    # A copy of a repository in which `base` has booted saves each of them a boot.
    # Its secrets are left out, since they are encrypted with a key that only the shared daemon has.
    # So is its `recovery` folder, which an earlier test may have left behind, empty.
    unshared = shutil.ignore_patterns("pins", "sweeps", "secrets", "recovery", ".*")
    with locked(shared_daemon.repository / ".swaps"):  # so that nothing is collected meanwhile
        shutil.copytree(shared_daemon.repository, daemon.repository, copy_function=os.link, ignore=unshared)
    try:
        yield daemon.start() if start else daemon
        check_for_leaks(daemon)
    finally:
        daemon.dispose()


@pytest.fixture(scope="session")
def shared_daemon(tmp_path_factory):
    daemon = Daemon(tmp_path_factory.mktemp("shared"))
    try:
        yield daemon.start()
    finally:
        daemon.dispose()


@pytest.fixture
def daemon(shared_daemon, monkeypatch):
    """The SDK points at it. The test fails if it leaks anything, or logs an error."""
    shared_daemon.use_in_sdk(monkeypatch)
    yield shared_daemon
    check_for_leaks(shared_daemon)


@pytest.fixture
def new_daemon(shared_daemon, tmp_path_factory, monkeypatch):
    """Starts daemons that a test may configure, stop or break. They are checked for leaks too."""
    with ExitStack() as cleanup:

        def start(settings=None, environment=None, *, prefix=()):
            made = own_daemon(shared_daemon, tmp_path_factory, settings, environment, start=False)
            daemon = cleanup.enter_context(made)
            daemon.command = [*prefix, *daemon.command]
            daemon.start().use_in_sdk(monkeypatch)
            return daemon

        yield start


@pytest.fixture
def box(daemon):
    return Sandbox.create(timeout=3600, request_timeout=TIMEOUT)


@pytest.fixture
def new_team(daemon):
    with making_teams(daemon) as make:
        yield make


@pytest.fixture
def aenv(daemon, tmp_path):
    return Aenv(tmp_path, daemon.url)
