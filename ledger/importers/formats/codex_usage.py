"""Each call's tokens, from the running total and the usage records of a Codex rollout."""

from collections import Counter
from typing import NamedTuple

from ledger.importers.formats.json_node import Node

_KEYS = ("input_tokens", "cached_input_tokens", "cache_write_input_tokens", "output_tokens")


class Tokens(NamedTuple):
    """The input includes the cache, and the output includes reasoning."""

    input: int = 0
    cached: int = 0
    written: int = 0
    output: int = 0

    def beyond(self, part: "Tokens") -> "Tokens | None":
        """What it has more than `part`. None if that is nothing, or if any count is less."""
        rest = Tokens(*(whole - some for whole, some in zip(self, part, strict=True)))
        return rest if any(rest) and min(rest) >= 0 else None


class Meter:
    """Tells a new call from the repeats of one. New versions write each in both ways."""

    def __init__(self) -> None:
        self.total: Tokens | None = None
        self._response_ids: set[str | None] = set()
        # Above zero for calls known only by a record, below zero for those known only by a count.
        self._unpaired: Counter[Tokens] = Counter()

    def record(self, payload: Node) -> Tokens | None:
        """The tokens of a `token_usage_record`, if it is news. Only these tell of compactions."""
        response_id, tokens = payload["response_id"].id(), _tokens(payload["usage"])
        if not any(tokens) or (response_id and response_id in self._response_ids):
            return None
        self._response_ids.add(response_id)
        self._unpaired[tokens] += 1
        return tokens if self._unpaired[tokens] > 0 else None

    def count(self, info: Node) -> tuple[Tokens | None, Tokens | None]:
        """What a `token_count` adds: for calls that had no line of their own, and for the last."""
        if not info:
            return None, None
        before, total = self.total, _tokens(info.first("total_token_usage", "last_token_usage"))
        self.total = total
        if total == before or not any(total):
            return None, None
        # The total can start again from zero, as when a session is resumed.
        moved = total.beyond(before or Tokens()) or total
        last = _tokens(info["last_token_usage"]) if info["last_token_usage"] else moved
        has_gone_back = before is not None and total.beyond(before) is None
        missed = None if self._response_ids or has_gone_back else moved.beyond(last)
        if not any(last):
            return missed, None
        self._unpaired[last] -= 1
        return missed, last if self._unpaired[last] < 0 else None


def _tokens(usage: Node) -> Tokens:
    return Tokens(*(usage[key].count() or 0 for key in _KEYS))
