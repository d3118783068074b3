"""The bodies of the requests that start a run or a grade. A field's alias is its key in the JSON."""

import base64
import binascii
from typing import Annotated

from attrs import field, frozen

from aenvd._util.validation import Between, shown
from aenvd.api.schema.bodies import Environment
from aenvd.errors import InvalidRequest
from aenvd.node.diff.model import START
from aenvd.sandbox.guest.runs import DEFAULT_OUTPUT_BYTES, MAX_OUTPUT_BYTES, RunSpec

_SCRIPT_LIMIT = 127 << 10  # execve takes an argument of up to 128 KiB, and a redirection may be added
_PATH_LIMIT, _LIST_LIMIT = 4000, 256
DEFAULT_GRADE_SECONDS, MAX_GRADE_SECONDS = 600, 3600


def _check_script(script: str) -> None:
    if not script.strip():
        raise ValueError("must not be empty")
    if len(script.encode()) > _SCRIPT_LIMIT:
        raise ValueError(f"is past the limit of {_SCRIPT_LIMIT} bytes; write a longer script to a file")


def _check_base64(text: str) -> None:
    try:
        base64.b64decode(text, validate=True)
    except (binascii.Error, ValueError):
        raise ValueError("must be in base64") from None


@frozen
class StartRun:
    script: Annotated[str, _check_script] = field(alias="cmd")
    cwd: str = ""
    user: str | None = None
    envs: Environment = field(factory=dict)
    stdin: str | None = None
    stdin_base64: Annotated[str, _check_base64] | None = field(alias="stdinBase64", default=None)
    timeout: Annotated[float, Between(0, 2**31 - 1)] = 0
    max_output: Annotated[int, Between(0, MAX_OUTPUT_BYTES)] = field(
        alias="maxOutputBytes", default=DEFAULT_OUTPUT_BYTES
    )

    def spec(self) -> RunSpec:
        if self.stdin is not None and self.stdin_base64 is not None:
            raise InvalidRequest("give stdin or stdinBase64, not both")
        input = self.stdin_base64 if self.stdin is None else base64.b64encode(self.stdin.encode()).decode()
        return RunSpec(
            self.script, self.cwd, self.user, self.envs, input, self.timeout or None, self.max_output
        )


def _check_path(path: str) -> None:
    if not path.startswith("/") or ".." in path.split("/"):
        raise ValueError(f"must be an absolute path with no '..' in it, not {shown(path)}")
    if len(path.encode()) > _PATH_LIMIT:
        raise ValueError(f"is past the limit of {_PATH_LIMIT} bytes")


def _check_length(entries: tuple[str, ...]) -> None:
    if len(entries) > _LIST_LIMIT:
        raise ValueError(f"must have at most {_LIST_LIMIT} entries, not {len(entries)}")


def _check_pattern(pattern: str) -> None:
    if pattern.startswith("!") or ".." in pattern.split("/") or not pattern.strip("/."):
        raise ValueError(
            f"must be a name, a path or a glob, with no leading '!' and no '..', not {shown(pattern)}"
        )


def _check_file_paths(files: dict[str, str]) -> None:
    for path in files:
        try:
            _check_path(path)
        except ValueError as error:
            raise ValueError(f"has a key that {error}") from None


def _check_point(point: str) -> None:
    if not point:
        raise ValueError(f"must be {START!r} or the ID of a point, not ''")


_Path = Annotated[str, _check_path]
_Paths = Annotated[tuple[_Path, ...], _check_length]


@frozen
class HiddenArchive:
    id: str = field(alias="archiveID")
    path: _Path = "/"


@frozen(kw_only=True)
class Grade(StartRun):
    paths: _Paths
    from_: Annotated[str, _check_point] = START
    timeout: Annotated[float, Between(0, MAX_GRADE_SECONDS)] = 0
    exclude: Annotated[tuple[Annotated[str, _check_pattern], ...], _check_length] = ()
    files: Annotated[dict[str, str], _check_file_paths] = field(factory=dict)
    archive: HiddenArchive | None = None
    collect: _Paths = ()
