"""The history's bounds, and what it does when its database fails."""

from contextlib import closing
from datetime import timedelta

import pytest
from prometheus_client import REGISTRY
from quart import Quart
from structlog.testing import capture_logs

from aenvd._util.clock import now
from aenvd._util.files import MIB
from aenvd.api.control.app import BLUEPRINTS
from aenvd.api.control.routes.operator.audit import is_act
from aenvd.config.schema import HistoryConfig
from aenvd.node.webhooks import queue
from aenvd.sandbox.database import Database
from aenvd.sandbox.history.entries import KEPT, SERIAL_KEPT, UNDELIVERED_KEPT, Entry, Kind, microseconds
from aenvd.sandbox.history.recorder import open_history
from aenvd.sandbox.history.store import HistoryStore, Selection, history_path


@pytest.fixture
def opened(tmp_path):
    with closing(Database(tmp_path)) as database:
        yield lambda **settings: open_history(tmp_path, HistoryConfig(**settings), database)


def _entries(subject, kind, count, *, team="ours", size=10, age=timedelta(0)):
    first = microseconds(now() - age) - count
    return [Entry(subject, team, kind, first + number, "x" * size) for number in range(count)]


async def test_a_flood_of_one_kind_keeps_its_latest_and_touches_no_other(opened):
    async with opened() as history:
        history.add(others := _entries("box", Kind.NODE_LOG, 3, age=timedelta(hours=1)))
        flood = _entries("box", Kind.GUEST_LOG, 3000)
        for part in (flood[:1000], flood[1000:2900], flood[2900:]):
            history.add(part)
            await history.flush()
        history.add(consoles := _entries("box", Kind.SERIAL, 5, size=SERIAL_KEPT // 2))
    async with opened() as history:
        stored = await history.use_store(lambda store: store.entries("box", tuple(Kind)))
    assert set(stored) == {*others, *flood[-KEPT[Kind.GUEST_LOG] :], *consoles[-2:]}


async def test_a_full_history_takes_from_the_team_that_has_most(opened, tmp_path):
    async with opened(max_size_mib=1) as history:
        history.add(quiet := _entries("quiet", Kind.GUEST_LOG, 100, team="theirs", age=timedelta(days=1)))
        history.add(acts := _entries("key", Kind.ACT, 10, age=timedelta(days=1)))
        for number in range(60):
            history.add(latest := _entries(f"box{number}", Kind.GUEST_LOG, 100, size=1000))
            await history.flush()
        assert await history.entries("quiet", [Kind.GUEST_LOG]) == quiet
        assert await history.select(Selection(is_of_acts=True, count=99, oldest_first=True)) == acts
        assert await history.entries("box0", [Kind.GUEST_LOG]) == []
        assert await history.entries("box59", [Kind.GUEST_LOG]) == latest
    assert history_path(tmp_path).stat().st_size < 1.3 * MIB


def _dropped():
    return REGISTRY.get_sample_value("aenvd_webhook_events_dropped_total")


def _dispatch(store, *webhooks):
    while ids := [id for id, _ in queue.undispatched(store)]:
        queue.enqueue([(id, webhook) for id in ids for webhook in webhooks], ids[-1], 0, store)


def test_floods_evict_no_events_and_events_leave_room_for_logs(tmp_path):
    with closing(HistoryStore(tmp_path, MIB)) as store:
        old = [_entries("old", kind, 50, age=timedelta(days=1)) for kind in (Kind.EVENT, Kind.STOP)]
        store.write(old[0] + old[1])
        _dispatch(store)
        for kind in (Kind.GUEST_LOG, Kind.DENIED, Kind.ATTEMPT):
            store.write(_entries("loud", kind, 500, size=3000))
        assert set(store.entries("old", (Kind.EVENT, Kind.STOP))) == {*old[0], *old[1]}
        store.write(_entries("busy", Kind.STOP, 1000, size=3000))
        store.write(lines := _entries("new", Kind.GUEST_LOG, 50))
        assert store.entries("new", [Kind.GUEST_LOG]) == lines


def test_logs_give_way_when_only_their_sandboxes_summaries_are_left(tmp_path):
    with closing(HistoryStore(tmp_path, MIB)) as store:
        ids = [f"box{number}" for number in range(200)]
        summaries = [("INSERT INTO summaries VALUES (?, 'ours', zeroblob(10000))", (id,)) for id in ids]
        store.write([each for id in ids for each in _entries(id, Kind.GUEST_LOG, 1)], extra=summaries)
        assert 0 < len(store.query("SELECT sandbox FROM summaries")) < 105


async def test_undelivered_updates_are_spared_within_a_bound(opened):
    before, updates = _dropped(), _entries("box", Kind.UPDATE, UNDELIVERED_KEPT + 8)

    def stored(store):
        return store.entries("box", [Kind.UPDATE])

    async with opened() as history:
        history.add(updates[:300])
        await history.flush()
        await history.use_store(lambda store: _dispatch(store, "hook"))
        history.add(updates[300:-1])
        await history.flush()
        assert await history.use_store(stored) == updates[7:-1]
        await history.use_store(lambda store: (_dispatch(store), queue.drop_all("hook", store)))
        history.add(updates[-1:])
        await history.flush()
        assert await history.use_store(stored) == updates[-KEPT[Kind.UPDATE] :]
    assert _dropped() - before == 7


def test_a_full_history_evicts_undelivered_events_last_and_counts_them(tmp_path):
    before = _dropped()
    with closing(HistoryStore(tmp_path, MIB)) as store:
        store.write(waiting := _entries("box", Kind.EVENT, 50, age=timedelta(days=1)))
        _dispatch(store, "hook")
        store.write(_entries("busy", Kind.STOP, 1000, size=3000))
        assert [each.event for each in queue.due_deliveries("hook", 0, 99, store)] == waiting
        assert _dropped() == before
        store.write(_entries("box", Kind.EVENT, 1000, size=3000))
        assert _dropped() - before == 1050 - len(store.entries("box", [Kind.EVENT])) > 0


async def test_entries_expire_and_acts_last_longer(opened):
    async with opened() as history:
        history.add(_entries("box", Kind.STOP, 1, age=timedelta(days=8)))
        history.add(_entries("key", Kind.ACT, 1, age=timedelta(days=91)))
        history.add(stops := _entries("box", Kind.STOP, 1, age=timedelta(days=6)))
        history.add(_entries("key", Kind.ACT, 1, age=timedelta(days=8)))
        await history.flush()
        assert await history.entries("box", [Kind.STOP]) == stops
        await history.delete_expired()
        kinds = await history.use_store(lambda store: store.query("SELECT kind FROM entries ORDER BY kind"))
    assert kinds == [("act",), ("stop",)]


async def test_entries_wait_in_memory_while_they_cannot_be_written(opened):
    async with opened() as history:
        await history.use_store(lambda store: store.query("PRAGMA max_page_count = 1"))
        history.add(entries := _entries("box", Kind.GUEST_LOG, 100, size=1000))
        with capture_logs() as logs:
            await history.flush()
            await history.flush()
        assert [each["log_level"] for each in logs] == ["warning"]
        assert await history.entries("box", [Kind.GUEST_LOG]) == entries
        await history.use_store(lambda store: store.query("PRAGMA max_page_count = 100000"))
    async with opened() as history:
        assert await history.entries("box", [Kind.GUEST_LOG]) == entries


async def test_a_corrupt_history_is_set_aside(opened, tmp_path):
    history_path(tmp_path).write_bytes(b"not a database" * 1000)
    with capture_logs():
        async with opened() as history:
            history.add(entries := _entries("box", Kind.STOP, 1))
        async with opened() as history:
            assert await history.entries("box", [Kind.STOP]) == entries
    assert (tmp_path / "history.db.corrupt").exists()


def test_every_route_that_changes_anything_but_a_sandbox_is_an_act():
    app = Quart("routes", static_folder=None)
    for blueprint in BLUEPRINTS:
        app.register_blueprint(blueprint)
    changing = {
        (method, rule.rule)
        for rule in app.url_map.iter_rules()
        for method in rule.methods - {"GET", "HEAD", "OPTIONS"}
    }
    of_sandboxes = {each for each in changing if each[1].startswith(("/sandboxes", "/v2/sandboxes"))}
    acts = {each for each in changing if is_act(*each)}
    assert acts == changing - of_sandboxes | {("POST", "/sandboxes/<id>/move")}
