"""The file browser previews every file as UTF-8, unless the file is binary."""

import pytest

from aenvd.console.pages.files.browser import preview_text


@pytest.mark.parametrize(
    "content, text",
    [
        ("\ufeffcafé".encode(), "café"),
        ("été".encode("latin-1"), "\ufffdt\ufffd"),
        ("text".encode("utf-16"), None),
        (b"\x7fELF\0", None),
        (b"", ""),
    ],
)
def test_a_preview_is_utf8_or_nothing(content: bytes, text: str | None) -> None:
    assert preview_text(content) == text
