"""The file browser. It shows a file only as text, or as an image in a format that cannot hold a script."""

import base64
import posixpath
from pathlib import PurePosixPath
from urllib.parse import urlencode

from quart import Blueprint, Response, jsonify, request

from aenvd.console.client.api import Json, segment
from aenvd.console.client.envd import EnvdClient
from aenvd.console.client.file_trees import FileTree, SandboxFiles, VolumeFiles, open_tree
from aenvd.console.client.transport import CallError
from aenvd.console.context import api, console, exchange, form_reply, render
from aenvd.console.forms import submitted
from aenvd.console.pages.sandbox.tabs import Values, render_tab
from aenvd.errors import AlreadyExists, InvalidRequest
from aenvd.proxy.exchange import whole_number

routes = Blueprint("files", __name__)
# The routes that sandboxes and volumes share. The end of this module registers them once for each.
_shared = Blueprint("shared", __name__)

_ENTRIES_PER_PAGE, _MAX_TEXT_BYTES, _MAX_PICTURE_BYTES = 500, 256 << 10, 4 << 20
_PICTURES = {b"\x89PNG\r\n": "png", b"\xff\xd8\xff": "jpeg", b"GIF87a": "gif", b"GIF89a": "gif"}


def _path() -> str:
    return request.args.get("path", "")


async def _browse(tree: FileTree) -> Values:
    """Return what templates/files/browser.html needs to show the requested file or folder."""
    start = whole_number(request.args.get("start", "0"), "start")
    entry = await (tree.entry(_path()) if _path() else tree.home())
    if entry.kind == "other" and (target := await tree.behind_links(entry)):
        entry = target._replace(path=entry.path)
    values: Values = {"entry": entry, "ancestors": PurePosixPath(entry.path).parents[::-1]}
    if entry.kind != "folder":
        return values
    children = await tree.children(entry.path)
    children.sort(key=lambda child: (child.kind != "folder", child.name.casefold()))
    part = children[start : start + _ENTRIES_PER_PAGE]
    return {**values, "children": part, "total": len(children), "start": start, "step": _ENTRIES_PER_PAGE}


@routes.get("/sandboxes/<id:id>/files")
async def browse_sandbox(id: str) -> Response:
    async def load(sandbox: Json) -> Values:
        return (
            await _browse(SandboxFiles(EnvdClient(api(), sandbox))) if sandbox["state"] == "running" else {}
        )

    return await render_tab(id, "files", load)


@routes.get("/volumes/<id>/files")
async def browse_volume(id: str) -> Response:
    volume = await api().get(f"/volumes/{segment(id)}")
    try:
        values = await _browse(VolumeFiles(api(), volume))
    except CallError as error:
        values = {"problem": str(error)}
    return render("resources/volume.html", volume=volume, **values)


def preview_text(content: bytes) -> str | None:
    """Decode the start of a file as UTF-8, with U+FFFD for bad bytes. None if a NUL marks it as binary."""
    start = content[:_MAX_TEXT_BYTES]
    return None if b"\0" in start else start.decode("utf-8-sig", "replace")


@_shared.get("/content")
async def content(section: str, id: str) -> Response:
    async with (await open_tree(api(), section, id)).read(_path()) as reply:
        data = await reply.read(_MAX_PICTURE_BYTES + 1)
    kind = next((kind for magic, kind in _PICTURES.items() if data.startswith(magic)), None)
    if kind and len(data) <= _MAX_PICTURE_BYTES:
        return render(
            "files/content.html", picture=f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
        )
    return render(
        "files/content.html", text=preview_text(data), cut_at=len(data) > _MAX_TEXT_BYTES and _MAX_TEXT_BYTES
    )


@_shared.get("/exists")
async def exists(section: str, id: str) -> Response:
    """Asked before an upload, so that Replace is offered before a large file has been sent in vain."""
    return jsonify(bool(await (await open_tree(api(), section, id)).entry_if_any(_path())))


@_shared.post("/download")
async def link_to_download(section: str, id: str) -> Response:
    url = f"/console/{section}/{id}/download"
    # Open the file first, so that an error appears on this page and not as a failed download.
    async with (await open_tree(api(), section, id)).read(_path()):
        query = urlencode({"path": _path(), "ticket": console().sessions.ticket(exchange(), url + _path())})
    return jsonify(download=f"{url}?{query}")


@_shared.post("/folder")
async def make_folder(section: str, id: str) -> Response:
    name = (await submitted()).required("name", "Name")
    if "/" in name or name in (".", ".."):
        raise InvalidRequest("Name must not hold a slash, or be . or ..")
    tree, path = await open_tree(api(), section, id), posixpath.join(_path(), name)
    if await tree.entry_if_any(path):
        raise AlreadyExists(f"this folder already has something called {name}")
    await tree.make_folder(path)
    return form_reply(f"Made {name}.")


@_shared.post("/delete")
async def delete(section: str, id: str) -> Response:
    await (await open_tree(api(), section, id)).remove(_path())
    return form_reply(f"Deleted {_path()}.")


for _section, _id in (("sandboxes", "<id:id>"), ("volumes", "<id>")):
    routes.register_blueprint(
        _shared, name=_section, url_prefix=f"/{_section}/{_id}/files", url_defaults={"section": _section}
    )
