"""Refuses the unknown keys that it would be harmful to ignore.

A body's other unknown keys are ignored, as E2B does. But a client whose network setting, misplaced option or
misspelt option was ignored would get a success, and believe that the option had taken effect.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

import attrs

from aenvd._util.validation import shown
from aenvd.api.schema import bodies, template_bodies
from aenvd.errors import InvalidRequest

# Matches the key of a network setting, after `_normalized`.
_NETWORK_KEYS = re.compile(
    "networks?|(allow|deny)out|dnsservers?|(allow)?internet(access)?|allowpublictraffic|exposelocalhostports"
    "|egressproxy"
)


def _keys(kind: type) -> list[str]:
    return [field.alias for field in attrs.fields(kind)]


def _normalized(key: str) -> str:
    return key.lower().replace("_", "")


_SANDBOX_OPTIONS = {*_keys(template_bodies.ColdStart), *_keys(bodies.NetworkConfig)}
# For each class of body, the options that only other sandbox routes take.
_MISPLACED: dict[type, set[str]] = {
    kind: _SANDBOX_OPTIONS.difference(_keys(kind))
    for kind in (
        bodies.Create,
        template_bodies.ColdStart,
        bodies.Resume,
        bodies.Pause,
        bodies.Fork,
        bodies.FromPoint,
        bodies.Recover,
    )
}
_MISPLACED[bodies.Create] |= set(_keys(bodies.FromPoint)).difference(_keys(bodies.Create))
_MISPLACED[bodies.Recover].add("pointID")
_MISPLACED[bodies.TakeCheckpoint] = {"durability"}
_MISPLACED[template_bodies.ColdStart].add("templateID")
_MISPLACED[bodies.Pause].remove("timeout")  # a paused sandbox has no timeout, so ignoring it is harmless


def _unknown_keys(given: Mapping[str, object], known: Collection[str]) -> list[str]:
    return [key for key, value in given.items() if key not in known and value not in (None, [], {})]


def check_network_keys(kind: type, given: Mapping[str, object]) -> None:
    """Refuse any unknown key in an object that holds nothing but network settings."""
    known = _keys(kind)
    if unknown := _unknown_keys(given, known):
        raise InvalidRequest(
            f"there is no network setting {shown(unknown[0])} here; there are {', '.join(known)}"
        )


def _refuse_network_settings(kind: type, given: Mapping[str, Any]) -> None:
    """Refuse an unknown key that looks like a network setting, and any unknown key inside `network`."""
    known = _keys(kind)
    for key in _unknown_keys(given, known):
        if _NETWORK_KEYS.fullmatch(_normalized(key).replace("-", "")):
            accepted = [name for name in known if _NETWORK_KEYS.fullmatch(_normalized(name))]
            advice = f"it takes {', '.join(accepted)}" if accepted else "use PUT /sandboxes/{id}/network"
            raise InvalidRequest(f"this route has no network setting {shown(key)}; {advice}")
    if "network" in known and given.get("network"):
        check_network_keys(attrs.fields_dict(kind)["network"].type or object, given["network"])


def _refuse_misplaced(kind: type, given: Mapping[str, object]) -> None:
    for key in sorted(_MISPLACED.get(kind, set()).intersection(given)):
        if given[key] in (None, "", [], {}):
            continue
        if key in _keys(bodies.NetworkConfig) and issubclass(kind, bodies.Create):
            raise InvalidRequest(f"{key} belongs in network")
        raise InvalidRequest(f"{key} is not an option of this route")


def _refuse_misspelt(parsed: object, given: Any) -> None:
    """Refuse a key, at any depth, that differs from a known key only in case or underscores.

    If `checkpointId` were ignored, for example, a fork would copy the live sandbox and not the checkpoint.
    """
    if isinstance(parsed, tuple | list) and isinstance(given, list):
        for item, given_item in zip(parsed, given, strict=False):
            _refuse_misspelt(item, given_item)
    if not (attrs.has(kind := type(parsed)) and isinstance(given, dict)):
        return
    known = _keys(kind)
    by_normalized = {_normalized(name): name for name in known}
    for key in given.keys() - known:
        meant = by_normalized.get(_normalized(key))
        if meant and given[key] not in (None, given.get(meant)):
            raise InvalidRequest(f"the request body has the key {shown(key)}; did you mean {meant!r}?")
    for field in attrs.fields(kind):
        _refuse_misspelt(getattr(parsed, field.name), given.get(field.alias))


def _refuse_all_unknown(kind: type, given: Mapping[str, object], subject: str) -> None:
    known = _keys(kind)
    if unknown := _unknown_keys(given, known):
        raise InvalidRequest(f"{subject} has no key {shown(unknown[0])}; it takes {', '.join(known)}")


def _refuse_unknown_in_own_objects(kind: type, given: Mapping[str, Any]) -> None:
    """E2B has none of these objects, so an unknown key in one is a mistake, and not a newer client's."""
    if kind is bodies.Durability:
        _refuse_all_unknown(kind, given, "the request body")
    if "durability" in _keys(kind):
        _refuse_all_unknown(bodies.Durability, given.get("durability") or {}, "durability")
    if kind is bodies.Fork:
        for child in given.get("children") or ():
            _refuse_all_unknown(bodies.ForkChild, child, "an entry of children")


def check_unknown_keys(parsed: object, given: Mapping[str, Any]) -> None:
    """Refuse the harmful unknown keys in `given`, the request's JSON that `parsed` was made from."""
    kind = type(parsed)
    _refuse_network_settings(kind, given)
    _refuse_misplaced(kind, given)
    _refuse_unknown_in_own_objects(kind, given)
    _refuse_misspelt(parsed, given)
