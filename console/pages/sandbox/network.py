"""A sandbox's Network tab, and the form that changes its policy."""

from ipaddress import IPv4Address

from quart import Blueprint, Response

from aenvd._util.validation import shown
from aenvd.console.client.api import Json
from aenvd.console.context import api, form_reply
from aenvd.console.forms import submitted
from aenvd.console.pages.sandbox.tabs import Values, render_tab
from aenvd.vm.net.policy import EVERYWHERE, Policy, check_destination

routes = Blueprint("network", __name__)


def internet_access(policy: Policy) -> str:
    """Say how much of the internet a policy leaves open. Denying every address turns it off too."""
    if policy.allowed.networks == [EVERYWHERE] or not (policy.denied.networks or policy.denied.domains):
        return "On"
    if policy.denied.networks != [EVERYWHERE]:
        return "On, except for what is denied"
    return "Off, except for what is allowed" if policy.allow else "Off"


@routes.get("/sandboxes/<id:id>/network")
async def show(id: str) -> Response:
    async def load(sandbox: Json) -> Values:
        lists = {name: sandbox["network"].get(name, []) for name in ("allowOut", "denyOut", "dnsServers")}
        policy = Policy(tuple(lists["allowOut"]), tuple(lists["denyOut"]), sandbox["allowInternetAccess"])
        return {
            "internet_access": internet_access(policy),
            "policy": {**lists, "allow_internet_access": sandbox["allowInternetAccess"]},
            "grants": await api().get(f"/sandboxes/{id}/services"),
        }

    return await render_tab(id, "network", load)


def _check_allowed(entry: str) -> None:
    check_destination(entry)
    if ":" in entry:
        raise ValueError("sandboxes have no IPv6 route")


def _check_server(entry: str) -> None:
    try:
        IPv4Address(entry)
    except ValueError:
        raise ValueError(f"must be an address such as 192.0.2.53, not {shown(entry)}") from None


@routes.post("/sandboxes/<id:id>/network")
async def set_policy(id: str) -> Response:
    form = await submitted()
    change = {
        "allowOut": form.entries("allowOut", "Allow", _check_allowed),
        "denyOut": form.entries("denyOut", "Deny", check_destination),
        "dnsServers": form.entries("dnsServers", "DNS servers", _check_server),
        "allow_internet_access": form.flag("internet"),
        "expected": form.seen(),
    }
    await api().send("PATCH", f"/sandboxes/{id}/network", change)
    return form_reply("Saved the network policy.", f"/console/sandboxes/{id}/network")
