"""What a daemon and a runner send each other.

A daemon adopts the runners of earlier releases. So a change here, or in the methods that either side calls,
may only add what has a default. Any other change must raise PROTOCOL, and so needs a real stop to upgrade.
"""

import hmac
from collections.abc import Mapping

from attrs import field, frozen

from aenvd.callers import DEFAULT_TEAM
from aenvd.cluster_trust import SEAL_HEADER
from aenvd.config.schema import Config
from aenvd.host.guest_kit import GuestKit
from aenvd.sandbox.model import Access, Event
from aenvd.sandbox.states import Cause
from aenvd.snap.format.manifest import Compatibility, Defaults, Layers

PROTOCOL = 1


@frozen(repr=False)
class Secrets:
    api_key: str  # a runner keeps it out of the requests that it relays to guests
    seal: str | None = None  # in a cluster, the one that other roles put on requests for this node

    def accepts_seal(self, headers: Mapping[str, str]) -> bool:
        """A runner leaves any other request to the daemon, which refuses it."""
        given = headers.get(SEAL_HEADER)
        return self.seal is None or given is None or hmac.compare_digest(given.encode(), self.seal.encode())


@frozen
class RunnerSetup:
    """A new runner's standard input."""

    config: Config
    kit: GuestKit
    folder: str
    secrets: Secrets


@frozen
class Assignment:
    """The sandbox that an instance is to run for."""

    access: Access
    defaults: Defaults
    last_pid: int = 0  # see InstanceIdentity
    runs: tuple[str, ...] = ()  # see InstanceIdentity
    needs_service_ports: bool = False  # likewise


@frozen
class InstanceReport:
    """The facts that the daemon keeps about an instance. Each call that may change them replies with this."""

    stacks: tuple[Layers, ...]
    writable: tuple[str, ...]
    ballooned_mib: int
    vmm_pid: int
    compatibility: Compatibility
    services: Mapping[str, int]


@frozen
class Failure:
    cause: Cause
    detail: str


@frozen
class Survivor:
    """An instance that an earlier daemon started."""

    id: str
    report: InstanceReport
    is_serving: bool
    events: tuple[Event, ...]
    failure: Failure | None


@frozen
class RunnerStatus:
    private_memory: int = 0  # the bytes that its VMMs have in RAM
    spooled: int = 0
    trouble: str = ""  # why no instance could start in it
    pools: Mapping[str, tuple[int, int]] = field(factory=dict)  # each pool's spares, and its target
    # For each instance with traffic since the last status: how long it has been idle, or None if in use.
    idle_for: Mapping[str, float | None] = field(factory=dict)


@frozen
class Announcement:
    """A guest's connection that waits for a service's caller to take it."""

    service: str
    sandbox_id: str
    ticket: str  # the runner's name, a dot and a secret
    team: str = DEFAULT_TEAM  # the sandbox's, whose offer it is for


@frozen
class PassedWith:
    """What one of the node's processes tells another about a connection that it passes on."""

    scheme: str = "http"  # the client's own, which differs from the connection's if that is a relay
    needs_handshake: bool = False  # the client speaks TLS, and nothing has been read from it
    # The next two hold for the first request alone.
    sandbox_id: str | None = None  # the sandbox that a signed URL belongs to
    port_wait: float = 0  # the seconds to wait for a guest's port to open
