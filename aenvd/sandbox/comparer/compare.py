"""compare.py PATH FORMAT MOST_CHANGES MOST_BYTES

Reads the file `ranges`, if there is one. Writes `changes`, and for a patch or a tar, `content`.
"""

import json
import os
import stat
import struct
import sys
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from aenvd.sandbox.comparer import inodes, walk
else:
    import inodes
    import walk

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
_CUT_SHORT = b"# This patch was cut short: some changes are left out.\n"
_TAR_OVERHEAD = 3 * 512


def _row(change: walk.Change) -> list[object]:
    status = change.after or change.before
    assert status
    kind = "added" if not change.before else "modified" if change.after else "deleted"
    size = 0 if stat.S_ISDIR(status.st_mode) else status.st_size
    return [
        change.path or "/",
        kind,
        _TYPES.get(stat.S_IFMT(status.st_mode), "other"),
        size,
        stat.S_IMODE(status.st_mode),
    ]


def _git_mode(status: os.stat_result | None) -> bytes:
    """Empty for what a patch cannot hold."""
    if status and stat.S_ISREG(status.st_mode):
        return b"100755" if status.st_mode & stat.S_IXUSR else b"100644"
    return b"120000" if status and stat.S_ISLNK(status.st_mode) else b""


def _quoted(side: str, path: str) -> bytes:
    name = os.fsencode(side + path)
    escaped = b"".join(
        b"%c" % byte if 32 <= byte < 127 and byte not in b'"\\' else b"\\%03o" % byte for byte in name
    )
    return name if escaped == name and b" " not in name else b'"%s"' % escaped


def _text_of(root: str, path: str, mode: bytes) -> str:
    """The path of a file with what a patch takes to be the content."""
    if mode != b"120000":
        return root + path if mode else os.devnull
    with open(copy := os.path.abspath(f"link-in-{root[1:]}"), "wb") as file:
        file.write(os.fsencode(os.readlink(root + path)))
    return copy


def _file_patch(path: str, old: bytes, new: bytes) -> bytes:
    import subprocess

    names = (_quoted("a", path), _quoted("b", path))
    labels = [
        b"--label=" + (name if mode else b"/dev/null") for name, mode in zip(names, (old, new), strict=True)
    ]
    sides = map(os.fsencode, (_text_of(walk.BEFORE, path, old), _text_of(walk.AFTER, path, new)))
    result = subprocess.run([b"diff", b"-u", *labels, *sides], capture_output=True, env={"PATH": "/usr/bin"})
    if result.returncode > 1:
        raise OSError(result.stderr.decode(errors="replace"))
    if old and new:
        modes = b"" if old == new else b"old mode %s\nnew mode %s\n" % (old, new)
    else:
        modes = b"new file mode %s\n" % new if new else b"deleted file mode %s\n" % old
    return b"diff --git %s %s\n%s%s" % (*names, modes, result.stdout) if modes or result.stdout else b""


def _write_patch(changes: Sequence[walk.Change], output: BinaryIO, room: int) -> bool:
    """Returns whether it is whole."""
    whole = True
    for path, before, after in changes:
        old, new = _git_mode(before), _git_mode(after)
        # To git, a file that becomes a link is deleted, and another is added.
        steps = (
            [(old, b""), (b"", new)]
            if old and new and old[:2] != new[:2]
            else [(old, new)] * bool(old or new)
        )
        try:
            patch = b"".join(_file_patch(path, *step) for step in steps)
        except (OSError, MemoryError):
            whole = False
            continue
        if len(patch) > room:
            whole = False
        else:
            room -= output.write(patch)
    return whole


def _write_tar(changes: Sequence[walk.Change], output: BinaryIO, room: int) -> bool:
    import tarfile

    whole = True
    with tarfile.open(fileobj=output, mode="w") as archive:
        for path, _, after in changes:
            if not after or not path or stat.S_ISSOCK(after.st_mode):
                continue
            size = after.st_size * stat.S_ISREG(after.st_mode)
            if output.tell() + size + len(path) + _TAR_OVERHEAD > room:
                whole = False
                continue
            entry = archive.gettarinfo(walk.AFTER + path, path[1:])
            entry.uname = entry.gname = ""  # they would be this VM's
            if entry.isreg():
                with open(walk.AFTER + path, "rb") as file:
                    archive.addfile(entry, file)
            else:
                archive.addfile(entry)
    return whole


def main(top: str, form: str, most_changes: int, most_bytes: int) -> None:
    suspects = None
    if os.path.exists("ranges"):
        with open("ranges", "rb") as file:
            spans = ((start, start + length) for start, length in struct.iter_unpack("=Q8xI4x", file.read()))
        suspects = inodes.suspects("/dev/vdc", "/dev/vdd", inodes.Ranges(spans))
    walker = walk.Walk(suspects)
    found = list(islice(walker.changes(top), most_changes + 1))
    changes = sorted(found[:most_changes], key=lambda change: change.path.split("/"))
    truncated = len(found) > most_changes or walker.is_incomplete
    if form != "json":
        with open("content", "wb") as output:
            truncated |= not (_write_patch if form == "patch" else _write_tar)(changes, output, most_bytes)
            output.write(_CUT_SHORT * (truncated and form == "patch"))
    with open("changes", "w") as listing:
        json.dump([truncated, list(map(_row, changes))], listing)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
