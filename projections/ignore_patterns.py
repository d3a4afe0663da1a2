"""The regular expressions that a user gives for text to leave out of a comparison."""

import re
from functools import lru_cache
from math import prod
from typing import Any

MAX_PATTERNS, MAX_PATTERN_CHARS, MAX_REPEATS = 50, 1_000, 10_000
_LEAST_COUNT = re.compile(r"(\)\s*)?\{\s*(\d+)")


@lru_cache(maxsize=256)
def compiled(pattern: str) -> Any:
    """Compile with `regex`, which reads Python's syntax and, unlike `re`, takes a timeout."""
    import regex  # type: ignore[import-untyped]  # here, since most runs have no pattern

    if len(pattern) > MAX_PATTERN_CHARS:
        raise ValueError(f"a pattern is over {MAX_PATTERN_CHARS:,} characters; split it up")
    if _repeats(pattern) > MAX_REPEATS:
        raise ValueError(f"{pattern!r} repeats over {MAX_REPEATS:,} times; use + for a long run")
    try:
        return regex.compile(pattern, regex.MULTILINE)
    except (regex.error, ValueError, KeyError, OverflowError, RecursionError) as error:
        raise ValueError(
            f"{pattern!r} is no regular expression ({error}); "
            "put \\ before a character that is meant as it stands"
        ) from None


def checked_patterns(patterns: tuple[str, ...]) -> tuple[str, ...]:
    if len(patterns) > MAX_PATTERNS:
        raise ValueError(f"there are {len(patterns):,} patterns; give {MAX_PATTERNS} at most")
    for pattern in patterns:
        if not pattern:
            raise ValueError("a pattern is empty; give a regular expression, such as 'took \\d+ms'")
        compiled(pattern)
    return patterns


def _repeats(pattern: str) -> int:
    """An upper bound on the copies that compiling makes, since it writes counted repeats out."""
    counts = _LEAST_COUNT.findall(pattern)
    of_groups = prod(int(count) or 1 for group, count in counts if group)
    return of_groups * max((int(count) or 1 for group, count in counts if not group), default=1)
