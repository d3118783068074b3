"""File uploads and downloads. They bypass Quart, which would hold a whole file in memory."""

import posixpath
from urllib.parse import quote

from aenvd.console.client.api import ApiClient
from aenvd.console.client.file_trees import open_tree
from aenvd.errors import AlreadyExists
from aenvd.proxy.exchange import Exchange


def _length_of(headers: dict[str, str]) -> dict[str, str]:
    return {"content-length": headers["content-length"]} if "content-length" in headers else {}


async def upload(section: str, exchange: Exchange, api: ApiClient, id: str) -> None:
    tree, path = await open_tree(api, section, id), exchange.query.get("path", "")
    existing = await tree.entry_if_any(path)
    if existing and "replace" not in exchange.query:
        raise AlreadyExists(f"{path} has just been made by someone else; upload it again to replace it")
    headers = {"content-type": "application/octet-stream", **_length_of(exchange.headers)}
    await tree.write(path, exchange.receive_some, headers, existing)
    await exchange.reply(204)


async def download(section: str, exchange: Exchange, api: ApiClient, id: str) -> None:
    tree, path = await open_tree(api, section, id), exchange.query.get("path", "")
    async with tree.read(path) as reply:
        # A guest's file is untrusted, so these headers make the browser save it and never display it.
        headers = {
            "Content-Type": "application/octet-stream",
            "Content-Disposition": f"attachment; filename*=UTF-8''{quote(posixpath.basename(path), safe='')}",
            "Content-Security-Policy": "sandbox; default-src 'none'",
        }
        await exchange.start(200, {**headers, **_length_of(reply.headers)})
        while piece := await reply.receive_some():
            await exchange.write(piece)
    await exchange.finish()
