"""Gives a node thousands of paused sandboxes in seconds."""

from contextlib import closing

from attrs import evolve

from aenvd.sandbox.database import Database
from aenvd.snap.repo.catalog import random_id

GROUP_SIZE = 16


def copy_paused(daemon, count):
    """Restart the daemon with `count` copies of its only sandbox, the original included.

    Only the record is copied, so a copy can be listed and counted, but not resumed. Its metadata has a `run`,
    which they all share, and a `task`, which `GROUP_SIZE` of them share.
    """
    daemon.stop()
    with closing(Database(daemon.records.parent)) as records:
        [record] = records.load()
        for number in range(count):
            options = evolve(
                record.options, metadata={"run": "copied", "task": f"task-{number // GROUP_SIZE}"}
            )
            records.save(evolve(record, id=random_id() if number else record.id, options=options), None, {})
    daemon.start()
