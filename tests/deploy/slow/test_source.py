"""The package, installed far from the checkout."""

import sys

import pytest

from tests.deploy.project import copy_checkout, run
from tests.deploy.slow import outside
from tests.deploy.slow.steps import assert_console_is_whole, lend_debian, main_job
from tests.support.daemon import KEY, Daemon


def _pip(venv, *arguments):
    run(*outside.online(venv / "bin/pip", "--quiet", *arguments), env=outside.ENVIRONMENT)


def _wheel(venv, checkout):
    _pip(venv, "wheel", "--no-deps", "--wheel-dir", venv.parent, checkout)
    [wheel] = venv.parent.glob("aenvd-*.whl")
    return f"{wheel}[server]"


def _git_url(venv, checkout):
    author = ["-c", "user.name=tests", "-c", "user.email=tests@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message=All of it"]):
        run("git", *command, cwd=checkout)
    return f"aenvd[server] @ git+file://localhost{checkout}"  # older pips need the host


@pytest.mark.parametrize("requirement", [_wheel, _git_url])
def test_it_runs_the_main_job(requirement, tmp_path, monkeypatch, use_in_sdk):
    venv, checkout, deps = tmp_path / "venv", copy_checkout(tmp_path / "checkout"), tmp_path / "deps"
    run(sys.executable, "-m", "venv", venv)
    _pip(venv, "install", requirement(venv, checkout))
    run("rm", "-r", checkout)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tests.support.daemon.AENVD", [venv / "bin/aenvd"])
    lend_debian(deps)
    own = {"AENV_HOME_PATH": str(tmp_path / "home"), "AENV_DEPS_PATH": str(deps), "AENV_VMM": "qemu-tcg"}
    run(*outside.online(venv / "bin/aenvd", "setup"), env=outside.ENVIRONMENT | own)
    daemon = Daemon(tmp_path / "home", environment={"AENV_DEPS_PATH": str(deps)}).start()
    try:
        use_in_sdk(daemon.port, KEY)
        main_job()
        assert_console_is_whole(daemon.port)
        assert daemon.take_errors() == []
    finally:
        daemon.stop()
