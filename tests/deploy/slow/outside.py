"""The host's network and settings, kept from before the tests leave them, for installs and builds."""

import os

ENVIRONMENT = dict(os.environ)
NETWORK = f"/proc/{os.getpid()}/fd/{os.open('/proc/self/ns/net', os.O_RDONLY)}"
PROXIES = {name: value for name, value in ENVIRONMENT.items() if name.upper().endswith("_PROXY")}
# The machine and the stand-in images have the host's certificates at Debian's usual place.
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
MIRRORS = {"PIP_CERT": CERTIFICATES} | {
    name: value
    for name, value in ENVIRONMENT.items()
    if name.upper() in ("PIP_INDEX_URL", "PIP_DEFAULT_TIMEOUT", "NPM_CONFIG_REGISTRY")
}


def online(*command):
    return ["nsenter", f"--net={NETWORK}", *command]
