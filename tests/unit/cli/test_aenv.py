"""`aenv` with no daemon: its help, its settings, and a mock gateway's replies."""

import json
import subprocess
import sys

import pytest

from aenvd.cli.commands.logs import new_lines
from aenvd.cli.terminal.attachment import exit_status
from aenvd.cli.terminal.tty import Escape
from aenvd.vm.agent_client.processes import ProcessExit
from tests.support.daemon import free_port
from tests.support.servers.relay import serving
from tests.support.servers.scripted import ScriptedServer
from tests.support.terminal import Aenv

IDS = ["abc1" + "a" * 16, "abc2" + "a" * 16]


@pytest.fixture
def aenv(tmp_path):
    return Aenv(tmp_path)


@pytest.fixture
def gateway():
    """A mock gateway whose list of sandboxes has two pages, and reports two nodes as missing."""

    def answer(request):
        if not request.path.startswith("/v2/sandboxes"):
            return 200, {}, b"<html>"
        is_last = "nextToken=more" in request.path
        headers = {"X-Missing-Nodes": "n1,n2", **({} if is_last else {"X-Next-Token": "more"})}
        return 200, headers, json.dumps([{"sandboxID": IDS[is_last]}]).encode()

    with serving(ScriptedServer(None, answer)) as front:
        yield front


def test_help_imports_only_click(aenv):
    result = aenv.run("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("| ")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported and imported.isdisjoint({"httpx", "rich", "trio", "aenvd.cli.commands"})
    assert "port-forward" in result.stdout


def test_every_command_loads_without_the_daemons_dependencies():
    script = """
import sys
sys.modules.update(dict.fromkeys(["trio", "attrs", "quart", "hypercorn", "psutil", "werkzeug", "wsproto"]))
import click
from aenvd.cli.root import aenv
context = click.Context(aenv)
print(*(name for name in aenv.list_commands(context) if aenv.get_command(context, name).help))
"""
    names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"cn", "ls", "rm", "snap", "templates", "nodes", "completion"} <= set(names)


@pytest.mark.parametrize(
    "line, words",
    [
        ("lsit", "did you mean 'list'"),
        ("start base --cpu-count 2", "need --cold"),
        ("start --cold a --disk-size-mb 1000", "multiple of 1024"),
        ("pull a --probe 80 --ready-cmd true", "only one of"),
        ("pull a -d --timeout 5", "only one of"),
        ("build --name a", "either a Dockerfile or --compose"),
        ("kill", "either IDs or --metadata"),
        ("pause abc --metadata a=b", "either IDs or --metadata"),
        ("kill --metadata=", "must look like KEY=VALUE"),
        ("kill --metadata job", "must look like KEY=VALUE"),
        ("ls --metadata =7", "must look like KEY=VALUE"),
        ("kill --metadata a=1 --metadata a=2", "given twice"),
        ("start base -v data:/data:ro", "takes no options"),
        ("start base --grant model:http", "from 1 to 65535"),
        ("durability abc off pause", "or only `off`"),
        ("grade abc -p /a -f nothing:/a true", "no file or folder"),
        ("diff abc --repo=", "absolute path"),
        ("key create", "with --team"),
        ("key create --team=", "a team's name or ID"),
        ("expose a http://localhost:1 --team a", "one of that team's keys"),
        ("timeout abc", "number of seconds"),
        ("port-forward a 80:http", "LOCAL:PORT"),
        ("completion", "bash, zsh, fish; see `aenv completion --help`"),
    ],
)
def test_a_usage_error_is_one_line(aenv, line, words):
    assert words in aenv.fails(*line.split(), status=2)


def test_names_are_utf8_in_any_locale(aenv, gateway):
    aenv.write({"Dockerfile": "FROM a", ".dockerignore": "clé", "clé": "private"})
    hashes = []
    for locale in ({"LC_ALL": "C", "PYTHONUTF8": "0"}, {}):
        aenv.run("build", ".", "--name", "a", env={**locale, "AENV_URL": gateway.host, "AENV_API_KEY": "key"})
        hashes.append(gateway.seen[-1].path)
    assert hashes[0] == hashes[1] and "/files/" in hashes[0]


def test_flags_beat_variables_which_beat_the_file(aenv, gateway, tmp_path):
    def key_sent(*flags, **env):
        aenv(*flags, "ls", env=env)
        return gateway.seen[-1].headers["X-API-Key"]

    assert "run `aenv auth`" in aenv.fails("ls")
    (file := tmp_path / ".config/aenv/credentials").parent.mkdir(parents=True)
    file.write_bytes(f"\ufeff# mine\r\nurl='http://{gateway.host}/'\r\n api_key = \" saved\"\r\n".encode())
    assert key_sent(E2B_API_KEY="for-their-cloud") == "saved"
    assert key_sent(E2B_API_KEY="e2b", E2B_API_URL=gateway.host) == "e2b"
    assert key_sent(AENV_API_KEY="variable") == "variable"
    assert (
        key_sent("--api-key", "flag", "--url", gateway.host, AENV_API_KEY="variable", AENV_URL="?") == "flag"
    )
    assert "cannot reach" in aenv.fails("ls", "--url", f"127.0.0.1:{free_port()}")
    assert "not as aenvd does" in aenv.fails("node", "list")
    file.write_text("url = 'x'\napi_key = bare\n")
    assert "line 2" in aenv.fails("ls")


