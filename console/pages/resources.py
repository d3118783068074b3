"""The pages for what a team lends to its sandboxes: volumes, secrets and services."""

from quart import Blueprint, Response

from aenvd.console.client.api import segment
from aenvd.console.context import api, form_reply, listing, render
from aenvd.console.forms import Form, submitted
from aenvd.errors import Conflict, InvalidRequest

routes = Blueprint("resources", __name__)

_MAX_VOLUMES_MEASURED = 50


@routes.get("/services")
async def services() -> Response:
    return render("resources/services.html", offers=await api().page("/services", {}))


@routes.get("/volumes")
async def volumes() -> Response:
    found = sorted(await api().get("/volumes"), key=lambda volume: volume["name"])
    for volume in found[:_MAX_VOLUMES_MEASURED]:
        volume.update(await api().get_if_any(f"/volumes/{volume['volumeID']}") or {})
    return render("resources/volumes.html", volumes=found)


@routes.post("/volumes")
async def create_volume() -> Response:
    form = await submitted()
    name, quota = form.required("name", "Name"), form.number("quota", "Size in MiB", 1, 1 << 30)
    await api().post("/volumes", {"name": name, "quotaMB": quota})
    return form_reply(f"Made the volume {name}.")


@routes.post("/volumes/<id>/delete")
async def delete_volume(id: str) -> Response:
    await api().send("DELETE", f"/volumes/{segment(id)}")
    return form_reply("Deleted the volume.")


@routes.get("/secrets")
async def secrets() -> Response:
    return render("resources/secrets.html", listing=await listing("/secrets", {}))


def _value(form: Form) -> str:
    """A secret's spaces are kept, unlike those of other fields."""
    if not (value := form.fields.get("value")):
        raise InvalidRequest("Value must not be empty")
    return value


@routes.post("/secrets")
async def create_secret() -> Response:
    form = await submitted()
    secret = await api().post("/secrets", {"name": form.required("name", "Name"), "value": _value(form)})
    return form_reply(f"Stored the secret {secret['name']}.")


@routes.post("/secrets/update")
async def update_secret() -> Response:
    form = await submitted()
    path = f"/secrets/{segment(form.required('secret', 'The secret'))}"
    if str((await api().get(path))["currentVersion"]) != form.text("version"):
        raise Conflict(
            "nothing was saved, because the secret has been given a newer value meanwhile;"
            " to replace that one, close this dialog and choose Replace again"
        )
    await api().post(path, {"value": _value(form)})
    return form_reply("Stored the new value.")


@routes.post("/secrets/<id>/delete")
async def delete_secret(id: str) -> Response:
    await api().send("DELETE", f"/secrets/{segment(id)}")
    return form_reply("Deleted the secret.")
