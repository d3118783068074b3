"""The host's network and settings, kept from before the tests leave them, for installs and builds."""

import os

ENVIRONMENT = dict(os.environ)
NETWORK = f"/proc/{os.getpid()}/fd/{os.open('/proc/self/ns/net', os.O_RDONLY)}"
PROXIES = {name: value for name, value in ENVIRONMENT.items() if name.upper().endswith("_PROXY")}
# The machine and the stand-in images have the host's certificates at Debian's usual place.
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
PIP = {"PIP_CERT": CERTIFICATES} | {
    name: ENVIRONMENT[name] for name in ("PIP_INDEX_URL", "PIP_DEFAULT_TIMEOUT") if name in ENVIRONMENT
}


def online(*command):
    return ["nsenter", f"--net={NETWORK}", *command]
