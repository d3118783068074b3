"""One interface to the files of a sandbox and of a volume, whose APIs differ."""

import posixpath
import stat
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Literal, NamedTuple

from aenvd.console.client.api import ApiClient, Json, segment
from aenvd.console.client.envd import EnvdClient, envd_for
from aenvd.console.client.transport import CallError, LocalReply
from aenvd.proxy.exchange import BodySource

Kind = Literal["folder", "file", "other"]

_MAX_LINKS = 8
_VOLUME_KINDS: dict[str, Kind] = {"directory": "folder", "file": "file"}
_VOLUME_FORMATS = {"directory": stat.S_IFDIR, "file": stat.S_IFREG, "symlink": stat.S_IFLNK}


class Entry(NamedTuple):
    path: str
    kind: Kind  # for a symbolic link, the kind of its target if that is known
    link_target: str | None
    size: int
    mode: int
    permissions: str  # as `ls -l` shows them
    owner: str
    group: str
    changed_at: str

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)


class FileTree(ABC):
    """Methods raise CallError, with the status 404 for a path that does not exist."""

    @abstractmethod
    async def entry(self, path: str) -> Entry: ...

    @abstractmethod
    async def home(self) -> Entry:
        """The folder at which browsing starts."""

    @abstractmethod
    async def children(self, path: str) -> list[Entry]: ...

    @abstractmethod
    def read(self, path: str) -> AbstractAsyncContextManager[LocalReply]: ...

    @abstractmethod
    async def write(
        self, path: str, body: BodySource, headers: Mapping[str, str], like: Entry | None
    ) -> None:
        """Write a file, and make the folders above it. It gets the owner of `like`, the file it replaces."""

    @abstractmethod
    async def make_folder(self, path: str) -> None: ...

    @abstractmethod
    async def remove(self, path: str) -> None: ...

    async def entry_if_any(self, path: str) -> Entry | None:
        try:
            return await self.entry(path)
        except CallError as error:
            if error.status != 404:
                raise
            return None

    async def behind_links(self, start: Entry) -> Entry | None:
        """Follow symbolic links from `start`. Returns None if they lead to nothing."""
        entry: Entry | None = start
        for _ in range(_MAX_LINKS):
            if not (entry and entry.link_target):
                return entry
            entry = await self.entry_if_any(posixpath.join(posixpath.dirname(entry.path), entry.link_target))
        return None


def _from_envd(entry: Json) -> Entry:
    return Entry(
        entry["path"],
        "folder" if entry["type"] == "FILE_TYPE_DIRECTORY" else "file",
        entry.get("symlinkTarget"),
        int(entry["size"]),
        entry["mode"],
        entry["permissions"],
        entry["owner"],
        entry["group"],
        entry["modifiedTime"],
    )


class SandboxFiles(FileTree):
    def __init__(self, envd: EnvdClient) -> None:
        self._envd = envd

    async def _call(self, method: str, path: str) -> Json:
        return await self._envd.post(f"/filesystem.Filesystem/{method}", {"path": path})

    async def entry(self, path: str) -> Entry:
        return _from_envd((await self._call("Stat", path))["entry"])

    async def home(self) -> Entry:
        # To envd, an empty path is the user's home directory, which many images lack.
        return await self.entry_if_any("") or await self.entry("/")

    async def children(self, path: str) -> list[Entry]:
        return list(map(_from_envd, (await self._call("ListDir", path))["entries"]))

    def read(self, path: str) -> AbstractAsyncContextManager[LocalReply]:
        return self._envd.open("GET", "/files", {"path": path})

    async def write(
        self, path: str, body: BodySource, headers: Mapping[str, str], like: Entry | None
    ) -> None:
        written = like and await self.behind_links(like)  # envd writes through a symbolic link
        query = {"path": path, "username": written and f"{written.owner}:{written.group}"}
        async with self._envd.open("POST", "/files", query, body, headers) as reply:
            await reply.read()

    async def make_folder(self, path: str) -> None:
        await self._call("MakeDir", path)

    async def remove(self, path: str) -> None:
        await self.entry(path)  # envd's Remove succeeds for a missing path
        await self._call("Remove", path)


def _from_volume(entry: Json) -> Entry:
    return Entry(
        entry["path"],
        _VOLUME_KINDS.get(entry["type"], "other"),
        entry.get("target"),
        entry["size"],
        entry["mode"],
        stat.filemode(_VOLUME_FORMATS.get(entry["type"], 0) | entry["mode"]),
        str(entry["uid"]),
        str(entry["gid"]),
        entry["mtime"],
    )


class _VolumeClient(ApiClient):
    def _reword(self, message: str, reason: str | None) -> str:
        return message  # it names the volume's files, which can be called anything


class VolumeFiles(FileTree):
    def __init__(self, api: ApiClient, volume: Json) -> None:
        if not volume["token"]:
            raise CallError(403, "a read-only key cannot look inside a volume")
        self._client = _VolumeClient(api.transport, {"authorization": f"Bearer {volume['token']}"})
        self._url = f"/volumecontent/{volume['volumeID']}"

    async def entry(self, path: str) -> Entry:
        return _from_volume(await self._client.get(f"{self._url}/path", {"path": path}))

    async def home(self) -> Entry:
        return await self.entry("/")

    async def children(self, path: str) -> list[Entry]:
        return list(map(_from_volume, await self._client.get(f"{self._url}/dir", {"path": path})))

    def read(self, path: str) -> AbstractAsyncContextManager[LocalReply]:
        return self._client.open("GET", f"{self._url}/file", {"path": path})

    async def write(
        self, path: str, body: BodySource, headers: Mapping[str, str], like: Entry | None
    ) -> None:
        query = {"path": path, "force": "true" if like else ""}
        if like and like.kind == "file":
            query |= {"uid": like.owner, "gid": like.group, "mode": str(like.mode)}
        async with self._client.open("PUT", f"{self._url}/file", query, body, headers) as reply:
            await reply.read()

    async def _change(self, method: str, route: str, path: str) -> None:
        async with self._client.open(method, f"{self._url}/{route}", {"path": path}) as reply:
            await reply.read()

    async def make_folder(self, path: str) -> None:
        await self._change("POST", "dir", path)

    async def remove(self, path: str) -> None:
        await self._change("DELETE", "path", path)


async def open_tree(api: ApiClient, section: str, id: str) -> FileTree:
    """`section` is "sandboxes" or "volumes". Raises NotRunning for a paused sandbox."""
    if section == "volumes":
        return VolumeFiles(api, await api.get(f"/volumes/{segment(id)}"))
    return SandboxFiles(await envd_for(api, id))