def test_two_keys_that_differ_get_a_warning(gateway, tmp_path):
    aenv, warning = Aenv(tmp_path, gateway.host), "using the key in $AENV_API_KEY"
    assert warning in aenv.run("ls", env={"AENV_API_KEY": "ours", "E2B_API_KEY": "theirs"}).stderr
    assert gateway.seen[-1].headers["X-API-Key"] == "ours"
    assert warning not in aenv.run("ls", env={"AENV_API_KEY": "ours", "E2B_API_KEY": "ours"}).stderr


def test_the_team_reaches_requests_of_the_python_client_too(tmp_path):
    with serving(ScriptedServer(None, lambda _: (400, {}, b'{"message": "no"}'))) as front:
        Aenv(tmp_path, front.host).run("--team", "vision", "grade", IDS[0], "-p", "/a", "true")
        assert "grade" in front.seen[-1].path and front.seen[-1].headers["X-Team-ID"] == "vision"


def test_a_read_only_key_is_named_as_the_obstacle(tmp_path):
    handle = json.dumps({"sandboxID": IDS[0], "envdAccessToken": ""}).encode()
    with serving(ScriptedServer(None, lambda _: (200, {}, handle))) as front:
        assert "key is read-only" in Aenv(tmp_path, front.host).fails("download", IDS[0], "/a", "a")


def test_a_list_has_every_page_and_names_missing_nodes(gateway, tmp_path):
    aenv = Aenv(tmp_path, gateway.host)
    result = aenv.run("ls", "-q")
    assert result.stdout.split() == IDS and result.stderr.count("did not answer: n1, n2\n") == 1
    ambiguous = aenv.run("rm", "abc")
    assert (
        ambiguous.returncode == 1 and f"matches more than one sandbox ({', '.join(IDS)})" in ambiguous.stderr
    )


def test_a_filter_acts_on_every_page_and_carries_on_after_a_failure(tmp_path):
    def answer(request):
        if request.command == "DELETE":
            return (500, {}, b'{"message": "stuck"}') if IDS[0] in request.path else (204, {}, b"")
        assert "metadata=job%3D7" in request.path
        is_last = "nextToken=more" in request.path
        return (
            200,
            {} if is_last else {"X-Next-Token": "more"},
            json.dumps([{"sandboxID": IDS[is_last]}]).encode(),
        )

    with serving(ScriptedServer(None, answer)) as server:
        result = Aenv(tmp_path, server.host).run("kill", "--metadata", "job=7")
    assert (result.returncode, result.stdout) == (1, f"Deleted sandbox {IDS[1]}\n")
    assert result.stderr == f"aenv: {IDS[0]}: stuck\n"


def test_a_filter_that_could_not_ask_every_node_fails(gateway, tmp_path):
    result = Aenv(tmp_path, gateway.host).run("kill", "--metadata", "job=7")
    assert (result.returncode, result.stdout.count("Deleted")) == (1, 2) and "may have more" in result.stderr


def test_a_grade_that_the_platform_fails_has_no_verdict(tmp_path):
    run = dict.fromkeys(
        ["runID", "kind", "sandboxID", "cmd", "stdout", "stderr", "changes", "skipped", "truncated"], ""
    )
    run |= dict.fromkeys(["pid", "endedAt", "exitCode", "signal", "memoryLost"]) | {
        "startedAt": "2026-01-01T00:00:00Z",
        "files": {},
    }
    run |= {"state": "ended", "ended": "platform", "cause": "host_oom"}
    grade = ("grade", IDS[0], "-p", "/a", "true")
    with serving(ScriptedServer(None, lambda _: (200, {}, json.dumps(run).encode()))) as server:
        assert "platform failed (host_oom)" in (aenv := Aenv(tmp_path, server.host)).fails(*grade, status=125)
        del run["ended"]
        assert "cannot use the server's reply" in aenv.fails(*grade, status=125)
    assert "cannot reach" in aenv.fails(*grade, status=125)
    refusal = json.dumps({"message": "too much", "error_code": "changes_too_large"}).encode()
    with serving(ScriptedServer(None, lambda _: (413, {}, refusal))) as server:
        assert "too much" in Aenv(tmp_path, server.host).fails(*grade, status=1)


def test_a_log_that_loses_its_start_is_not_repeated():
    assert new_lines(list("abab"), list("ababc")) == new_lines(list("xaab"), list("abc")) == ["c"]
    assert new_lines(list("ab"), list("cd")) == list("cd")


def test_the_escape_counts_only_at_the_start_of_a_line():
    escape = Escape()
    assert escape.filter(b"a~.\r~") + escape.filter(b"/x\r~") == b"a~.\r~/x\r" and not escape.is_typed
    assert escape.filter(b".rest") == b"" and escape.is_typed


def test_every_signal_gives_the_status_that_a_shell_would():
    ends = [{"exitCode": -1, "status": ProcessExit(number).description} for number in range(1, 65)]
    assert list(map(exit_status, ends)) == list(range(129, 193))
