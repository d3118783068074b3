"""The pages for templates and snapshots: their lists, their tags and their layers."""

import zlib

from quart import Blueprint, Response, request

from aenvd.console.client.api import segment
from aenvd.console.context import api, form_reply, is_poll, listing, render
from aenvd.console.forms import submitted
from aenvd.errors import Conflict, NotFound
from aenvd.proxy.exchange import encode_json

routes = Blueprint("catalog", __name__)

_SECTION = "<any(templates,snapshots):section>"
_RECENT_BUILDS = 10


@routes.get("/templates")
async def list_templates() -> Response:
    found = await listing("/v2/templates", {"search": request.args.get("search", "").strip()})
    # Listing builds reads the name of every build in the repository, so a poll leaves them out. The stamp
    # makes the page fetch them when a template changes.
    builds = [] if is_poll() else await api().get("/builds", {"limit": _RECENT_BUILDS})
    stamp = zlib.crc32(encode_json(found.page.rows))
    return render("templates.html", listing=found, builds=builds, stamp=stamp)


@routes.get("/snapshots")
async def list_snapshots() -> Response:
    filters = {name: request.args.get(name, "").strip() for name in ("name", "sandboxID")}
    return render("snapshots.html", listing=await listing("/snapshots", filters))


@routes.get(f"/{_SECTION}/<path:reference>")
async def describe(section: str, reference: str) -> Response:
    id = (await api().get(f"/templates/aliases/{segment(reference)}"))["templateID"]
    template = await api().get(f"/templates/{id}")
    history = (await api().page(f"/templates/{id}/builds", {})).rows
    builds = {each["buildID"]: each for each in (*history, *template["builds"]) if each["status"] == "ready"}
    if not (chosen := builds.get(request.args.get("build") or template["defaultBuild"]["buildID"])):
        raise NotFound("that build has been deleted")
    stored = await api().get(f"/templates/{id}/builds/{chosen['buildID']}/layers")
    return render(
        "template.html", section=section, template=template, chosen=chosen, stored=stored, history=history
    )


async def _check_not_moved(id: str, tags: list[str], seen: dict[str, str | None]) -> None:
    """Refuse to move or remove a tag unless it is on the build where the page showed it."""
    current = {each["tag"]: each["buildID"] for each in await api().get(f"/templates/{id}/tags")}
    for tag in tags:
        if current.get(tag) != seen.get(tag):
            raise Conflict(f"nothing was changed, because the tag {tag} has been set or moved meanwhile")


@routes.post("/templates/<id:id>/tag")
async def add_tags(id: str) -> Response:
    form = await submitted()
    target = f"{id}:{form.required('build', 'Build')}"
    await _check_not_moved(id, tags := form.words("tags"), form.seen())
    await api().post("/templates/tags", {"target": target, "tags": tags})
    return form_reply(f"Tagged it {', '.join(tags)}.")


@routes.post("/templates/<id:id>/untag")
async def remove_tag(id: str) -> Response:
    tag = (await submitted()).required("tag", "Tag")
    await _check_not_moved(id, [tag], {tag: request.args.get("build")})
    await api().send("DELETE", "/templates/tags", {"name": id, "tags": [tag]})
    return form_reply(f"Removed the tag {tag}.")


@routes.post(f"/{_SECTION}/<id:id>/delete")
async def delete(section: str, id: str) -> Response:
    await api().send("DELETE", f"/templates/{id}")
    return form_reply(f"Deleted the {section.removesuffix('s')}.", f"/console/{section}")
