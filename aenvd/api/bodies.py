"""The bodies of the control plane's requests, in E2B's spellings."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from attrs import field, frozen

from aenvd.config import MemoryMib, VcpuCount
from aenvd.sandbox.templates import BASE
from aenvd.strict import Between, shown

FORK_LIMIT = 100
_VARIABLE_LIMIT = (128 << 10) - 1  # Linux runs no program with a longer one

Timeout = Annotated[int, Between(0, 2**31 - 1)]


def check_environment(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        if not name or "=" in name:
            raise ValueError(f"has a name that is empty or holds '=': {shown(name)}")
        if len(f"{name}={value}".encode()) > _VARIABLE_LIMIT:
            raise ValueError(f"has a variable past the limit of {_VARIABLE_LIMIT} bytes: {shown(name)}")


Environment = Annotated[dict[str, str], check_environment]


def only(*harmless: object) -> Callable[[object], None]:
    """For an option that we lack. A client could not tell if it were ignored."""

    def check(value: object) -> None:
        if value not in harmless:
            raise ValueError("is not supported by this release of aenvd")

    return check


@frozen
class Resume:
    timeout: Timeout | None = None
    memory: bool = True
    vcpus: VcpuCount | None = field(alias="cpuCount", default=None)
    memory_mib: MemoryMib | None = field(alias="memoryMB", default=None)


@frozen
class Create(Resume):
    template: str = field(alias="templateID", default=BASE)
    metadata: dict[str, str] = field(factory=dict)
    environment: Environment = field(alias="envVars", factory=dict)
    auto_pause: bool | None = field(alias="autoPause", default=None)
    _auto_pause_memory: Annotated[bool, only(True)] = field(alias="autoPauseMemory", default=True)
    _auto_resume: Annotated[Any, only({}, {"enabled": False})] = field(alias="autoResume", default=None)
    _retention: Annotated[Any, only()] = field(alias="pausedRetentionSeconds", default=None)
    _allow_internet_access: Annotated[bool, only(True)] = True
    _network: Annotated[Any, only({}, {"allowPublicTraffic": True})] = None
    _volumes: Annotated[Any, only([])] = field(alias="volumeMounts", default=None)
    _extension: Annotated[Any, only({})] = field(alias="customExtensionParams", default=None)
    _mcp: Annotated[Any, only()] = None
    _iam: Annotated[Any, only({})] = None


@frozen
class SetTimeout:
    timeout: Timeout


@frozen
class Refresh:
    duration: Timeout | None = None


@frozen
class Pause:
    memory: bool = True
    require_healthy_guest: bool = field(alias="requireHealthyGuest", default=False)
    _retention: Annotated[Any, only()] = field(alias="pausedRetentionSeconds", default=None)


@frozen
class Fork:
    count: Annotated[int, Between(1, FORK_LIMIT)] = 1
    timeout: Timeout | None = None


@frozen
class TakeSnapshot:
    name: str | None = None
    memory: bool = True


@frozen
class SetBalloon:
    mib: Annotated[int, Between(0, 1 << 20)] = field(alias="amountMB")
