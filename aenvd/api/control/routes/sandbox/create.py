"""The routes that create a sandbox from a template or an image, or recover one."""

import hashlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from quart import Blueprint, request
from quart.typing import ResponseReturnValue

from aenvd._util.tasks import in_thread
from aenvd.api.control import responses
from aenvd.api.control.access import for_teams
from aenvd.api.control.context import body, caller, node
from aenvd.api.control.hang_ups import abandonment_check
from aenvd.api.control.idempotency import canonical_body, request_key
from aenvd.api.control.network_checks import checked_policy
from aenvd.api.schema import bodies
from aenvd.api.schema.template_bodies import ColdStart, in_bytes
from aenvd.errors import AenvError, InvalidRequest
from aenvd.image.cold_start import Drive, cold_start
from aenvd.image.named import IMAGE_PREFIX, lease_template_or_image, template_asked_for
from aenvd.node.create import CreateSpec, create_from_template, create_once
from aenvd.node.recover import recover
from aenvd.node.team_usage import check_storage
from aenvd.proxy.exchange import parse_json, whole_number
from aenvd.proxy.routing import ENVD_PORT
from aenvd.sandbox.guest.volume_mounts import VolumeMount
from aenvd.sandbox.model import FOR_EVER, Ingress, OnExpiry, Options
from aenvd.sandbox.sandbox import Sandbox
from aenvd.snap.repo.catalog import DEFAULT_TAG

routes = Blueprint("creation", __name__)

CREATED_HEADER = "X-Agentenv-Sandbox-Id"
# With this a gateway shortens a create's wait for room, so that it can go on to look at other nodes.
ROOM_WAIT_HEADER = "x-aenv-room-wait"

_MAX_REFERENCE_LENGTH = 300
_DEFAULT_TIMEOUT, _V1_DEFAULT_TIMEOUT = 300, 15  # E2B's defaults, in seconds; v1 is POST /sandboxes
ON_EXPIRY: dict[bool | None, OnExpiry] = {True: "pause", False: "kill", None: "default"}


def timeout_or_default(asked: int | None, *, short: bool = False) -> int:
    if asked is not None:
        return asked
    configured = node().host.config.orchestrator.default_sandbox_timeout_secs
    return configured or (_V1_DEFAULT_TIMEOUT if short else _DEFAULT_TIMEOUT)


def _on_expiry(asked: bodies.Create) -> OnExpiry:
    """The answer is stored with the sandbox, so a later change of the setting never deletes an older one."""
    # A create that asks to be resumed, or says what its pause should keep, counts on being paused.
    expects_pause = asked.auto_resume.enabled or not asked.auto_pause_memory
    if asked.auto_pause is None and not expects_pause:
        return "kill" if node().host.config.orchestrator.default_on_timeout == "kill" else "default"
    return ON_EXPIRY[asked.auto_pause]


def template_named(content: bytes) -> str | None:
    """For a gateway: the template that a create's body names. A bad body gives None; the node reports it."""
    with suppress(AenvError, AttributeError):
        name = parse_json(content).get("templateID")
        if isinstance(name, str) and name.isascii() and len(name) <= _MAX_REFERENCE_LENGTH:
            return None if name.startswith(IMAGE_PREFIX) else name
    return None


def _room_wait() -> int | None:
    text = request.headers.get(ROOM_WAIT_HEADER)
    return None if text is None else whole_number(text, ROOM_WAIT_HEADER)


async def _volume_mount(asked: bodies.VolumeMountConfig) -> VolumeMount:
    volume = await in_thread(node().host.volumes.named, asked.name)
    return VolumeMount(volume.id, volume.name, volume.quota, bodies.check_mount_path(asked.path))


