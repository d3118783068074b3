"""Builds a Dockerfile with BuildKit, in a VM that has its images and its cache as drives."""

import json
import posixpath
import re
from collections.abc import Mapping
from datetime import timedelta

from attrs import Factory, define, evolve, frozen

from aenvd._util.clock import now
from aenvd._util.files import MIB
from aenvd.errors import GuestError, StepFailed
from aenvd.host.guest_kit import DEBIAN_RECIPE
from aenvd.image.docker.images import as_stubs
from aenvd.image.docker.layers import CACHE_FOLDER, BuiltLayer, apply_layers
from aenvd.image.docker.plan import DockerfileSpec, Plan, make_plan
from aenvd.image.docker.stages import error_at
from aenvd.image.docker.trim import seal_trimmed
from aenvd.image.docker.vm import PYTHON, SCRIPTS, BuildSite, DockerVm
from aenvd.image.pull import limit_depth
from aenvd.image.runtime import with_runtime
from aenvd.oci.manifest import Runtime, decode, load_json
from aenvd.snap.format.manifest import Disk, Snapshot
from aenvd.snap.repo.catalog import Derived, derived_key

# Part of each result's cache key. Raise it when the same Dockerfile would give a different result.
_BUILDER_VERSION = 1
_MAX_CACHE_DEPTH = 32
# These are in the builder's memory, which is never saved.
_PLAN, _RESULT, _STOPPED, _SECRETS = (f"/dev/shm/{name}" for name in ("plan", "result", "stopped", "secrets"))
_FILES = "/build/files"
_BIND = 0x1000
_QUOTED_LINES = 3


@frozen
class _Result:
    """What guest/engine.py says of the image that it built."""

    config: Runtime
    layers: tuple[BuiltLayer, ...]
    device: str | None = None  # the drive that the layers lie on, or None for an image from scratch


@define
class _Failure:
    """Reads BuildKit's log for the line and the cause of a failure, and the failed step's last output."""

    line: int | None = None
    cause: str = ""
    _output: list[str] = Factory(list)

    def read(self, text: str) -> None:
        # BuildKit puts a prefix on each line of a step's output, so no step can print one of these.
        if match := re.fullmatch(r"Dockerfile:(\d+)", text):
            self.line = int(match[1])
        elif text.startswith("ERROR: "):
            self.cause = text.removeprefix("ERROR: ").removeprefix("failed to solve: ")[:1000]
        elif match := re.fullmatch(r"\d+\.\d+ (.*)", text):
            self._output = [*self._output, match[1][:300]][-_QUOTED_LINES:]

    def as_error(self, title: str) -> StepFailed:
        return error_at(title, self.line, ": ".join([self.cause, *self._output]))


def _cache_key(site: BuildSite, spec: DockerfileSpec, plan: Plan) -> str:
    """Builds share a cache if their last stages start from the same name, since only then can steps match."""
    base = spec.image or plan.dockerfile.final.ancestry[-1].base
    return derived_key("buildkit", DEBIAN_RECIPE, site.host.config.template.builder_cache_mib, base)


async def _keep_cache(site: BuildSite, key: str, cache: Disk) -> Disk:
    """Store the cache for later builds. Of two builds that ran at once, the later one's is kept."""
    store = site.host.store
    layers = await limit_depth(site.host, cache.layers, _MAX_CACHE_DEPTH, site.lease)
    kept = await store.publisher.publish(Snapshot((evolve(cache, layers=layers),), clean=True), site.lease)
    retention = timedelta(seconds=site.host.config.image.cache.retention_secs)
    await store.derived.put(key, Derived(kept, kept_until=now() + retention))
    return kept.disks[0]


async def _write_inputs(vm: DockerVm, site: BuildSite, spec: DockerfileSpec, plan: Plan) -> list[str]:
    """Put the context, the Dockerfile and the secrets in place, and return BuildKit's arguments."""
    # BuildKit remembers a context by its folder's name, and then tells files apart only by size and time. So
    # each context gets a name of its own.
    context = f"/build/{derived_key(spec.upload, spec.folder)[-32:]}"
    await vm.instance.guest.files.mount(posixpath.join(_FILES, spec.folder), context, "", flags=_BIND)
    await vm.write("/build/file/Dockerfile", plan.dockerfile.text.encode())
    if spec.ignore is not None:
        # BuildKit would take an empty file for a missing one.
        await vm.write("/build/file/Dockerfile.dockerignore", f"{spec.ignore}\n#\n".encode())
    secrets = {id: posixpath.join(_FILES, path) for id, path in spec.secret_files.items()}
    for number, (id, content) in enumerate(spec.secrets.items()):
        secrets[id] = f"{_SECRETS}/{number}"
        await vm.write(secrets[id], content)
    return [
        "--file=/build/file/Dockerfile",
        *(["--no-cache"] if site.force else []),
        *([f"--target={spec.target}"] if spec.target else []),
        *(f"--build-arg={name}={value}" for name, value in spec.arguments.items()),
        *(f"--secret=id={id},src={path}" for id, path in secrets.items()),
        *(f"--build-context={name}=docker-image://{tag}" for name, tag in plan.substitutes.items()),
        context,
    ]


