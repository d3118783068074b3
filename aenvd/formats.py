"""Stored records as JSON. Each carries its format's version."""

import json
from typing import TypeVar

import cattrs
from cattrs.preconf.json import make_converter

from aenvd.errors import StorageError

Record = TypeVar("Record")

FORMAT = 1

_converter = make_converter()


def to_json(value: object) -> str:
    """With no version, for what is never stored."""
    return json.dumps(value, default=_converter.unstructure)


def from_plain(kind: type[Record], plain: object) -> Record:
    return _converter.structure(plain, kind)


def encode(record: object) -> bytes:
    return json.dumps({"format": FORMAT, **_converter.unstructure(record)}, separators=(",", ":")).encode()


def decode(kind: type[Record], stored: bytes, name: str) -> Record:
    try:
        fields = json.loads(stored)
        if fields["format"] != FORMAT:
            raise StorageError(f"{name} has format {fields['format']}, from a newer release; upgrade aenvd")
        return _converter.structure(fields, kind)
    except (ValueError, KeyError, TypeError, cattrs.BaseValidationError) as error:
        raise StorageError(f"{name} is corrupt: {error}") from error
