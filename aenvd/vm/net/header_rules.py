"""E2B's network `rules`: headers that the node adds to a guest's HTTPS requests, often with secrets in them.

A header's value may hold *placeholders*. The *reference* in one is a secret's name, or a random token.
"""

import re
import ssl
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from attrs import frozen

from aenvd.http_peer import Headers

# For each DOMAIN or DOMAIN:PORT, the headers of each of its rules, in order.
Rules = Mapping[str, tuple[Mapping[str, str], ...]]

HTTPS_PORT = 443
RANDOMIZED_PREFIX = "v2."
PLACEHOLDER = re.compile(r"\$\{e2b\.secrets\.((?:v2\.)?[A-Za-z0-9_-]{1,128})\}")
REFRESH_SECONDS = 2  # how long a secret's value is used before it is read again


class Credentials(Protocol):
    """The secrets that one sandbox's egress may use. The methods raise AenvError."""

    def expire_values(self) -> None:
        """From now on, `secret` gives no value that was read before this call."""

    async def secret(self, reference: str) -> str:
        """Raises NotFound if the secret does not exist."""

    async def unseal_password(self, sealed: str) -> str: ...

    async def server_context(self, name: str) -> ssl.SSLContext:
        """A context with a certificate for `name`, from the authority that the guest trusts."""


def placeholder_for(reference: str) -> str:
    return f"${{e2b.secrets.{reference}}}"


def describe_reference(reference: str) -> str:
    """Name a secret in a message. A randomized placeholder is a credential, so it is not shown."""
    is_randomized = reference.startswith(RANDOMIZED_PREFIX)
    return "the secret of a randomized placeholder" if is_randomized else f"secret {reference}"


def has_randomized_placeholder(value: str) -> bool:
    return any(reference.startswith(RANDOMIZED_PREFIX) for reference in PLACEHOLDER.findall(value))


def port_of(key: str) -> int:
    return int(key.partition(":")[2] or HTTPS_PORT)


@frozen
class HeaderRule:
    """The headers that requests to one server get. Each is a name and a value, with its placeholders."""

    headers: tuple[tuple[str, str], ...]

    def _due(self, sent: Headers) -> Iterator[tuple[str, str]]:
        """A header with a randomized placeholder is only for a request that has `sent` exactly that value."""
        for name, value in self.headers:
            own = [text for key, text in sent if key.lower() == name.lower().encode()]
            if own == [value.encode()] or not has_randomized_placeholder(value):
                yield name, value

    def references_for(self, sent: Headers) -> set[str]:
        return {reference for _, value in self._due(sent) for reference in PLACEHOLDER.findall(value)}

    async def apply(self, sent: Headers, credentials: Credentials) -> Headers:
        """Return the headers that the guest `sent`, with this rule's in place of those of the same names."""
        replaced = {name.lower().encode() for name, _ in self.headers}
        headers = [(name, value) for name, value in sent if name.lower() not in replaced]
        for name, value in self._due(sent):
            parts = PLACEHOLDER.split(value)
            parts[1::2] = [await credentials.secret(reference) for reference in parts[1::2]]
            headers.append((name.encode(), "".join(parts).strip(" \t").encode()))
        return headers


def _merged(rules: Sequence[Mapping[str, str]]) -> HeaderRule | None:
    latest = {name.lower(): (name, value) for headers in rules for name, value in headers.items()}
    return HeaderRule(tuple(latest.values())) if latest else None


def rule_for(rules: Rules, name: str, port: int) -> HeaderRule | None:
    """The rule for the server `name`, in lower case. An exact domain wins, and then the longest wildcard."""
    labels, suffix = name.split("."), "" if port == HTTPS_PORT else f":{port}"
    for domain in (name, *(".".join(["*", *labels[start:]]) for start in range(1, len(labels)))):
        if domain + suffix in rules:
            return _merged(rules[domain + suffix])
    return None
