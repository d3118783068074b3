"""A grade sees only the changes under its paths, and leaves the sandbox as it was."""

import base64
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox, Volume

from tests.support.daemon import KEY, SMALL_GUESTS, TIMEOUT, eventually
from tests.support.guest.actions import assert_counting, sh, start_counter
from tests.support.guest.runs import grade, outcome, post_grade, run
from tests.support.images import entry, folder, tar

_PREPARE = """
mkdir -p /repo/src/old /repo/tests /repo/keep/tests /outside; cd /repo
echo trusted | tee src/{edited,deleted,old/file,to_link} tests/a keep/tests/b keep/other /outside/file
ln /outside/file src/hard; ln -s /outside src/trusted_link; ln -s /repo /alias
mkdir -p config logs src/package/__pycache__
"""
_ROLLOUT = r"""
cd /repo; rm -r src/deleted src/old src/to_link src/trusted_link keep
echo policy | tee src/{edited,added,conftest.py,hidden} tests/{a,planted} /outside/file /etc/planted
mkdir src/trusted_link src/__pycache__ src/empty
echo policy | tee src/trusted_link/file src/__pycache__/a.pyc
printf '\377' > "src/$(printf 'name\377')"; cp /bin/true src/tool; chmod 6755 src/tool; mkfifo src/fifo
python3 -c 'import os; os.setxattr("src/added", "user.note", b"policy")'
ln -s added src/inside; ln -s /repo/src/inside src/absolute; ln -s .. src/up; ln -s src/empty to_folder
ln -s /outside/file src/to_link; ln -s up/../outside src/through
ln -s hidden src/to_hidden; ln -s ../tests/a src/to_tests
ln -s /proc/self/cwd/src/added src/magic; ln -s loop src/loop; ln -s /outside secret
ln -s .. src/empty/up; mv config other; ln -s other config; echo policy > other/pinned
ln -sf added src/aliased
rm -r src/package; rmdir logs; touch logs
mkdir src/mounted; mount -t tmpfs none src/mounted; echo policy > src/mounted/file
echo 'alias cat=true; export PLANTED=1' >> /root/.profile; cp /bin/true /usr/local/bin/cat
(setsid sleep 777 >/dev/null 2>&1 &)
"""
_INSPECT = """
cd /repo
grep -rs . src/{edited,added,aliased,hidden,hard,to_link,absolute,trusted_link/file} \
    tests keep config logs secret/test /outside /etc/planted | sort
echo $(ls src src/mounted | tr -cd '[:print:]\\n'); stat -c %a src/tool; which cat
echo "planted=$PLANTED"; pgrep -c sleep
python3 -c 'import os; print(os.listxattr("src/added"))'
printf '\\377' > /tmp/binary; echo text > /tmp/text; touch /repo/src/graded
"""


def _forked_from_prepared(box):
    sh(box, _PREPARE, user="root")
    [child] = box.fork(timeout=3600)
    return child


def test_only_the_changes_under_paths_reach_the_grade(daemon, box):
    child = _forked_from_prepared(box)
    start_counter(child)
    sh(child, _ROLLOUT, user="root")
    request = {
        "user": "root",
        "paths": ["/repo", "/repo/src", "/answer"],
        "exclude": ["tests/", "conftest.py", "config/**"],
        "archive": daemon.api.post("/archives", content=tar(folder("repo/logs"))).json(),
        "files": {
            "/repo/src/hidden": "hidden\n",
            "/repo/secret/test": "hidden\n",
            "/alias/src/aliased": "hidden\n",
        },
        "collect": ["/tmp/text", "/tmp/binary", "/tmp/missing"],
    }
    graded = grade(daemon, child, _INSPECT, key="key", **request)
    assert graded["stdout"].splitlines() == [
        "/outside/file:trusted",
        "keep/tests/b:trusted",
        "secret/test:hidden",
        "src/absolute:policy",
        "src/added:policy",
        "src/aliased:hidden",
        "src/edited:policy",
        "src/hard:policy",
        "src/hidden:hidden",
        "src/to_link:trusted",
        "src/trusted_link/file:policy",
        "tests/a:trusted",
        "src: absolute added aliased edited empty hard hidden inside mounted name to_link tool trusted_link "
        "src/mounted:",
        "755",
        "/usr/bin/cat",
        "planted=",
        "0",
        "[]",
    ], graded["stderr"]
    links = ["aliased", "empty/up", "up", "loop", "magic", "through", "to_hidden", "to_link", "to_tests"]
    skipped = {
        "/answer",
        "/repo/config",
        "/repo/logs",
        "/repo/keep",
        "/repo/secret",
        "/tmp/missing",
        *(f"/repo/src/{name}" for name in ["fifo", "hidden", *links]),
    }
    assert {each["path"] for each in graded["skipped"]} == skipped
    changes = {each["path"]: each["kind"] for each in graded["changes"]}
    assert {path for path, kind in changes.items() if kind == "deleted"} == {
        "/repo/keep/other",
        "/repo/src/deleted",
        "/repo/src/old",
        "/repo/src/old/file",
        "/repo/src/package",
    }
    assert (skipped.isdisjoint(changes), changes["/repo/to_folder"]) == (True, "added")
    assert graded["files"] == {"/tmp/text": "text\n", "/tmp/binary": "\ufffd", "/tmp/missing": None}
    assert graded["filesBase64"] == {"/tmp/binary": base64.b64encode(b"\xff").decode()}
    assert grade(daemon, child, _INSPECT, key="key", **request) == graded
    assert daemon.api.get(f"/sandboxes/{child.sandbox_id}/runs/{graded['runID']}").json() == graded

    assert_counting(child)
    assert (
        sh(child, "/bin/cat /repo/src/hidden; ls /repo/src/graded /outside/test 2>/dev/null; true")
        == "policy"
    )
    assert daemon.stops(child) == []


