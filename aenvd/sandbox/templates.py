"""From a template's name to its snapshot."""

from contextlib import suppress

from aenvd.errors import InvalidRequest, NotFound
from aenvd.sandbox.host import Host
from aenvd.sandbox.kit import BASE_DISK_SIZE
from aenvd.snap.catalog import DEFAULT_TAG, Template, split_reference
from aenvd.snap.manifest import Defaults, Disk, Snapshot
from aenvd.snap.store import Holder, Store
from aenvd.strict import shown
from aenvd.tasks import in_thread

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
    store.add_copy(await store.publish_file(path, holder, hashed), path)
    path, hashed = host.kit.layer("base")
    store.add_copy(hashed.blob, path)
    with suppress(NotFound):
        return (await hold_template(store, BASE, holder))[1]
    disk = Disk((await store.publish_file(path, holder, hashed),), BASE_DISK_SIZE)
    base = Snapshot((disk,), clean=True, defaults=Defaults(user="user", environment={"LANG": "C.UTF-8"}))
    await in_thread(store.catalog.commit, base, "template", BASE, (DEFAULT_TAG,))
    return base
