"""A JSON value that knows its place in the file, and is only read as the type that it has.

Absent and null both read as None. A value of the wrong type raises BadFile with its place.
"""

import json
import re
import reprlib
from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal
from hashlib import sha256
from typing import Any

from ledger.importers.source_run import UNIX_EPOCH, BadFile, WrongValue
from ledger.log.json_value import JsonValue, nests_deeper_than, to_json
from projections.money import EXACT

MAX_DEPTH = 200
MAX_TOKENS = 10**12
MAX_DOLLARS = 10**6
_MAX_REWARD = 10**12
_NUMBER = re.compile(r"[0-9]{1,20}(\.[0-9]{1,30})?([eE][-+]?[0-9]{1,2})?")
_YEAR_3000_SECONDS = 32_503_680_000


class Node:
    """A value in a file. Reading it as the wrong type raises an error that says where it is."""

    __slots__ = ("_key", "_parent", "line", "value")

    def __init__(
        self,
        value: Any,
        parent: "Node | None" = None,
        key: str | int = "",
        line: int | None = None,
    ) -> None:
        self.value, self._parent, self._key, self.line = value, parent, key, line

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> "Node":
        if self.value is None:
            return Node(None, self, key, self.line)
        if not isinstance(self.value, dict):
            raise self.wrong("an object")
        return Node(self.value.get(key), self, key, self.line)

    def first(self, *keys: str) -> "Node":
        """The first member present, for a field that goes by several names."""
        if isinstance(self.value, dict):
            for key in keys:
                if self.value.get(key) is not None:
                    return self[key]
        return self[keys[0]]

    def items(self) -> Iterator["Node"]:
        if self.value is not None and not isinstance(self.value, list):
            raise self.wrong("a list")
        return (Node(item, self, at, self.line) for at, item in enumerate(self.value or ()))

    def spread(self) -> Iterator["Node"]:
        """The items of a list, or else the value itself."""
        return self.items() if isinstance(self.value, list) else iter([self])

    def required(self) -> "Node":
        if self.value is None:
            raise self.bad("is missing")
        return self

    def holding(self, value: object) -> "Node":
        return Node(value, self._parent, self._key, self.line)

    def text(self) -> str | None:
        if self.value is None or isinstance(self.value, str):
            return self.value or None
        raise self.wrong("text")

    def name(self) -> str:
        if not (text := self.required().text()):
            raise self.wrong("a name")
        return text

    def id(self) -> str | None:
        is_whole = type(self.value) is int or (type(self.value) is float and self.value % 1 == 0)
        return str(int(self.value)) if is_whole else self.text()

    def flag(self) -> bool | None:
        if self.value is None or isinstance(self.value, bool):
            return self.value
        raise self.wrong("true or false")

    def count(self, most: int = MAX_TOKENS) -> int | None:
        """A whole number from 0 to `most`, or None if there is none."""
        if self.value is None or (type(self.value) is int and 0 <= self.value <= most):
            return self.value
        expected = f"a whole number from 0 to {most:,}"
        # "1.000" is a thousand in much of the world, so text must be plain digits.
        if isinstance(self.value, str) and not self.value.isdigit():
            raise self.wrong(expected)
        number = self._number(most, expected)
        if number != int(number):
            raise self.wrong(expected)
        return int(number)

    def dollars(self) -> Decimal:
        if self.value is None:
            return Decimal(0)
        return self._number(MAX_DOLLARS, f"dollars from 0 to {MAX_DOLLARS:,}")

    def success(self) -> bool | None:
        """A reward of 1 is a success, with the tolerance that the tau benchmarks allow."""
        if self.value is None or isinstance(self.value, bool):
            return self.value
        if isinstance(self.value, int | float) and self.value < 0:
            return False
        return self._number(_MAX_REWARD, "a number") >= Decimal("0.999999")

    def time(self) -> datetime | None:
        """An ISO 8601 time or Unix seconds, in UTC. A time without a zone is taken to be in UTC."""
        if self.value is None or self.value == "":
            return None
        expected = "a time such as 2026-01-31T09:30:00Z"
        if not isinstance(self.value, str):
            return datetime.fromtimestamp(float(self._number(_YEAR_3000_SECONDS, expected)), UTC)
        try:
            time = datetime.fromisoformat(self.value.strip())
        except ValueError:
            raise self.wrong(expected) from None
        if len(self.value.strip()) <= len("2026-01-31") or not UNIX_EPOCH.year <= time.year < 3000:
            raise self.wrong(expected)
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)

    def parsed(self) -> Any:
        """The value, or what it encodes if it is JSON in a string, as arguments often are."""
        if not isinstance(self.value, str):
            return self.value
        try:
            value = json.loads(self.value)
        except (ValueError, RecursionError):
            return self.value  # models do write broken arguments
        return self.value if nests_deeper_than(value, MAX_DEPTH) else value

    def kept(self) -> JsonValue | None:
        return None if self.value is None else keep(self.value)

    def wrong(self, expected: str) -> BadFile:
        return self.bad(f"should be {expected}, not {reprlib.repr(self.value)}")

    def bad(self, problem: str) -> BadFile:
        return WrongValue(self.json_path(), problem, self.line)

    def json_path(self) -> str:
        """Where it is in its record, such as `$.steps[2].usage`."""
        if self._parent is None:
            return "$"
        step = f"[{self._key}]" if isinstance(self._key, int) else f".{self._key}"
        return self._parent.json_path() + step

    def _number(self, most: int, expected: str) -> Decimal:
        is_text = isinstance(self.value, str) and _NUMBER.fullmatch(self.value)
        if is_text or type(self.value) in (int, float):
            number = Decimal(str(self.value))
            if number.is_finite() and 0 <= number <= most:
                return number
        raise self.wrong(expected)


def keep(value: object) -> JsonValue:
    kept = to_json(value)
    # orjson's result holds on to its whole buffer, which is many times a small value's size.
    return kept._replace(data=bytes(memoryview(kept.data)))


def digest(*parts: object) -> str:
    return sha256(to_json(parts, sort_keys=True).data).hexdigest()[:32]


def cost_micros(*amounts: Node) -> int | None:
    """Sum stated dollars and round up. Writers put 0 for a model they cannot price: unknown."""
    # To the nearest pico-dollar first, or a float's 0.0029500000000000004 would gain a micro.
    picos = sum(round(EXACT.scaleb(amount.dollars(), 12)) for amount in amounts)
    return -(-picos // 10**6) or None
