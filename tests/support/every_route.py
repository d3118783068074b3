"""Tries every route with another team's key, a read-only key, a revoked key and none.

The routes come from the routers themselves, so a new one is tried without being listed. If its path has a
new kind of parameter, `_fill` fails until the victim has been given such a thing.
"""

import re
from types import SimpleNamespace

import httpx

from aenvd.api.control.app import BLUEPRINTS, quart_app
from aenvd.api.envd.app import METHODS
from aenvd.console.app import Pages
from aenvd.console.handler import _STREAMS
from tests.support.browser import signed_in_client
from tests.support.daemon import TIMEOUT, eventually
from tests.support.images import build, entry, tar
from tests.support.openapi import document, operations
from tests.support.teams import envd_headers

_PUBLIC = {("GET", "/health"), ("GET", "/metrics"), ("GET", "/openapi.yaml")}
# The only routes that may answer a team's key with 403. Anything else of another team's must be 404.
_ADMINISTRATORS = re.compile(
    r"\w+ /(nodes|pools|revoked-sessions|admin|audit-log)\b.*|(POST|PATCH|DELETE) /(teams|api-keys)\b.*"
)
_GETS_THAT_WRITE = {"/templates/{id}/files/{hash}", "/services/{name}/offer", "/service-connections/{ticket}"}
# These name nothing of the victim's: each team has its own uploads and services, by any name.
_OWN_NAMESPACE = {"/templates/{id}/files/{hash}", "/services/{name}/offer"}
_UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "A" * 22 + "==",
}
_CONSOLE_WORDS = {"{section}": "templates", "{name}": "kill", "{tab}": "lineage", "{signal}": "KILL"}
_WEBHOOK = {
    "url": "http://hook.test",
    "events": ["sandbox.lifecycle.killed"],
    "signatureSecret": "s",
    "enabled": False,
}
_MARK = "victims"


def _rules(app):
    return {
        (method, re.sub(r"<(?:[^>]*:)?(\w+)>", r"{\1}", rule.rule))
        for rule in app.url_map.iter_rules()
        for method in rule.methods - {"HEAD", "OPTIONS"}
    }


def _is_sandboxs(method, path):
    tags = document()["paths"].get(path, {}).get(method.lower(), {}).get("tags", ())
    return "sandbox" in tags or path.startswith("/proxy/")


def _api_routes():
    """Quart's routes, and those outside it, which tests/e2e/api/test_openapi.py holds the document to."""
    described = {(method.upper(), path) for method, path in operations()}
    return sorted(_rules(quart_app(BLUEPRINTS)) | described)


def _furnish(owner):
    """Give the victim one of everything. Returns what each parameter of a path stands for."""

    def post(path, **body):
        return owner.api.post(path, json=body).raise_for_status().json()

    built, volume = build(owner, _MARK, fromTemplate="base"), post("/volumes", name=_MARK)
    handle = owner.create(
        metadata={_MARK: "1"},
        network={"allowPublicTraffic": False},
        volumeMounts=[{"name": _MARK, "path": "/data"}],
    )
    box, gone = f"/sandboxes/{handle['sandboxID']}", owner.create()["sandboxID"]
    gone_run = post(f"/sandboxes/{gone}/runs?wait=60", cmd=f"echo {_MARK}")["runID"]
    owner.api.delete(f"/sandboxes/{gone}").raise_for_status()
    checkpoint = post(f"{box}/checkpoints", durable=True)["checkpointID"]
    assert owner.api.get(f"{box}/checkpoints/{checkpoint}?wait=120").json()["durability"] == "durable"
    post(f"{box}/snapshots", name=f"{_MARK}-snapshot", checkpointID=checkpoint)
    ids = {
        "sandboxes": handle["sandboxID"],
        "checkpoints": checkpoint,
        "runs": post(f"{box}/runs?wait=60", cmd=f"echo {_MARK}")["runID"],
        "templates": built["templateID"],
        "aliases": built["templateID"],
        "builds": built["buildID"],
        "snapshots": f"{_MARK}-snapshot",
        "volumes": volume["volumeID"],
        "volumecontent": volume["volumeID"],
        "secrets": post("/secrets", name=_MARK, value="value")["secretID"],
        "webhooks": post("/events/webhooks", **_WEBHOOK, name=_MARK)["id"],
        "teams": owner.team,
        "api-keys": owner.key_id,
        "nodes": handle["clientID"],
        "revoked-sessions": "0" * 32,
        **dict.fromkeys(["files", "build-files", "services", "service-connections"], "abc"),
    }
    return SimpleNamespace(ids=ids, handle=handle, volume=volume, gone={"sandboxes": gone, "runs": gone_run})


