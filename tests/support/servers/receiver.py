"""A server that takes webhooks' requests."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "the-webhooks-own-secret"
ALL_EVENTS = [
    f"sandbox.lifecycle.{name}"
    for name in ("created", "paused", "resumed", "updated", "checkpointed", "killed")
]


def add_webhook(server, url, events=ALL_EVENTS):
    """Returns the webhook's route."""
    body = {"name": "tests", "url": url, "events": events, "signatureSecret": SECRET}
    return (
        "/events/webhooks/" + server.api.post("/events/webhooks", json=body).raise_for_status().json()["id"]
    )


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status, headers = self.server.replies.get(self.path, (200, {}))
        self.server.requests.append((self.path, self.headers, body, status))
        self.send_response(status)
        for name, value in {"Content-Length": "5", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"noted")

    def log_message(self, *_):
        pass


class Receiver(ThreadingHTTPServer):
    def __init__(self, listener):
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.port = listener, listener.getsockname()[1]
        self.requests, self.replies = [], {}  # a path's reply is a status and headers

    def taken(self, path):
        """The events that were answered with 200 at `path`, once each, checked as E2B's docs say."""
        events = {}
        for _, headers, body, _ in (each for each in [*self.requests] if each[::3] == (path, 200)):
            digest = hashlib.sha256(SECRET.encode() + body).digest()
            assert headers["e2b-signature"] == base64.b64encode(digest).decode().rstrip("=")
            assert headers["e2b-signature-version"] == "v1"
            events[json.loads(body)["id"]] = json.loads(body)
        return sorted(events.values(), key=lambda event: event["timestamp"])


@contextmanager
def receiving(listener):
    """Serve on a new socket, which is bound here and closed at the end."""
    listener.bind(("", 0))
    listener.listen(64)
    with Receiver(listener) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        try:
            yield receiver
        finally:
            receiver.shutdown()
