"""From a template's name to a snapshot that can be restored on this node."""

from contextlib import suppress

from attrs import astuple, evolve

from aenvd.errors import InvalidRequest, NotFound
from aenvd.sandbox.guest import Guest
from aenvd.sandbox.host import Host, compatibility
from aenvd.sandbox.instance import running_instance
from aenvd.sandbox.kit import BASE_DISK_SIZE
from aenvd.sandbox.sandbox import check_memory_can_run
from aenvd.snap.catalog import DEFAULT_TAG, Template, derived_key, split_reference
from aenvd.snap.manifest import Defaults, Disk, Snapshot
from aenvd.snap.store import Holder, Store
from aenvd.strict import shown
from aenvd.tasks import in_thread
from aenvd.vm.link import GuestOsError, patience
from aenvd.vm.machine import Vmm

BASE = "base"


async def find_template(store: Store, reference: str) -> tuple[Template, str]:
    """`reference` is a name or an ID, with an optional tag, which is returned too."""
    with suppress(InvalidRequest):
        name, tag = split_reference(reference)
        if template := await in_thread(store.catalog.find, name):
            return template, tag
    raise NotFound(f"template {shown(reference)} was not found")


async def hold_template(store: Store, reference: str, holder: Holder) -> tuple[Template, Snapshot]:
    template, tag = await find_template(store, reference)
    snapshot = template.build(tag)
    if snapshot is None:
        raise NotFound(f"template {shown(reference)} was not found: it has no build tagged {tag!r}")
    if not await store.pin(snapshot.blobs(), holder):
        raise NotFound(
            f"template {shown(reference)} was not found: some of its layers are not in the repository"
        )
    return template, snapshot


async def install_base(host: Host, holder: Holder) -> Snapshot:
    """Put the kit's layers in the repository, unless it has them, and keep them in `holder`."""
    store = host.store
    path, hashed = host.kit.layer("modules")
    await store.publish_file(path, holder, hashed)
    with suppress(NotFound):
        return (await hold_template(store, BASE, holder))[1]
    path, hashed = host.kit.layer("base")
    disk = Disk((await store.publish_file(path, holder, hashed),), BASE_DISK_SIZE)
    base = Snapshot((disk,), clean=True, defaults=Defaults(user="user", environment={"LANG": "C.UTF-8"}))
    await in_thread(store.catalog.commit, base, "template", BASE, (DEFAULT_TAG,))
    return base


async def _warm_up(guest: Guest) -> None:
    """Run a shell once, so that every sandbox finds it in memory that they all share."""
    with suppress(GuestOsError), patience():
        command = (await guest.session()).command(["/bin/bash", "-l", "-c", ":"])
        async with guest.processes.spawn(command) as process:
            while not isinstance(await process.next(), int):
                pass


async def restorable(
    host: Host,
    vmm: Vmm,
    snapshot: Snapshot,
    holder: Holder,
    vcpus: int | None = None,
    memory_mib: int | None = None,
) -> Snapshot:
    """The snapshot itself if it has memory. Otherwise its variant for this host and size, booted once."""
    if snapshot.memory:
        if (vcpus or snapshot.vcpus, memory_mib or snapshot.memory_mib) != (
            snapshot.vcpus,
            snapshot.memory_mib,
        ):
            raise InvalidRequest(
                f"a snapshot with memory keeps its size, {snapshot.vcpus} vCPUs and {snapshot.memory_mib} MiB"
            )
        check_memory_can_run(snapshot, vmm)
        return snapshot
    usual = host.config.machine
    sized = evolve(
        snapshot,
        vcpus=vcpus or snapshot.vcpus or usual.vcpu_count,
        memory_mib=memory_mib or snapshot.memory_mib or usual.mem_size_mib,
    )

    async def boot() -> Snapshot:
        async with running_instance(host, vmm, sized, holder, "template") as instance:
            await _warm_up(instance.guest)
            booted = await instance.capture(holder, carry_on=False)
        assert booted.memory
        return evolve(booted, memory=evolve(booted.memory, of_template=True))

    key = derived_key(
        "variant", sized.id, sized.vcpus, sized.memory_mib, astuple(compatibility(vmm)), host.kit.id
    )
    return await host.store.derive(key, holder, boot, owner=snapshot.disks[0].layers[-1])
