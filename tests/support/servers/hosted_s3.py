"""Imitations of hosted object stores. Each is a ScriptedServer's `intercept`, backed by the real S3."""

import itertools
import threading
from contextlib import contextmanager

import httpx
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from aenvd.config.schema import OssConfig
from aenvd.snap.repo.backends import gcs
from tests.support.servers.relay import serving
from tests.support.servers.scripted import ScriptedServer

CONDITIONS = ("if-match", "if-none-match")


def error(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()


class Amazon:
    def __init__(self, s3):
        self.s3, self.client = s3, httpx.Client(verify=False, timeout=60)

    def __call__(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        return self.answer(request, headers)

    def answer(self, request, headers):
        return self.forward(request, headers)

    def forward(self, request, headers, method=None):
        kept = {name: headers[name] for name in (*CONDITIONS, "range", "content-type") if name in headers}
        url, content = f"http://127.0.0.1:{self.s3.port}{request.path}", b"" if method else request.content
        signed = AWSRequest(method or request.command, url, kept, content)
        S3SigV4Auth(Credentials(*self.s3.keys.values()), "s3", "here").add_auth(signed)
        reply = self.client.request(signed.method, url, headers=dict(signed.headers), content=content)
        wanted = ("etag", "content-range", "last-modified", *["content-length"] * (request.command == "HEAD"))
        return reply.status_code, {n: reply.headers[n] for n in wanted if n in reply.headers}, reply.content


class Ceph(Amazon):
    """Ceph compares If-Match with the stored ETag, which has no quotes, so a quoted one never matches."""

    def answer(self, request, headers):
        if '"' in headers.get("if-match", ""):
            return error(412, "PreconditionFailed")
        return self.forward(request, headers)


class Alibaba(Amazon):
    def answer(self, request, headers):
        if request.command == "PUT" and headers.keys() & CONDITIONS:
            return error(501, "NotImplemented")
        return self.forward(request, headers)


class MatchesAnyMissingObject(Amazon):
    def answer(self, request, headers):
        if "if-match" in headers and self.forward(request, {}, "HEAD")[0] == 404:
            del headers["if-match"]
        return self.forward(request, headers)


class Google(Amazon):
    """Google ignores S3's conditional headers, and takes its own only with its own kind of signature."""

    def __init__(self, s3):
        super().__init__(s3)
        self.generations, self.counter, self.lock = {}, itertools.count(10**15), threading.Lock()

    def answer(self, request, headers):
        expected = headers.get("x-goog-if-generation-match")
        if expected:
            if any(name.startswith("x-amz-") for name in headers):
                return error(400, "ExcessHeaderValues")
            signed = {n: v for n, v in headers.items() if n == "host" or n.startswith("x-goog-")}
            if headers["authorization"] != gcs.authorization(
                "PUT", request.path, signed, *self.s3.keys.values()
            ):
                return error(403, "SignatureDoesNotMatch")
        with self.lock:
            if expected and expected != self.generations.get(request.path, "0"):
                return error(412, "PreconditionFailed")
            status, reply, body = self.forward(
                request, {n: v for n, v in headers.items() if n not in CONDITIONS}
            )
            if request.command == "PUT":
                self.generations[request.path] = str(next(self.counter))
            elif request.command == "DELETE":
                self.generations.pop(request.path, None)
            if generation := self.generations.get(request.path):
                reply["x-goog-generation"] = generation
        return status, reply, body


@contextmanager
def hosted(service):
    """Yields the settings of an empty repository at that service."""
    with serving(ScriptedServer(None, service, remembers=False)) as front, service.client:
        yield OssConfig(**service.s3.new_repository(front.server_address[1]))