def test_a_paused_or_dead_sandbox_from_a_checkpoint_with_an_archive(daemon):
    volume = Volume.create("written-by-the-policy")
    box = Sandbox.create(
        timeout=3600, volume_mounts={"/mnt/volume": volume}, envs={"KEPT": "kept"}, request_timeout=TIMEOUT
    )
    sh(box, "mkdir work; echo 'A = 1' > work/a.py; cd work; python3 -c 'import a'; touch /mnt/volume/planted")
    start_counter(box)
    since = daemon.api.post(f"/sandboxes/{box.sandbox_id}/checkpoints").json()["checkpointID"]
    # With the same size and time, Python would use what it had compiled at the trusted point.
    sh(box, "cd work; cp -p a.py /tmp; echo 'A = 2' > a.py; touch -r /tmp/a.py a.py")
    script = b"#!/bin/sh\npython3 -c 'import a; print(a.A)'; echo $KEPT $(ls /mnt/volume)\n"
    script += b"pgrep -cf 'dev/shm/coun[t]'; cat\n"
    upload = daemon.api.post("/archives", content=tar(entry("bin/check", script, mode=0o755))).json()
    request = {
        "from": since,
        "paths": ["/home/user/work"],
        "archive": {**upload, "path": "/opt"},
        "cwd": "work",
        "stdin": "in",
    }
    box.pause()
    graded = grade(daemon, box, "/opt/bin/check", **request)
    lines = graded["stdout"].split()
    assert (lines[:2], int(lines[2]) > 0, lines[3:]) == (["2", "kept"], True, ["in"]), graded
    assert box.get_info().state == "paused"

    run(
        daemon,
        box.connect(),
        "echo 'A = 3' > /home/user/work/a.py; sync; echo c > /proc/sysrq-trigger",
        user="root",
    )
    assert daemon.stops(box)[0] == "guest_panic"
    graded = grade(daemon, box, "/opt/bin/check", **request)
    assert (graded["stdout"].split()[0], graded["memoryLost"]) == ("3", "guest_panic")


_OLD_FILES = """
sysctl -q vm.dirty_writeback_centisecs=0; mount -o remount,commit=3600 /
mkdir /repo; cd /repo; echo old | tee deleted overwritten replaced; mkdir closed; sync
"""
_UNSYNCED_TASK = """
cd /repo; rm deleted; echo new 1<> overwritten; sed -i s/old/new/ replaced; chmod 700 closed
mkdir -p src/deep; echo task | tee src/{untouched,deep/untouched,turn,last,removed}; ln -s turn src/link
"""
# An fsync commits every file's name and inode, but only that one file's data.
_SYNCED_LAST_TURN = "cd /repo/src; rm last removed; echo last | dd of=last conv=fsync"


@pytest.mark.parametrize(
    ("last_turn", "last_changes"),
    [
        (_SYNCED_LAST_TURN, {"/repo/src/last": "modified", "/repo/src/removed": "deleted"}),
        pytest.param("true", {}, marks=pytest.mark.slow),
    ],
    ids=["data lost", "names lost"],
)
def test_a_crash_loses_no_write_from_before_the_last_checkpoint(daemon, box, last_turn, last_changes):
    sh(box, _OLD_FILES + _UNSYNCED_TASK, user="root")
    [child] = box.fork(timeout=3600)
    sh(child, "cd /repo/src; echo turn | tee -a turn added", user="root")
    path = f"/sandboxes/{child.sandbox_id}"
    daemon.api.post(f"{path}/checkpoints").raise_for_status()
    run(daemon, child, f"{last_turn}; echo c > /proc/sysrq-trigger", user="root")

    graded = grade(daemon, child, "cd /repo/src; cat untouched turn added last", paths=["/repo"], user="root")
    expected = {"/repo/src/turn": "modified", "/repo/src/added": "added", **last_changes}
    assert {change["path"]: change["kind"] for change in graded["changes"]} == expected
    assert graded["stdout"].split() == ["task", "task", "turn", "turn", "last" if last_changes else "task"]
    assert graded["memoryLost"] == "guest_panic"
    if not last_changes:
        for top in ("/", "/repo/src"):
            diff = daemon.api.get(f"{path}/diff", params={"path": top}, timeout=5 * TIMEOUT).json()
            changes = {change["path"]: change["kind"] for change in diff["changes"]}
            assert {name: kind for name, kind in changes.items() if name.startswith("/repo")} == expected


