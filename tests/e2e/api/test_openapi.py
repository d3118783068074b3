"""`openapi.yaml` lists exactly the routes that exist, and each route's successful reply matches it."""

import re

from quart import Quart

from aenvd.api import volume_content
from aenvd.api.control.app import BLUEPRINTS
from aenvd.api.envd import app as envd
from aenvd.tunnel import expose_in_thread
from tests.support.daemon import KEY
from tests.support.images import SMALL, busybox, ending_of, entry, saved_image, tar
from tests.support.openapi import METHODS, document, operation_of, operations

OUTSIDE_QUART = {
    *((method.lower(), f"/volumecontent/{{id}}/{kind}") for method, kind in volume_content.OPERATIONS),
    *(("get", path) for path in ("/health", "/files", "/envs", "/proxy/{path}")),
    *(
        ("post", path)
        for path in (
            "/images",
            "/archives",
            "/files",
            "/process.Process/{method}",
            "/filesystem.Filesystem/{method}",
        )
    ),
    ("put", "/build-files/{name}"),
    *(("get", "/services/{name}/offer"), ("get", "/service-connections/{ticket}")),
    *(("get", "/archive"), ("post", "/archive"), ("get", "/tunnel"), ("post", "/signal")),
}


def test_the_document_has_exactly_the_routes():
    app = Quart("routes", static_folder=None)
    for blueprint in BLUEPRINTS:
        app.register_blueprint(blueprint)
    rules = {
        (method, re.sub(r"<(?:path:)?(\w+)>", r"{\1}", rule.rule))
        for rule in app.url_map.iter_rules()
        for method in METHODS
        if method.upper() in rule.methods
    }
    assert operations() == rules | OUTSIDE_QUART
    services = {path: item for path, item in document()["paths"].items() if path.endswith("{method}")}
    rpcs = {
        path.format(method=name)
        for path, item in services.items()
        for name in item["parameters"][0]["schema"]["enum"]
    }
    assert rpcs == set(envd.METHODS)


