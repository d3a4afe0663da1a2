"""When two observations count as identical."""

import json
from collections.abc import Collection
from typing import Any

from ledger.log.json_value import JsonValue, to_json


def canonical(value: JsonValue, ignore_keys: Collection[str] = ()) -> bytes:
    """Equal for values that differ only in the order of keys, or in the keys to ignore."""
    try:
        return to_json(_plain(value.value(), ignore_keys), sort_keys=True).data
    except (ValueError, RecursionError):
        return value.data


def _plain(value: Any, ignore_keys: Collection[str]) -> Any:
    # Tool arguments and results cross the wire as JSON inside a string.
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            value = json.loads(value)
        except ValueError:
            return value
    if isinstance(value, dict):
        return {k: _plain(v, ignore_keys) for k, v in value.items() if k not in ignore_keys}
    if isinstance(value, list):
        return [_plain(item, ignore_keys) for item in value]
    return value
