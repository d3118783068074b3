"""The control plane's Quart app, and the call that runs a request in Quart."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import urlparse

import trio
from hypercorn.typing import ASGIReceiveEvent, ASGISendEvent, HTTPScope
from quart import Blueprint, Response, g, request
from quart.typing import ResponseReturnValue
from quart_trio import QuartTrio
from werkzeug.exceptions import MethodNotAllowed, NotFound

from aenvd import metrics
from aenvd._util.validation import shown
from aenvd.api.build_uploads import BuildUploads
from aenvd.api.control.access import check_access
from aenvd.api.control.idempotency import ReplyCache
from aenvd.api.control.routes.catalog import builds, layers, snapshots, templates
from aenvd.api.control.routes.operator import audit, moves, nodes, revocations
from aenvd.api.control.routes.sandbox import (
    branching,
    create,
    grading,
    groups,
    inspection,
    runs,
    sandboxes,
    services,
    telemetry,
)
from aenvd.api.control.routes.team import events, secrets, teams, volumes, webhooks
from aenvd.api.failures import failure_for, log_if_create
from aenvd.errors import InvalidRequest
from aenvd.grading.grader import Grader
from aenvd.image.build.builder import Builder
from aenvd.node.diff.service import DiffService
from aenvd.node.node import Node

KEYLESS_PATHS = ("/metrics", "/openapi.yaml")


async def _error_reply(error: Exception) -> ResponseReturnValue:
    if isinstance(error, NotFound | MethodNotAllowed):
        error.description = f"there is no route for {request.method} {shown(request.path)}"
    failure = failure_for(error)
    log_if_create(request.method, request.path, failure)
    return failure.as_http(), failure.status, failure.headers


BLUEPRINTS = [
    module.routes
    for module in (
        create,
        sandboxes,
        branching,
        runs,
        grading,
        groups,
        telemetry,
        events,
        webhooks,
        audit,
        inspection,
        snapshots,
        templates,
        builds,
        layers,
        volumes,
        secrets,
        services,
        teams,
        nodes,
        moves,
        revocations,
    )
]


async def _start_timer() -> None:
    g.began = trio.current_time()


async def _record_duration(response: Response) -> Response:
    if request.url_rule:
        labels = (request.method, request.url_rule.rule, response.status_code)
        metrics.REQUEST_SECONDS.labels(*labels).observe(trio.current_time() - g.began)
    return response


def quart_app(blueprints: Iterable[Blueprint], **extensions: object) -> QuartTrio:
    """Make a Quart app that times its requests and sends errors in E2B's shape.

    Its routes can reach each of `extensions` through `current_app.extensions`.
    """
    app = QuartTrio("aenvd", static_folder=None)
    app.url_map.merge_slashes = False
    app.config["MAX_CONTENT_LENGTH"] = None  # the caller has already limited the body's size
    app.extensions.update(extensions)
    app.register_error_handler(Exception, _error_reply)
    app.before_request(_start_timer)
    app.after_request(_record_duration)
    for routes in blueprints:
        app.register_blueprint(routes)
    return app


def _check_target(target: str) -> None:
    """Refuse a malformed request target, which Quart would parse before its error handlers apply."""
    with suppress(ValueError):
        if target.startswith("/") or urlparse(target).geturl():
            return
    raise InvalidRequest(f"the request's target must be a path or a URL, not {shown(target)}")


async def call_quart(app: QuartTrio, scope: HTTPScope, body: bytes) -> list[ASGISendEvent]:
    """Run a request whose body has been read in full, and return the ASGI messages of Quart's reply.

    Quart never touches the connection, so a client that hangs up or stalls cannot leave an operation half
    done.
    """
    _check_target(scope["path"])
    pending: list[ASGIReceiveEvent] = [{"type": "http.request", "body": body, "more_body": False}]
    response: list[ASGISendEvent] = []

    async def receive() -> Any:
        return pending.pop() if pending else await trio.sleep_forever()

    async def send(message: ASGISendEvent) -> None:
        response.append(message)

    await app(scope, receive, send)
    return response


class ControlPlane:
    """A node's Quart app, with the services that its routes use."""

    def __init__(self, node: Node, builder: Builder, api_key: bytes) -> None:
        self.node, self.archives = node, BuildUploads(node.host, api_key)
        replies = ReplyCache(node.host.store.sources.objects, node.host.claim.node_id, api_key)
        diffs = DiffService(node)
        self.app = quart_app(
            BLUEPRINTS,
            builder=builder,
            archives=self.archives,
            comparer=diffs,
            grader=Grader(node, diffs),
            replies=replies,
        )
        self.app.before_request(check_access)
