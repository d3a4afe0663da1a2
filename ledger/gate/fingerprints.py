"""When two observations count as identical."""

import json
import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ledger.gate.draft import Draft
from ledger.gate.harness_noise import without_noise
from ledger.log.json_value import JsonValue, to_json
from projections.ignore_patterns import compiled

PATTERN_SECONDS = 0.25  # for one pattern over one result


class Fingerprint(NamedTuple):
    digest: str  # equal for identical observations
    ignored: tuple[str, ...] = ()  # what was left out of it, by name and never as content


def fingerprint(
    draft: Draft, name: str, arguments: JsonValue, kind: str, result: JsonValue
) -> Fingerprint:
    """What loops are found by."""
    if arguments.is_opaque or result.is_opaque:
        return Fingerprint(draft.content.digest(b"%d" % draft.state.version))  # equal to no other
    limits, is_rules_1 = draft.state.limits, draft.state.started.rules < 2
    own = limits.for_tool(name)
    of_arguments = _Filter("argument", limits.ignore_argument_keys + own.ignore_argument_keys)
    patterns = limits.ignore_patterns + own.ignore_patterns
    of_result = _Filter("key", own.ignore_keys, patterns, drops_noise=not is_rules_1)
    parts = (name.encode(), of_arguments.apply(arguments), kind.encode(), of_result.apply(result))
    ignored = () if is_rules_1 else tuple(sorted(of_arguments.ignored | of_result.ignored))
    return Fingerprint(draft.content.digest(b"\0".join(parts)), ignored)


def arguments_fingerprint(draft: Draft, name: str, arguments: JsonValue) -> str | None:
    """What a call is compared by if its result never comes. None where no key is ignored."""
    limits = draft.state.limits
    keys = limits.ignore_argument_keys + limits.for_tool(name).ignore_argument_keys
    if not keys or draft.state.started.rules < 2:
        return None
    return draft.content.digest(b"arguments\0" + _Filter("argument", keys).apply(arguments))


def canonical(value: JsonValue) -> bytes:
    """Equal for values that differ only in the order of keys."""
    return _Filter("key", ()).apply(value)


class _Filter:
    """Takes out of one value what does not tell it from another, and notes what that was."""

    def __init__(
        self,
        key_noun: str,
        keys: Collection[str],
        patterns: Sequence[str] = (),
        *,
        drops_noise: bool = False,
    ) -> None:
        self._key_noun, self._keys, self._drops_noise = key_noun, keys, drops_noise
        self._seconds_left = dict.fromkeys(patterns, PATTERN_SECONDS)
        self.ignored: set[str] = set()

    def apply(self, value: JsonValue) -> bytes:
        try:
            plain = value.value()
            if self._drops_noise:
                plain = self._without_noise(plain)
            return to_json(self._plain(plain), sort_keys=True).data
        except (ValueError, RecursionError):
            self.ignored.clear()
            return value.data

    def _without_noise(self, value: Any) -> Any:
        value = without_noise(value, self.ignored)
        if isinstance(value, str) and (inner := _parsed(value)) is not value:
            found: set[str] = set()
            inner = without_noise(inner, found)
            self.ignored |= found
            # Otherwise it stays text, so that a pattern meets it as the tool wrote it.
            return inner if found else value
        return value

    def _plain(self, value: Any) -> Any:
        if isinstance(value, str):
            text = self._without_patterns(value)
            parsed = _parsed(text)
            if parsed is text and self._keys:  # a pattern may have cut into the JSON
                parsed = _parsed(value)
            if isinstance(parsed, str):
                return text
            value = parsed
        if isinstance(value, dict):
            self.ignored.update(f"{self._key_noun} {key}" for key in self._keys if key in value)
            return {k: self._plain(v) for k, v in value.items() if k not in self._keys}
        if isinstance(value, list):
            return [self._plain(item) for item in value]
        return value

    def _without_patterns(self, text: str) -> str:
        for pattern, seconds in list(self._seconds_left.items()):
            began = time.thread_time()
            try:
                shorter = compiled(pattern).sub("", text, timeout=max(seconds, 0))
            except (TimeoutError, MemoryError):
                # The text is compared as it is, which can miss a loop but never make one up.
                del self._seconds_left[pattern]
                self.ignored.add(f"too slow, so not applied: pattern {pattern}")
                continue
            self._seconds_left[pattern] -= time.thread_time() - began
            if shorter != text:
                self.ignored.add(f"pattern {pattern}")
                text = shorter
        return text


def _parsed(text: str) -> Any:
    """Tool arguments and results cross the wire as JSON inside a string."""
    try:
        return json.loads(text) if text.lstrip()[:1] in ("{", "[") else text
    except ValueError:
        return text
