"""A small HTTP server that a test scripts."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


class ScriptedServer(ThreadingHTTPServer):
    """An HTTP server that passes each request to `intercept`.

    `intercept` returns (status, headers, body), or None to have the request forwarded to `registry`.
    If it `remembers`, `seen` keeps each request with its content, which is too much for a store of layers.
    """

    request_queue_size = 128

    def __init__(self, registry, intercept, *, remembers=True):
        front, self.seen = self, []

        class Handler(BaseHTTPRequestHandler):
            @property
            def body(self):
                return self.content.decode(errors="replace")

            def do_GET(self):
                # without "100 Continue", boto3 waits a second before it sends the body
                if self.headers["Expect"]:
                    self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                self.content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if remembers:
                    front.seen.append(self)
                status, headers, body = intercept(self) or self.forward()
                self.send_response(status)
                for name, value in {"content-length": len(body), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(body)

            def forward(self):
                method = "HEAD" if self.command == "HEAD" else "GET"
                reply = httpx.request(method, registry.url + self.path, headers=dict(self.headers))
                return reply.status_code, dict(reply.headers), reply.content

            def log_message(self, *_):
                pass

            do_POST = do_PUT = do_DELETE = do_HEAD = do_GET

        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_address[1]}"
