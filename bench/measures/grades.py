"""Runs against envd's commands, and grades against a create and a command."""

from collections.abc import Iterator
from functools import partial

from bench.harness.client import Box, Client, milliseconds
from bench.harness.environment import Bench
from bench.harness.phases import Profile
from bench.harness.rows import Row
from tests.support.daemon import NO_SPARE_SANDBOXES

_REPOSITORY = "mkdir repo; cd repo; for n in $(seq 100); do seq 1000 > $n; done"
_EDITS = "cd repo; for n in $(seq 10); do echo changed >> $n; done"
# Makes the root disk so many times its size, with copies of /usr. Its files and its bytes both grow.
_GROW = "for n in $(seq 2 {}); do sudo cp -a /usr /opt/usr$n; done; sync"


def _passed(reply: dict[str, object]) -> None:
    if reply["exitCode"] != 0:
        raise RuntimeError(f"the command failed: {reply}")


def _through_envd(client: Client, box: Box) -> None:
    client.run(box, "/bin/bash", "-l", "-c", "true")


def _run(client: Client, box: Box) -> None:
    _passed(client.call("POST", f"/sandboxes/{box.id}/runs?wait=60", cmd="true"))


def runs(bench: Bench) -> Iterator[Row]:
    with bench.node(NO_SPARE_SANDBOXES) as client:
        _run(client, box := client.create())
        client.settle()
        pairs = [
            [milliseconds(each, client, box) for each in (_run, _through_envd)]
            for _ in range(bench.scaled(500))
        ]
        yield Row("A trivial run, against envd", "ms", *zip(*pairs, strict=True), "at most", 1.2)


def _template(client: Client, times_the_size: int) -> str:
    client.sh(box := client.create(), f"{_REPOSITORY}; {_GROW.format(times_the_size)}")
    snapshot = client.snapshot(box, memory=False)
    client.kill(box)
    return snapshot


def _grade(client: Client, box: Box) -> None:
    reply = client.call("POST", f"/sandboxes/{box.id}/grade", cmd="true", paths=["/home/user/repo"])
    if len(reply["changes"]) != 10:
        raise RuntimeError(f"the grade missed changes: {reply}")
    _passed(reply)


def _time_grade(client: Client, profile: Profile, template: str) -> float:
    client.sh(box := client.create(template), _EDITS)
    took = profile.time_at_rest(_grade, client, box)
    client.kill(box)
    return took


def _time_create_and_command(client: Client, template: str) -> float:
    made: list[Box] = []

    def create_and_command() -> None:
        made.append(client.create(template))
        _through_envd(client, made[0])

    client.settle()
    took = milliseconds(create_and_command)
    client.kill(*made)
    return took


def grades(bench: Bench) -> Iterator[Row]:
    with bench.node(NO_SPARE_SANDBOXES) as client:
        usual, large = _template(client, 1), _template(client, bench.scaled(10))
        profile = Profile(client)
        timers = [
            partial(_time_grade, client, profile, usual),
            partial(_time_create_and_command, client, usual),
            partial(_time_grade, client, Profile(client), large),
        ]
        for template in (usual, large):  # boot the memory images, and the VM that compares disks
            _time_grade(client, Profile(client), template)
        rounds = [[timer() for timer in timers] for _ in range(bench.scaled(9))]
        graded, created, graded_large = zip(*rounds, strict=True)
        yield Row(
            "Grade of 10 files, against a create and a command",
            "ms",
            graded,
            created,
            "at most",
            2.5,
            profile.lines(),
        )
        yield Row("Grade with an image 10 times the size", "ms", graded_large, graded, "at most", 1.3)