async def _create_spec(asked: bodies.Create, template: str, *, internet: bool = True) -> CreateSpec:
    host, network = node().host, asked.network
    if asked.auto_resume.enabled and not asked.auto_pause_memory:
        raise InvalidRequest("autoResume needs a pause that keeps memory, so autoPauseMemory cannot be false")
    if ENVD_PORT in network.https_ports:
        raise InvalidRequest(f"network.httpsPorts cannot hold envd's port, {ENVD_PORT}")
    if asked.extension:
        host.hooks.require()
    timeout = timeout_or_default(asked.timeout, short=request.path == "/sandboxes")
    # This is the one field for which null differs from a missing key, so the raw body is read again.
    kept_for_ever = parse_json(await request.get_data()).get("pausedRetentionSeconds", 1) is None
    min_resume_timeout = host.config.orchestrator.auto_resume_min_sandbox_timeout_secs
    options = Options(
        template_tag=None if template.startswith(IMAGE_PREFIX) else template.partition(":")[2] or DEFAULT_TAG,
        metadata=asked.metadata,
        on_expiry=_on_expiry(asked),
        expiry_keeps_memory=asked.auto_pause_memory,
        auto_resume_timeout=max(timeout, min_resume_timeout) if asked.auto_resume.enabled else None,
        retention=FOR_EVER if kept_for_ever else asked.retention,
        durability=asked.durability.policy(),
        egress=await checked_policy(
            network, caller().team, internet=internet and asked.allow_internet_access
        ),
        ingress=Ingress(network.public, network.host_mask, network.https_ports, network.reaches_loopback),
        volumes=tuple([await _volume_mount(each) for each in asked.volumes]),
        services=asked.services,
        extension=asked.extension,
        team=caller().team,
    )
    return CreateSpec(
        timeout,
        options,
        asked.environment,
        vcpus=asked.vcpus,
        memory_mib=asked.memory_mib,
        is_abandoned=abandonment_check(),
        room_wait=_room_wait(),
    )


async def _create_and_reply(
    spec: CreateSpec, create: Callable[[], Awaitable[Sandbox]], source: str = ""
) -> ResponseReturnValue:
    """`source` is what else than the body a repeat of the request must have in common with it."""

    async def create_if_storage_allows() -> Sandbox:
        await check_storage(node(), may_be_stale=True)
        return await create()

    if (key := request_key()) is None:
        sandbox = await create_if_storage_allows()
    else:
        digest = hashlib.sha256((source + await canonical_body()).encode()).hexdigest()
        sandbox = await create_once(node(), key, digest, spec.id, create_if_storage_allows)
    return responses.connection_info(sandbox.record), 201, {CREATED_HEADER: sandbox.id}


@routes.post("/sandboxes")
@routes.post("/v2/sandboxes")
@for_teams
async def create() -> ResponseReturnValue:
    asked = await body(bodies.Create)
    template = template_asked_for(asked.template, asked.metadata, node().host.config.image.metadata_key)
    spec, look_up = await _create_spec(asked, template), partial(lease_template_or_image, node(), template)
    return await _create_and_reply(
        spec, partial(create_from_template, node(), look_up, spec, reboot=not asked.memory)
    )


@routes.post("/sandboxes-cold")
@for_teams
async def create_from_image() -> ResponseReturnValue:
    asked = await body(ColdStart)
    drives = [Drive(asked.image, in_bytes(asked.disk_mib)), *(each.drive() for each in asked.drives)]
    spec = await _create_spec(asked, IMAGE_PREFIX + asked.image, internet=asked.internet)
    return await _create_and_reply(spec, partial(cold_start, node(), drives, spec, asked.start, asked.ready))


@routes.post("/sandboxes/<id>/recover")
async def recover_sandbox(id: str) -> ResponseReturnValue:
    asked = await body(bodies.Recover)
    spec = CreateSpec(
        timeout_or_default(asked.timeout), is_abandoned=abandonment_check(), room_wait=_room_wait()
    )
    return await _create_and_reply(spec, partial(recover, node(), id, asked.checkpoint, spec), source=id)
