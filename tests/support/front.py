"""A small HTTP server that a test scripts."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


class Front(ThreadingHTTPServer):
    """`intercept` answers a request with a status, headers and a body, or leaves it to the registry."""

    def __init__(self, registry, intercept):
        front, self.seen = self, []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
                front.seen.append(self)
                status, headers, body = intercept(self) or self.forward()
                self.send_response(status)
                for name, value in {"content-length": len(body), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            def forward(self):
                reply = httpx.get(registry.url + self.path, headers=dict(self.headers))
                return reply.status_code, dict(reply.headers), reply.content

            def log_message(self, *_):
                pass

            do_POST = do_GET

        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_address[1]}"
