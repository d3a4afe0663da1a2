"""The keys that we add to a request, and how to go on when a server refuses one."""

import re
from typing import NamedTuple

from ledger.providers.base import Json, WireFormat

_INVALID_REQUEST_STATUSES = (400, 422)
_UNKNOWN_KEY = re.compile(
    rb"unsupported|unrecogni[sz]ed|unknown|unexpected|extra|not (supported|permitted|allowed)",
    re.IGNORECASE,
)
_USAGE_KEY = "stream_options"


class Refusal(NamedTuple):
    """A server's objection to keys of ours. The request is sent again without them."""

    call: int
    keys: frozenset[str]  # with those of earlier refusals of the same request
    is_lasting: bool  # it objects to the keys themselves, and not to this request's values


def among(changes: Json, body: Json) -> frozenset[str]:
    """Which changes add to the request. One that lowers the caller's own cap is never given up."""
    return frozenset(key for key in changes if body.get(key) is None or key == _USAGE_KEY)


def changes_for(
    wire: WireFormat, body: Json, cap: int | None, host: str, refused: frozenset[str]
) -> Json:
    """The format's changes without the refused keys. The cap moves to another key, if any."""
    wanted = wire.prepare(body, cap, host)
    omitted = among(wanted, body) & refused
    changes = {key: value for key, value in wanted.items() if key not in omitted}
    other = next((key for key in wire.cap_keys if key not in refused), None)
    if other is not None and omitted.intersection(wire.cap_keys):
        changes.setdefault(other, cap)
    return changes


def may_lose_cap(wire: WireFormat, omitted: frozenset[str], refused: frozenset[str]) -> bool:
    """Whether the cap is left in no key, or only in one that a server may ignore."""
    return bool(omitted.intersection(wire.cap_keys)) and wire.cap_keys[0] in refused


def refusal_in(
    call: int, status: int, error: bytes, body: Json, changes: Json, earlier: Refusal | None
) -> Refusal | None:
    """Read an error for the names of keys that we added."""
    said = error.replace(b"include_usage", _USAGE_KEY.encode())
    keys = frozenset(key for key in among(changes, body) if key.encode() in said)
    if status not in _INVALID_REQUEST_STATUSES or not keys:
        return None
    is_lasting = bool(_UNKNOWN_KEY.search(error))
    if earlier is None:
        return Refusal(call, keys, is_lasting)
    return Refusal(call, keys | earlier.keys, is_lasting and earlier.is_lasting)
