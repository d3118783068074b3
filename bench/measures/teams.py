"""A create and a list on a node that has 100 teams, against the same on a node that has one."""

from collections.abc import Iterator

from bench.harness.client import Client, milliseconds
from bench.harness.environment import Bench
from bench.harness.rows import Row
from tests.support.daemon import NO_SPARE_SANDBOXES

_LISTS_FOR_EACH_CREATE = 10


def _join_new_team(admin: Client, name: str) -> Client:
    admin.call("POST", "/teams", name=name, quota={"maxRunning": 1000})
    return Client(admin.daemon, admin.call("POST", f"/admin/teams/{name}/api-keys", name="bench")["key"])


def _times(bench: Bench, admin: Client, client: Client) -> tuple[list[float], list[float]]:
    creates, lists, made = [], [], []
    client.kill(client.create())
    for _ in range(bench.scaled(20, 2)):
        admin.settle()
        creates.append(milliseconds(lambda: made.append(client.create())))
        admin.wait_until_quiet()
        lists += [milliseconds(client.raw, "GET", "/v2/sandboxes") for _ in range(_LISTS_FOR_EACH_CREATE)]
        client.kill(made.pop())
    return creates, lists


def many_teams(bench: Bench) -> Iterator[Row]:
    """The baseline has only the administrator's key. Each of the teams has a key, a quota and a sandbox."""
    with bench.node(NO_SPARE_SANDBOXES) as admin:
        alone = _times(bench, admin, admin)
        count = bench.scaled(100, 3)
        for number in range(count - 2):  # the default team and the measured one are the other two
            member = _join_new_team(admin, f"team-{number}")
            member.pause(member.create())
            member.close()
        among_many = _times(bench, admin, _join_new_team(admin, "measured"))
    for name, ours, baseline in zip(("Create", "List"), among_many, alone, strict=True):
        yield Row(f"{name}, with {count} teams", "ms", ours, baseline, "at most", 1.3)