def test_every_route_answers_as_described(new_daemon, registry):
    daemon, seen = new_daemon(), set()

    def call(request, body=None, **options):
        reply = daemon.api.request(*request.split(), json=body, **options)
        assert reply.is_success, (request, reply.text)
        seen.add(operation_of(reply.request))
        return reply.json() if "json" in reply.headers.get("content-type", "") and reply.content else None

    image = call("POST /images", content=saved_image(busybox()))["image"]
    build = call("POST /v3/templates", {"name": "made", **SMALL})
    route = f"/templates/{build['templateID']}/builds/{build['buildID']}"
    call(f"PUT {call('GET /templates/made/files/abc')['url']}", content=tar())
    call(f"POST /v2{route}", {"fromImage": image, "startCmd": "httpd -h /etc", "readyCmd": "pidof httpd"})
    ending_of(daemon, f"{route}/status")
    call("POST /templates/tags", {"target": "made", "tags": ["more"]})
    call("DELETE /templates/tags", {"name": "made", "tags": ["more"]})
    call("POST /snapshots/made/push", {"image": f"{registry.host}/described"})
    for prefix in ("", "/v2"):
        call(f"PATCH {prefix}/templates/made", {"public": True})
        handle = call(f"POST {prefix}/sandboxes", {"templateID": "made", "timeout": 600})
        call(f"POST {prefix}/sandboxes/{handle['sandboxID']}/connect")
    cold = call("POST /sandboxes-cold", {"image": image, "startCmd": "echo started", **SMALL})["sandboxID"]
    call(f"GET /sandboxes/{cold}/start-command")
    call(f"DELETE /sandboxes/{cold}")

    box = f"/sandboxes/{handle['sandboxID']}"
    for action in ("pause", "resume", "timeout", "refreshes", "fork", "snapshots"):
        call(f"POST {box}/{action}", {"timeout": 600, "name": "saved"})
    point = call(f"POST {box}/checkpoints")["checkpointID"]
    call(f"POST {box}/rollback", {"checkpointID": point})
    run = call(f"POST {box}/runs?wait=60", {"cmd": "true"})["runID"]
    call(f"POST {box}/runs/{run}/kill")
    hidden = call("POST /archives", content=tar(entry("a", b"a")))
    call(f"POST {box}/grade", {"cmd": "true", "paths": ["/tmp"], "archive": hidden})
    call(f"PUT {box}/durability", {"checkpoints": True})
    call(f"GET {box}/durability")
    call(f"POST {box}/checkpoints/{point}/durable")
    call(f"GET {box}/checkpoints/{point}?wait=50")
    call(f"POST {box}/recover")
    placeholder = call("POST /secrets", {"name": "token", "value": "first"})["placeholder"]
    call("POST /secrets/token", {"value": "second"})
    call(f"PUT {box}/network", {"rules": {"a.test": [{"transform": {"headers": {"Key": placeholder}}}]}})
    call(f"PATCH {box}/network", {"denyOut": ["b.test"], "expected": {"denyOut": []}})
    for request in ("GET /secrets", "GET /secrets/token", "DELETE /secrets/token"):
        call(request)
    call(f"PUT {box}/services", {"model": 8000})
    call(f"GET {box}/services")
    with expose_in_thread(daemon.url, KEY, "model", daemon.url):
        assert call("GET /services")
    for setting in ("paused-retention", "balloon"):
        call(f"PUT {box}/{setting}", {"amountMB": 0})
    inside = {"E2b-Sandbox-Id": handle["sandboxID"], "X-Access-Token": handle["envdAccessToken"]}
    call("POST /archive?path=/tmp", content=tar(entry("a", b"a")), headers=inside)
    call("POST /files?path=a", files={"file": b"a"}, headers=inside)
    for request in ("GET /files?path=a", "GET /envs", "GET /archive?path=a"):
        call(request, headers=inside)
    for request in ("POST /process.Process/List", "POST /filesystem.Filesystem/Stat"):
        call(request, {}, headers=inside)
    call("GET /proxy/passwd", headers={**inside, "E2b-Sandbox-Port": "80"})

    for method in ("PUT", "GET"):
        call(f"{method} /revoked-sessions/{'0' * 32}")

    team = f"/teams/{call('POST /teams', {'name': 'described', 'quota': {'maxRunning': 1}})['teamID']}"
    call(f"PATCH {team}", {"quota": {"maxRunning": None}})
    for keys in ("/api-keys", f"/admin{team}/api-keys"):
        key = call(f"POST {keys}", {"name": "key", "expiresAt": "2999-01-01T00:00:00Z"})["id"]
        call(f"PATCH /api-keys/{key}", {"name": "renamed"})
        for path in ("/teams", f"{team}/usage", "/api-keys", "/api-keys/current"):
            call(f"GET {path}")
        call(f"DELETE {keys}/{key}")
    call(f"DELETE {team}")

    hook = {
        "name": "a",
        "url": "http://a.test",
        "events": ["sandbox.lifecycle.killed"],
        "signatureSecret": "s",
    }
    hook = f"/events/webhooks/{call('POST /events/webhooks', {**hook, 'enabled': False})['id']}"
    call(f"PATCH {hook}", {"name": "b"})
    for path in ("/events/webhooks", hook, f"{hook}/deliveries", f"{hook}/stats", "/audit-log"):
        call(f"GET {path}")
    for path in ("/events/sandboxes", f"/events{box}", f"/unstable{box}/record"):
        call(f"GET {path}")
    call(f"DELETE {hook}")
    volume = call("POST /volumes", {"name": "described"})
    for request in [
        "POST dir?path=d",
        "PUT file?path=f",
        "GET dir?path=/",
        "GET file?path=f",
        "GET path?path=f",
        "PATCH path?path=f",
        "DELETE path?path=f",
    ]:
        method, rest = request.split()
        call(
            f"{method} /volumecontent/{volume['volumeID']}/{rest}",
            headers={"Authorization": f"Bearer {volume['token']}"},
        )
    readable = f"""
        /health /metrics /openapi.yaml /nodes /nodes/{handle["clientID"]} /sandboxes /v2/sandboxes
        {box} {box}/stops {box}/balloon {box}/metrics {box}/logs /v2{box}/logs {box}/custom-extension-params
        /sandboxes/metrics?sandbox_ids={handle["sandboxID"]} /sandboxes/groups /snapshots /snapshots/saved
        /templates /v2/templates /templates/made /v2/templates/made /templates/aliases/made
        /builds /templates/made/tags /templates/made/builds {route}/status {route}/logs
        {box}/checkpoints {box}/checkpoints/{point} {box}/lineage {box}/diff?memory=false /pools
        {box}/runs {box}/runs/{run}
        {box}/serial {box}/processes {box}/ports {route}/layers
        /volumes /volumes/{volume["volumeID"]}
    """
    for path in readable.split():
        call(f"GET {path}")
    call(f"DELETE /volumes/{volume['volumeID']}")
    for path in (f"{box}/checkpoints/{point}", "/pools", "/templates/made"):
        call(f"DELETE {path}")
    # These routes need an extension, a cluster or the command line, and are called by the tests of those.
    assert operations() - seen == {
        ("get", "/tunnel"),
        ("get", "/services/{name}/offer"),
        ("get", "/service-connections/{ticket}"),
        ("post", "/signal"),
        ("patch", "/sandboxes/{id}/custom-extension-params"),
        ("post", "/sandboxes/{id}/move"),
        ("put", "/nodes/{id}/drain"),
        ("delete", "/nodes/{id}/drain"),
        ("delete", "/nodes/{id}"),
    }