def _fill(path, ids):
    """Each parameter is the kind of thing that the word before it names."""
    return re.sub(r"([\w-]+)/{\w+}", lambda match: f"{match[1]}/{ids[match[1]]}", path)


def _body(path, ids):
    """One that would work on the victim's things, for a route that reads its body before its path."""
    if path == "/templates/tags":
        return {"target": ids["templates"], "name": ids["templates"], "tags": ["default", "more"]}
    if path == "/secrets/{id}":
        return {"value": "changed"}
    if path.endswith("/sandboxes"):
        return {"templateID": ids["templates"]}
    if path.endswith("/push"):
        return {"image": "127.0.0.1:1/nowhere"}
    return {"fromTemplate": "base"} if "/builds/" in path else {}


def _send(client, method, path, ids, headers=None):
    is_socket = path.startswith(("/services/", "/service-connections/"))
    query = {"path": "x", "sandbox_ids": ids["sandboxes"], "id": "x", "node": ids["nodes"]}
    body = {} if method == "GET" else {"json": _body(path, ids)}
    headers = {**(_UPGRADE if is_socket else {}), **(headers or {})}
    with client.stream(method, _fill(path, ids), params=query, headers=headers, **body) as reply:
        return reply.status_code, "" if reply.status_code == 101 else reply.read().decode(errors="replace")


def _client(url, key=None):
    return httpx.Client(base_url=url, headers={"X-API-Key": key} if key else {}, timeout=TIMEOUT)


def _check_control_plane(url, victim, owner, stranger, reader, revoked):
    ids = victim.ids
    private = [
        _MARK,
        owner.team,
        owner.key_id,
        *(ids[kind] for kind in ("sandboxes", "templates", "volumes")),
    ]
    tokens = [victim.handle["envdAccessToken"], victim.handle["trafficAccessToken"], victim.volume["token"]]
    clients = [_client(url, each and each.key) for each in (owner, stranger, reader, revoked, None)]
    as_owner, as_stranger, as_reader, as_revoked, as_nobody = clients
    routes = [each for each in _api_routes() if not _is_sandboxs(*each)]
    assert len(routes) > 100
    for route in routes:
        method, path = route
        for client in (as_revoked, as_nobody):
            status, text = _send(client, method, path, ids)
            assert (status < 300) if route in _PUBLIC else (status == 401), (route, status, text)
            assert route not in _PUBLIC or owner.team_name not in text, route
        if path.startswith(("/volumecontent/", "/build-files/")):  # no key is what opens these
            assert {_send(each, method, path, ids)[0] for each in (as_stranger, as_reader)} == {401}, route
            continue

        status, text = _send(as_stranger, method, path, ids)
        if _ADMINISTRATORS.fullmatch(" ".join(route)):
            assert {status, _send(as_owner, *route, ids)[0], _send(as_reader, *route, ids)[0]} == {403}, route
            continue
        if ("{" in path and path not in _OWN_NAMESPACE) or (method != "GET" and _body(path, ids)):
            assert status == 404, (route, status, text)
        else:
            assert status < 500 and not [each for each in private if each in text], (route, status, text)
        if "/sandboxes/{id}" in path:
            status, text = _send(as_stranger, method, path, ids | victim.gone)
            assert status == 404 and "cause" not in text, (route, status, text)

        if path.endswith("/diff"):  # it would boot a VM
            continue
        status, text = _send(as_reader, method, path, ids)
        if method != "GET" or path in _GETS_THAT_WRITE:
            assert status == 403, (route, status, text)
        else:  # which also shows that the stranger's 404 was for something that exists
            assert status < 300 or path.endswith(("/start-command", "/balloon")), (route, status, text)
            assert not re.search(r'([tT]oken|"key")": ?"[^"]', text.replace("nextToken", "")), (route, text)
            assert not [each for each in tokens if each in text], route
    assert _send(as_reader, "GET", "/sandboxes/{id}/runs/{run_id}", ids | victim.gone)[0] == 200


