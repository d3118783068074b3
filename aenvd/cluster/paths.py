"""Which sandbox a request to the control plane is about."""

import re

_SANDBOX = re.compile(r"(?:/v2)?/sandboxes/([a-z2-7]{20})(?:/|$)")


def sandbox_in_path(path: str) -> str | None:
    return found[1] if (found := _SANDBOX.match(path)) else None
