import os
import shutil
from contextlib import ExitStack

import pytest
from e2b import Sandbox

from tests.support.daemon import PATIENCE, Daemon


def _dispose(daemon):
    try:
        if daemon.running:
            daemon.stop()
    finally:
        if daemon.running:
            daemon.process.kill()
        print(daemon.log_path.read_text()[-6000:])
        shutil.rmtree(daemon.home)


def _check_for_leaks(daemon):
    if daemon.running:
        daemon.remove_everything()
        daemon.assert_nothing_leaked()


@pytest.fixture(scope="session")
def shared_daemon(tmp_path_factory):
    daemon = Daemon(tmp_path_factory.mktemp("shared"))
    try:
        yield daemon.start()
    finally:
        _dispose(daemon)


@pytest.fixture
def daemon(shared_daemon, monkeypatch):
    """The SDK points at it. The test fails if it leaks anything, or logs an error."""
    shared_daemon.use_in_sdk(monkeypatch)
    yield shared_daemon
    _check_for_leaks(shared_daemon)


@pytest.fixture
def new_daemon(shared_daemon, tmp_path_factory, monkeypatch):
    """Starts daemons that a test may configure, stop or break. They are checked for leaks too."""
    with ExitStack() as cleanup:

        def start(settings=None, environment=None):
            daemon = Daemon(tmp_path_factory.mktemp("own"), settings, environment)
            # A copy of a repository in which `base` has booted saves each of them a boot.
            unshared = shutil.ignore_patterns("pins", "sweeps", ".*")
            shutil.copytree(
                shared_daemon.repository, daemon.repository, copy_function=os.link, ignore=unshared
            )
            cleanup.callback(_dispose, daemon)
            cleanup.callback(_check_for_leaks, daemon.start())
            daemon.use_in_sdk(monkeypatch)
            return daemon

        yield start


@pytest.fixture
def box(daemon):
    return Sandbox.create(timeout=3600, request_timeout=PATIENCE)
