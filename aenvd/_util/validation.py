"""Checks a user's input against an attrs class. An error names the field, the rule and the value.

cattrs walks the classes, and the hooks here make it strict, since by itself it reads "false" as True. msgspec
is strict, but ignores attrs' aliases, and its errors leave out the value.
"""

import difflib
from collections.abc import Callable
from types import GenericAlias
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import attrs
import cattrs
from cattrs.errors import AttributeValidationNote, ClassValidationError, ForbiddenExtraKeysError
from cattrs.gen import make_dict_structure_fn, override

Parsed = TypeVar("Parsed")
Hook = Callable[[Any, Any], Any]


@attrs.frozen
class Between:
    """A rule that a number lies in an inclusive range, written as `Annotated[int, Between(1, 8)]`.

    Any callable that raises ValueError can be used as a rule in the same way.
    """

    minimum: float
    maximum: float

    def __call__(self, value: float) -> None:
        if not self.minimum <= value <= self.maximum:
            raise ValueError(f"must be between {self.minimum} and {self.maximum}, not {shown(value)}")


def shown(value: object) -> str:
    """Quote a value for an error message: its repr, cut to 80 characters."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def _require(value: Any, kind: type, description: str) -> Any:
    if type(value) is not kind:
        raise ValueError(f"must be {description}, not {shown(value)}")
    return value


def _text(value: Any, _: Any) -> Any:
    try:
        _require(value, str, "a string").encode()
    except UnicodeEncodeError:
        raise ValueError("must not hold an unpaired surrogate") from None
    if "\0" in value:
        raise ValueError("must not hold a NUL character")
    return value


def _choice(value: Any, kind: Any) -> Any:
    if value not in get_args(kind):
        raise ValueError(f"must be one of {', '.join(map(str, get_args(kind)))}, not {shown(value)}")
    return value


def _has_origin(origin: object) -> Callable[[object], bool]:
    """Return a predicate for parameterized forms of `origin`, such as `tuple[int, ...]` for `tuple`."""
    return lambda kind: get_origin(kind) is origin


def _keys(kind: Any) -> dict[str, str]:
    """The input's key for each attribute. A Python keyword such as `from` is declared as `from_`."""
    return {field.name: field.alias.removesuffix("_") for field in attrs.fields(kind)}


def _converter(*, unknown_keys: Literal["refuse", "ignore"]) -> cattrs.Converter:
    converter = cattrs.Converter(forbid_extra_keys=unknown_keys == "refuse")

    def with_rules(kind: Any) -> Hook:
        inner, *rules = get_args(kind)

        def structure(value: Any, _: Any) -> Any:
            parsed = converter.structure(value, inner)
            for rule in rules:
                rule(parsed)
            return parsed

        return structure

    def record(kind: Any) -> Hook:
        keys = _keys(kind)
        renames: dict[str, Any] = {name: override(rename=key) for name, key in keys.items()}
        structure: Hook = make_dict_structure_fn(kind, converter, **renames)

        def structure_record(value: Any, _: Any) -> Any:
            # A null means the same as a key that was left out.
            given = {
                key: item for key, item in _require(value, dict, "an object").items() if item is not None
            }
            try:
                return structure(given, kind)
            except ClassValidationError as error:
                # cattrs reports the attribute's name. Report the key that the user wrote.
                for note in (note for fault in error.exceptions for note in getattr(fault, "__notes__", ())):
                    if isinstance(note, AttributeValidationNote):
                        note.name = keys[note.name]
                raise

        return structure_record

    def sequence(kind: Any) -> Hook:
        as_list: Any = GenericAlias(list, get_args(kind)[0])
        structure = cattrs.cols.list_structure_factory(as_list, converter)
        return lambda value, _: tuple(structure(_require(value, list, "a list"), kind))

    def mapping(kind: Any) -> Hook:
        structure = cattrs.cols.mapping_structure_factory(kind, converter)
        return lambda value, _: structure(_require(value, dict, "an object"), kind)

    converter.register_structure_hook(str, _text)
    converter.register_structure_hook(int, lambda value, _: _require(value, int, "a whole number"))
    converter.register_structure_hook(
        float, lambda value, _: value if type(value) is int else _require(value, float, "a number")
    )
    converter.register_structure_hook(bool, lambda value, _: _require(value, bool, "true or false"))
    converter.register_structure_hook_func(_has_origin(Literal), _choice)
    converter.register_structure_hook_factory(_has_origin(tuple), sequence)
    converter.register_structure_hook_factory(_has_origin(dict), mapping)
    converter.register_structure_hook_factory(attrs.has, record)
    converter.register_structure_hook_factory(_has_origin(Annotated), with_rules)
    return converter


_CONVERTERS = {"refuse": _converter(unknown_keys="refuse"), "ignore": _converter(unknown_keys="ignore")}


def _explain(error: BaseException, _: type | None) -> str:
    """Word one of cattrs' errors as the rest of a sentence that starts with the field's name."""
    if isinstance(error, ForbiddenExtraKeysError):
        key = min(error.extra_fields)
        known = list(_keys(error.cl).values())
        guess = difflib.get_close_matches(key, known, n=1)
        advice = f"did you mean {guess[0]!r}?" if guess else f"the supported ones are {', '.join(known)}"
        return f"has an unsupported key {shown(key)}; {advice}"
    return "is required" if isinstance(error, KeyError) else str(error)


def parse(
    kind: type[Parsed], value: object, subject: str, *, unknown_keys: Literal["refuse", "ignore"] = "refuse"
) -> Parsed:
    """Build a `kind` from decoded JSON or TOML, or raise ValueError for the first fault.

    `subject` is what an error calls the input as a whole, such as "the request body".
    """
    try:
        return _CONVERTERS[unknown_keys].structure(value, kind)
    except (ValueError, cattrs.BaseValidationError) as error:
        # cattrs writes "<fault> @ <path>". Starting the path with a NUL makes the separator unambiguous.
        fault, _, path = cattrs.transform_error(error, path="\0", format_exception=_explain)[0].partition(
            " @ \0"
        )
        raise ValueError(f"{path.removeprefix('.') or subject} {fault}") from None
