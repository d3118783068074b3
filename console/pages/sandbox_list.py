"""The list of sandboxes, and the form that creates one."""

import re
from contextlib import suppress
from urllib.parse import quote, urlencode

from quart import Blueprint, Response, request

from aenvd.console.auth.rights import current_rights
from aenvd.console.client.api import ID_PATTERN
from aenvd.console.client.transport import CallError
from aenvd.console.context import api, form_reply, is_administrator, listing, render
from aenvd.console.forms import submitted
from aenvd.console.render.totals import Totals

routes = Blueprint("sandboxes", __name__)

# The value of `autoPause` for each choice of what happens at the timeout.
_ON_EXPIRY = {"keep": True, "kill": False}


def metadata_filter() -> str:
    """Return the API's filter for the request's `key` and `value`. The API decodes each of those twice."""
    key, value = request.args.get("key"), request.args.get("value", "")
    return urlencode({quote(key): quote(value)}) if key else ""


async def _has_ended(search: str) -> bool:
    """Whether `search` is the full ID of a sandbox that has ended, and whose history the visitor may see."""
    if re.fullmatch(ID_PATTERN, search):
        with suppress(CallError):  # an unknown ID or a silent node must not hide the list
            record = await api().get(f"/unstable/sandboxes/{search}/record")
            return bool(record["state"] == "gone")
    return False


@routes.get("/sandboxes")
async def list_all() -> Response:
    filters = {name: request.args.get(name, "").strip() for name in ("search", "state", "template", "order")}
    filters["metadata"] = metadata_filter()
    found = await listing("/v2/sandboxes", filters)
    counts = Totals(await api().get("/nodes")).figures if is_administrator() else None
    is_filtered = any(filters[name] for name in ("search", "state", "template", "metadata"))
    search = filters["search"].lower()
    ended_id = search if await _has_ended(search) else None
    return render("sandboxes.html", listing=found, counts=counts, is_filtered=is_filtered, ended_id=ended_id)


@routes.get("/sandboxes/new")
async def new() -> Response:
    current_rights.get().check_may_write()
    templates, snapshots = await api().get("/v2/templates"), await api().get("/snapshots")
    choices = [
        name if tag == "default" else f"{name}:{tag}"  # a name alone starts only the tag `default`
        for item in templates
        for name in item["names"]
        for tag in item["defaultBuild"]["tags"]
    ]
    return render("new_sandbox.html", choices=choices + [item["snapshotID"] for item in snapshots])


@routes.post("/sandboxes/new")
async def create() -> Response:
    form = await submitted()
    body = {
        "templateID": form.required("template", "Template"),
        "timeout": form.lifetime(),
        **form.sizes(),
        "autoPause": _ON_EXPIRY.get(form.text("expiry") or ""),
        "allow_internet_access": form.flag("internet"),
        "metadata": form.pairs("metadata", "Metadata"),
        "envVars": form.pairs("environment", "Environment", as_in_shell=True),
    }
    sandbox = await api().post("/v2/sandboxes", body)
    return form_reply("The sandbox is running.", f"/console/sandboxes/{sandbox['sandboxID']}")