async def _run_buildkit(site: BuildSite, spec: DockerfileSpec, plan: Plan) -> tuple[_Result, Disk]:
    """Return the result, and the cache drive that has its layers."""
    cache_mib, key, failure = (
        site.host.config.template.builder_cache_mib,
        _cache_key(site, spec, plan),
        _Failure(),
    )
    known = await site.host.store.derived.get(key, site.lease)
    cache = known.snapshot.disks[0] if known else await site.empty_drive(cache_mib * MIB)
    drives, stubs = as_stubs(plan.images, first_drive=1)

    def report(text: str) -> None:
        failure.read(text)
        site.report(text)

    site.report("Starting BuildKit")
    async with (
        site.upload(spec.upload) as archive,
        site.boot([cache, *drives], room=2 * archive.stat().st_size) as vm,
    ):
        await vm.mount(0, CACHE_FOLDER)
        await vm.unpack(archive, _FILES)
        arguments = await _write_inputs(vm, site, spec, plan)
        inputs = {"images": stubs, "arguments": arguments, "cacheMib": cache_mib // 2}
        places = {"dataRoot": f"{CACHE_FOLDER}/docker", "result": _RESULT, "stopped": _STOPPED}
        await vm.write(_PLAN, json.dumps(inputs | places).encode())
        try:
            await vm.run(*PYTHON, f"{SCRIPTS}/engine.py", "build", _PLAN, report=report)
        except StepFailed:
            if await vm.read(_STOPPED) is not None:  # the steps that passed need not run again
                await _keep_cache(site, key, await seal_trimmed(site, vm, 0, cache))
            if failure.cause:
                raise failure.as_error(spec.title) from None
            raise
        subject = "the builder's result"
        result = decode(_Result, load_json((await vm.read_text(_RESULT)).encode(), subject), subject)
        return result, await _keep_cache(site, key, await seal_trimmed(site, vm, 0, cache))


def _base_of(result: _Result, plan: Plan) -> Snapshot | None:
    if result.device is None:
        return None
    _, stubs = as_stubs(plan.images, first_drive=1)
    for image, stub in zip(plan.images.values(), stubs, strict=True):
        if stub["device"] == result.device:
            return image
    raise GuestError("the builder's result lies on a drive that it was not given")


async def _build(site: BuildSite, spec: DockerfileSpec, plan: Plan, size: int | None) -> Snapshot:
    result, cache = await _run_buildkit(site, spec, plan)
    size = size or site.host.config.machine.disk_size_mib * MIB
    base = _base_of(result, plan) or Snapshot((await site.empty_drive(size),))
    root = await apply_layers(site, base.disks[0], cache, result.layers)
    built = with_runtime(evolve(base, disks=(root, *base.disks[1:]), clean=True), result.config)
    return evolve(built, defaults=evolve(built.defaults, workdir=built.defaults.workdir or "/"))


async def build_dockerfile(
    site: BuildSite,
    spec: DockerfileSpec,
    size: int | None = None,
    built: Mapping[str, Snapshot] | None = None,
) -> tuple[Snapshot, bool]:
    """Return the image as a published disk of `size` bytes, and whether the Dockerfile gave it a command.

    `built` has the images that this same build has made so far, by their tags.
    """
    plan, derived = await make_plan(site, spec, size, built or {}), site.host.store.derived
    bases = {tag: image.content_id for tag, image in plan.images.items()}
    inputs = (
        plan.dockerfile.text,
        spec.upload,
        spec.folder,
        spec.ignore,
        spec.target,
        sorted(spec.arguments.items()),
    )
    key = derived_key(
        "built", _BUILDER_VERSION, inputs, bases, size or site.host.config.machine.disk_size_mib
    )
    known = await derived.get(key, site.lease)
    if known and not (site.force or plan.may_use_network):
        site.report("Using the cache: nothing has changed since an earlier build")
        return known.snapshot, plan.sets_command
    image = await derived.get_or_make(
        key,
        site.lease,
        lambda: _build(site, spec, plan, size),
        instead_of=known.snapshot if known else None,
        exclusive=True,
    )
    return image, plan.sets_command
