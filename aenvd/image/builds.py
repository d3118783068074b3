"""A build's state and log. They are in the repository, so any node can report on them."""

import uuid
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Literal

from attrs import Factory, evolve, frozen

from aenvd import formats
from aenvd.errors import NotFound
from aenvd.snap.catalog import id_for_name, is_id
from aenvd.snap.manifest import new_id, now
from aenvd.snap.objects import ObjectStore
from aenvd.snap.uploads import BUILDS
from aenvd.strict import shown

HEARTBEAT_SECONDS = 15

_SILENCE_LIMIT = timedelta(seconds=8 * HEARTBEAT_SECONDS)


@frozen
class Line:
    text: str
    step: str
    failed: bool = False
    at: datetime = Factory(now)


@frozen
class Build:
    name: str
    tags: tuple[str, ...]
    vcpus: int | None = None
    memory_mib: int | None = None
    disk_size: int | None = None
    least_free: int = 0
    status: Literal["waiting", "building", "ready", "error"] = "waiting"
    log: tuple[Line, ...] = ()  # after an error, the last line is its cause
    id: str = Factory(new_id)
    created_at: datetime = Factory(now)
    updated_at: datetime = Factory(now)

    @property
    def template_id(self) -> str:
        return id_for_name(self.name)

    def failing(self, step: str, cause: str) -> "Build":
        return evolve(self, status="error", log=(*self.log, Line(cause, step, failed=True)))


def _key(template_id: str, build_id: str = "") -> str:
    return f"{BUILDS}{template_id[:2]}/{template_id}/{build_id}"


class Builds:
    """Calls block."""

    def __init__(self, objects: ObjectStore) -> None:
        self._objects = objects

    def save(self, build: Build) -> None:
        self._objects.put(_key(build.template_id, build.id), formats.encode(evolve(build, updated_at=now())))

    def _load(self, template_id: str, build_id: str) -> tuple[Build, str]:
        with suppress(ValueError):
            if is_id(template_id) and (
                stored := self._objects.get(_key(template_id, str(uuid.UUID(build_id))))
            ):
                return formats.decode(Build, stored.content, f"build {build_id}"), stored.version
        raise NotFound(f"build {shown(build_id)} of template {shown(template_id)} was not found")

    def get(self, template_id: str, build_id: str) -> Build:
        build, _ = self._load(template_id, build_id)
        if build.status == "building" and now() - build.updated_at > _SILENCE_LIMIT:
            return build.failing(
                build.log[-1].step if build.log else "base", "the node that ran this build was lost"
            )
        return build

    def claim(self, template_id: str, build_id: str) -> Build | None:
        """None if it has been started already."""
        build, version = self._load(template_id, build_id)
        claimed = evolve(build, status="building", updated_at=now())
        key = _key(template_id, build.id)
        return (
            claimed
            if build.status == "waiting" and self._objects.swap(key, version, formats.encode(claimed))
            else None
        )

    def of_template(self, template_id: str) -> list[Build]:
        keys = [key for key, _ in self._objects.list(_key(template_id))] if is_id(template_id) else []
        return [self.get(template_id, key.rpartition("/")[2]) for key in keys]

    def forget(self, template_id: str) -> None:
        for key, _ in list(self._objects.list(_key(template_id))):
            self._objects.delete(key)
