"""Turn any Python value into JSON, without raising and without changing or consuming it."""

import dataclasses
import json
import reprlib
from collections.abc import Mapping
from decimal import Decimal
from pathlib import PurePath
from typing import Any, NamedTuple

import orjson
from pydantic import BaseModel

_OPTIONS = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY


class JsonValue(NamedTuple):
    """A value as compact UTF-8 JSON. It is not `exact` if some part has only its repr."""

    data: bytes
    exact: bool = True
    is_opaque: bool = False  # a repr such as <Response [200]> does not say what the object holds

    def value(self) -> Any:
        return json.loads(self.data)


def to_json(value: object, *, sort_keys: bool = False) -> JsonValue:
    exact, is_opaque = True, False

    def convert(part: object) -> object:
        nonlocal exact, is_opaque
        match part:
            case BaseModel():
                # Not in JSON mode, which would use up a generator in one of its fields.
                return part.model_dump(warnings=False)
            case Mapping():
                return dict(part)
            case tuple():
                return list(part)
            case set() | frozenset():
                return sorted(part, key=repr)
            case Decimal() | PurePath():
                return str(part)
            case float():
                return float(part)
        if dataclasses.is_dataclass(part) and not isinstance(part, type):
            return vars(part)
        exact, text = False, _safe_repr(part)
        is_opaque |= "<" in text and not isinstance(part, bytes | bytearray)
        return text

    try:
        try:
            options = _OPTIONS | orjson.OPT_SORT_KEYS if sort_keys else _OPTIONS
            # A copy, since orjson's own bytes keep room for 4 KB, or for ten times their length.
            data = bytes(memoryview(orjson.dumps(value, convert, options)))
        except orjson.JSONEncodeError as error:
            if "Recursion limit" in str(error):
                raise  # JSON this deep could be written, but not always read back
            # orjson refuses two things that agents do meet: lone surrogates and 65-bit integers.
            text = json.dumps(
                value,
                default=convert,
                sort_keys=sort_keys,
                separators=(",", ":"),
                ensure_ascii=False,
            )
            data = text.encode(errors="backslashreplace")
    except Exception:
        text = _safe_repr(value)
        return JsonValue(json.dumps(text).encode(), exact=False, is_opaque="<" in text)
    return JsonValue(data, exact, is_opaque)


def error_text(error: object) -> str:
    try:
        return (
            f"{type(error).__name__}: {error}" if isinstance(error, BaseException) else str(error)
        )
    except Exception:
        return _safe_repr(error)


def _safe_repr(value: object) -> str:
    # The whole repr where there is one: two values that differ must not look like a loop.
    for describe in (repr, reprlib.repr):
        try:
            return describe(value)
        except Exception:
            continue
    return hex(value) if isinstance(value, int) else object.__repr__(value)


def nests_deeper_than(value: object, levels: int) -> bool:
    """Whether parsed JSON has more than this many levels of arrays and objects."""
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    for _ in range(levels):
        if not level:
            return False
        level = [
            inner
            for outer in level
            for inner in (outer.values() if type(outer) is dict else outer)
            if type(inner) in (dict, list)
        ]
    return bool(level)
