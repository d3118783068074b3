"""What a diff is asked, and what it finds. comparer/compare.py reads and writes these as JSON."""

import os
from collections.abc import Mapping
from typing import Literal

from attrs import Factory, field, frozen

from aenvd._util.files import MIB

START, NOW = "start", "now"
MAX_CHANGES, MAX_DIFF_BYTES = 10_000, 64 * MIB
DiffFormat = Literal["json", "patch", "tar"]


@frozen
class DiffRequest:
    """What to compare, and in what form. `before` and `after` are START, NOW or the ID of a point."""

    before: str = START
    after: str = NOW
    paths: tuple[str, ...] = ("/",)  # none may lie inside another
    # "files" is the content of each added or modified regular file, in the order of the changes.
    format: DiffFormat | Literal["files"] = "json"
    max_changes: int = MAX_CHANGES
    max_bytes: int = MAX_DIFF_BYTES
    memory: bool = True  # include writes that were only in the guest's memory, not yet synced
    any_point: bool = False  # allow any point of the lineage, not only this sandbox's own
    unsafe_paths: bool = False  # include in a patch the paths that git refuses, such as `.git`
    # The one path is a git repository's root. Leave out what git ignores, and make paths relative to it.
    in_repository: bool = False
    exclude: tuple[str, ...] = ()  # see `selection.Exclusions`
    restores_lost_writes: bool = False  # report nothing, and change the later disk; see lost_writes.py


def _as_file_name(text: str) -> str:
    """Raises ValueError for text that stands for no bytes."""
    return os.fsdecode(os.fsencode(text))


@frozen
class FileChange:
    """A deleted path is described as it was, and any other as it is."""

    path: str = field(converter=_as_file_name)
    kind: Literal["added", "modified", "deleted"]
    type: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    owner: tuple[int, int]
    modified_at: int
    target: str = field(converter=_as_file_name)  # a symlink's
    was_directory: bool


@frozen
class Comparison:
    changes: tuple[FileChange, ...] = ()
    truncated: bool = False
    not_comparable: Mapping[str, str] = Factory(dict)  # for the request's paths, `walk.why_not_comparable`
    behind_links: Mapping[str, str] = Factory(dict)  # for the request's paths, `walk.link_on_the_way`
    excluded_deletions: tuple[str, ...] = ()  # the excluded paths that only the earlier disk has
    lacks_repository: bool = False


@frozen
class DiffResult:
    comparison: Comparison
    content: bytes = b""  # in the format that the request asked for
