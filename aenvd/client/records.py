"""What the client's methods take and return."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, Protocol, TypedDict

Json = dict[str, Any]


class HasSandboxId(Protocol):
    """Any object with a `sandbox_id`, such as the `Sandbox` of E2B's SDK."""

    @property
    def sandbox_id(self) -> str: ...


# A sandbox, or its ID.
SandboxLike = HasSandboxId | str


class Child(TypedDict, total=False):
    """What one child of a fork adds to the metadata and the variables that all the children get."""

    metadata: dict[str, str]
    envs: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Durability:
    """When a sandbox makes a durable checkpoint by itself. `checkpoints` makes every checkpoint durable."""

    on_pause: bool = False
    interval_seconds: int | None = None
    checkpoints: bool = False


@dataclass(frozen=True)
class Stop:
    """One time that a sandbox stopped. docs/api.md lists the causes."""

    cause: str
    outcome: Literal["paused", "gone"]
    detail: str
    at: datetime


@dataclass(frozen=True, kw_only=True)
class SandboxInfo:
    """A sandbox's description. `json` is the server's reply, with every field."""

    sandbox_id: str
    template_id: str
    template_name: str | None
    node_id: str
    state: Literal["running", "paused"]
    metadata: dict[str, str]
    cpu_count: int
    memory_mb: int
    started_at: datetime
    end_at: datetime
    last_stop: Stop | None  # always None in a list
    json: Json = field(repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """A run without its output. `json` is the server's reply, with every field."""

    id: str
    sandbox_id: str
    kind: Literal["run", "grade"]
    cmd: str  # only its start, if it is long
    pid: int | None  # in the guest, once the command has started
    state: Literal["running", "paused", "ended"]
    started_at: datetime
    ended_at: datetime | None
    ended: Literal["exited", "signalled", "timeout", "out_of_memory", "guest_died", "platform"] | None
    exit_code: int | None
    signal: int | None
    cause: str | None  # of the sandbox's stop, if that ended or paused the run
    truncated: bool
    json: Json = field(repr=False, compare=False)

    @property
    def passed(self) -> bool:
        """Whether the command exited with 0."""
        return self.ended == "exited" and self.exit_code == 0

    @property
    def is_platform_failure(self) -> bool:
        """Whether aenvd or its host ended the run, which then says nothing about the command."""
        return self.ended == "platform"


@dataclass(frozen=True, kw_only=True)
class Run(RunSummary):
    """A command that was started once. If `truncated`, the middle of its output is missing."""

    stdout: str
    stderr: str
    # The exact bytes. The text has U+FFFD wherever these are not UTF-8.
    stdout_bytes: bytes = field(repr=False)
    stderr_bytes: bytes = field(repr=False)


@dataclass(frozen=True)
class Change:
    """One path that differs between two points of a sandbox's history."""

    path: str
    kind: Literal["added", "modified", "deleted"]
    type: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int


@dataclass(frozen=True)
class Skipped:
    """A change that a grade did not carry over, and why."""

    path: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Grade(Run):
    """The run of a grade, with the changes that it saw and the files that it collected."""

    changes: list[Change]
    skipped: list[Skipped]
    # By path, as text and as the exact bytes. None stands for a file that was not there.
    files: dict[str, str | None]
    files_bytes: dict[str, bytes | None] = field(repr=False)
    memory_lost: str | None  # why the sandbox's guest had died, so that its last writes may be missing

    @property
    def is_platform_failure(self) -> bool:
        """Also true of a failure that may be due to writes that the platform lost."""
        may_lack_writes = self.memory_lost not in (None, "guest_panic", "guest_shutdown")
        return super().is_platform_failure or (may_lack_writes and not self.passed)


@dataclass(frozen=True)
class Checkpoint:
    """A saved state of a sandbox's memory and files, to roll back to, fork from or compare with."""

    id: str
    name: str | None
    parent_id: str | None
    created_at: datetime
    added_bytes: int
    # None for a lineage's points, which do not report it.
    durability: Literal["local", "uploading", "durable", "failed"] | None = field(
        default=None, kw_only=True, compare=False
    )
    automatic: bool = field(default=False, kw_only=True, compare=False)  # made by the sandbox's policy


@dataclass(frozen=True)
class Point(Checkpoint):
    """One entry in a lineage tree."""

    kind: Literal["template", "checkpoint", "snapshot", "fork", "sandbox"]
    sandbox_id: str | None


# A checkpoint or another point, or its ID.
Moment = Checkpoint | str


@dataclass(frozen=True)
class Lineage:
    """The tree of templates, checkpoints, snapshots and forks that a sandbox is related to."""

    points: list[Point]  # every point comes after its parent
    truncated: bool


@dataclass(frozen=True)
class Diff:
    """The changed paths. `truncated` is true if there were more than the limit."""

    changes: list[Change]
    truncated: bool


@dataclass(frozen=True)
class Content:
    """The bytes of a patch or a tar. `truncated` is true if the size limit left some changes out."""

    data: bytes
    truncated: bool

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")