@pytest.mark.slow
def test_a_grade_that_goes_wrong_says_how(daemon, box):
    child = _forked_from_prepared(box)
    sh(child, "rm -r /repo/src; mkdir /repo/many; truncate -s 65M /repo/many/large", user="root")
    request = {"paths": ["/repo"], "exclude": ["/repo/many"], "user": "root"}
    assert outcome(grade(daemon, child, "echo begun; sleep 999", timeout=3, **request)) == (
        "timeout",
        None,
        None,
        "begun\n",
    )
    died = grade(daemon, child, "echo c > /proc/sysrq-trigger", collect=["/etc/hosts"], **request)
    assert (*outcome(died), died["files"]) == ("guest_died", None, "guest_panic", "", {"/etc/hosts": None})
    homeless = grade(daemon, child, "true", cwd="/repo/src", **request)
    assert (homeless["exitCode"], "does not exist" in homeless["stderr"]) == (126, True)

    for options, status, words in [
        ({"cwd": "/typo"}, 400, "cwd '/typo' does not exist"),
        ({"exclude": []}, 413, "at most 10000 changes and 64 MiB"),
        ({"paths": ["/alias/src"], "exclude": []}, 400, "'/alias' is a symlink"),
    ]:
        reply = post_grade(daemon, child, "true", **{**request, **options})
        assert (reply.status_code, words in reply.json()["message"]) == (status, True), reply.text
    sh(child, "fsfreeze --freeze /", user="root")
    assert post_grade(daemon, child, "true", **request).json()["error_code"] == "sandbox_unreadable"


def test_bad_input_is_refused_before_any_vm_starts(daemon, box):
    def started():
        return [line for line in daemon.api.get("/metrics").text.splitlines() if 'operation="diff"' in line]

    before = started()
    for options, status, words in [
        ({"paths": None}, 400, "paths is required"),
        ({"paths": []}, 400, "at least one"),
        ({"paths": ["repo"]}, 400, "absolute path"),
        ({"paths": ["/repo/../../etc"]}, 400, "no '..'"),
        ({"paths": ["/dev/shm"]}, 400, "another filesystem"),
        ({"files": {"/../host": ""}}, 400, "files has a key that must be an absolute path"),
        ({"collect": ["/a/../.."]}, 400, "collect[0] must be an absolute path"),
        ({"exclude": ["/tests"]}, 400, "lies outside paths"),
        ({"exclude": ["!keep"]}, 400, "no leading '!'"),
        ({"exclude": ["repo"]}, 400, "leaves all of it out"),
        ({"exclude": ["/repo"]}, 400, "leaves all of it out"),
        ({"excludes": ["tests"]}, 400, "did you mean 'exclude'?"),
        ({"from": "unknown"}, 404, "no point with the ID 'unknown'"),
        ({"from": "now"}, 400, "not trusted"),
        ({"from": box.sandbox_id}, 400, "not trusted"),
        ({"from": 1}, 400, "from must be a string"),
        ({"from": ""}, 400, "from must be 'start' or"),
        ({"form": "start"}, 400, "did you mean 'from'?"),
        ({"archive": {"archiveID": "../x"}}, 404, "has not been uploaded"),
        ({"timeout": 3601}, 400, "timeout must be between"),
    ]:
        reply = post_grade(daemon, box, "true", **{"paths": ["/repo"], **options})
        assert (reply.status_code, words in reply.json()["message"]) == (status, True), reply.text
    for content, words in [
        (b"not a tar" * 100, "corrupt"),
        (tar(entry("../up", b"")), "leads out of its root"),
    ]:
        reply = daemon.api.post("/archives", content=content)
        assert (reply.status_code, words in reply.json()["message"]) == (400, True), reply.text
    with socket.create_connection(("127.0.0.1", daemon.port), TIMEOUT) as connection:
        head = f"POST /archives HTTP/1.1\r\nHost: a\r\nX-API-Key: {KEY}\r\nContent-Length: {2 << 30}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert started() == before
    assert daemon.api.get(f"/sandboxes/{box.sandbox_id}/runs").json() == []


@pytest.mark.slow
def test_a_restart_neither_waits_for_a_grade_nor_fails_it(new_daemon):
    daemon = new_daemon(SMALL_GUESTS)
    box = Sandbox.create(timeout=3600, request_timeout=TIMEOUT)
    box.files.write("answer", "42")
    script = "until [ -e /home/user/done ]; do sleep 0.2; done; cat /home/user/answer"
    with ThreadPoolExecutor(1) as threads:
        grading = threads.submit(grade, daemon, box, script, paths=["/home/user"])
        eventually(lambda: 'operation="grade",phase="carry"' in daemon.api.get("/metrics").text, 3 * TIMEOUT)
        box.files.write("done", "")  # only a grade that begins again sees this
        assert daemon.run_restart().returncode == 0
        assert outcome(grading.result()) == ("exited", 0, None, "42")
