"""What the pages say of a network policy, a checkpoint and the API key."""

import pytest

from aenvd.console.pages.sandbox.network import internet_access
from aenvd.console.pages.sandbox.timeline import entries_from_events
from aenvd.console.render.jinja import Renderer
from aenvd.console.render.static_files import StaticFiles
from aenvd.vm.net.policy import Policy


@pytest.mark.parametrize(
    "policy, words",
    [
        (Policy(), "On"),
        (Policy(deny=("::/0",)), "On"),
        (Policy(deny=("example.test",)), "On, except for what is denied"),
        (Policy(internet=False), "Off"),
        (Policy(deny=("0.0.0.0/0",)), "Off"),
        (Policy(deny=("0.0.0.0/1", "128.0.0.0/1")), "Off"),
        (Policy(deny=("0.0.0.0/0",), allow=("example.test",)), "Off, except for what is allowed"),
    ],
)
def test_access_to_the_internet_follows_the_whole_policy(policy, words):
    assert internet_access(policy) == words


def test_a_checkpoint_that_has_gone_has_the_name_that_its_event_gives(tmp_path):
    data = {"checkpoint_id": "c" * 20, "checkpoint_name": "<turn1>"}
    entries = list(entries_from_events([{"timestamp": "2026-01-31T12:00:00Z", "eventData": data}]))
    box = {"sandboxID": "s" * 20, "memoryMB": 256}
    page = Renderer(StaticFiles(tmp_path)).render(
        "sandbox/ended.html", box=box, entries=entries, checkpoints={}
    )
    assert b"&lt;turn1&gt;" in page


def test_the_sign_in_page_assumes_no_home_folder(tmp_path):
    page = Renderer(StaticFiles(tmp_path)).render("sign_in.html")
    assert b"<code>secrets/api-key</code>" in page
    assert b"/var/lib" not in page
