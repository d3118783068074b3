"""The comparer's entry point. It reads the file `request`, and writes `comparison` and `content`.

The file `ranges` says where the disks may differ. Without that file, everything is compared.
"""

import errno
import json
import os
import signal
import stat
import struct
import sys
import tarfile
from collections.abc import Container, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, BinaryIO

if TYPE_CHECKING:
    from aenvd.node.diff.comparer import inodes, lost_writes, patch, selection, walk
else:
    import inodes
    import lost_writes
    import patch
    import selection
    import walk

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
_TAR_OVERHEAD = 3 * 512
_ERRORS_OF_A_DISK = (errno.EUCLEAN, errno.EBADMSG, errno.EIO, errno.EINVAL, errno.ENOENT, errno.ENAMETOOLONG)


def _described(change: walk.ChangedPath) -> dict[str, object]:
    """The fields of a FileChange."""
    status = change.after or change.before
    assert status
    is_new_link = change.after and stat.S_ISLNK(status.st_mode)
    return {
        "path": change.path or "/",
        "kind": "added" if not change.before else "modified" if change.after else "deleted",
        "type": _TYPES.get(stat.S_IFMT(status.st_mode), "other"),
        "size": 0 if stat.S_ISDIR(status.st_mode) else status.st_size,
        "mode": stat.S_IMODE(status.st_mode),
        "owner": (status.st_uid, status.st_gid),
        "modified_at": int(status.st_mtime),
        "target": os.readlink(walk.AFTER + change.path) if is_new_link else "",
        "was_directory": bool(change.before and stat.S_ISDIR(change.before.st_mode)),
    }


def _write_tar(changes: Sequence[walk.ChangedPath], output: BinaryIO, room: int, root: str) -> bool:
    """Archive the added and modified files, in up to `room` bytes. Returns whether they all fitted."""
    is_complete = True
    with tarfile.open(fileobj=output, mode="w") as archive:
        for path, _, after in changes:
            if not after or not path or stat.S_ISSOCK(after.st_mode):
                continue
            size = after.st_size if stat.S_ISREG(after.st_mode) else 0
            if output.tell() + size + len(path) + _TAR_OVERHEAD > room:
                is_complete = False
                continue
            entry = archive.gettarinfo(walk.AFTER + path, path.removeprefix(root)[1:])
            entry.uname = entry.gname = ""  # these names come from this VM's accounts, not the sandbox's
            if entry.isreg():
                with open(walk.AFTER + path, "rb") as file:
                    archive.addfile(entry, file)
            else:
                archive.addfile(entry)
    return is_complete


def _write_files(changes: Sequence[walk.ChangedPath], output: BinaryIO, room: int) -> bool:
    """Write the content of each added or modified regular file, one after another, if they all fit."""
    files = [(path, after.st_size) for path, _, after in changes if after and stat.S_ISREG(after.st_mode)]
    if sum(size for _, size in files) > room:
        return False
    for path, size in files:
        with open(walk.AFTER + path, "rb") as file:
            output.write(file.read(size))
    return True


def _suspects(tops: Sequence[str]) -> Container[int] | None:
    if not os.path.exists("ranges"):
        return None
    with open("ranges", "rb") as file:
        spans = ((start, start + length) for start, length in struct.iter_unpack("=Q8xI4x", file.read()))
    suspects = inodes.Suspects("/dev/vdc", "/dev/vdd", inodes.Ranges(spans))
    return suspects.all() if "/" in tops else suspects  # a folder's cost then does not grow with the disk


def _write_content(
    request: dict[str, Any], changes: Sequence[walk.ChangedPath], root: str, is_whole: bool
) -> bool:
    """Returns whether the result has every change."""
    with open("content", "wb") as output:
        room = request["max_bytes"]
        if request["format"] == "tar":
            return _write_tar(changes, output, room, root) and is_whole
        if request["format"] == "files":
            return is_whole and _write_files(changes, output, room)
        is_whole &= patch.write(changes, output, room, unsafe_paths=request["unsafe_paths"], root=root)
        if not is_whole:
            output.write(patch.CUT_SHORT)
        return is_whole


def compare(request: dict[str, Any]) -> dict[str, object]:
    """`request` has the fields of a DiffRequest, and the result has those of a Comparison."""
    tops, limit, root = request["paths"], request["max_changes"], ""
    if request["restores_lost_writes"]:
        lost_writes.restore(tops, _suspects(tops))
        return {}
    if request["in_repository"]:
        root, ignores = tops[0].rstrip("/"), selection.GitIgnores(tops[0])
        if not ignores.is_repository:
            return {"lacks_repository": True}
        walker = walk.Walk(_suspects(tops), ignores.leaves_out)
    else:
        exclusions = selection.Exclusions(tops, request["exclude"])
        walker = walk.Walk(_suspects(tops), lambda path, *_: exclusions.matches(path))
    listed = (change for change in walker.changes(*tops) if not root or change.path != root)
    found = list(islice(listed, limit + 1))
    changes = sorted(found[:limit], key=lambda change: change.path.split("/"))
    is_whole = len(found) <= limit and not walker.is_incomplete
    if request["format"] != "json":
        is_whole = _write_content(request, changes, root, is_whole)
    return {
        "changes": list(map(_described, changes)),
        "truncated": not is_whole,
        "not_comparable": {top: why for top in tops if (why := walk.why_not_comparable(top)) is not None},
        "behind_links": {top: link for top in tops if (link := walk.link_on_the_way(top))},
        "excluded_deletions": walker.deleted_unlisted,
    }


def main() -> None:
    """The VM's memory image is captured during the wait, so that no comparison has to start Python."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    os.mkdir("ready")
    signal.sigwait([signal.SIGUSR1])
    try:
        with open("request") as asked, open("comparison", "w") as answer:
            answer.write(json.dumps(compare(json.load(asked))))
    except (OSError, struct.error, MemoryError, OverflowError, ZeroDivisionError) as error:
        if isinstance(error, OSError) and error.errno not in _ERRORS_OF_A_DISK:
            raise
        print(repr(error), file=sys.stderr)
        sys.exit(2)
    os._exit(0)  # Python's own clean-up would take longer than a small comparison
