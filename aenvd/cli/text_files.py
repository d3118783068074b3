"""Files that people edit."""

from pathlib import Path

from aenvd.cli.errors import Failure


def read_text(path: Path) -> str:
    """With no byte order mark, and any kind of line ending as a line feed."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode()
    else:
        before, nul, _ = text.partition("\0")  # as UTF-16 with no mark is full of
        if not nul:
            return text
    line = before.count("\n") + 1
    raise Failure(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8")
