"""Puts back, on a crashed guest's disk, the files that it had at a saved point and never wrote out.

The earlier disk is that point, synced. The later disk is the crashed guest's. A path that differs was either
changed after the point, which gave it or its folder a later ctime, or else was lost.
"""

import errno
import os
import shutil
import stat
import subprocess
import time
from collections.abc import Container, Sequence
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aenvd.node.diff.comparer import walk
else:
    import walk


def _inode(path: str) -> tuple[int, int] | None:
    if not os.path.lexists(path):
        return None
    status = os.lstat(path)
    return status.st_ino, stat.S_IFMT(status.st_mode)


@cache
def _is_shared(path: str) -> bool:
    """Whether both disks have the same inode at `path`, whose parent must be a folder on both."""
    inode = _inode(walk.BEFORE + path)
    return inode is not None and inode == _inode(walk.AFTER + path)


def _first_difference(path: str) -> str:
    """The outermost part of `path` that the disks do not share, or that is not a folder."""
    prefix = ""
    for part in filter(None, path.split("/")):
        prefix += f"/{part}"
        if not _is_shared(prefix) or not stat.S_ISDIR(os.lstat(walk.AFTER + prefix).st_mode):
            break
    return prefix


def _was_lost(path: str) -> bool:
    inode_path = path if _is_shared(path) else path.rpartition("/")[0]
    saved, found = (os.lstat(root + inode_path).st_ctime_ns for root in (walk.BEFORE, walk.AFTER))
    return found <= saved <= time.time_ns()  # a ctime in the future says nothing about the order


def _copy_attributes(path: str) -> None:
    status = os.lstat(walk.BEFORE + path)
    os.lchown(walk.AFTER + path, status.st_uid, status.st_gid)
    shutil.copystat(walk.BEFORE + path, walk.AFTER + path, follow_symlinks=False)


def _copy(path: str) -> None:
    source, target = walk.BEFORE + path, walk.AFTER + path
    status = os.lstat(source)
    if stat.S_ISDIR(status.st_mode):
        os.mkdir(target)
        for name in os.listdir(source):
            _copy(f"{path}/{name}")
    elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
        shutil.copyfile(source, target, follow_symlinks=False)
    else:
        os.mknod(target, status.st_mode, status.st_rdev)
    _copy_attributes(path)


def _put_back(path: str) -> None:
    found = _inode(walk.AFTER + path)
    if found and stat.S_ISDIR(found[1]):
        if _is_shared(path):  # each of its entries is judged by itself
            _copy_attributes(path)
            return
        shutil.rmtree(walk.AFTER + path)
    elif found:
        os.unlink(walk.AFTER + path)
    if os.path.lexists(walk.BEFORE + path):
        _copy(path)


def restore(tops: Sequence[str], suspects: Container[int] | None) -> None:
    differing = {_first_difference(change.path) for change in walk.Walk(suspects).changes(*tops)}
    # Every path is judged before any is put back, since putting one back changes its folder's ctime.
    lost = sorted(filter(_was_lost, differing))
    # The agent mounts the disk read-only, because it would grow a writable filesystem to its drive's size.
    if lost and subprocess.call(["/usr/bin/mount", "-o", "remount,rw,noinit_itable", walk.AFTER]):
        raise OSError(errno.EUCLEAN, "the filesystem cannot be made writable")
    for path in lost:
        _put_back(path)