def _credentials(member, sandbox, volume):
    """All that a key can be given for a sandbox and a volume, in the headers that carry it."""
    handle, found = (member.api.get(path).json() for path in (f"/sandboxes/{sandbox}", f"/volumes/{volume}"))
    headers = {
        "X-API-Key": member.key,
        "X-Access-Token": handle["envdAccessToken"],
        "E2b-Traffic-Access-Token": handle["trafficAccessToken"],
        "Authorization": f"Bearer {found['token']}".strip(),
    }
    return {name: value for name, value in headers.items() if value}


def _data_requests(ids):
    """Each request to envd, to a guest's port and to a volume's files: its method, path and routing."""
    to_envd, requests = {"E2b-Sandbox-Id": ids["sandboxes"]}, []
    for method, path in _api_routes():
        if path.startswith("/volumecontent/"):
            requests.append((method, _fill(path, ids), {}))
        elif _is_sandboxs(method, path) and "{" not in path:
            requests.append((method, path, to_envd))
    requests += [("POST", path, to_envd) for path in METHODS]
    requests += [("GET", "/metrics", to_envd), ("GET", "/proxy/x", to_envd | {"E2b-Sandbox-Port": "80"})]
    return [*requests, ("GET", "/", {"Host": f"80-{ids['sandboxes']}.localhost"})]


def _check_data_plane(url, ids, owners, others):
    client = _client(url)

    def status(credentials, method, path, routing):
        return client.request(
            method, path, params={"path": "missing"}, headers=credentials | routing
        ).status_code

    for request in _data_requests(ids):
        for credentials in others:
            assert status(credentials, *request) in (401, 403), (request, list(credentials))
        if request[0] == "GET":
            assert status(owners, *request) not in (401, 403), request


def _console_routes():
    routes = _rules(Pages(SimpleNamespace(sessions=None))._quart)
    routes |= {
        (method, f"/console/{section}/{{id}}/{kind}") for method, section, kind in _STREAMS if kind != "shell"
    }
    return sorted(each for each in routes if "/sign-" not in each[1])


def _check_console(url, ids, sessions):
    """`sessions` are the stranger's, the read-only key's and the revoked key's."""
    as_stranger, as_reader, as_revoked, as_nobody = *sessions, _client(url)
    ids = ids | {
        "builds": f"{ids['templates']}/{ids['builds']}",
        "points": ids["checkpoints"],
        "processes": "2",
    }
    form = dict.fromkeys(["name", "tag", "tags", "build", "path", "image"], "x")
    form |= dict.fromkeys(["checkpoint", "point"], ids["checkpoints"])
    form |= {"template": ids["templates"], "id": ids["sandboxes"], "ids": ids["sandboxes"]}
    form |= {"secret": ids["secrets"], "version": "1", "seen": "{}"}
    for method, rule in _console_routes():
        group = {} if method == "GET" else {"key": _MARK, "value": "1"}
        query = {"path": "/etc/passwd", **group}
        path = re.sub(r"{\w+}", lambda match: _CONSOLE_WORDS.get(match[0], match[0]), rule)
        path = _fill(path.replace("{id}/{build}", "{build}"), ids)

        def send(client, method=method, path=path, query=query):
            data = None if method == "GET" else form
            return client.request(method, path, params=query, data=data)

        for client in (as_revoked, as_nobody):
            reply = send(client)
            is_sent_to_sign_in = reply.headers.get("location", "").startswith("/console/sign-in")
            assert reply.status_code in (401, 403) or is_sent_to_sign_in, (rule, reply.status_code)
        # Those two make something of the stranger's own.
        if method == "GET" or rule not in ("/console/builds", "/console/volumes"):
            reply = send(as_stranger)
            assert _MARK not in reply.text, rule
            assert reply.is_client_error or (method == "GET" and "{" not in rule), (rule, reply.text)
        if method != "GET":
            reply = send(as_reader)
            assert reply.is_client_error, (rule, reply.text)
    assert _MARK in as_reader.get(f"/console/sandboxes/{ids['sandboxes']}/logs").text
    assert all(as_reader.get(f"/console/{page}").is_success for page in ("", "sandboxes", "templates"))


