"""Who is signed in. Nothing is stored: all is signed with the API key, and ends when that changes.

A session is a cookie and a token. Browsers send a cookie to every port of a host, so the token is in no
page. It is handed out once, and kept in storage that only the console's origin can read.
"""

import hashlib
import hmac
import secrets
from contextlib import suppress
from typing import NamedTuple

from itsdangerous import BadData, Signer, TimestampSigner
from werkzeug.http import dump_cookie

from aenvd.console.shield import COOKIE_PREFIX, has_foreign_origin
from aenvd.errors import Forbidden, Unauthenticated
from aenvd.proxy.exchange import Exchange

SESSION_SECONDS, TICKET_SECONDS = 7 * 86400, 120
TOKEN_HEADER = "x-csrf-token"


class Grant(NamedTuple):
    set_cookie: str
    token: str


def is_secure(exchange: Exchange) -> bool:
    return "https" in (exchange.scope["scheme"], exchange.headers.get("x-forwarded-proto"))


def check_origin(exchange: Exchange) -> None:
    """Another origin, a guest's included, may link to a page and do nothing more."""
    headers = exchange.headers
    is_link = exchange.method == "GET" and headers.get("sec-fetch-dest") == "document"
    is_embedded = headers.get("sec-fetch-site") in ("same-site", "cross-site") and not is_link
    if is_embedded or has_foreign_origin(exchange) or (exchange.is_tunnel and "origin" not in headers):
        raise Forbidden(
            "the request's Origin is not the console's; "
            "a proxy in front must pass on Host, or set X-Forwarded-Host"
        )


class Sessions:
    def __init__(self, api_key: str) -> None:
        self._api_key = api_key.encode()
        self._cookies = TimestampSigner(api_key, "console cookie", digest_method=hashlib.sha256)
        self._tickets = TimestampSigner(api_key, "console ticket", digest_method=hashlib.sha256)
        self._tokens = Signer(api_key, "console token", digest_method=hashlib.sha256)
        # So that two daemons on one host do not sign each other's users out.
        self._name = COOKIE_PREFIX + hmac.new(self._api_key, b"console name", "sha256").hexdigest()[:8]

    def _set_cookie(self, exchange: Exchange, value: str, seconds: int) -> str:
        # For every path, so that the shield can tell a browser that is signed in.
        return dump_cookie(
            self._name, value, seconds, path="/", secure=is_secure(exchange), httponly=True, samesite="Lax"
        )

    def _token(self, session: bytes) -> bytes:
        return self._tokens.get_signature(session)

    def sign_in(self, exchange: Exchange, key: str) -> Grant:
        if not hmac.compare_digest(key.strip().encode(), self._api_key):
            raise Forbidden("that is not this server's API key")
        session = secrets.token_hex(16).encode()
        cookie = self._set_cookie(exchange, self._cookies.sign(session).decode(), SESSION_SECONDS)
        return Grant(cookie, self._token(session).decode())

    def sign_out(self, exchange: Exchange) -> str:
        return self._set_cookie(exchange, "", 0)

    def check_cookie(self, exchange: Exchange) -> bytes:
        """Returns the session. A guest under the same domain can add cookies of this name, so try all."""
        lines = (value for name, value in exchange.scope["headers"] if name == b"cookie")
        for cookie in b";".join(lines).split(b";"):
            name, _, value = cookie.strip().partition(b"=")
            if name == self._name.encode():
                with suppress(BadData):
                    return self._cookies.unsign(value, SESSION_SECONDS)
        raise Unauthenticated("you are not signed in, or your session has ended")

    def check_token(self, exchange: Exchange, token: str | None = None) -> None:
        given = exchange.headers.get(TOKEN_HEADER, "") if token is None else token
        if not hmac.compare_digest(given.encode(), self._token(self.check_cookie(exchange))):
            raise Unauthenticated("the session's CSRF token is missing or wrong; sign in again")

    def ticket(self, exchange: Exchange, subject: str) -> str:
        """Stands in for the token in one link, for a short while."""
        signed = self._tickets.sign(self.check_cookie(exchange) + subject.encode())
        return b".".join(signed.rsplit(b".", 2)[1:]).decode()

    def check_ticket(self, exchange: Exchange, subject: str, ticket: str) -> None:
        signed = self.check_cookie(exchange) + f"{subject}.{ticket}".encode()
        if ticket.count(".") != 1 or not self._tickets.validate(signed, TICKET_SECONDS):
            raise Forbidden("this link has expired; start the download again")