def _check_indirect_ways(victim, owner, stranger, own):
    """The victim's things, named in the bodies and queries of requests about the stranger's own sandbox."""
    ids, box = victim.ids, f"/sandboxes/{own['sandboxID']}"
    archive = owner.api.post("/archives", content=tar(entry("hidden", b"answer"))).json()
    for path, body in [
        (f"{box}/fork", {"pointID": ids["checkpoints"]}),
        (f"{box}/fork", {"pointID": ids["sandboxes"]}),
        (f"{box}/fork", {"checkpointID": ids["checkpoints"]}),
        (f"{box}/rollback", {"pointID": ids["checkpoints"]}),
        (f"{box}/grade", {"cmd": "true", "paths": ["/tmp"], "archive": archive}),
        (f"{box}/grade", {"cmd": "true", "paths": ["/tmp"], "from": ids["checkpoints"]}),
        ("/v2/sandboxes", {"templateID": ids["snapshots"]}),
        ("/v2/sandboxes", {"templateID": f"{owner.team_name}/{_MARK}"}),
        ("/v2/sandboxes", {"volumeMounts": [{"name": _MARK, "path": "/data"}]}),
    ]:
        reply = stranger.api.post(path, json=body)
        assert reply.status_code == 404, (path, body, reply.text)
    placeholder = owner.api.get(f"/secrets/{ids['secrets']}").json()["placeholder"]
    rules = {"site.test": [{"transform": {"headers": {"X-Token": placeholder}}}]}
    assert "does not exist" in stranger.api.put(f"{box}/network", json={"rules": rules}).json()["message"]
    assert stranger.api.get("/snapshots", params={"sandboxID": ids["sandboxes"]}).json() == []
    for header in ({"X-Team-ID": owner.team}, {"X-Aenv-As-Key": owner.key_id}):
        assert ids["sandboxes"] not in stranger.api.get("/v2/sandboxes", headers=header).text


def _belongings(owner, ids):
    box = f"/sandboxes/{ids['sandboxes']}"
    paths = [
        "/v2/sandboxes",
        "/templates",
        "/snapshots",
        "/volumes",
        "/api-keys",
        "/teams",
        "/secrets",
        "/events/webhooks",
        box,
    ]
    return [owner.api.get(path).json() for path in (*paths, f"{box}/checkpoints", f"{box}/runs")]


def check_every_route(new_team, *urls):
    stranger, owner = new_team(), new_team()
    victim, reader, revoked = _furnish(owner), owner.colleague(readOnly=True), owner.colleague()
    ids, own = victim.ids, stranger.create(network={"allowPublicTraffic": False})
    own_volume = stranger.api.post("/volumes", json={"name": "own"}).json()["volumeID"]
    owners, *others = (
        _credentials(each, ids["sandboxes"], ids["volumes"]) for each in (owner, reader, revoked)
    )
    others += [_credentials(stranger, own["sandboxID"], own_volume), {}]
    sessions = {
        url: [signed_in_client(url, each.key) for each in (stranger, reader, revoked)] for url in urls
    }
    as_revoked = envd_headers({**victim.handle, "envdAccessToken": others[1]["X-Access-Token"]})
    assert httpx.get(f"{urls[0]}/envs", headers=as_revoked).is_success

    revoked.revoke()
    for url in urls:
        eventually(lambda url=url: _client(url, revoked.key).get("/teams").status_code == 401)
        eventually(lambda url=url: httpx.get(f"{url}/envs", headers=as_revoked).status_code == 401)
    before = _belongings(owner, ids)
    for url in urls:
        _check_control_plane(url, victim, owner, stranger, reader, revoked)
        _check_data_plane(url, ids, owners, others)
        _check_console(url, ids, sessions[url])
    _check_indirect_ways(victim, owner, stranger, own)
    assert _belongings(owner, ids) == before
